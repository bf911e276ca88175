"""An array in several parts, such as elements and their scales, as one argument of a kernel."""

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar

from llvmlite import ir

from ..codegen.define import DeviceFunction, Operation, Plan, Value, attributes
from ..compat import DataModelManager, models, register_model
from ..compat import types as numba_types  # Numba's tuples have an attribute named `types`.
from ..compat.extensions import marshal_in_plain_launches


class Parts(numba_types.BaseTuple):
    """A type that is a tuple to Numba, as a plain launch marshals no other compound argument."""

    types: tuple[numba_types.Type, ...]

    def __len__(self) -> int:
        return len(self.types)

    def __iter__(self) -> Iterator[numba_types.Type]:
        return iter(self.types)

    def __getitem__(self, index: int) -> numba_types.Type:
        return self.types[index]


class Bundle(Parts):
    """The type of an argument whose named parts are its attributes.

    A subclass sets its `methods`, or the `loader` and `storer` that `load` and `store` call. The
    host value has `_parts()`, and `_plain_parts()` for a plain launch.
    """

    loader: DeviceFunction
    storer: DeviceFunction
    methods: ClassVar[dict[str, Operation]] = {}

    def __init_subclass__(cls) -> None:
        register_model(cls)(BundleModel)

    def __init__(self, name: str, parts: Mapping[str, numba_types.Type]) -> None:
        self.names, self.types = tuple(parts), tuple(parts.values())
        self._label = name
        super().__init__(name)

    @property
    def key(self) -> tuple[Hashable, ...]:
        return self._label, self.types

    @property
    def mangling_args(self) -> tuple[str, list[numba_types.Type]]:
        return self._label, list(self.types)


class BundleModel(models.StructModel):
    def __init__(self, manager: DataModelManager, bundle: Bundle) -> None:
        super().__init__(manager, bundle, list(zip(bundle.names, bundle, strict=True)))


def _part(place: int, bundle: Value) -> ir.Value:
    return bundle.builder.extract_value(bundle.llvm, place)


@attributes(Bundle)
def _attribute(bundle: Bundle, name: str) -> Plan | Operation | None:
    if name not in bundle.names:
        return bundle.methods.get(name)
    place = bundle.names.index(name)
    return Plan(bundle[place], functools.partial(_part, place))


def _prepare_args(
    numba_type: numba_types.Type, value: Any, **_: object
) -> tuple[numba_types.Type, object]:
    return numba_type, value._plain_parts() if isinstance(numba_type, Bundle) else value


marshal_in_plain_launches(_prepare_args, lambda numba_type: isinstance(numba_type, Bundle))
