"""The portable kernels (mma.sync, cp.async, ldmatrix), for every GPU since Ampere. The other end is sm80.cc."""

from jaxflash.backends.cuda import common, functions, sm80_tiles
from jaxflash.backends.cuda.launch import Launch
from jaxflash.core.spec import Operands, Spec, Wanted

# A grid under this share of a wave would wait for its longest blocks, so several blocks then share a tile of keys.
_WAVE_PERCENT = 175
_MIN_STEPS = 8  # that are worth a block of their own
_MIN_FUSED_QUERIES = 64  # with fewer, the float32 sum of dQ would be mostly padding
_MAX_SPLITS = 64
_MAX_PLANES = 8


def kernel(spec: Spec, operands: Operands) -> str:
    return "sm80" if spec.page_size is None else "sm80_paged"


def forward(spec: Spec, operands: Operands, architecture: int) -> Launch:
    launch = common.start("jaxflash_sm80_forward", architecture, spec, operands)
    sm80_tiles.add_kernel(launch, "forward", spec, operands)
    return launch


def backward(spec: Spec, operands: Operands, architecture: int, wanted: Wanted) -> Launch:
    launch = common.start_with_rows("jaxflash_sm80_backward", architecture, spec, operands, wanted)
    # The keys' kernel gives the other gradients on its way, but through atomic additions in no fixed order.
    is_fused = (wanted.key or wanted.value) and not spec.reproducible
    # Wide heads leave room for so few keys that adding up dQ would cost more than a kernel of its own.
    sums_queries = operands.query.shape[-3] >= _MIN_FUSED_QUERIES and common.slices(operands) == 1
    fused = wanted._replace(
        query=wanted.query and is_fused and sums_queries and not wanted.scale, bias=wanted.bias and is_fused
    )
    if wanted.key or wanted.value or wanted.captured:
        _add_key_gradient(launch, spec, operands, fused)
    if wanted.scale or (wanted.query and not fused.query):
        wants = {"kWantsQuery": wanted.query, "kWantsScale": wanted.scale}
        sm80_tiles.add_kernel(launch, "query_gradient", spec, operands, wants)
    if wanted.bias and not fused.bias:
        add_bias_gradient(launch, spec, operands)
    return launch


def add_bias_gradient(launch: Launch, spec: Spec, operands: Operands) -> None:
    """Adds what `BiasGradientSm80` needs to any family's backward launch."""
    sm80_tiles.add_kernel(launch, "bias_gradient", spec, operands)


def _add_key_gradient(launch: Launch, spec: Spec, operands: Operands, wanted: Wanted) -> None:
    wants = {f"kWants{name.title()}": getattr(wanted, name) for name in ("query", "key", "value", "bias")}
    wants |= functions.gradient_constants(spec, wanted)
    tiles = sm80_tiles.add_kernel(launch, "key_gradient", spec, operands, wants)
    sizes = common.Sizes.of(spec, operands)
    head_width, value_width = sm80_tiles.width(sizes.head_size), sm80_tiles.width(sizes.value_size)

    # The handler knows the device and its share of the call, and may split less than this.
    enough = tiles.resident * sm80_tiles.MAX_MULTIPROCESSORS * _WAVE_PERCENT // 100
    blocks = common.ceil_div(sizes.batch * sizes.kv_heads, spec.devices) * common.ceil_div(sizes.keys, tiles.keys)
    reach = sizes.queries if spec.left is None or spec.right is None else spec.left + spec.right + tiles.keys
    splits = min(
        common.ceil_div(enough, blocks),
        common.ceil_div(sizes.group * common.ceil_div(min(reach, sizes.queries), tiles.queries), _MIN_STEPS),
        _MAX_PLANES if spec.reproducible else _MAX_SPLITS,
    )
    launch.settings |= {
        "head_width": head_width,
        "value_width": value_width,
        "max_splits": splits,
        "wave_percent": _WAVE_PERCENT,
    }
    if wanted.query:
        launch.scratch["query_sum"] = sizes.group * sizes.padded_queries * head_width * 4
    if splits > 1:
        padded_keys = sizes._replace(queries=sizes.keys).padded_queries
        rows = (splits if spec.reproducible else 1) * padded_keys
        sums = {"key": head_width, "value": value_width}
        launch.scratch |= {f"{name}_sum": rows * width * 4 for name, width in sums.items() if getattr(wanted, name)}
