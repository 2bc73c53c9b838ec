"""Compiles every contender, compares their results, and times them in turn."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.cli import machine, terminal
from jaxflash.cli.bench import contenders, holding, workload
from jaxflash.cli.bench.cases import Case, Step
from jaxflash.cli.bench.contenders import CONTROL, OURS, PEERS
from jaxflash.cli.bench.flex import FlexRunner
from jaxflash.cli.bench.runners import JaxRunner, Runner, Timer, TorchRunner
from jaxflash.cli.bench.workload import Inputs

HELD = "held-"  # and a count of multiprocessors: jaxflash without those

_AGREEMENT = 2e-2  # norm(difference) / norm(result); two right bfloat16 kernels differ by about a quarter of it
_FP8_AGREEMENT = 5e-2  # rounding the weights to e4m3 costs about half of it
_LEAST_ROUNDS = 4
_SAMPLE_SECONDS = 25e-3  # each sample starts an idle device and waits for it, which can take 0.5 ms

# On a GPU, dispatch would hide a call that these rates put under so many seconds, so it is chained so many times.
_OPERATIONS_PER_SECOND, _BYTES_PER_SECOND = 6e14, 3e12
_CHAINS = {6e-6: 32, 1.5e-4: 8}


@dataclass
class Measurement:
    seconds: float | None = None  # the median for one call
    temporary_bytes: int | None = None
    difference: float | None = None  # from the first contender with finite results, in the result where it is greatest
    unsupported: str | None = None
    failure: str | None = None


@dataclass
class Row:
    case: Case
    passes: str
    chain: int
    measurements: dict[str, Measurement] = field(default_factory=dict)

    @property
    def agreement(self) -> float:
        return _FP8_AGREEMENT if self.case.fp8 else _AGREEMENT

    @property
    def has_failed(self) -> bool:
        """Whether jaxflash is at fault: it did not run, it disagrees with itself, or no peer bears it out.

        A peer whose results are not finite has no say.
        """
        found = {name: one.difference for name, one in self.measurements.items() if one.difference is not None}
        own = [difference for name, difference in found.items() if name not in PEERS]
        peers = [difference for name, difference in found.items() if name in PEERS and math.isfinite(difference)]
        is_consistent = all(difference <= self.agreement for difference in own)
        return self.measurements[OURS].seconds is None or not is_consistent or min(peers, default=0) > self.agreement

    def teraflops(self, name: str) -> float | None:
        seconds = self.measurements[name].seconds
        return seconds and workload.operations(self.case, self.passes) / seconds / 1e12

    def speedup(self, name: str) -> float | None:
        """A contender's time over ours."""
        theirs, ours = self.measurements[name].seconds, self.measurements[OURS].seconds
        return theirs / ours if theirs and ours else None


@contextlib.contextmanager
def _recorded_in(measurement: Measurement) -> Iterator[None]:
    """Lets the run go on when one contender cannot."""
    try:
        yield
    except contenders.Unsupported as error:
        measurement.unsupported = str(error)
    except Exception as error:
        measurement.failure = "out of memory" if "RESOURCE_EXHAUSTED" in str(error) else terminal.one_line(error)


def _chain(case: Case, passes: str) -> int:
    if isinstance(case, Step) or case.fp8:  # these are long enough, and their results are no queries
        return 1
    computing = workload.operations(case, passes) / _OPERATIONS_PER_SECOND
    reading = workload.least_bytes(case, passes) / _BYTES_PER_SECOND
    if not machine.has_gpu() or case.output_size != case.head_size:  # an output must fit as the next query
        return 1
    return next((chain for seconds, chain in _CHAINS.items() if max(computing, reading) < seconds), 1)


def _differences(results: dict[str, jax.Array], expected: dict[str, jax.Array]) -> dict[str, jax.Array]:
    def norm(array: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(jnp.square(array)))

    results, expected = jax.tree.map(lambda array: array.astype(jnp.float32), (results, expected))
    # Where a result should be zero, rounding noise is measured against a small floor instead.
    return {name: norm(results[name] - one) / (norm(one) + 1e-3 * one.size**0.5) for name, one in expected.items()}


