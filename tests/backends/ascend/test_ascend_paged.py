"""A paged cache is read in place within the operator's limits, and gathered beyond them."""

import numpy as np
import pytest
from contract.calls import FP16, FP32, paged
from contract.checking import Expected, check
from contract.running import run

from jaxflash.backends.ascend.operators import FUSED_INFER, PROMPT, SCORE_V2, VARLEN_V4

pytestmark = pytest.mark.usefixtures("ascend_stand_in", "on_the_host")

# fmt: off
CALLS = {
    "decoding": (paged(1, [40, 0, 17], 16, d=16, sinks=True, return_residual=True), FUSED_INFER),
    "prefill": (paged(5, [140, 3, 9], 128, d=16, query_seq_lengths=[5, 5, 2], dtype=FP16), FUSED_INFER),
    "pages of several blocks": (paged(1, [700, 130], 640, spare_entries=0, d=16), FUSED_INFER),
    "heads of 512": (paged(1, [20], 16, d=512), FUSED_INFER),
    "prefill from small pages": (paged(2, [40, 17], 16, d=16), PROMPT),
    "Falcon's heads": (paged(1, [20], 16, d=16, heads=(71, 1)), VARLEN_V4),
    "ALiBi": (paged(1, [40, 17], 16, d=16, alibi_slopes=True), SCORE_V2),
}
# fmt: on


@pytest.mark.parametrize("name", CALLS)
def test_operator(ascend_stand_in, name):
    call, operator = CALLS[name]
    check(call, "ascend")
    assert ascend_stand_in.ran()[0] == operator


@pytest.mark.parametrize(
    ("queries", "page_size", "options", "operator"),
    [(1, 16, {}, FUSED_INFER), (3, 128, {}, FUSED_INFER), (3, 16, {"dtype": FP32}, VARLEN_V4)],
)
def test_pages_behind_the_window_are_not_read(ascend_stand_in, queries, page_size, options, operator):
    call = paged(queries, [300, 20], page_size, d=16, local_window_size=(35, 0), **options)
    expected = Expected(call)
    freed = call.arguments["page_table"][0, : (300 - queries - 35) // page_size]
    call.arguments["key_pages"][freed] = call.arguments["value_pages"][freed] = np.nan
    expected.judge(run(call, "ascend"), "ascend")
    assert ascend_stand_in.ran()[0] == operator


def test_entries_may_share_more_pages_than_the_pool_has(ascend_stand_in):
    call = paged(1, [32, 32, 32], 16, spare_entries=0, d=16, local_window_size=(20, 0))
    for name in ("key_pages", "value_pages"):
        call.arguments[name] = call.arguments[name][:3]
    call.arguments["page_table"] = np.array([[0, 1], [0, 2], [2, 1]], np.int32)
    with ascend_stand_in.counting() as counted:
        check(call, "ascend")
    assert counted[FUSED_INFER] == 3
