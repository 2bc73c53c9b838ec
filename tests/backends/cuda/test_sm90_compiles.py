"""The Hopper kernels compile with no spill, no stack frame and no serialised product. No GPU is needed."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
from contract import running
from contract.cases import CASES

from jaxflash.backends.cuda import compiler, sm90
from jaxflash.backends.cuda.sm90 import fp8
from jaxflash.core.spec import Operands, Spec, Wanted

EVERYTHING = "float_bias mask alibi_slopes scale dropout_seeds query_segments key_lengths softcap"


def launches(sizes, options="", group=8, tokens=4096, dtype=jnp.bfloat16, batch=16, **spec):
    options = set(options.split())
    shapes = {"query": (tokens, group, sizes[0]), "key": (tokens, 1, sizes[0]), "value": (tokens, 1, sizes[1])}
    shapes |= {name: (group, tokens, tokens) for name in options - {"softcap", "float_bias", "key_mask"}}
    if "key_mask" in options:
        shapes["mask"] = (1, 1, tokens)
    operands = Operands(**{name: jax.ShapeDtypeStruct((batch, *shape), dtype) for name, shape in shapes.items()})
    if "float_bias" in options:
        operands = operands._replace(bias=jax.ShapeDtypeStruct((1, 1, tokens, tokens), jnp.float32))
    spec = Spec(**{"right": 0, "softcap": 30.0 if "softcap" in options else None} | spec)
    wanted = Wanted(bias=operands.bias is not None, scale="scale" in options)
    return sm90.forward(spec, operands, 90), sm90.backward(spec, operands, 90, wanted)


def case(sizes, options="", marks=(), **others):
    name = "-".join(["{}x{}".format(*sizes), "all" if options == EVERYTHING else options or "plain"])
    name += "".join(f"-{key}={getattr(value, '__name__', value)}" for key, value in others.items())
    return pytest.param(sizes, options, others, id=name.replace(" ", "+"), marks=marks)


QUICK = [
    case((64, 64)),
    case((64, 64), left=127),
    case((128, 128), dtype=jnp.float16),
    case((128, 128), "query_segments"),
    case((256, 256)),
    case((72, 200)),
    case((64, 64), "bias"),
    case((96, 96), EVERYTHING),
]


def wide_spread():
    slow = pytest.mark.slow
    for sizes, options in itertools.product(
        [(64, 64), (128, 128), (256, 256)], ["query_segments key_lengths", EVERYTHING]
    ):
        yield case(sizes, options, slow)
    for sizes, options in zip(
        itertools.cycle([(64, 64), (128, 128), (192, 128)]),
        [
            "mask",
            "softcap",
            "dropout_seeds",
            "float_bias",
            "bias",
            "alibi_slopes",
            "dropout_seeds bias",
            "scale",
            "softcap",
            "dropout_seeds query_segments",
            "mask",
        ],
    ):
        yield case(sizes, options, slow)
    for sizes in [(8, 8), (40, 72), (192, 128), (192, 192), (8, 256), (64, 136), (256, 8), (136, 64)]:
        yield case(sizes, marks=slow)
    for size, group, left in [(64, 1, 127), (64, 4, 127), (64, 7, 63), (64, 8, 255), (128, 4, 127), (128, 1, 511)]:
        yield case((size, size), marks=slow, group=group, left=left)
    yield case((64, 64), "query_segments key_lengths", slow, left=127)
    yield case((128, 128), marks=slow, scale=-0.1)
    yield case((128, 128), "softcap key_lengths", slow)
    yield case((80, 80), marks=slow)
    yield case((160, 96), "key_lengths", slow)
    yield case((192, 128), marks=slow, reproducible=True)
    yield case((32, 32), "bias key_mask", slow, group=1, tokens=384, batch=256)
    yield case((64, 64), "bias", slow, group=1, tokens=576, batch=256)
    for size in (64, 128):
        for options in ("", "bias", "softcap", "dropout_seeds", "alibi_slopes key_lengths"):
            yield case((size, size), options, slow, tokens=512, batch=1)
        yield case((size, size), marks=slow, tokens=512, group=64)
        yield case((size, size), marks=slow, reproducible=True)


@pytest.mark.parametrize("sizes, options, others", [*QUICK, *wide_spread()])
def test_kernels_stay_in_registers_and_keep_their_products_asynchronous(sizes, options, others):
    assert_no_faults(launches(sizes, options, **others))


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("options", ["key_mask", "bias key_mask"])
def test_the_forward_kernel_of_a_small_call_with_padding_does_too(size, options):
    """Its dK and dV kernel may spill one register."""
    assert_no_faults(launches((size, size), options, tokens=512, batch=1)[:1])


@pytest.mark.slow
@pytest.mark.parametrize("size, per", [(64, "head"), (96, "head"), (128, "head"), (128, "row"), (256, "head")])
def test_fp8_kernels_do_too(size, per):
    stored = jax.ShapeDtypeStruct((1, 4096, 1, size), jnp.float8_e4m3fn)
    scales = {f"{side}_{per}_scales": jax.ShapeDtypeStruct((1, 1), jnp.float32) for side in ("key", "value")}
    assert_no_faults([fp8.forward(Spec(right=0), Operands(stored, stored, stored, **scales), 90)])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_call_of_the_shared_suite_compiles(name, monkeypatch):
    if reason := compiler.unavailable():
        pytest.skip(reason)
    monkeypatch.setenv("JAXFLASH_CUDA_ARCH", "sm_90")
    call = CASES[name]()
    traced = jax.jit(running.program(call, "cuda")).trace(running.traced_inputs(call))
    has_pairs = call.arguments["query"].size and call.arguments.get("key", call.arguments["query"]).size
    assert ("_cubin" in traced.lower(lowering_platforms=("cuda",)).as_text()) == bool(has_pairs)


def assert_no_faults(launches):
    if reason := compiler.unavailable():
        pytest.skip(reason)
    faults = {}
    for launch in launches:
        for role, program in launch.programs.items():
            log = compiler.compile_program(program).log
            assert "bytes stack frame" in log
            if found := re.findall(r"[1-9]\d* bytes (?:stack frame|spill \w+)|C75\d\d|warning.*", log):
                faults[role] = found
    assert not faults


def test_every_call_has_two_stages_in_shared_memory():
    sizes = itertools.product((8, 64, 72, 128, 136, 256), repeat=2)
    shapes = [{}, {"batch": 1}, {"tokens": 512}, {"tokens": 512, "batch": 1}]
    shapes += [{"left": 127}, {"left": 200, "group": 1}, {"left": 500, "group": 7}]
    for size, options, shape in itertools.product(sizes, ("", "bias", "bias mask", EVERYTHING), shapes):
        for launch in launches(size, options, **shape):
            for role in launch.programs.keys() & {"forward", "queries", "keys"}:
                stages = dict(launch.programs[role].constants)["kQueryStages" if role == "keys" else "kKeyStages"]
                assert stages >= 2, (size, options, shape, role)


@pytest.mark.parametrize(
    "size, call, consumers",
    [
        (64, dict(tokens=512, group=12), 2),
        (64, dict(tokens=512, group=12, options="key_mask"), 2),
        (64, dict(tokens=2048, group=12, right=None), 3),
        (64, dict(tokens=1024, group=32, right=None), 4),
        (128, dict(tokens=1024, group=32, right=None), 2),
        (128, dict(tokens=2048, group=12, right=None), 3),
        (128, dict(tokens=8192, group=32), 3),
    ],
    ids=str,
)
def test_a_call_of_few_rounds_gets_the_tiles_that_end_soonest(size, call, consumers):
    forward, _ = launches((size, size), batch=1, **call)
    assert forward.settings["forward_consumers"] == consumers


@pytest.mark.parametrize(
    "shape, dtype, is_padded",
    [
        ((1, 4, 197, 197), jnp.bfloat16, True),
        ((8, 1, 197, 197), jnp.float16, True),
        ((8, 4, 197, 197), jnp.bfloat16, False),
        ((1, 4, 197, 197), jnp.float32, False),
        ((1, 4, 1, 197), jnp.bfloat16, False),
        ((1, 4, 197, 1), jnp.bfloat16, False),
    ],
    ids=str,
)
def test_a_bias_is_copied_only_if_it_is_shared_and_can_then_be_staged(shape, dtype, is_padded):
    query = jax.ShapeDtypeStruct((8, 197, 4, 64), jnp.bfloat16)
    operands = Operands(query, query, query, jax.ShapeDtypeStruct(shape, dtype))
    assert sm90.wants_padded_bias(Spec(), operands) == is_padded
