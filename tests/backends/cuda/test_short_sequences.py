"""The kernels for sequences of one tile: they compile without spills, and on a GPU agree with the oracle."""

import random
import re

import jax
import jax.numpy as jnp
import pytest
from contract.calls import BF16, FP16, FP32, bias, mask, segments
from contract.cases import CAUSAL, WITH_LSE, attention, lengths, traced
from contract.checking import check

from jaxflash.backends.cuda import compiler, short
from jaxflash.core.spec import Operands, Spec, Wanted

# fmt: off
CASES = {
    "swin": attention(49, heads=(3, 3), batch=(200,), d=32, bias=bias("1nts", BF16)),
    "swin_shifted": attention(64, heads=(2, 2), batch=(5, 4), d=32, bias=bias("nts", FP32), mask=mask("b1ts", 0.7)),
    "bias_by_key": attention(20, 31, heads=(2, 2), batch=(7,), d=24, bias=bias("b11s", FP16), dtype=FP16),
    "bias_by_entry": attention(16, heads=(2, 2), d=128, bias=bias("bnts", BF16, hidden=0.2), sinks=True),
    "grouped": attention(60, 64, heads=(8, 2), d=128, **CAUSAL, **WITH_LSE, sinks=True),
    "lengths": attention(64, 50, batch=(3,), d=72, dv=40, **lengths([64, 17, 0], [33, 50, 9])),
    "packed_softcap": attention(64, segment_ids=segments(3, padded=True), softcap=4.0),
    "dropout_alibi": attention(33, dropout_rate=0.2, alibi_slopes=True, local_window_size=(9, 3)),
    "traced_scale": attention(30, 64, scale=traced(-0.2), sinks=True),
    "float32": attention(64, heads=(2, 2), batch=(9,), dtype=FP32, bias=bias("1nts", FP32)),
    "float32_highest": attention(40, d=32, dtype=FP32, precision="highest", **CAUSAL),
    "runs_of_heads": attention(40, heads=(6, 2), batch=(801,), d=16, mask=mask("b1ts", 0.7), sinks=True),
    "runs_with_bias": attention(35, heads=(3, 3), batch=(3, 467), d=16, bias=bias("nts", BF16), mask=mask("b11s", 0.7)),
    "runs_in_float32": attention(33, heads=(2, 2), batch=(1301,), d=8, dtype=FP32, bias=bias("1nts", FP32)),
    "three_warps": attention(41, 47, heads=(4, 2), d=128, dv=96, mask=mask("bnts", 0.7), dropout_rate=0.1, **CAUSAL),
    "mask_by_query": attention(48, heads=(2, 2), d=64, mask=mask("b1t1", 0.7), bias=bias("1nt1", BF16)),
    "clip_text": attention(77, heads=(4, 4), batch=(5,), **CAUSAL, **lengths([77, 9, 40, 0, 65], [77, 9, 40, 0, 65])),
    "six_warps": attention(90, heads=(2, 2), batch=(150,), d=16, bias=bias("1nts", BF16), mask=mask("b1ts", 0.7)),
    "eight_warps_dropout": attention(100, 128, heads=(4, 2), d=32, dropout_rate=0.2, mask=mask("b11s", 0.7)),
    "only_values": attention(17, wanted=("value",)),
    "reproducible_bias": attention(64, heads=(2, 2), batch=(300,), d=32, bias=bias("1nts", BF16), reproducible=True),
    "shared_bias_of_many_tiles": attention(136, 200, heads=(2, 1), batch=(40,), d=32, bias=bias("1nts", BF16)),
}
# fmt: on
SAMPLED = ("swin", "lengths", "three_warps", "mask_by_query")


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.memcheck) if name in SAMPLED else name for name in CASES]
)
def test_short_sequences(implementation, name):
    check(CASES[name](), implementation)


def drawn(seed):
    """Every count of warps, with heads of any two sizes."""
    rng = random.Random(seed)
    keys = rng.randint(1, 16) + 16 * (seed % 8)
    dtype = rng.choice((BF16, FP16, FP32) if keys <= 64 else (BF16, FP16))
    sizes = (64, 192) if keys <= 64 else rng.choice(((64, 64), (32, 96))) if keys <= 96 else (32, 32)
    narrow, wide = (rng.randint(1, most // (2 if dtype == FP32 else 1)) for most in sizes)
    d, dv = rng.choice(((narrow, wide), (wide, narrow)))
    options = {
        "bias": bias(rng.choice(("1nts", "b1ts", "11ts", "bn1s")), rng.choice((dtype, FP32))),
        "mask": mask(rng.choice(("b1ts", "bnts", "b11s", "1nt1")), 0.8),
        "is_causal": True,
        "sinks": True,
        "softcap": 5.0,
        "key_value_seq_lengths": [keys, keys // 2, 0],
    }
    chosen = dict(rng.sample(sorted(options.items()), rng.randint(0, 4)))
    heads = rng.choice(((2, 2), (3, 3), (6, 2)))
    return attention(rng.randint(keys // 2 + 1, keys), keys, heads, d=d, dv=dv, batch=(3,), dtype=dtype, **chosen)


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize("seed", range(48))
def test_random_short_sequences(implementation, seed):
    check(drawn(seed)(), implementation)


@pytest.mark.parametrize(
    "architecture, dtype, tokens, size, group, options",
    [
        (90, jnp.bfloat16, 64, 32, 1, "bias"),
        *(
            pytest.param(*call, marks=pytest.mark.slow)
            for call in [
                (80, jnp.bfloat16, 64, 64, 1, "bias mask"),
                (90, jnp.float16, 64, 128, 4, ""),
                (89, jnp.float32, 49, 32, 1, "bias"),
                (120, jnp.bfloat16, 16, 64, 2, "mask scale dropout_seeds query_segments"),
                (90, jnp.bfloat16, 64, 128, 1, "bias"),
                (90, jnp.bfloat16, 40, 64, 1, "bias mask"),
                (80, jnp.float32, 48, 64, 2, "mask"),
                (90, jnp.bfloat16, 77, 64, 1, ""),
                (89, jnp.bfloat16, 128, 32, 1, "mask"),
            ]
        ),
    ],
)
def test_short_kernels_stay_in_registers(architecture, dtype, tokens, size, group, options):
    if reason := compiler.unavailable():
        pytest.skip(reason)
    shapes = {"query": (tokens, group, size), "key": (tokens, 1, size), "value": (tokens, 1, size)}
    shapes |= dict.fromkeys(options.split(), (group, tokens, tokens))
    operands = Operands(**{name: jax.ShapeDtypeStruct((1, *shape), dtype) for name, shape in shapes.items()})
    wanted = Wanted(bias="bias" in shapes)
    assert short.serves_backward(Spec(), operands, wanted)
    assert short.serves_forward(Spec(), operands)
    for launch in short.forward(Spec(), operands, architecture), short.backward(Spec(), operands, architecture, wanted):
        assert launch.settings["shared"] <= 99 * 1024
        log = compiler.compile_program(launch.programs["short"]).log
        assert not re.findall(r"[1-9]\d* bytes stack frame|warning.*", log)
