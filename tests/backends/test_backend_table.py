"""The table of options in docs/backends.md says what the backends accept."""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from contract import steps, support
from contract.calls import BF16, FP16, FP32, Call, bias, dense, mask, paged, segments, varlen
from contract.running import program, traced_inputs
from contract.steps import E4M3, E5M2, INT8

from jaxflash import masks
from jaxflash.backends import dispatch, pallas, reference

PAGE = Path(__file__).parents[2] / "docs" / "backends.md"
PLATFORMS = {"cuda": "cuda", "cuda_sm80": "cuda", "pallas": "rocm"}

call = functools.partial(dense, 32)


def with_function(**function):
    one = call()
    one.arguments.update(function)
    return one


def ragged(**options):
    return steps.step([(1, 20), (3, 5)], **options).call


def pooled(**options):
    """`paged_attention` on a step's pools."""
    arguments = steps.step([(1, 20), (1, 5)], spare_tokens=0, **options).call.arguments
    del arguments["cu_seqlens_q"]
    return Call("paged_attention", arguments | {"query": arguments["query"][:, None]}, (), None, None)


def eight_bit(dtype, *names):
    one = call(wanted=())
    one.arguments.update({name: one.arguments[name].astype(dtype) for name in names})
    return one


ROWS = {
    "bfloat16, float16, float32": [call(dtype=dtype) for dtype in (BF16, FP16, FP32)],
    "float64": [call(dtype=np.float64)],
    "Head sizes 1 to 256": [call(d=size) for size in (1, 100, 256)],
    "Head sizes 257 to 512": [call(d=257), call(dv=512)],
    "Head sizes above 512": [call(d=513), call(dv=513)],
    "A different head size for values": [call(d=192, dv=128), call(d=64, dv=128)],
    "Grouped heads": [call(heads=(14, 2))],
    "`is_causal`, `local_window_size`": [call(is_causal=True), call(local_window_size=(7, 3))],
    "A traced window": [call(local_window_size=(np.array(7), None))],
    "`align`, `query_offset`": [call(48, is_causal=True, align="bottom_right", query_offset=[1, -2])],
    "Both `*_seq_lengths`": [call(query_seq_lengths=[3, 9], key_value_seq_lengths=[8, 1])],
    "`segment_ids`": [call(segment_ids=segments(3))],
    "`mask`": [call(mask=mask("b1ts"))],
    "`bias`": [call(bias=bias("1nts"), wanted=("query", "key", "value"))],
    "The gradient of `bias`": [call(bias=bias("1nts"))],
    "`sinks` and their gradient": [call(sinks=True)],
    "A traced `scale` and its gradient": [call(scale=np.array(0.1, FP32))],
    "`return_residual` and the gradient through L": [call(return_residual=True)],
    "`return_max_logit`": [call(return_max_logit=True)],
    "`softcap`": [call(softcap=30.0)],
    "`alibi_slopes`": [call(alibi_slopes=True)],
    "`dropout_rate`": [call(dropout_rate=0.1)],
    '`precision="highest"`': [call(dtype=FP32, precision="highest")],
    "`reproducible` gradients": [call(reproducible=True)],
    "`attention_varlen`": [varlen([0, 9, 32], is_causal=True)],
    "`paged_attention`": [paged(1, [20, 5], 16)],
    "`score_mod`": [with_function(score_mod=lambda score, batch, head, query, key: score * (query - key))],
    "`mask_mod`": [with_function(mask_mod=masks.chunks(8))],
    "`ragged_paged_attention`": [ragged()],
    "Other pool layouts, and `layer`": [pooled(layout="stacked"), pooled(layers=2)],
    "`draft_mask`, `query_positions`": [ragged(draft_width=4)],
    "`value_size`": [pooled(heads=(16, 1), d=576, value_size=512)],
    "8-bit keys and values": [eight_bit(dtype, "key", "value") for dtype in (E4M3, E5M2, INT8)],
    "`batch_invariant`": [call(batch_invariant=True, wanted=())],
}


def _table():
    section = PAGE.read_text().partition("## Options")[2].partition("\n## ")[0]
    heading, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if "|" in line
    )
    return {row[0]: dict(zip(heading[1:], row[1:], strict=True)) for row in rows}


@functools.cache
def _questions(row):
    """For each of a row's calls, what its passes ask of a backend while they are lowered."""
    questions = []

    def record(spec, operands, wanted=None):
        questions[-1].append((spec, operands, wanted))
        return dispatch.Choice("reference", reference, "it lowers every call")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "choose", record)
        for one in ROWS[row]:
            questions.append([])
            with jax.enable_x64(one.dtype == np.float64):
                jax.jit(program(one, None)).lower(traced_inputs(one))
            assert len(questions[-1]) == 1 + 2 * bool(one.wanted)  # the backward pass asks about both
    return questions


def _answer(backend, questions):
    try:
        for spec, operands, wanted in questions:
            spec = dataclasses.replace(spec, implementation=backend, platform=PLATFORMS.get(backend, "cpu"))
            dispatch.choose(spec, operands, wanted)
    except ValueError as refusal:
        return "no", str(refusal)
    return "yes", "it is accepted"


def test_every_row_and_backend_is_covered():
    assert list(_table()) == list(ROWS)
    assert set(_table()["float64"]) == set(dispatch.IMPLEMENTATIONS) == set(support.IMPLEMENTATIONS)


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA and Ascend backends are built on Linux only")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.xdist_group("backend table")
def test_table_is_true(architecture, ascend_stand_in, monkeypatch):
    monkeypatch.setenv("JAXFLASH_CUDA_ARCH", architecture)
    monkeypatch.setattr(pallas, "has_triton", lambda: True)  # the table is for a JAX that has it
    wrong = []
    for row, cells in _table().items():
        for backend, cell in cells.items():
            answers = [_answer(backend, questions) for questions in _questions(row)]
            wrong += [f"{row} on {backend} says {cell}, but {why}" for answer, why in answers if answer != cell]
    assert not wrong, "\n".join(wrong)
