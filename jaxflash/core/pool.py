"""How a pool of pages lies in memory.

A row is one head of one token, of a key or of a value. Whatever its layout, backends get a pool as
`[outer, K, run * size]`: the axes before the heads merged into one, and those after them into another. That reshape
moves nothing, and leaves the heads where sharding looks for them.
"""

import math
from typing import Any, NamedTuple

# The axes of each layout, but for the last. "side" is 0 for keys and 1 for values.
LAYOUTS = {
    "NHD": ("page", "slot", "head"),
    "HND": ("page", "head", "slot"),
    "head_major": ("head", "page", "slot"),
    "interleaved": ("page", "slot", "head", "side"),  # users see the last two as one axis
    "stacked": ("page", "side", "slot", "head"),
}


class Pool(NamedTuple):
    """What sharding and vmap leave unchanged of a pool."""

    layout: str
    pages: int  # in one layer
    page_size: int
    value_size: int
    is_layered: bool = False  # whether it has a leading axis of layers

    @property
    def has_both_sides(self) -> bool:
        return "side" in LAYOUTS[self.layout]

    def sizes(self, heads: Any = 1) -> dict[str, Any]:
        """Of one layer's axes, in order."""
        known = {"page": self.pages, "slot": self.page_size, "side": 2, "head": heads}
        return {axis: known[axis] for axis in LAYOUTS[self.layout]}

    def step(self, axis: str) -> int:
        """How many of one head's rows lie between neighbours along an axis. Along "head", that is the `run`."""
        names, sizes = list(self.sizes()), list(self.sizes().values())
        if axis == "layer":
            return math.prod(sizes)
        return math.prod(sizes[names.index(axis) + 1 :]) if axis in names else 0

    @property
    def run(self) -> int:
        """How many rows of one head lie side by side."""
        return self.step("head")

    def layers(self, merged: Any) -> int:
        return merged.shape[-3] * self.run // self.step("layer")

    def merge(self, stored: Any) -> Any:
        """A pool as users keep it, as `[outer, K, run * size]`."""
        if self.layout == "interleaved":
            stored = stored.reshape(*stored.shape[:-2], stored.shape[-2] // 2, 2, stored.shape[-1])
        at = self.is_layered + LAYOUTS[self.layout].index("head")
        # An explicit mesh lets a reshape split or merge only one group of axes.
        stored = stored.reshape(*stored.shape[: at + 1], math.prod(stored.shape[at + 1 :]))
        return stored.reshape(math.prod(stored.shape[:at]), *stored.shape[at:])

    def stored_shape(self, merged: Any) -> tuple[int, ...]:
        """The shape that `merge` started from."""
        sizes = self.sizes(merged.shape[-2])
        if self.layout == "interleaved":
            sizes["head"] *= sizes.pop("side")
        return (*(self.layers(merged),) * self.is_layered, *sizes.values(), merged.shape[-1] // self.run)

    def place(self, layer: Any, page: Any, slot: Any, side: int) -> Any:
        """The number of a token's row among those of one head."""
        return (
            layer * self.step("layer") + page * self.step("page") + slot * self.step("slot") + side * self.step("side")
        )
