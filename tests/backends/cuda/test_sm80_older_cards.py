"""Every row of the portable kernels' tile table, and the branches for cards before Hopper, run on this GPU."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import jax
import pytest
from backends.cuda.older_cards import OLDER_CARDS_KB, card_with
from contract.calls import BF16, FP32, bias, dense
from contract.checking import check

from jaxflash.backends.cuda import compiler, decode, device, sm80, sm80_tiles
from jaxflash.core.spec import Operands, Spec, Wanted

ALL_ROWS = {(kernel, index) for kernel, rows in sm80_tiles.TILES.items() for index in range(len(rows))}
HOPPER_KB = 228
HEADS, KEYS, TRAINED = (8, 1), 333, 201


class Case(NamedTuple):
    shared_kb: int
    precision: str  # "half", "default" or "highest"
    size: int
    has_bias: bool
    queries: int  # a few are decoded, and TRAINED are differentiated
    reproducible: bool

    @property
    def dtype(self):
        return BF16 if self.precision == "half" else FP32

    def call(self):
        options = {"is_causal": True, "align": "bottom_right", "reproducible": self.reproducible}
        options |= {"bias": bias("1nts")} if self.has_bias else {}
        options |= {"precision": "highest"} if self.precision == "highest" else {}
        wanted = None if self.queries == TRAINED else ()
        return dense(self.queries, KEYS, HEADS, self.size, batch=(1,), dtype=self.dtype, wanted=wanted, **options)

    def launches(self):
        query, key = (
            jax.ShapeDtypeStruct((1, tokens, heads, self.size), self.dtype)
            for tokens, heads in zip((self.queries, KEYS), HEADS, strict=True)
        )
        scores = jax.ShapeDtypeStruct((1, HEADS[0], self.queries, KEYS), FP32)
        operands = Operands(query, key, key, scores if self.has_bias else None)
        spec = Spec(highest_precision=self.precision == "highest", reproducible=self.reproducible)
        if decode.serves(spec, operands):
            return [decode.forward(spec, operands, device.HOPPER)]
        if self.queries != TRAINED:
            return [sm80.forward(spec, operands, device.HOPPER)]
        wanted = Wanted(bias=self.has_bias)
        return [sm80.forward(spec, operands, device.HOPPER), sm80.backward(spec, operands, device.HOPPER, wanted)]

    def rows(self):
        with card_with(self.shared_kb) as reached:
            self.launches()
        return reached

    def __str__(self):
        return "-".join(map(str, self))


@functools.cache
def cover():
    """A few cases that between them reach every row that any does, on the oldest card that gets it."""
    sizes = sorted({96, 192, *(row.width for rows in sm80_tiles.TILES.values() for row in rows)})
    passes = [(TRAINED, False), (TRAINED, True), *((queries, False) for queries in (1, 4, 8, 16, 70))]
    chosen, missing = {}, set(ALL_ROWS)
    for shared_kb in (*OLDER_CARDS_KB, HOPPER_KB):
        reach = {}
        for *options, one_pass in itertools.product(("half", "default", "highest"), sizes, (False, True), passes):
            case = Case(shared_kb, *options, *one_pass)
            with contextlib.suppress(ValueError):  # no tiles fit
                reach[case] = case.rows()
        while reach[best := max(reach, key=lambda case: len(reach[case] & missing))] & missing:
            chosen[best] = reach[best]
            missing -= reach[best]
    return chosen


def test_the_cases_reach_every_row():
    assert set().union(*cover().values()) == ALL_ROWS


def test_older_cards_get_other_instructions():
    if reason := compiler.unavailable():
        pytest.skip(reason)
    case = Case(164, "half", 32, False, TRAINED, False)
    with card_with(164):
        older = case.launches()[1].programs["key_gradient"]
    usual = case.launches()[1].programs["key_gradient"]
    assert older.constants == usual.constants
    assert compiler.compile_program(older).cubin != compiler.compile_program(usual).cubin


@pytest.mark.parametrize("implementation", ["cuda_sm80"], indirect=True)
@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.memcheck] * (index % 3 == 0)) for index, case in enumerate(cover())],
    ids=str,
)
def test_matches_the_oracle(implementation, case):
    if case.shared_kb > sm80_tiles._SHARED_KB.get(device.architecture(), min(OLDER_CARDS_KB)):
        pytest.skip("this GPU has less shared memory")
    with card_with(case.shared_kb) as reached:
        check(case.call(), implementation)
    assert reached == cover()[case]
