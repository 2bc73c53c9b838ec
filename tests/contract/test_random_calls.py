"""The property test: seeded random shapes, dtypes and option sets match the oracle. `--random-cases` draws more."""

import random

import numpy as np
import pytest

from contract.calls import BF16, FP16, FP32, bias, dense, mask, paged, segments, varlen
from contract.checking import check


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("random_cases")))


def _tokens(rng):
    return rng.choice([rng.randint(1, 20), rng.randint(21, 420), 64 * rng.randint(1, 6) + rng.randint(-1, 1)])


def _axes(rng):
    return "".join(rng.choice([letter, letter, "1"]) for letter in "bnts")[rng.choice([0, 0, 1, 2]) :]


def _some(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.35}


def _draw(rng):
    """A builder from `contract.calls`, and its arguments."""
    kv_heads, head_size = rng.randint(1, 2), rng.choice([64, 128, rng.randint(1, 256)])
    arguments = {
        "heads": (kv_heads * rng.choice([1, 2, 3, 7]), kv_heads),
        "d": head_size,
        "dv": rng.choice([head_size, head_size, rng.randint(1, 256)]),
        "dtype": rng.choice([BF16, BF16, FP16, FP32]),
        "is_causal": rng.random() < 0.5,
    }
    window = rng.choice([None, _tokens(rng)]), rng.choice([None, 0, _tokens(rng)])
    arguments |= _some(rng, local_window_size=window, sinks=True, softcap=rng.uniform(1, 30), alibi_slopes=True)
    arguments |= _some(rng, return_residual=True, scale=np.array(rng.uniform(-1, 1) / head_size**0.5, np.float32))
    builder, batch = rng.choice([dense, dense, dense, dense, varlen, paged]), rng.randint(1, 3)
    if builder is paged:
        lengths = [_tokens(rng) for _ in range(batch)]
        return paged, arguments | {"t": _tokens(rng), "lengths": lengths, "page_size": rng.randint(1, 130)}

    arguments |= _some(rng, align="bottom_right", dropout_rate=rng.uniform(0.05, 0.6), reproducible=True)
    queries, keys = _tokens(rng), _tokens(rng)

    def up_to(limit):
        return [rng.randint(0, limit) for _ in range(batch)]

    if builder is varlen:
        starts = {"query_starts": [0, *sorted(up_to(queries)), queries], "key_starts": [0, *sorted(up_to(keys)), keys]}
        return varlen, arguments | starts | {"tail": rng.randint(0, 9)}
    return dense, arguments | {"t": queries, "s": keys, "batch": (batch,)} | _some(
        rng,
        query_seq_lengths=up_to(queries),
        key_value_seq_lengths=up_to(keys),
        query_offset=[offset - 50 for offset in up_to(100)],
        segment_ids=segments(rng.randint(1, 4), shuffled=rng.random() < 0.3, padded=True, pair=True),
        bias=bias(_axes(rng), rng.choice([BF16, FP32]), hidden=rng.choice([0, 0.2])),
        mask=mask(_axes(rng), block=rng.choice([1, 70])),
    )


def test_random_call(implementation, seed):
    builder, arguments = _draw(random.Random(seed))
    call = builder(**arguments, seed=seed)
    try:
        check(call, implementation)
    except pytest.fail.Exception as failure:
        shown = {name: getattr(call.arguments.get(name), "shape", None) or value for name, value in arguments.items()}
        pytest.fail(f"{failure} | {builder.__name__} {shown}", pytrace=False)
