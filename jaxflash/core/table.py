"""The columns of the table in `core.spec`, whose rows are the annotations of its fields."""

import typing
from collections.abc import Callable
from typing import Any, NamedTuple


class Row(NamedTuple):
    """What every layer needs to know of one array.

    `axes` begins with the batch axes, which vmap adds to and sharding splits: `*B`, or `*b` if any of them may have
    size 1. Sharding also splits the heads: `N` query heads, `K` KV heads, or `n`, which is N or 1. Other axes stay
    whole, and a small letter may have size 1. The gradient of an array is summed over the axes that it broadcasts on.
    """

    axes: str
    dtype: str  # a NumPy name; "element" is that of the query, and "any" is told when the call runs
    public: str | None = None  # what a refusal calls it; None if every backend must serve it
    differentiable: bool = False
    is_tail: bool = False  # whether the field is a tuple of such arrays
    asked_by: str | None = None  # of a result: the flag in `Spec` without which it is left out
    native_name: str | None = None  # in C++, where the field's own name is taken

    @property
    def broadcasts(self) -> bool:
        return self.axes.startswith("*b")

    @property
    def head_axis(self) -> int | None:
        """Counted from the end."""
        axes = self.axes.split()
        return next((index - len(axes) for index, axis in enumerate(axes) if axis in ("N", "K", "n")), None)


class Scalar(NamedTuple):
    """A number that native code gets from a static option."""

    native_type: str  # "float", "int", "unsigned" or "bool"
    encode: Callable[[Any], Any] = lambda value: value or 0
    native_name: str | None = None  # if not that of the option


class Option:
    """What every layer needs to know of one static option. A call uses it when it is not at its default."""

    def __init__(self, public: str | None, *scalars: Scalar) -> None:
        self.public = public  # as in `Row`
        self.scalars = scalars


def rows_of(fields: type) -> dict[str, Any]:
    """The `Row` or `Option` of each field that has one, in order."""
    hints = typing.get_type_hints(fields, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}
