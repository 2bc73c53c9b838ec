"""The backward pass for narrow windows: which calls it serves, and how it cuts them into runs."""

from typing import NamedTuple

from jaxflash.backends.cuda import headers
from jaxflash.backends.cuda.common import Sizes, ceil_div, round_up
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.sm90 import order, program
from jaxflash.backends.cuda.sm90.makespan import FREE_BY_CUT, MULTIPROCESSORS
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import Operands, Spec, Wanted

_ROWS = headers.constant("kBandRows")
_LEAST_ROWS = 80  # below this the general kernels waste less
_CHUNKS = {32: 32, 48: 48, 64: 32, 96: 48, 128: 32, 144: 48, 160: 32}  # by key tile; registers hold no wider one
_RUN_COST = 3  # what starting and finishing a run costs, in steps
_MOST_RECUT = 4  # times the usual runs, beside a collective. Each needs scratch, on a free card too


class Geometry(NamedTuple):
    step_tokens: int
    lead: int  # keys before a step's first token
    keys: int


def geometry(spec: Spec, operands: Operands, wanted: Wanted) -> Geometry | None:
    """None if the kernel does not serve this call."""
    traits, sizes = Traits.of(spec, operands), Sizes.of(spec, operands)
    is_self_attention = sizes.queries == sizes.keys and spec.offset == 0 and operands.offsets is None
    if not (
        is_self_attention and not traits.options and traits.size == 64 and wanted.query and wanted.key and wanted.value
    ):
        return None
    if spec.left is None or spec.right is None or min(spec.left, spec.right) < 0:
        return None
    for tokens in (32, 16, 8):
        lead = round_up(spec.left, tokens)
        keys = next((keys for keys in _CHUNKS if keys >= lead + tokens + spec.right and keys > tokens), None)
        if keys is not None and _LEAST_ROWS <= tokens * sizes.group <= _ROWS:
            return Geometry(tokens, lead, keys)
    return None


def add_backward(launch: Launch, spec: Spec, operands: Operands, shape: Geometry) -> None:
    sizes = Sizes.of(spec, operands)
    launch.programs["band"] = program.of(
        "band_backward",
        launch.architecture,
        spec,
        operands,
        (shape.keys, _CHUNKS[shape.keys]),
        kConsumers=2,
        kProducerRegisters=24,
        kGroup=sizes.group,
        kStepTokens=shape.step_tokens,
        kLead=shape.lead,
        kBandKeys=shape.keys,
        kChunkKeys=_CHUNKS[shape.keys],
    )

    # A run is at least a key tile long, so that no key is in two seams.
    steps, units = ceil_div(sizes.queries, shape.step_tokens), order.local_units(spec, sizes)
    most = min(max(1, steps // ceil_div(shape.keys, shape.step_tokens)), MULTIPROCESSORS)

    def best_runs(free: int, most: int) -> int:
        return min(range(1, most + 1), key=lambda n: ceil_div(units * n, free) * (ceil_div(steps, n) + _RUN_COST))

    # The order of the sums follows the runs.
    usual = best_runs(MULTIPROCESSORS, most)
    runs = [usual if spec.reproducible else best_runs(free, min(most, _MOST_RECUT * usual)) for free in FREE_BY_CUT]
    launch.settings |= {"band_step_tokens": shape.step_tokens, "band_keys": shape.keys}
    launch.settings |= {f"band_runs_{cut}": count for cut, count in enumerate(runs)}
    if len(set(runs)) > 1:
        launch.scratch["band_counters"] = order.COUNTER_BYTES
    launch.scratch["seams"] = max(runs) * (4 * (shape.keys - shape.step_tokens) * 64 + _ROWS) * 4  # as RunSums
