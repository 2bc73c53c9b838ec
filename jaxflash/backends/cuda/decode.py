"""The forward pass for a few queries, which splits the keys across the card. The other end is decode.cc."""

from jaxflash.backends.cuda import passes, sm80_tiles
from jaxflash.backends.cuda.launch import Launch
from jaxflash.spec import Operands, Spec

MAX_QUERIES = 16

_MIN_TILES = 2  # of keys, in one split
_UNSPLIT_TILES = 6  # so few take less time than a second kernel
_SPARE_SPLITS = 2  # for each batch entry, so that a long one can take from the short ones however large the batch


def serves(operands: Operands) -> bool:
    return operands.query.shape[-3] <= MAX_QUERIES


def kernel(spec: Spec, operands: Operands) -> str:
    return "decode" if spec.page_size is None else "decode_paged"


def forward(spec: Spec, operands: Operands, architecture: int) -> Launch:
    launch = passes.start_forward("jaxflash_decode", architecture, spec, operands)
    sizes = passes.Sizes.of(spec, operands)
    rows = sizes.queries * sizes.group
    tiles = sm80_tiles.add_kernel(
        launch, "decode", spec, operands, {"kMinSplitTiles": _MIN_TILES}, max_queries=max(2 * rows - 1, 16)
    )
    reach = sizes.keys
    if spec.left is not None and spec.right is not None:
        reach = min(reach, spec.left + spec.right + sizes.queries)
    key_tiles = passes.ceil_div(reach, tiles.keys)
    most = key_tiles // _MIN_TILES if key_tiles > _UNSPLIT_TILES else 1

    # The handler knows the device and its share of the call, and may split less than there is room for.
    blocks = passes.ceil_div(sizes.batch * sizes.kv_heads, spec.devices) * passes.ceil_div(rows, tiles.queries)
    spare = _SPARE_SPLITS if operands.key_lengths is not None or operands.offsets is not None else 0
    room = min(max(passes.ceil_div(tiles.resident * sm80_tiles.MAX_MULTIPROCESSORS, blocks), spare), most)
    launch.settings |= {"early": 3, "max_splits": most, "spare_splits": spare, "split_room": room}
    if room > 1:
        # Rounding up to one split may give an entry one more than its share.
        launch.scratch |= {
            "entry_splits": 8,
            "split_outputs": (room + 1) * rows * sizes.value_size * 4,
            "split_softmax": (room + 1) * rows * 8,
        }
    return launch
