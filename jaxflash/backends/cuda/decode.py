"""The forward pass for a few queries, which splits the keys across the card. The other end is decode.cc."""

import functools

from jaxflash.backends.cuda import common, device, short, sm80_tiles
from jaxflash.backends.cuda.launch import Launch
from jaxflash.backends.cuda.sm90.makespan import MULTIPROCESSORS
from jaxflash.core.spec import Operands, Spec

MAX_QUERIES = 16

_MIN_TILES = 2  # of keys, in one split
MAX_SPLIT_BATCH = 256  # every block looks at every entry's length, which has to stay cheap
_UNSPLIT_TILES = 6  # so few take less time than a second kernel
_LEAST_ROOM = 4  # splits for each batch entry, with which the handler can fill its last wave


def serves(spec: Spec, operands: Operands) -> bool:
    """Its small blocks also suit the sequences of one tile that the short kernel does not take."""
    sizes = common.Sizes.of(spec, operands)
    return sizes.queries <= MAX_QUERIES or max(sizes.queries, sizes.keys) <= short.USUAL_TOKENS


def kernel(spec: Spec, operands: Operands) -> str:
    return "decode" if spec.page_size is None else "decode_paged"


def _wants_longer_tiles(spec: Spec, operands: Operands, tiles: sm80_tiles.Tiles, blocks: int) -> bool:
    """Half a wave of blocks is not split. Over pages, so few keep Hopper's memory busy only with longer tiles."""
    has_pages = spec.page_size is not None and operands.key.dtype.itemsize == 2
    return has_pages and (tiles.resident, tiles.keys) == (4, 32) and 1.8 <= blocks / MULTIPROCESSORS <= 2


def forward(spec: Spec, operands: Operands, architecture: int) -> Launch:
    launch = common.start("jaxflash_decode", architecture, spec, operands)
    sizes = common.Sizes.of(spec, operands)
    rows = sizes.queries * sizes.group
    add_kernel = functools.partial(
        sm80_tiles.add_kernel, launch, "decode", spec, operands, {"kMinSplitTiles": _MIN_TILES}, max(2 * rows - 1, 16)
    )
    tiles = add_kernel()
    blocks = common.ceil_div(sizes.batch * sizes.kv_heads, spec.devices) * common.ceil_div(rows, tiles.queries)
    if architecture == device.HOPPER and _wants_longer_tiles(spec, operands, tiles, blocks):
        tiles = add_kernel(preferred=[tiles._replace(width=128, parts=1, plain=True, resident=2, keys=64)])
        if tiles.keys == 64:  # blocks that find no work would spread the others unevenly
            launch.settings["decode_resident"] = 2
    reach = sizes.keys
    if spec.left is not None and spec.right is not None:
        reach = min(reach, spec.left + spec.right + sizes.queries)
    key_tiles = common.ceil_div(reach, tiles.keys)
    most = key_tiles // _MIN_TILES if key_tiles > _UNSPLIT_TILES else 1

    # The handler knows the device and its share of the call, and may split less than there is room for.
    room = min(max(common.ceil_div(tiles.resident * sm80_tiles.MAX_MULTIPROCESSORS, blocks), _LEAST_ROOM), most)
    if sizes.batch > MAX_SPLIT_BATCH * spec.devices:
        room = 1
    launch.settings |= {"max_splits": most, "split_room": room, "max_split_batch": MAX_SPLIT_BATCH}
    # Nearly half a wave of blocks can keep the memory busy, unless they also widen what they read.
    launch.settings["least_percent_of_wave"] = 75 if operands.key.dtype.itemsize == 1 else 45
    if room > 1:
        # Rounding up to one split may give an entry one more than its share.
        common.add_partials(launch, sizes, (room + 1) * rows)
    return launch
