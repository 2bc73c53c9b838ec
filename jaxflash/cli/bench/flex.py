"""PyTorch's FlexAttention. It can take minutes to compile, so it gets a process of its own and a time limit."""

import importlib
import multiprocessing
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.cli.bench import functions, workload
from jaxflash.cli.bench.cases import Case
from jaxflash.cli.bench.workload import Inputs

_LIMIT_SECONDS = 300
_worker: dict[str, Any] = {}  # in that process: the call, and its tensors


class FlexRunner:
    """The block mask is built beforehand, and is not timed."""

    temporary_bytes: int | None = None

    def __init__(self, case: Case, differentiated: list[str], device: str) -> None:
        self._process = multiprocessing.get_context("spawn").Pool(1)
        self._stop = weakref.finalize(self, self._process.terminate)
        self._ask(_compile, case, differentiated, device)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._process.apply_async(function, arguments).get(_LIMIT_SECONDS)
        except multiprocessing.TimeoutError:
            self._stop()
            raise TimeoutError(f"gave no answer in {_LIMIT_SECONDS} s") from None

    def results(self, inputs: Inputs) -> dict[str, jax.Array]:
        found = self._ask(_results, {name: np.asarray(array, np.float32) for name, array in inputs.items()})
        return {
            name: jnp.asarray(array, inputs[name if name in inputs else "query"].dtype) for name, array in found.items()
        }

    def timer(self, inputs: Inputs) -> Callable[[int], float]:
        """On the inputs that `results` was given."""
        return lambda launches: self._ask(_seconds, launches)


def _swap_layout(tensor: Any) -> Any:
    return tensor.transpose(1, 2) if tensor.ndim == 4 else tensor


def _compile(case: Case, differentiated: list[str], device: str) -> None:
    torch, flex = map(importlib.import_module, ("torch", "torch.nn.attention.flex_attention"))
    tensors = {
        name: _swap_layout(torch.zeros(like.shape, dtype=getattr(torch, like.dtype.name), device=device))
        .contiguous()
        .requires_grad_(name in differentiated)
        for name, like in workload.random_shapes(case).items()
    }
    slopes = torch.from_numpy(workload.alibi_slopes(case)).to(device)
    score_mod = functions.score_mod(case, torch, slopes, tensors.get("table"))
    if cap := case.softcap:
        score_mod = lambda score, batch, head, query, key: cap * torch.tanh(score / cap)  # noqa: E731
    mask_mod = functions.mask_mod(case, torch)
    if mask_mod is None and case.causal:
        mask_mod = lambda batch, head, query, key: key <= query  # noqa: E731
    blocks = mask_mod and torch.compile(flex.create_block_mask)(mask_mod, None, None, case.tokens, case.tokens, device)
    attend = torch.compile(flex.flex_attention, dynamic=False)

    def launch() -> dict[str, Any]:
        arrays = (tensors[name] for name in ("query", "key", "value"))
        out = attend(*arrays, score_mod, blocks, enable_gqa=case.heads != case.kv_heads)
        primals = [tensors[name] for name in differentiated]
        gradients = torch.autograd.grad(out, primals, tensors["d_out"]) if primals else ()
        return {"out": out, **dict(zip(differentiated, gradients, strict=True))}

    _worker.update(torch=torch, tensors=tensors, launch=launch, wait=getattr(torch, device).synchronize)
    _seconds(1)


def _results(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    for name, tensor in _worker["tensors"].items():
        tensor.detach().copy_(_swap_layout(_worker["torch"].tensor(arrays[name])))
    return {name: _swap_layout(tensor.detach()).float().cpu().numpy() for name, tensor in _worker["launch"]().items()}


def _seconds(launches: int) -> float:
    start = time.perf_counter()
    for _ in range(launches):
        _worker["launch"]()
    _worker["wait"]()
    return (time.perf_counter() - start) / launches
