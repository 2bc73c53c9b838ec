"""How each library is called on a case."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from jaxflash.cli import machine
from jaxflash.cli.bench import functions, serving, workload
from jaxflash.cli.bench.cases import Case, Step
from jaxflash.cli.bench.workload import Inputs

OURS = "jaxflash"
CONTROL = "control"
Attend = Callable[[Inputs], Any]

# With more scores than this, XLA's quadratic attention is far behind cuDNN, and slow to time.
_MOST_XLA_SCORES = 2**28


class Unsupported(Exception):
    """The library has no way to run this case."""


def _require(condition: bool, lacking: str) -> None:
    if not condition:
        raise Unsupported(lacking)


def _qkv(inputs: Inputs) -> list[Any]:
    return [inputs["query"], inputs["key"], inputs["value"]]


def _unbatched(inputs: Inputs) -> list[Any]:
    return [array.reshape(-1, *array.shape[2:]) for array in _qkv(inputs)]


def _functions(case: Case, inputs: Inputs) -> dict[str, Any]:
    score_mod = functions.score_mod(case, jnp, jnp.asarray(workload.alibi_slopes(case)), inputs.get("table"))
    return {"score_mod": score_mod, "mask_mod": functions.mask_mod(case, jnp)}


def _as_dense_arrays(case: Case, inputs: Inputs) -> Inputs:
    """The bias and the mask that a case's functions stand for. Its `score_mod` only adds to the score."""
    pairs = jnp.indices((1, case.heads, case.queries, case.tokens), sparse=True)
    score_mod, mask_mod = _functions(case, inputs).values()
    return ({"bias": score_mod(0.0, *pairs)} if score_mod else {}) | ({"mask": mask_mod(*pairs)} if mask_mod else {})


def _jaxflash(case: Case, implementation: str | None) -> Attend:
    def attend(inputs: Inputs) -> jax.Array:
        query, key, value = _qkv(inputs)
        options: dict[str, Any] = workload.masking(case) | _functions(case, inputs) | {"implementation": implementation}
        options |= {"sinks": inputs["sinks"] if case.sinks else None, "softcap": case.softcap}
        if case.fp8:
            query, key, value = (stored for stored, _ in _qkv(inputs["fp8"]))
            options |= {f"{name}_scale": scale for name, (_, scale) in inputs["fp8"].items()}
        if case.alibi:
            options["alibi_slopes"] = workload.alibi_slopes(case)
        if case.dropout:
            options |= {"dropout_rate": case.dropout, "dropout_rng": jax.random.key(inputs["seed"])}
        if case.page_size:
            keys, values = (array.reshape(-1, case.page_size, *array.shape[2:]) for array in (key, value))
            return jaxflash.paged_attention(query, keys, values, inputs["page_table"], inputs["lengths"], **options)
        options |= {"reproducible": case.reproducible, "forward_mode": case.derivative == "jvp"}
        if case.varlen:
            query, key, value = _unbatched(inputs)
            out = jaxflash.attention_varlen(query, key, value, inputs["starts"], **options)
            return out.reshape(inputs["d_out"].shape)
        if case.decode and case.causal:
            options |= {"align": "bottom_right", "key_value_seq_lengths": inputs["lengths"]}
        return jaxflash.attention(
            query, key, value, inputs.get("bias"), inputs.get("mask"), segment_ids=inputs.get("segment_ids"), **options
        )

    return attend


def _like_jax_nn(function: Callable[..., Any], case: Case, **options: Any) -> Attend:
    def attend(inputs: Inputs) -> jax.Array:
        ids = inputs.get("segment_ids")
        mask = inputs.get("mask") if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
        return function(*_qkv(inputs), inputs.get("bias"), mask, **workload.masking(case), **options)

    return attend


def _xla(case: Case) -> Attend:
    _require(not (case.softcap or case.dropout or case.value_size), "softcap, dropout or unequal head sizes")
    dense = _like_jax_nn(jax.nn.dot_product_attention, case, implementation="xla")
    return lambda inputs: dense(inputs | _as_dense_arrays(case, inputs))