class _Race:
    """One row's contenders, from compilation to timing."""

    def __init__(self, case: Case, passes: str, names: Sequence[str], implementation: str | None) -> None:
        self.row = Row(case, passes, _chain(case, passes), {name: Measurement() for name in names})
        self._shapes = workload.random_shapes(case)
        self._runners: dict[str, Runner] = {}
        self.compilations: list[Any] = [self._compile_comparison]
        for name in names:
            # Libraries are imported here, on one thread.
            with _recorded_in(self.row.measurements[name]):
                attend = contenders.attend(name, case, implementation)
                self.compilations.append(functools.partial(self._compile, name, attend))

    def _differentiated(self, name: str) -> list[str]:
        return contenders.differentiated(name, self.row.case) if self.row.passes == "both" else []

    def _compile_comparison(self) -> None:
        self._compared = {"out": self._shapes["d_out"]} | {
            name: self._shapes[name] for name in self._differentiated(CONTROL)
        }
        self._differences = jax.jit(_differences).lower(self._compared, self._compared).compile()

    def _compile(self, name: str, attend: contenders.Attend) -> None:
        with _recorded_in(self.row.measurements[name]):
            runner: Runner
            if name in ("pytorch", "fa2"):
                runner = TorchRunner(attend, self._differentiated(name))
            elif name == "flex":
                device = "cuda" if machine.has_gpu() else "cpu"
                runner = FlexRunner(self.row.case, self._differentiated(name), device)
            else:
                shapes = self._shapes | workload.integers(self.row.case)
                derivative = None if name == CONTROL else self.row.case.derivative
                # XLA aborts the process when it records cuDNN's dropout in a command buffer.
                records = name != "cudnn" or not self.row.case.dropout
                runner = JaxRunner(attend, self._differentiated(name), shapes, self.row.chain, derivative, records)
            self.row.measurements[name].temporary_bytes = runner.temporary_bytes
            self._runners[name] = runner

    def _compare(self, inputs: Inputs) -> list[str]:
        """Returns the contenders that ran."""
        if "sinks" in inputs:  # the peers have none
            inputs = inputs | {"sinks": jax.device_put(np.full(inputs["sinks"].shape, -np.inf, np.float32))}
        ran: list[str] = []
        first = None
        for name in filter(self._runners.__contains__, self.row.measurements):
            with _recorded_in(measurement := self.row.measurements[name]):
                results = self._runners[name].results(inputs)
                results = {result: results[result] for result in self._compared}
                ran.append(name)
                if not contenders.should_agree(name, self.row.case):
                    continue
                if first is None:
                    first, expected = name, results
                differences = jax.device_get(self._differences(results, expected))
                worst = max(differences, key=lambda result: np.nan_to_num(differences[result], nan=np.inf))
                measurement.difference = float(differences[worst])
                result = worst if worst == "out" else f"d_{worst}"
                if not math.isfinite(measurement.difference):
                    measurement.failure = f"{result} is not finite"
                    first = None if name == first else first  # nothing can be compared with it
                elif measurement.difference > self.row.agreement:
                    measurement.failure = f"{result} differs from that of {first} by {measurement.difference:.2g}"
        return ran

    def run(self, inputs: Inputs, seconds: float, rest: float, held: Sequence[int]) -> Row:
        timers: dict[str, tuple[Timer, int]] = {}
        for name in self._compare(inputs):
            with _recorded_in(self.row.measurements[name]):
                timer = self._runners[name].timer(inputs)
                if machine.has_gpu():
                    timer(1)  # loads the kernels and records the command buffers
                # Waiting for a GPU takes as long as a short launch, and would make its samples too short.
                launch_seconds = timer(1) * self.row.chain
                if machine.has_gpu() and 8 * launch_seconds < _SAMPLE_SECONDS:
                    launch_seconds = timer(math.ceil(_SAMPLE_SECONDS / 2 / launch_seconds)) * self.row.chain
                timers[name] = timer, math.ceil(_SAMPLE_SECONDS / launch_seconds)
        for count in held if OURS in timers else ():
            self.row.measurements[name := f"{HELD}{count}"] = Measurement()
            timers[name] = holding.beside(timers[OURS][0], count), timers[OURS][1]

        samples: dict[str, list[float]] = {name: [] for name in timers}
        order, rounds, end = list(timers), 0, time.perf_counter() + seconds
        while order and (rounds < _LEAST_ROUNDS or time.perf_counter() < end):
            for name in order:
                timer, launches = timers[name]
                time.sleep(rest)
                with _recorded_in(self.row.measurements[name]):
                    samples[name].append(timer(launches))
            order, rounds = [*order[1:], order[0]], rounds + 1  # so that nobody always runs first
        for name, times in samples.items():
            self.row.measurements[name].seconds = statistics.median(times) if times else None
        self._runners.clear()  # which ends any process of theirs
        return self.row


def measure(
    cases: Sequence[Case],
    passes: Sequence[str],
    seconds: float,
    peers: Sequence[str] | None = None,
    implementation: str | None = None,
    rest: float = 0.0,
    held: Sequence[int] = (),
) -> Iterator[Row]:
    """Times each case in each of `passes` for about `seconds`, idling for `rest` seconds before each burst of calls.

    Everything is compiled, side by side, before anything is timed. jaxflash is timed again with each count of `held`
    multiprocessors.
    """
    races: dict[Case, list[_Race]] = {}
    for case in cases:
        names = [OURS, *[CONTROL] * case.control, *(contenders.default_peers(case) if peers is None else peers)]
        for one in passes:
            if case.has(one):
                races.setdefault(case, []).append(_Race(case, one, names, implementation))
    every_race = [race for of_case in races.values() for race in of_case]
    key = jax.random.key(0, impl="rbg")  # much quicker to compile than the default generator

    def compile_inputs(case: Case) -> Any:
        return jax.jit(functools.partial(workload.random_arrays, case)).lower(key).compile()

    with terminal.progress() as progress:
        with machine.compiling_threads() as pool:
            # Backward passes take longest, so they start first.
            ordered = sorted(every_race, key=lambda race: race.row.passes != "both")
            jobs = [pool.submit(compilation) for race in ordered for compilation in race.compilations]
            makers = {case: pool.submit(compile_inputs, case) for case in races}
            for job in progress.track(
                as_completed([*jobs, *makers.values()]), len(jobs) + len(makers), description="compiling"
            ):
                job.result()

        task = progress.add_task("", total=len(every_race))
        for case, of_case in races.items():
            inputs = makers[case].result()(key) | jax.device_put(workload.integers(case))
            for race in of_case:
                progress.update(task, description=f"timing {case.name}, {race.row.passes}")
                yield race.run(inputs, seconds, rest, held)
                progress.advance(task)
            del inputs
