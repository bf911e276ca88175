"""A call's arguments as a tree, whose leaves are arrays and numbers."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from typing_ext.compat import NumbaError, kernels, typeof

from .array import ALIGNMENT, Array, Buffer, Scalar
from .reading import describe, of_numpy


class Composite:
    """A value that holds the user's arrays and numbers, such as an epilog or an MX array.

    `_parts` is a hashable description of all that cannot change, and then what the value holds.
    """

    @property
    def _parts(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @classmethod
    def _of_parts(cls, description: Any, /, *held: Any) -> object:
        """Make a like value that holds other things. A plan gets one that holds specs."""
        raise NotImplementedError

    def _members(self) -> Sequence[object]:
        """Return what a kernel gets, in the order of the value's Numba type."""
        return self._parts[1:]


class Node(NamedTuple):
    """A branch of the tree. A child is another branch, None, or the number of a leaf."""

    kind: Callable[..., Any]
    description: Hashable
    children: tuple["Node | int | None", ...]


def leaf_of(value: object) -> object:
    """Return the description of an array or a record, and anything else as it is."""
    array = of_numpy(np.asarray(value)) if isinstance(value, np.void) else describe(value)
    if array and isinstance(value, (np.void, kernels.DeviceRecord)):
        return replace(array, layout="record")
    return array or value


def flatten(value: object, leaves: list[object]) -> Node | int | None:
    """Return the tree's structure, and append its leaves."""
    description, children = None, value
    if isinstance(value, Composite):
        description, *children = value._parts
    elif isinstance(value, (cuda.In, cuda.Out)):
        children = [value.value]
    elif value is None:
        return None
    elif not isinstance(value, tuple):
        leaves.append(leaf_of(value))
        return len(leaves) - 1
    return Node(type(value), description, tuple([flatten(x, leaves) for x in children]))  # type: ignore[attr-defined]


def rebuild(node: Node | int | None, leaves: Sequence[object]) -> Any:
    """Reverse `flatten`, with other leaves."""
    if not isinstance(node, Node):
        return None if node is None else leaves[node]
    kind: Any = node.kind
    children = [rebuild(child, leaves) for child in node.children]
    if issubclass(kind, Composite):
        return kind._of_parts(node.description, *children)
    return tuple.__new__(kind, children) if issubclass(kind, tuple) else kind(*children)


def spec_of(number: int, leaf: object) -> Array | Scalar:
    """Return all that a plan may know of a leaf: not its address, its stream or its value."""
    owner = Buffer("argument", number)
    if isinstance(leaf, Array):
        return replace(leaf, owner=owner, address=leaf.address % ALIGNMENT, stream=0, original=None)
    try:
        return Scalar(owner, type(leaf), typeof(leaf))
    except (NumbaError, ValueError):
        return Scalar(owner, type(leaf), None)


def arrays_in(value: object) -> Iterator[Array]:
    """Yield every array in a value, looking into composites, tuples, lists and dictionaries."""
    if isinstance(value, (Composite, tuple, list, dict)):
        held = value._parts[1:] if isinstance(value, Composite) else value
        for item in held.values() if isinstance(held, dict) else held:
            yield from arrays_in(item)
    elif array := describe(value):
        yield array