def _cudnn(case: Case) -> Attend:
    _require(case.dtype != "float32" and not case.softcap, "float32 or softcap")
    _require(case.head_size <= 256, "head sizes above 256")
    if case.documents or case.dropout or case.value_size or case.fp8:
        return _private_cudnn(case)
    public = _like_jax_nn(jax.nn.dot_product_attention, case, implementation="cudnn")
    # It would need a mask of keys expanded to a bias for each batch entry, so it is spared one.
    return (lambda inputs: public(inputs | {"mask": None})) if case.mask == "keys" else public


def _private_cudnn(case: Case) -> Attend:
    """JAX has no public way to give cuDNN packed sequences, dropout, unequal head sizes or fp8."""
    _require(not (case.bias or case.mask), "a bias or a mask beside those options")
    cudnn = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")

    def attend(inputs: Inputs) -> jax.Array:
        options = {"scale": case.head_size**-0.5, "sliding_window_length": case.window, "dropout_rate": case.dropout}
        mask_type = cudnn.MaskType.CAUSAL if case.causal else cudnn.MaskType.NO_MASK
        if case.documents:
            lengths, starts = inputs["lengths"][None], inputs["starts"][None]
            options |= {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": starts, "kv_offsets": starts}
            mask_type = cudnn.MaskType.PADDING_CAUSAL if case.causal else cudnn.MaskType.PADDING
        if case.fp8:
            return _cudnn_in_fp8(cudnn, inputs, mask_type=mask_type, **options)
        return cudnn.dot_product_attention(*_qkv(inputs), mask_type=mask_type, **options)

    return attend


def _cudnn_in_fp8(cudnn: Any, inputs: Inputs, **options: Any) -> jax.Array:
    """Its result is in e4m3 too, and is left so, with a scale of one."""
    factors = dict.fromkeys(cudnn.FP8Params.__annotations__, 1.0) | {"scale_s": 256.0, "descale_s": 1 / 256}
    factors |= {f"descale_{name[0]}": scale for name, (_, scale) in inputs["fp8"].items()}
    params = {name: jnp.full((1, 1, 1, 1), factor, jnp.float32) for name, factor in factors.items()}
    stored = [array for array, _ in _qkv(inputs["fp8"])]
    return cudnn.dot_product_attention(*stored, fp8_params=params, use_fp8=True, **options)[0]


def _fa3(case: Case) -> Attend:
    _require(case.head_size == case.output_size == 128, "head sizes other than 128, in its wheel")
    _require(case.dtype != "float32" and not (case.bias or case.mask), "float32, a bias or a mask")
    _require(not (case.softcap or case.dropout), "softcap or dropout")
    fa3 = importlib.import_module("flash_attn3_jax")
    options = {"is_causal": case.causal, "window_size": (case.window - 1, 0) if case.window else (-1, -1)}
    if not case.documents:
        return lambda inputs: fa3.flash_mha(*_qkv(inputs), **options)
    longest = int(np.diff(workload.document_starts(case)).max())
    options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
    return lambda inputs: fa3.flash_mha_varlen(*_unbatched(inputs), inputs["starts"], **options)[None]


def _tokamax(case: Case) -> Attend:
    _require(not (case.documents or case.dropout), "dropout, or packing except as a dense mask")
    # Left to itself it would fall back on quadratic attention.
    kernels = ("mosaic", "triton") if machine.has_nvidia_gpu() else None
    function = importlib.import_module("tokamax").dot_product_attention
    return _like_jax_nn(function, case, implementation=kernels, logits_soft_cap=case.softcap)


def _pytorch(case: Case) -> Attend:
    """Takes and gives torch tensors, `[B, N, T, D]`."""
    _require(not (case.documents or case.window), "packing or windows, except as a dense mask")
    _require(not (case.softcap or case.mask), "softcap, or a mask beside the bias")
    fused = importlib.import_module("torch").nn.functional.scaled_dot_product_attention
    options = {"is_causal": case.causal, "enable_gqa": case.heads != case.kv_heads, "dropout_p": case.dropout}
    return lambda inputs: fused(*_qkv(inputs), attn_mask=inputs.get("bias"), **options)


def _fa2(case: Case) -> Attend:
    """PyTorch's copy of it. Left to itself, PyTorch may choose cuDNN."""
    _require(machine.has_nvidia_gpu(), "devices other than NVIDIA's")
    _require(case.dtype != "float32" and not (case.bias or case.value_size), "float32, a bias or unequal head sizes")
    fused, kernels = _pytorch(case), importlib.import_module("torch.nn.attention")

    def attend(inputs: Inputs) -> Any:
        with kernels.sdpa_kernel(kernels.SDPBackend.FLASH_ATTENTION):
            return fused(inputs)

    return attend


def _flex(case: Case) -> Any:
    """Only checks the case: flex.py makes the call, in another process."""
    _require(not (case.dropout or case.bias or case.mask), "dropout, a bias or a mask")
    _require(not (case.decode or case.window or case.documents), "decoding, windows or packing, in this benchmark")


PEERS = {
    "cudnn": _cudnn,
    "flex": _flex,
    "fa2": _fa2,
    "fa3": _fa3,
    "tokamax": _tokamax,
    "pytorch": _pytorch,
    "xla": _xla,
}


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def default_peers(case: Case) -> list[str]:
    """The installed ones that suit the device."""
    if isinstance(case, Step):
        return ["fa3"] * (machine.has_nvidia_gpu() and _installed("flash_attn3_jax"))
    if machine.has_nvidia_gpu():
        wanted = {"cudnn": True, "fa3": _installed("flash_attn3_jax"), "tokamax": _installed("tokamax")}
        scores = case.batch * case.heads * case.queries * case.tokens
        wanted["xla"] = case.dtype == "float32" or (scores <= _MOST_XLA_SCORES and not case.decode)
    else:
        wanted = {"pytorch": jax.default_backend() == "cpu" and _installed("torch"), "xla": True}
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _serve(name: str, step: Step, implementation: str | None) -> Attend:
    if name == CONTROL:
        return serving.control(step, implementation)
    if name not in PEERS:
        return serving.ours(step, implementation if name == OURS else name)
    _require(name == "fa3", "a paged cache")
    _require(step.head_size == step.output_size == 128, "head sizes other than 128, in its wheel")
    return serving.fa3(step)


def attend(name: str, case: Case, implementation: str | None) -> Attend:
    """A contender's function from inputs to the output. Raises `Unsupported`, or whatever importing it raises."""
    if isinstance(case, Step):
        return _serve(name, case, implementation)
    if name == OURS:
        return _jaxflash(case, implementation)
    if name == CONTROL:
        return _jaxflash(case.plain, implementation)
    if name in machine.BACKENDS:
        return _jaxflash(case, name)
    _require(not (case.decode and case.causal), "bottom-right alignment")
    _require(name == "xla" or not case.derivative, "forward mode or second derivatives")
    _require(not case.alibi, "ALiBi, except as a dense bias")
    _require(name == "cudnn" or not case.fp8, "fp8, in this benchmark")
    _require(name in ("xla", "flex") or not (case.score_mod or case.mask_mod), "score_mod or mask_mod")
    return PEERS[name](case)


def should_agree(name: str, case: Case) -> bool:
    """Whether a contender's results are those of jaxflash. Peers have their own dropout, and fp8 results."""
    if isinstance(case, Step):
        return name != CONTROL or case.baseline != "copy"
    if name == CONTROL:
        return not (case.softcap or case.alibi or case.dropout or case.derivative or case.score_mod or case.mask_mod)
    return name not in PEERS or not (case.dropout or case.fp8 or (name == "cudnn" and case.mask == "keys"))


def differentiated(name: str, case: Case) -> list[str]:
    """The inputs whose gradients a contender computes."""
    has_sinks = case.sinks and name not in (*PEERS, CONTROL)
    tangents = workload.MOVING.values() if case.derivative == "jvp" and name != CONTROL else ()
    has_table = case.score_mod == "table" and name != CONTROL
    return ["query", "key", "value", *["bias"] * case.bias, *["table"] * has_table, *["sinks"] * has_sinks, *tangents]
