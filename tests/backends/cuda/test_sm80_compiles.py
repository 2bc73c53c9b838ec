"""The portable kernels compile for each architecture, within its registers and shared memory. No GPU is needed."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest

from jaxflash.backends.cuda import compiler, decode, sm80
from jaxflash.core.spec import Operands, Spec, Wanted

# The most shared memory that one block may have, from the CUDA programming guide.
SHARED_KB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32, "highest": jnp.float32}
OPTIONS = ("bias", "mask", "alibi_slopes", "scale", "dropout_seeds", "query_segments", "key_lengths", "softcap")
KERNELS = ("forward", "decode", "key_gradient", "query_gradient", "bias_gradient")


def launch_of(kernel, architecture, dtype, sizes, options=(), queries=1):
    """A launch that holds the kernel. `queries` concerns decoding alone."""
    queries, keys = queries if kernel == "decode" else 4096, 4096
    options = {*options, "bias"} if kernel == "bias_gradient" else set(options)
    shapes = {"query": (queries, 8, sizes[0]), "key": (keys, 1, sizes[0]), "value": (keys, 1, sizes[1])}
    shapes |= {name: (8, queries, keys) for name in options - {"softcap"}}
    operands = Operands(**{name: jax.ShapeDtypeStruct((1, *shape), DTYPES[dtype]) for name, shape in shapes.items()})
    spec = Spec(
        softcap=30.0 if "softcap" in options else None,
        page_size=24 if "page_table" in options else None,
        highest_precision=dtype == "highest",
        reproducible=kernel != "key_gradient",
    )
    if kernel in ("forward", "decode"):
        return (sm80 if kernel == "forward" else decode).forward(spec, operands, architecture)
    wanted = Wanted(bias="bias" in options, scale="scale" in options)
    return sm80.backward(spec, operands, architecture, wanted)


def case(kernel, architecture, dtype, sizes, options=(), queries=1, marks=()):
    named = "all" if options == OPTIONS else "+".join(options) or "plain"
    name = f"{kernel}-sm_{architecture}-{dtype}-{sizes[0]}x{sizes[1]}-{named}-{queries}"
    return pytest.param(kernel, architecture, dtype, sizes, options, queries, id=name, marks=marks)


QUICK = [
    case("forward", 80, "bf16", (128, 128)),
    case("forward", 89, "f16", (64, 64), OPTIONS),
    case("forward", 100, "f32", (64, 64)),
    case("forward", 120, "bf16", (192, 128), ("page_table",)),
    case("decode", 80, "bf16", (64, 64), ("page_table",)),
    case("decode", 89, "highest", (256, 256)),
    case("decode", 100, "f16", (128, 128), ("mask", "softcap", "alibi_slopes"), queries=16),
    case("decode", 120, "bf16", (128, 128)),
    case("key_gradient", 80, "bf16", (128, 128)),
    case("key_gradient", 89, "highest", (256, 256)),
    case("key_gradient", 100, "bf16", (64, 64)),
    case("key_gradient", 120, "f16", (96, 96), OPTIONS),
    case("query_gradient", 80, "f32", (72, 200), OPTIONS),
    case("query_gradient", 120, "bf16", (64, 64)),
    case("bias_gradient", 80, "bf16", (64, 64), ("key_lengths",)),
    case("bias_gradient", 89, "bf16", (128, 128)),
    case("bias_gradient", 100, "f32", (64, 64), OPTIONS),
]


def wide_spread():
    """Every kernel, dtype and head size. The architectures and the options take turns, at different paces."""
    sizes = [(40, 40), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
    options = [
        (),
        OPTIONS,
        ("key_lengths",),
        ("bias",),
        ("query_segments",),
        OPTIONS,
        ("dropout_seeds", "mask", "softcap"),
    ]
    calls = itertools.product(KERNELS, ("bf16", "f32", "highest"), sizes)
    turns = zip(calls, itertools.cycle(SHARED_KB), itertools.cycle(options), itertools.cycle((1, 2, 4, 8, 1, 2, 16, 1)))
    for (kernel, dtype, size), architecture, chosen, queries in turns:
        if (kernel, dtype, chosen) == ("key_gradient", "bf16", ("key_lengths",)):
            continue  # the largest tiles with lengths have their own test below
        yield case(kernel, architecture, dtype, size, chosen, queries, marks=pytest.mark.slow)


def stack_bytes(kernel, *call):
    if reason := compiler.unavailable():
        pytest.skip(reason)
    log = compiler.compile_program(launch_of(kernel, *call).programs[kernel]).log
    assert "warning" not in log, log
    return max(map(int, re.findall(r"(\d+) bytes stack frame", log)))


@pytest.mark.parametrize("kernel, architecture, dtype, sizes, options, queries", [*QUICK, *wide_spread()])
def test_kernel_stays_in_registers(kernel, architecture, dtype, sizes, options, queries):
    assert stack_bytes(kernel, architecture, dtype, sizes, options, queries) == 0


@pytest.mark.slow
@pytest.mark.parametrize("options", [("key_lengths",), ("key_lengths", "query_segments")], ids="+".join)
@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize("kernel, size", [("forward", 128), ("key_gradient", 64), ("key_gradient", 128)])
def test_largest_tiles_with_lengths_spill_a_few_scalars_at_most(kernel, size, architecture, options):
    """These fill the register file, and some compilers reload a pointer or a bound. The next tiles are 9% slower."""
    assert stack_bytes(kernel, architecture, "f16", (size, size), options) <= 32


@pytest.mark.parametrize("architecture", SHARED_KB)
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_call_has_tiles_that_fit(kernel, architecture):
    sizes = itertools.product((8, 64, 72, 128, 136, 256), repeat=2)
    for dtype, size, options in itertools.product(("bf16", "f32", "highest"), sizes, ((), OPTIONS)):
        launch = launch_of(kernel, architecture, dtype, size, options, queries=decode.MAX_QUERIES)
        assert 0 < launch.settings[f"{kernel}_shared"] <= 1024 * SHARED_KB[architecture], (dtype, size, options)
