"""What the choice of Hopper kernels and tiles depends on."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxflash.backends.cuda import common, functions
from jaxflash.backends.cuda.common import Sizes, ceil_div, round_up
from jaxflash.backends.cuda.sm90 import makespan
from jaxflash.core.spec import Operands, Spec

BIAS_ALIGNMENT = 8  # the copy engine moves rows in 16 bytes

# Lengths matter only through these classes, so nearly every new length reuses compiled kernels.
_BRIEF_KEYS = 1024
_SHORT_KEYS = 2048
_TINY_ROWS = 128 * makespan.MULTIPROCESSORS
_TILE_KEYS = 128  # take as long as starting and finishing a tile
_FEW_ROUNDS = 4  # with more, it matters little how full the last one is


class Traits(NamedTuple):
    head_size: int
    value_size: int
    slices: int  # see `common.slices`
    values_in_keys: bool
    packed_heads: int  # how many heads of a group share a warpgroup's 64 rows
    window: int | None  # the keys that one query can see, if the window alone makes it brief
    brief: bool  # whether a query sees so few keys that passes over memory cost more than products
    short: bool  # whether it sees so few that starting and finishing a tile matter
    tiny: bool  # whether it is brief, and all queries make less than one tile for each multiprocessor
    suits_three: bool  # whether tiles of three consumers leave far fewer of a head's rows unused than those of four
    offsets_per_query: bool
    has_bias: bool
    stages_bias: bool  # whether the copy engine can fetch the bias
    has_segments: bool
    has_mask: bool
    has_mask_mod: bool
    has_dropout: bool
    has_softcap: bool
    has_drafts: bool
    factored: bool  # see `common.has_factored_scores`
    options: int  # how many of those that act on single scores, and so take registers from the products
    one_light_option: bool  # whether there is just one, and it takes few
    has_shortcut: bool  # whether the forward kernel has one for that: see kernels/sm90/shortcuts.cuh

    @classmethod
    def of(cls, spec: Spec, operands: Operands) -> "Traits":
        sizes, bias, heads = Sizes.of(spec, operands), operands.bias, operands.query.shape[-2]
        window = None if spec.left is None or spec.right is None else spec.left + spec.right + 1
        if window is not None and not 0 < window <= _BRIEF_KEYS + 1:
            window = None
        stages_bias = (
            bias is not None
            and operands.query_head_scales is None
            and operands.query_row_scales is None
            and bias.dtype.itemsize == 2
            and bias.shape[-2:] == (sizes.queries, round_up(sizes.keys, BIAS_ALIGNMENT))
            and sizes.queries > 1
            and max(sizes.head_size, sizes.value_size) <= 128
            and (spec.score_mod is None or functions.only_adds(spec.score_mod))
        )
        chosen = common.constants(spec, operands)
        options = common.per_score_options(chosen)
        if chosen["kMaskByKey"] and stages_bias and options == 2 and spec.mask_mod is None:
            options = 1  # beside a bias, it adds only a few bits to those that say what is visible
        has_dropout = operands.dropout_seeds is not None
        has_tables = spec.score_mod is not None and bool(spec.score_mod.arrays)
        # A warp shares the hashes of dropout's columns, which differ by head, and sums a table's gradient.
        keeps_heads_apart = stages_bias or has_dropout or has_tables
        is_heavy = any(chosen[name] for name in ("kHasBias", "kHasDropout", "kHasSegments"))
        factored = common.has_factored_scores(spec, operands)
        return cls(
            head_size=sizes.head_size,
            value_size=sizes.value_size,
            slices=common.slices(operands),
            values_in_keys=common.has_values_in_keys(spec, operands),
            packed_heads=1 if keeps_heads_apart else _packed_heads(sizes.group, window is not None, spec.latent),
            window=window,
            brief=window is not None or sizes.keys <= _BRIEF_KEYS,
            short=sizes.keys <= _SHORT_KEYS or spec.left is not None,
            tiny=sizes.keys <= _BRIEF_KEYS and sizes.batch * sizes.queries * heads <= _TINY_ROWS * spec.devices,
            suits_three=round_up(sizes.queries, 192) < 0.85 * round_up(sizes.queries, 256),
            offsets_per_query=operands.offsets is not None and operands.offsets.shape[-1] > 1,
            has_bias=bias is not None,
            stages_bias=stages_bias,
            has_segments=bool(chosen["kHasSegments"]),
            has_mask=operands.mask is not None,
            has_mask_mod=spec.mask_mod is not None,
            has_dropout=has_dropout,
            has_softcap=spec.softcap is not None,
            has_drafts=bool(chosen["kHasDrafts"]),
            factored=factored,
            options=options,
            one_light_option=options == 1 and not is_heavy and not (chosen["kHasMask"] and chosen["kHasLengths"]),
            has_shortcut=options == 1 and factored and _suits_a_shortcut(spec, operands, sizes),
        )

    @property
    def size(self) -> int:
        """The larger head size, in whole slabs of shared memory."""
        return round_up(max(self.head_size, self.value_size), 64)

    @property
    def only_bias(self) -> bool:
        """Whether a staged bias is all that keeps the call from being plain."""
        return self.stages_bias and self.options == 1 and not self.has_segments

    @property
    def nearly_plain(self) -> bool:
        """Whether its one option is a softcap, ALiBi or dropout on factored scores, which the plain tiles can hold."""
        return self.options == 1 and self.factored and not (self.has_mask or self.has_drafts)

    @property
    def tokens(self) -> int:
        """Of one warpgroup."""
        return 64 // self.packed_heads


def longest_walks(spec: Spec, operands: Operands, traits: Traits) -> dict[int, float]:
    """By the count of consumers, the keys of the forward pass's busiest block. Empty unless its rounds are few."""
    sizes, tokens = Sizes.of(spec, operands), traits.tokens
    units = ceil_div(sizes.batch * sizes.kv_heads * sizes.group // traits.packed_heads, spec.devices)
    if not 0 < 128 * units * ceil_div(sizes.queries, 2 * tokens) <= _FEW_ROUNDS * _TINY_ROWS:
        return {}

    def longest(consumers: int) -> float:
        keys = makespan.reach(sizes.queries, sizes.keys, consumers * tokens, spec.offset, spec.left, spec.right)
        return makespan.drawn(np.repeat(keys[::-1] + _TILE_KEYS, units))

    return {consumers: longest(consumers) for consumers in (2, 3, 4)}


def _suits_a_shortcut(spec: Spec, operands: Operands, sizes: Sizes) -> bool:
    if max(sizes.head_size, sizes.value_size) > 128:  # the products then take longer than the scores anyway
        return False
    if spec.batch_invariant or spec.wants_max_logit or operands.key.dtype != operands.query.dtype:
        return False
    if spec.softcap is None:
        return operands.alibi_slopes is not None
    # A smaller cap leaves the polynomial no range. A larger one, or float16, would let its error show.
    return operands.query.dtype == jnp.bfloat16 and 28 <= spec.softcap <= 64 and 2**-16 < spec.scale < 2**16


def _packed_heads(group: int, narrow: bool, latent: bool) -> int:
    """More heads mean fewer tokens, and so fewer keys, which under a narrow window is worth some unused rows."""
    spare_rows = 9 if narrow else 1
    most = 64 if latent else 16  # one token of latent attention has the heads to fill a warpgroup
    return max(heads for heads in range(1, most + 1) if group % heads == 0 and 64 % heads <= spare_rows)
