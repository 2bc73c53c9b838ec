"""Times the entries of the tile table beside their neighbours, on a Hopper GPU.

Run `python -m jaxflash.backends.cuda.sm90.sweep [case ...]`. Variants that do not fit or that spill are left out.
"""

import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.backends import cuda, ffi
from jaxflash.backends.cuda import compiler, device, sm90
from jaxflash.backends.cuda.sm90 import tiles
from jaxflash.backends.cuda.sm90.tiles import BackwardTiles, QueryTiles
from jaxflash.backends.cuda.sm90.traits import Traits
from jaxflash.core.spec import Cotangents, Operands, Spec, Wanted

_ROUNDS, _CALLS = 5, 10


class Case(NamedTuple):
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    left: int | None = None


# One causal call for each line of the table.
CASES = {
    "long-64": Case(1, 8192, 64, 8, 64),
    "short-64": Case(64, 1024, 12, 12, 64),
    "window-64": Case(4, 8192, 64, 8, 64, left=255),
    "long-128": Case(2, 8192, 32, 8, 128),
    "brief-128": Case(128, 512, 16, 4, 128),
    "long-256": Case(2, 8192, 8, 8, 256),
}


def _query_variants(chosen: QueryTiles) -> Iterator[QueryTiles]:
    yield chosen
    yield from (replace(chosen, keys=chosen.keys + more) for more in (-32, -16, 16, 32) if chosen.keys + more > 0)
    for consumers in {2, 3, 4} - {chosen.consumers}:
        yield from (replace(chosen, consumers=consumers, keys=keys) for keys in (64, 128))


def forward_variants(chosen: QueryTiles) -> list[QueryTiles]:
    return [*_query_variants(chosen), replace(chosen, take_turns=not chosen.take_turns)]


def backward_variants(chosen: BackwardTiles) -> list[BackwardTiles]:
    split = replace(chosen.keys, lean=False, sums_queries=False)
    keys = [chosen.keys, replace(chosen.keys, rows_in_registers=0)]
    if chosen.keys.keys == 128:  # the kernel for wide heads cannot sum dQ
        keys.append(replace(chosen.keys, lean=True, sums_queries=True))
    variants = [chosen._replace(keys=one) for one in keys]
    return list(dict.fromkeys(variants + [BackwardTiles(one, split) for one in _query_variants(chosen.queries)]))


def _compile(spec: Spec, operands: Operands, variant: QueryTiles | BackwardTiles) -> Callable[[], Any] | None:
    if isinstance(variant, QueryTiles):
        launch = sm90.forward(spec, operands, device.HOPPER, variant)
    else:
        launch = sm90.backward(spec, operands, device.HOPPER, Wanted(), variant)
    try:
        logs = [compiler.compile_program(program).log for program in launch.programs.values()]
    except RuntimeError:
        return None
    rings = {"forward": "kKeyStages", "queries": "kKeyStages", "keys": "kQueryStages"}
    stages = [int(dict(one.constants)[rings[role]]) for role, one in launch.programs.items() if role in rings]
    if any(re.search(r"[1-9]\d* bytes spill|C75\d\d", log) for log in logs) or min(stages) < 2:
        return None

    attributes, outputs = launch.attributes(), cuda.forward(spec, operands)

    @jax.jit
    def run(operands: Operands, outputs: Any) -> Any:
        if isinstance(variant, QueryTiles):
            return ffi.forward(launch.target, spec, operands, **attributes)
        return ffi.backward(launch.target, spec, operands, outputs, Cotangents(operands.query), Wanted(), **attributes)

    return lambda: run(operands, outputs)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / _CALLS


def sweep(name: str) -> None:
    case = CASES[name]
    shapes = [(case.batch, case.tokens, heads, case.head_size) for heads in (case.heads, case.kv_heads, case.kv_heads)]
    operands = Operands(*(jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)))
    spec = Spec(scale=case.head_size**-0.5, left=case.left, right=0)
    traits = Traits.of(spec, operands)
    for variants in (
        forward_variants(sm90.forward_tiles(spec, operands, traits)),
        backward_variants(tiles.backward(traits, Wanted(), False)),
    ):
        with ThreadPoolExecutor() as pool:
            compiled = pool.map(lambda variant: _compile(spec, operands, variant), variants)
        calls = {variant: call for variant, call in zip(variants, compiled, strict=True) if call is not None}
        rounds = [[_seconds(call) for call in calls.values()] for _ in range(_ROUNDS)]
        for variant, times in zip(calls, zip(*rounds, strict=True), strict=True):
            mark = "*" if variant == variants[0] else " "
            print(f"{name} {statistics.median(times) * 1e3:8.3f} ms {mark} {variant}", flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"unknown cases {sorted(unknown)}; expected some of {list(CASES)}")
    if jax.default_backend() != "gpu" or device.architecture() != device.HOPPER:
        sys.exit("the sweep needs a Hopper GPU")
    for chosen_case in sys.argv[1:] or CASES:
        sweep(chosen_case)
