"""Annotations for the values that device code handles.

Numba ignores annotations, so these serve readers, editors and mypy. They describe run-time values.
A typing rule takes Numba's types instead, and is annotated with those.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Index = tuple[int, ...]
Shape = tuple[int, ...]
Data = TypeVar("Data")  # a number, a vector, or a tuple of them
Combiner = Callable[[Data, Data], Data]  # an associative operation, such as operator.add


class Vector(Protocol):
    """Lanes in registers. Operators take another vector or a scalar, and work lane by lane."""

    def __getattr__(self, name: str) -> Any: ...
    def __len__(self) -> int: ...
    def __getitem__(self, lanes: int | slice, /) -> Any: ...
    def __abs__(self) -> "Vector": ...
    def __neg__(self) -> "Vector": ...
    def __add__(self, other: "Vector | complex", /) -> "Vector": ...
    def __sub__(self, other: "Vector | complex", /) -> "Vector": ...
    def __mul__(self, other: "Vector | complex", /) -> "Vector": ...
    def __truediv__(self, other: "Vector | complex", /) -> "Vector": ...
    def __radd__(self, other: complex, /) -> "Vector": ...
    def __rsub__(self, other: complex, /) -> "Vector": ...
    def __rmul__(self, other: complex, /) -> "Vector": ...
    def __rtruediv__(self, other: complex, /) -> "Vector": ...
    def __and__(self, other: "Vector | int", /) -> "Vector": ...
    def __or__(self, other: "Vector | int", /) -> "Vector": ...
    def __lt__(self, other: "Vector | float", /) -> "Vector": ...
    def __le__(self, other: "Vector | float", /) -> "Vector": ...
    def __gt__(self, other: "Vector | float", /) -> "Vector": ...
    def __ge__(self, other: "Vector | float", /) -> "Vector": ...


class Position(Protocol):
    """Where the lanes that an epilog stage sees lie in the result."""

    row: int
    column: int
    batch: Index
    index: Index
    columns: Vector
    inside: Vector


class DeviceArray(Protocol):
    """An array inside a kernel."""

    shape: Shape
    strides: tuple[int, ...]
    size: int
    itemsize: int
    flat: "DeviceArray"

    def __len__(self) -> int: ...
    def __getitem__(self, index: int | Index, /) -> Any: ...
    def __setitem__(self, index: int | Index, value: object, /) -> None: ...


class DeviceMXArray(Protocol):
    """An MX array inside a kernel, blocked along its last axis."""

    data: DeviceArray
    scales: DeviceArray
    shape: Shape


class DeviceEpilog(Protocol):
    """An epilog inside a kernel."""

    def __call__(
        self, v: Vector, index: int | Index | Position, shape: Shape | None = None, /
    ) -> Vector: ...
