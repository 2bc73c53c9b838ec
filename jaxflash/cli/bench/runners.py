"""Turns a contender's function into something that can be compared and timed."""

import importlib
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.dlpack
import jax.numpy as jnp

from jaxflash.cli.bench.contenders import Attend
from jaxflash.cli.bench.workload import MOVING, Inputs

# Runs a number of times, and returns the seconds that one attention call took.
Timer = Callable[[int], float]


class Runner(Protocol):
    temporary_bytes: int | None

    def results(self, inputs: Inputs) -> dict[str, jax.Array]:
        """`out`, and the gradients under their inputs' names."""

    def timer(self, inputs: Inputs) -> Timer: ...


def _timer(launch: Callable[[], Any], wait: Callable[[Any], Any], calls_per_launch: int) -> Timer:
    def timer(launches: int) -> float:
        start = time.perf_counter()
        for _ in range(launches - 1):
            launch()
        wait(launch())
        return (time.perf_counter() - start) / (launches * calls_per_launch)

    return timer


def _tangent(function: Callable[[Inputs], Any]) -> Callable[[Inputs], Any]:
    def tangent(inputs: Inputs) -> Any:
        primals, tangents = {name: inputs[name] for name in MOVING}, {name: inputs[MOVING[name]] for name in MOVING}
        return jax.jvp(lambda primals: function(inputs | primals), (primals,), (tangents,))[1]

    return tangent


class JaxRunner:
    """Compiled ahead of time. With `chain` above one, the timed program makes so many dependent calls."""

    def __init__(
        self,
        attend: Attend,
        differentiated: list[str],
        shapes: Inputs,
        chain: int,
        derivative: str | None = None,
        command_buffers: bool = True,
    ) -> None:
        attend = _tangent(attend) if derivative == "jvp" else attend

        def passes(inputs: Inputs) -> dict[str, jax.Array]:
            if not differentiated:
                return {"out": attend(inputs)}
            primals = {name: inputs[name] for name in differentiated}
            out, pullback = jax.vjp(lambda primals: attend(inputs | primals), primals)
            return {"out": out} | pullback(inputs["d_out"])[0]

        once = _tangent(passes) if derivative == "hvp" else passes

        def chained(inputs: Inputs, spent: Any) -> list[dict[str, jax.Array]]:
            # Each call's query is the last one's output or gradient. All else is returned, or XLA would drop its work.
            results = [once(inputs)]
            while len(results) < chain:
                results.append(once(inputs | {"query": results[-1].pop("query" if differentiated else "out")}))
            return results

        self._chain = chain
        options: dict[str, Any] = {} if command_buffers else {"xla_gpu_graph_min_graph_size": 2**30}
        self._once = jax.jit(once).lower(shapes).compile(options)
        self._timed = self._once
        if chain > 1:
            # Results overwrite the last launch's. At new addresses, XLA would record its command buffers again.
            self._result_shapes = jax.eval_shape(chained, shapes, None)
            in_place = jax.jit(chained, donate_argnames="spent", keep_unused=True)
            self._timed = in_place.lower(shapes, self._result_shapes).compile(options)
        self.temporary_bytes = getattr(self._once.memory_analysis(), "temp_size_in_bytes", None)

    def results(self, inputs: Inputs) -> dict[str, jax.Array]:
        return jax.block_until_ready(self._once(inputs))

    def timer(self, inputs: Inputs) -> Timer:
        if self._chain == 1:
            return _timer(lambda: self._timed(inputs), jax.block_until_ready, 1)
        results = jax.tree.map(jnp.zeros_like, self._result_shapes)

        def launch() -> Any:
            nonlocal results
            results = self._timed(inputs, results)
            return results

        return _timer(launch, jax.block_until_ready, self._chain)


class TorchRunner:
    """Runs eagerly, on contiguous tensors in PyTorch's own layout."""

    temporary_bytes: int | None = None

    def __init__(self, attend: Attend, differentiated: list[str]) -> None:
        self._attend, self._differentiated = attend, differentiated
        self._torch = importlib.import_module("torch")

    @staticmethod
    def _swap_layout(name: str, tensor: Any) -> Any:
        return (tensor if name == "bias" else tensor.transpose(1, 2)).detach().contiguous()

    def _launcher(self, inputs: Inputs) -> Callable[[], dict[str, Any]]:
        tensors = {
            name: self._swap_layout(name, self._torch.from_dlpack(array)).requires_grad_(name in self._differentiated)
            for name, array in inputs.items()
            if array.ndim == 4
        }

        def launch() -> dict[str, Any]:
            out = self._attend(tensors)
            if not self._differentiated:
                return {"out": out}
            primals = [tensors[name] for name in self._differentiated]
            gradients = self._torch.autograd.grad(out, primals, tensors["d_out"])
            return {"out": out, **dict(zip(self._differentiated, gradients, strict=True))}

        return launch

    def _wait(self, results: dict[str, Any]) -> None:
        if results["out"].is_cuda:
            self._torch.cuda.synchronize()

    def results(self, inputs: Inputs) -> dict[str, jax.Array]:
        results = self._launcher(inputs)()
        return {name: jax.dlpack.from_dlpack(self._swap_layout(name, tensor)) for name, tensor in results.items()}

    def timer(self, inputs: Inputs) -> Timer:
        return _timer(self._launcher(inputs), self._wait, 1)
