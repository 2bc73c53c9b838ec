"""The forward pass whose work is divided on the device: see kernels/common/tasks.cu. The other end is tasks.cc.

It serves ragged batches, batch invariance, pages and 8-bit caches on Hopper, and calls that could not fill the card
unsplit.
"""

import math

from jaxflash.backends.cuda import common, decode, device, headers, sm80_tiles, sm90
from jaxflash.backends.cuda.common import Sizes, ceil_div
from jaxflash.backends.cuda.compiler import Program
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.sm90 import order, program, tiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core import paging
from jaxflash.core.spec import MAX_TOKENS, Operands, Spec

_WAVES = headers.constant("kTaskWaves")
_TASK_BYTES = headers.constant("kTaskBytes")
_LEAST_SPLIT_KEYS = 512  # fewer cost more to merge than they save
_LEAST_BOX_KEYS = 4  # with fewer, the portable kernel is faster than Hopper's copy engine


def serves(spec: Spec, operands: Operands, architecture: int) -> bool:
    if operands.query_starts is not None or spec.batch_invariant:
        return True
    sizes = Sizes.of(spec, operands)
    reach = sizes.keys if spec.left is None or spec.right is None else min(sizes.keys, spec.left + spec.right)
    is_long = reach >= 4 * _LEAST_SPLIT_KEYS
    if _is_decoding(spec, operands, architecture):
        return is_long and sizes.batch > decode.MAX_SPLIT_BATCH * spec.devices and operands.key_lengths is not None
    needs_tasks_on_hopper = spec.page_size is not None or operands.key.dtype.itemsize == 1
    if needs_tasks_on_hopper and _is_for_hopper(spec, operands, architecture):
        return True
    blocks = order.local_units(spec, sizes) * ceil_div(sizes.queries * sizes.group, 128)
    return is_long and 2 * blocks <= order.MULTIPROCESSORS and operands.bias is None


def kernel(spec: Spec, operands: Operands) -> str:
    family = "sm90" if _is_for_hopper(spec, operands, device.architecture()) else "sm80"
    return f"{family}_tasks" + "_paged" * (spec.page_size is not None)


def forward(spec: Spec, operands: Operands, architecture: int) -> Launch:
    launch, sizes = common.start("jaxflash_tasks", architecture, spec, operands), Sizes.of(spec, operands)
    launch.programs["tasks"] = Program.of("common/tasks.cu", architecture, common.constants(spec, operands))
    is_for_hopper = _is_for_hopper(spec, operands, architecture)
    if operands.query_starts is not None and (not is_for_hopper or operands.key.dtype.itemsize == 1):
        # Sequences that fit the least tile get the tiles for decoding, and the others those for many queries.
        few = _add_portable(launch, "short", spec, operands, sizes.group)
        launch.settings["short_end_count"] = few + 1
        if sizes.queries > few:
            role = _add_for_many_queries(launch, spec, operands, is_for_hopper)
            launch.settings[f"{role}_least_count"] = few + 1
    elif not is_for_hopper and decode.serves(spec, operands):
        _add_portable(launch, "short", spec, operands, sizes.queries * sizes.group)
    else:
        _add_for_many_queries(launch, spec, operands, is_for_hopper)
    return launch


def _add_for_many_queries(launch: Launch, spec: Spec, operands: Operands, is_for_hopper: bool) -> str:
    """Returns the kernel's role."""
    if is_for_hopper:
        _add_hopper(launch, spec, operands)
        return "hopper"
    _add_portable(launch, "long", spec, operands)
    return "long"


def _hopper_tiles(spec: Spec, operands: Operands) -> tuple[Traits, tiles.QueryTiles]:
    traits = Traits.of(spec, operands)._replace(window=None, stages_bias=False)
    if operands.key.dtype.itemsize == 1:
        chosen = tiles.for_eight_bits(traits)
    else:
        queries = ceil_div(operands.query.shape[-3], paging.sequences(operands))
        # Beside a chunk of a prompt, decodes gain from the long tiles of keys that two consumers have room for.
        few = traits.tokens if traits.options or spec.batch_invariant else 1
        is_mostly_decodes = operands.query_starts is not None and queries <= few
        chosen = tiles.for_tasks(traits, None if is_mostly_decodes else queries, spec.batch_invariant)
    return traits, tiles.fit_query_tiles(chosen, traits, backward=False)


def _box_keys(spec: Spec, operands: Operands, tile_keys: int) -> int:
    """The most keys of a tile that are sure to lie in one page."""
    if spec.page_size is None or paging.capacity(spec, operands) == spec.page_size:
        return tile_keys
    return math.gcd(spec.page_size, tile_keys)


