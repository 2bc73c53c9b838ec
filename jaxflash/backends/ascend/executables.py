"""The plugin's compiler. A program of only our custom calls stays on the NPU; any other goes to XLA's CPU compiler.

Executables take and return blocks: the extension's handles to NPU memory, which nothing changes once it is written.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jaxflash.backends.ascend import operators, runtime

Block = Any
Run = Callable[[Sequence[Block]], list[Block]]

# In the order of PJRT_Buffer_Type, which counts from 1.
# fmt: off
DTYPES = {
    "i1": jnp.bool, "i8": jnp.int8, "i16": jnp.int16, "i32": jnp.int32, "i64": jnp.int64,
    "ui8": jnp.uint8, "ui16": jnp.uint16, "ui32": jnp.uint32, "ui64": jnp.uint64,
    "f16": jnp.float16, "f32": jnp.float32, "f64": jnp.float64, "bf16": jnp.bfloat16,
    "complex<f32>": jnp.complex64, "complex<f64>": jnp.complex128,
    "f8E5M2": jnp.float8_e5m2, "f8E4M3FN": jnp.float8_e4m3fn,
}
# fmt: on


class Executable(NamedTuple):
    """What xla_ffi/ascend/module.cc expects of a compiled program."""

    name: str
    npu: int
    device_assignment: bytes
    output_types: list[int]
    output_shapes: list[tuple[int, ...]]
    run: Run


class _Type(NamedTuple):
    shape: tuple[int, ...]
    element: str

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(DTYPES[self.element]).itemsize


def compile_program(code: bytes, options: bytes) -> Executable:
    """Compiles serialised StableHLO under serialised compile options."""
    npu = _chosen_npu(xla_client.CompileOptions.ParseFromString(options))
    with mlir.make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, code)
        signature = _function(module, "main").type
        outputs = [_type(result) for result in signature.results]
        name = ir.StringAttr(module.operation.attributes["sym_name"]).value
        run = _on_npu(module, npu) or _on_host(module, npu, [_type(argument) for argument in signature.inputs])
    types = [list(DTYPES).index(output.element) + 1 for output in outputs]
    return Executable(name, npu, _assignment(npu), types, [output.shape for output in outputs], run)


def _assignment(npu: int) -> bytes:
    return xla_client.DeviceAssignment.create(np.array([[npu]])).serialize()


def _chosen_npu(options: Any) -> int:
    if options.num_replicas * options.num_partitions > 1:
        raise ValueError(
            "a program on the platform jaxflash_ascend runs on one NPU. To use several, shard_map over host devices "
            'with implementation="ascend"'
        )
    if options.device_assignment is None:
        return 0
    # An assignment shows its devices only in serialised form.
    return [_assignment(npu) for npu in range(runtime.extension().npu_count())].index(
        options.device_assignment.serialize()
    )


def _type(value_type: ir.Type) -> _Type:
    if not isinstance(value_type, ir.RankedTensorType) or str(value_type.element_type) not in DTYPES:
        raise ValueError(f"the platform jaxflash_ascend cannot hold a value of the type {value_type}")
    return _Type(tuple(value_type.shape), str(value_type.element_type))


def _function(module: ir.Module, name: str) -> Any:
    return ir.SymbolTable(module.operation)[name]


def _is_operator(operation: Any) -> bool:
    return (
        operation.name == "stablehlo.custom_call" and operation.attributes["call_target_name"].value == runtime.TARGET
    )


def _upload(npu: int, array: Any) -> Block:
    return runtime.extension().Block.from_host(npu, np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _download(block: Block, value_type: _Type) -> np.ndarray:
    data = np.empty(value_type.bytes, np.uint8)
    block.to_host(data)
    return data.view(DTYPES[value_type.element]).reshape(value_type.shape)


def _on_host(module: ir.Module, npu: int, inputs: Sequence[_Type]) -> Run:
    """Runs the program on the CPU platform, where the staged handler sends its attention calls back to this NPU."""

    def name_npu(operation: Any) -> ir.WalkResult:
        if _is_operator(operation):
            attributes = {entry.name: entry.attr for entry in operation.attributes["mhlo.backend_config"]}
            attributes["npu"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), npu)
            operation.attributes["mhlo.backend_config"] = ir.DictAttr.get(attributes)
        return ir.WalkResult.ADVANCE

    module.operation.walk(name_npu)
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise RuntimeError("all but attention runs on the CPU platform, so JAX_PLATFORMS must include cpu") from error
    options = get_compile_options(num_replicas=1, num_partitions=1, device_assignment=np.array([[cpu.id]]))
    executable = cpu.client.compile_and_load(module, xla_client.DeviceList((cpu,)), options)

    def run(blocks: Sequence[Block]) -> list[Block]:
        arrays = [_download(block, value_type) for block, value_type in zip(blocks, inputs, strict=True)]
        # The program fixed its widths when it was traced.
        with jax.enable_x64(True):
            results = executable.execute_sharded(jax.device_put(arrays, cpu))
            return [_upload(npu, shards[0]) for shards in results.disassemble_into_single_device_arrays()]

    return run


def _on_npu(module: ir.Module, npu: int) -> Run | None:
    """Runs the program with no copy, if it has only our operators, constants, and new shapes for the same bytes."""
    # Values are numbered as they arise: the arguments, then the results of each step in turn. Repeats are negative.
    main = _function(module, "main")
    count = len(main.arguments)
    steps: list[tuple[Any, list[int], list[tuple[int, ...]]]] = []
    # Values `[B, N]` that repeat another for each batch entry. The training pair takes sinks and slopes as `[N]` too.
    repeats: dict[int, int] = {}

    def inline(function: Any, arguments: list[int]) -> list[int] | None:
        nonlocal count
        places = dict(zip(function.arguments, arguments, strict=True))
        for view in function.entry_block.operations:
            operation = view.operation
            operands = [places[operand] for operand in operation.operands]
            results: list[int] | None = None
            if operation.name == "func.return":
                return operands
            if operation.name == "func.call":
                results = inline(_function(module, operation.attributes["callee"].value), operands)
            elif not repeats.keys().isdisjoint(operands) and not _takes_repeats(operation):
                return None
            elif _keeps_bytes(operation):
                results = operands
            elif _repeats_a_row(operation):
                results = [-1 - len(repeats)]
                repeats[results[0]] = operands[0]
            elif _is_operator(operation) or operation.name == "stablehlo.constant":
                shapes = [_type(value.type).shape for value in operation.operands]
                shapes = [shape[place in repeats :] for shape, place in zip(shapes, operands, strict=True)]
                steps.append((operation, [repeats.get(place, place) for place in operands], shapes))
                results = list(range(count, count := count + len(operation.results)))
            if results is None:
                return None
            places.update(zip(operation.results, results, strict=True))
        return None

    outputs = inline(main, list(range(count)))
    if outputs is None or not repeats.keys().isdisjoint(outputs):
        return None
    prepared = [_prepare(*step, npu) for step in steps]

    def run(arguments: Sequence[Block]) -> list[Block]:
        blocks = list(arguments)
        for step in prepared:
            blocks += step(blocks)
        return [blocks[index] for index in outputs]

    return run


def _keeps_bytes(operation: Any) -> bool:
    if operation.name not in (
        "stablehlo.reshape",
        "stablehlo.slice",
        "stablehlo.convert",
        "stablehlo.broadcast_in_dim",
    ):
        return False
    before, after = operation.operands[0].type, operation.result.type
    axes = list(operation.attributes["broadcast_dimensions"]) if operation.name.endswith("broadcast_in_dim") else []
    same_elements = before.element_type == after.element_type and math.prod(before.shape) == math.prod(after.shape)
    return same_elements and axes == sorted(axes)


def _repeats_a_row(operation: Any) -> bool:
    if operation.name != "stablehlo.broadcast_in_dim":
        return False
    before, after = operation.operands[0].type.shape, operation.result.type.shape
    axes = list(operation.attributes["broadcast_dimensions"])
    return len(after) == 2 and (before, axes) in (([after[1]], [1]), ([1, after[1]], [0, 1]))


def _takes_repeats(operation: Any) -> bool:
    names = (operators.SCORE_V2, operators.SCORE_V3)
    return _is_operator(operation) and operation.attributes["mhlo.backend_config"]["name"].value in names


def _prepare(operation: Any, operands: list[int], operand_shapes: list[tuple[int, ...]], npu: int) -> Run:
    """A function from all the blocks so far to the operation's results."""
    if operation.name == "stablehlo.constant":
        # XLA reads the constant, once, since MLIR's bindings cannot do so for every dtype.
        value, value_type = operation.attributes["value"], operation.result.type
        source = f"func.func @main() -> {value_type} {{ %0 = stablehlo.constant {value}\n return %0 : {value_type} }}"
        constant = _on_host(ir.Module.parse(source), npu, [])([])
        return lambda blocks: constant
    attributes = {entry.name: _python_value(entry.attr) for entry in operation.attributes["mhlo.backend_config"]}
    call = runtime.extension().OperatorCall(attributes)
    sizes = [_type(result.type).bytes for result in operation.results]
    shapes = [*operand_shapes, *(_type(result.type).shape for result in operation.results)]

    def run(blocks: Sequence[Block]) -> list[Block]:
        results = [runtime.extension().Block.empty(npu, size) for size in sizes]
        call.run(npu, [*(blocks[index] for index in operands), *results], shapes)
        return results

    return run


def _python_value(attribute: Any) -> Any:
    return attribute.value if hasattr(attribute, "value") else list(attribute)
