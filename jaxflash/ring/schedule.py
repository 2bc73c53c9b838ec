"""Where each device's tokens lie in the sequence, and how far keys must travel round the ring."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxflash.arguments.options import describe

Index = Any  # an int, a NumPy array of all the cases, or the traced value on one device
Tree = TypeVar("Tree")
State = TypeVar("State")


def ring_size(axis_name: Hashable) -> int:
    """How many devices lie along this axis or tuple of axes. Raises if they cannot form a ring."""
    try:
        hash(axis_name)  # `axis_size` takes a list too, which jit could not
        devices = jax.lax.axis_size(axis_name)
    except (NameError, TypeError) as error:
        raise ValueError(
            f"axis_name must name an axis of an enclosing shard_map or pmap, but got {describe(axis_name)}"
        ) from error
    if isinstance(axis_name, tuple):
        # `ppermute` numbers devices in the mesh's order, and `axis_index` in the tuple's.
        in_mesh_order = tuple(name for name in jax.sharding.get_abstract_mesh().axis_names if name in axis_name)
        if in_mesh_order != axis_name:
            raise ValueError(f"axis_name must list mesh axes in the mesh's order, {in_mesh_order}, but got {axis_name}")
    return devices


class Pair(NamedTuple):
    """One of a device's query chunks, and one of the key chunks that it holds at the moment."""

    query: int
    key: int


@dataclass(frozen=True)
class Ring:
    """At hop h, device d holds the keys of device `d - h`.

    A device's tokens are one chunk of the sequence, or in the zigzag layout two: chunks `d` and `2 * devices - 1 - d`.
    """

    axis_name: Hashable
    devices: int
    chunks: int
    query_chunk_size: int
    key_chunk_size: int
    left: int | None
    right: int | None

    def pairs(self) -> list[Pair]:
        return [Pair(*pair) for pair in itertools.product(range(self.chunks), repeat=2)]

    def starts(self, pair: Pair, device: Index, hop: Index) -> tuple[Index, Index]:
        """The positions in the whole sequence of a pair's first query and first key."""
        query_chunk, key_chunk = (
            2 * self.devices - 1 - owner if chunk else owner
            for chunk, owner in zip(pair, (device, (device - hop) % self.devices), strict=True)
        )
        return query_chunk * self.query_chunk_size, key_chunk * self.key_chunk_size

    def sees(self, pair: Pair, device: Index, hop: Index) -> Index:
        """Whether the window lets any query of the pair see any of its keys."""
        first_query, first_key = self.starts(pair, device, hop)
        offset = first_query - first_key
        in_reach_behind = self.left is None or offset - self.left < self.key_chunk_size
        in_reach_ahead = self.right is None or offset + self.right + self.query_chunk_size > 0
        return in_reach_behind & in_reach_ahead

    def cases(self, hops: range) -> tuple[np.ndarray, np.ndarray]:
        """Every device at every one of these hops, for deciding while tracing what holds for all of them."""
        return np.arange(self.devices)[:, None], np.array(hops)[None]

    def trips(self) -> list[range]:
        """The hops to make: the fewest, one way round the ring and then the other, that reach every visible key."""
        if self.query_chunk_size == 0 or self.key_chunk_size == 0:
            return []
        needed = [
            hop
            for hop in range(1, self.devices)
            if any(np.any(self.sees(pair, np.arange(self.devices), hop)) for pair in self.pairs())
        ]
        # Leave out the widest gap. Of equal gaps the last wins, so a full ring goes one way only.
        gaps = itertools.pairwise([0, *needed, self.devices])
        behind, ahead = max(gaps, key=lambda gap: (gap[1] - gap[0], gap[0]))
        return [hops for hops in (range(1, behind + 1), range(-1, ahead - self.devices - 1, -1)) if hops]

    def shift(self, tree: Tree, hops: int) -> Tree:
        if hops == 0:
            return tree
        permutation = [(device, (device + hops) % self.devices) for device in range(self.devices)]
        return jax.lax.ppermute(tree, self.axis_name, permutation)

    def travel(
        self, hops: range, block: Tree, visit: Callable[[State, Tree, Index, range], State], state: State
    ) -> State:
        """Folds `visit(state, block, hop, the hops that it may be)` over the blocks that arrive at these hops.

        The next block is sent before the visit and does not depend on it, so the two overlap. The loop is rolled:
        unrolled, XLA would be free to fetch every block at once.
        """

        def send_and_visit(carry: tuple[State, Tree], hop: Index) -> tuple[tuple[State, Tree], None]:
            state, block = carry
            next_block = self.shift(block, hops.step)
            return (visit(state, block, hop, hops[:-1]), next_block), None

        block = self.shift(block, hops.step)
        if hops[:-1]:
            (state, block), _ = jax.lax.scan(send_and_visit, (state, block), np.array(hops[:-1], np.int32))
        return visit(state, block, hops[-1], hops[-1:])
