"""The constants, programs and scratch that every kernel family shares. The other end is common.cc."""

from typing import NamedTuple

import numpy as np

from jaxflash.backends.cuda import functions, headers
from jaxflash.backends.cuda.compiler import Constant, Program
from jaxflash.backends.cuda.launch import Launch
from jaxflash.core import paging
from jaxflash.core.spec import Operands, Spec, Wanted

MAX_BATCH_AXES = headers.constant("kMaxBatchAxes")
_SEGMENT_CELL = headers.constant("kSegmentCell")
_MASK_CELL = headers.constant("kMaskCell")
_STATS_PADDING = headers.constant("kStatsPadding")
_SPAN_BYTES = headers.constant("kSpanBytes")

MAX_SUM_COLUMNS = 256  # that a thread has registers for

_PER_SCORE_OPTIONS = ("kHasBias", "kHasAlibi", "kHasSoftcap", "kHasMask", "kHasDropout", "kHasDrafts")
_TYPE_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "float"} | {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "int8": "i8",
}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Sizes(NamedTuple):
    """The sizes of a call. Partitioning may later divide `batch` and `kv_heads`."""

    batch: int
    queries: int
    keys: int
    kv_heads: int
    group: int
    head_size: int
    value_size: int

    @classmethod
    def of(cls, spec: Spec, operands: Operands) -> "Sizes":
        *batch, queries, heads, head_size = operands.query.shape
        keys, (kv_heads, value_size) = paging.capacity(spec, operands), operands.value.shape[-2:]
        return cls(int(np.prod(batch)), queries, keys, kv_heads, heads // kv_heads, head_size, value_size)

    @property
    def padded_queries(self) -> int:
        return round_up(self.queries, _STATS_PADDING)


def slices(operands: Operands) -> int:
    """In how many slices of columns a call makes its sums: see kernels/common/slices.cuh."""
    return 1 if max(operands.query.shape[-1], operands.value.shape[-1]) <= MAX_SUM_COLUMNS else 2


def has_values_in_keys(spec: Spec, operands: Operands) -> bool:
    """Whether one tile in shared memory serves as keys and as values. Narrow values are fetched again, from L2."""
    return spec.latent and slices(operands) > 1


def slice_widths(operands: Operands) -> tuple[int, int]:
    """The columns in a slice of a query or key, and in one of a value."""

    def width(size: int) -> int:
        second_start = ceil_div(size, 64) // 2 * 64 if slices(operands) > 1 and size > 128 else 0
        return round_up(max(second_start, size - second_start), 16)

    return width(operands.query.shape[-1]), width(operands.value.shape[-1])


def _has_plain_scale(spec: Spec, operands: Operands) -> bool:
    """Whether the scale is a positive constant that other options can be divided by."""
    return operands.scale is None and 2**-60 < spec.scale < 2**60


def has_factored_scores(spec: Spec, operands: Operands) -> bool:
    """Whether a constant factor of the scores, the scale or the cap, can fold into the exponent."""
    if not _has_plain_scale(spec, operands) or operands.bias is not None:
        return False
    if spec.score_mod:
        return functions.only_adds(spec.score_mod) and spec.softcap is None and operands.alibi_slopes is None
    if spec.softcap is None:
        return True
    # The cap then multiplies the error of the hardware's tanh, which only 16 bits and a small cap can hide.
    return operands.query.dtype.itemsize == 2 and operands.alibi_slopes is None and 2**-10 <= spec.softcap <= 128


def _has_exact_distances(spec: Spec, operands: Operands, sizes: Sizes) -> bool:
    """Whether float32 holds every distance between a query and a key, with room for tiles that overhang."""
    return operands.offsets is None and abs(spec.offset) + sizes.queries + sizes.keys <= 2**23


def constants(spec: Spec, operands: Operands) -> dict[str, Constant]:
    """The options that are compiled in. Sinks and static windows are cheap enough to read at run time."""
    sizes = Sizes.of(spec, operands)
    return {
        **functions.generated_headers(spec, operands, sizes.queries, sizes.keys),
        "Element": _TYPE_NAMES[operands.query.dtype.name],
        "KeyElement": _TYPE_NAMES[operands.key.dtype.name],
        "BiasElement": "float" if operands.bias is None else _TYPE_NAMES[operands.bias.dtype.name],
        "kHeadSize": operands.query.shape[-1],
        "kValueSize": operands.value.shape[-1],
        "kSlices": slices(operands),
        "kValuesInKeys": has_values_in_keys(spec, operands),
        "kPlainScale": _has_plain_scale(spec, operands),
        "kFactoredScores": has_factored_scores(spec, operands),
        "kHasLengths": any(one is not None for one in (operands.query_lengths, operands.key_lengths, operands.offsets)),
        "kHasTracedWindow": operands.left_sides is not None or operands.right_sides is not None,
        "kWantsMaxLogit": spec.wants_max_logit,
        "kHasSoftcap": spec.softcap is not None,
        "kHasBias": operands.bias is not None,
        "kHasAlibi": operands.alibi_slopes is not None,
        "kExactDistances": operands.alibi_slopes is not None and _has_exact_distances(spec, operands, sizes),
        "kHasMask": operands.mask is not None or spec.mask_mod is not None,
        "kHasMaskArray": operands.mask is not None,
        "kMaskByKey": operands.mask is not None and operands.mask.shape[-3:-1] == (1, 1),
        "kHasSegments": operands.query_segments is not None or operands.token_spans is not None,
        "kHasDropout": operands.dropout_seeds is not None,
        "kHasDrafts": operands.draft_mask is not None or operands.query_positions is not None,
        "kBatchInvariant": spec.batch_invariant,
        "kPaged": spec.page_size is not None,
        "kPageSize": spec.page_size or 1,
        "kKeyRowScales": operands.key_row_scales is not None,
        "kValueRowScales": operands.value_row_scales is not None,
        "kTasks": False,
    }


def per_score_options(chosen: dict[str, Constant]) -> int:
    """How many options act on single scores. Each keeps a few numbers in registers, which leaves less for tiles."""
    options = sum(bool(chosen[name]) for name in _PER_SCORE_OPTIONS) + (functions.SCORE_HEADER in chosen)
    return options + (not chosen["kPlainScale"])


def share_of_entry(spec: Spec, sizes: Sizes, size: int) -> int:
    """Scratch comes by KV head. This much of it adds up to `size` for a batch entry, however the heads are split."""
    return ceil_div(size, ceil_div(sizes.kv_heads, spec.devices))


def add_partials(launch: Launch, sizes: Sizes, rows: int) -> None:
    """Makes room for so many rows of splits, for each batch entry and KV head. Kernels that run in turn share it."""
    for name, floats in {"split_outputs": sizes.value_size, "split_softmax": 2}.items():
        launch.scratch[name] = max(launch.scratch.get(name, 0), rows * floats * 4)


def start(target: str, architecture: int, spec: Spec, operands: Operands, skips_tiles: bool = True) -> Launch:
    """A launch that summarises the segment ids, and the mask if its kernels skip tiles."""
    launch, sizes = Launch(target, architecture), Sizes.of(spec, operands)
    if operands.query_segments is not None:
        spans = {
            "query_cells": ceil_div(sizes.queries, _SEGMENT_CELL),
            "key_cells": ceil_div(sizes.keys, _SEGMENT_CELL),
            "key_spans": sizes.queries,
        }
        launch.scratch |= {name: share_of_entry(spec, sizes, count * _SPAN_BYTES) for name, count in spans.items()}
    if operands.mask is not None and skips_tiles:
        heads, rows, columns = operands.mask.shape[-3:]
        cells = ceil_div(rows, _MASK_CELL) * ceil_div(columns, _MASK_CELL)
        launch.scratch["mask_cells"] = min(heads, sizes.group) * cells
    if launch.scratch:
        launch.programs["summaries"] = Program.of(
            "common/summaries.cu", architecture, {"kHasLengths": False, "kHasTracedWindow": False, "kHasDrafts": False}
        )
    return launch


def start_with_rows(target: str, architecture: int, spec: Spec, operands: Operands, wanted: Wanted) -> Launch:
    """A launch that also has the row statistics, and the passes that write and sum them."""
    launch, sizes = start(target, architecture, spec, operands), Sizes.of(spec, operands)
    if operands.query_segments is not None:
        launch.scratch["query_spans"] = share_of_entry(spec, sizes, sizes.keys * _SPAN_BYTES)
    has_max = not has_factored_scores(spec, operands)
    stats = {"stat_lse": True, "stat_delta": True, "stat_max": has_max, "stat_d_scale": wanted.scale}
    launch.scratch |= {name: sizes.group * sizes.padded_queries * 4 for name, needed in stats.items() if needed}

    # Fixing what the row passes ignore lets many calls share one compilation.
    unused = "kExactDistances", "kHasMaskArray", "kMaskByKey", "kHasSegments", "kHasTracedWindow"
    ignored = dict.fromkeys((*_PER_SCORE_OPTIONS, *unused), False)
    ignored["kHasLengths"] = True
    chosen = {name: value for name, value in constants(spec, operands).items() if not name.endswith(".h")}
    launch.programs["rows"] = Program.of("common/rows.cu", architecture, chosen | ignored)
    functions.add_exact_sums(launch, spec, operands, wanted)
    return launch