def _is_decoding(spec: Spec, operands: Operands, architecture: int) -> bool:
    """Whether the portable kernel for a few queries suits the call. Latent attention has too much arithmetic for it."""
    is_heavy = common.has_values_in_keys(spec, operands) and sm90.serves(spec, operands, architecture)
    return decode.serves(spec, operands) and operands.query_starts is None and not is_heavy


def _is_for_hopper(spec: Spec, operands: Operands, architecture: int) -> bool:
    if not (sm90.serves(spec, operands, architecture) or sm90.widens(spec, operands, architecture)):
        return False
    if spec.batch_invariant:  # the two families round differently, so shapes must not choose between them
        return True
    if _is_decoding(spec, operands, architecture):
        return False
    return _box_keys(spec, operands, _hopper_tiles(spec, operands)[1].keys) >= _LEAST_BOX_KEYS


def _add_hopper(launch: Launch, spec: Spec, operands: Operands) -> None:
    sizes, (traits, chosen) = Sizes.of(spec, operands), _hopper_tiles(spec, operands)
    box = _box_keys(spec, operands, chosen.keys)
    widens, width = operands.key.dtype.itemsize == 1, common.round_up(sizes.value_size, 16)
    launch.programs["hopper"] = program.of(
        "forward_wide" if traits.slices > 1 else "forward",
        launch.architecture,
        spec,
        operands,
        (chosen.keys, *((128, width - 128) if widens and width > 128 else ())),
        **sm90.pipeline(chosen, has_helper=widens),
        kTakeTurns=chosen.take_turns,
        kShortcut=traits.has_shortcut,
        kKeyTile=chosen.keys,
        kBiasStages=0,
        kTasks=True,
        kBoxKeys=box,
    )
    launch.settings |= {"hopper_packed_heads": traits.packed_heads, "hopper_box_keys": box}
    tokens, parts = min(chosen.consumers * traits.tokens, sizes.queries), sizes.group // traits.packed_heads
    _add_list(launch, "hopper", spec, operands, tokens, chosen.keys, ceil_div(order.MULTIPROCESSORS, parts))


def _add_portable(launch: Launch, role: str, spec: Spec, operands: Operands, rows: int | None = None) -> int:
    """Adds the kernel for many queries, or that for a few `rows`. Returns the tokens in one of its tasks."""
    sizes = Sizes.of(spec, operands)
    chosen = sm80_tiles.add_kernel(
        launch,
        "forward" if rows is None else "decode",
        spec,
        operands,
        {"kTasks": True},
        max_queries=sm80_tiles.MAX_ROWS if rows is None else max(2 * rows - 1, 16),
        role=role,
        source="tasks",
    )
    tokens = min(max(chosen.queries // sizes.group, 1), sizes.queries)
    wave = ceil_div(chosen.resident * sm80_tiles.MAX_MULTIPROCESSORS, ceil_div(tokens * sizes.group, chosen.queries))
    _add_list(launch, role, spec, operands, tokens, chosen.keys, wave)
    return tokens


def _add_list(launch: Launch, role: str, spec: Spec, operands: Operands, tokens: int, keys: int, wave: int) -> None:
    """A task has up to `tokens` queries, and the card runs about `wave` tasks of one KV head at once."""
    sizes = Sizes.of(spec, operands)
    query_tiles = ceil_div(sizes.queries, tokens)
    if operands.query_starts is not None:
        query_tiles = sizes.queries // tokens + paging.sequences(operands) + 2
    is_cut_at_segments = spec.batch_invariant and operands.query_segments is not None
    unsplit = sizes.queries if is_cut_at_segments else query_tiles

    # For each batch entry. The handler knows the device and its share of the call, and may use fewer.
    most_splits = 1 if spec.batch_invariant else ceil_div(sizes.keys, _LEAST_SPLIT_KEYS)
    slots = ceil_div(_WAVES * wave, order.local_units(spec, sizes))
    slots = min(slots, query_tiles * most_splits) if most_splits > 1 else 0

    settings = {
        "tokens": tokens,
        "keys": keys,
        "least_key_tiles": ceil_div(_LEAST_SPLIT_KEYS, keys),
        "least_count": 0,
        "end_count": MAX_TOKENS + 1,
        "tiles": query_tiles,
        "unsplit": unsplit,
        "slots": slots,
    }
    launch.settings |= {f"{role}_{name}": value for name, value in settings.items()}
    for name, count in {"counts": 1, "list": unsplit + slots, "merges": slots}.items():
        launch.scratch[f"{role}_{name}"] = common.share_of_entry(spec, sizes, count * _TASK_BYTES)
    common.add_partials(launch, sizes, slots * tokens * sizes.group)
