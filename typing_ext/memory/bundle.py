"""An array in several parts, such as elements and their scales, as one argument of a kernel."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

from ..codegen.define import Operation, Plan, Value, attributes
from ..compat import models, register_model, types
from ..compat.extensions import marshal_in_plain_launches


class Parts(types.BaseTuple):
    """A tuple to Numba, because a plain launch marshals no other compound argument."""

    types: tuple[Any, ...]

    def __len__(self) -> int:
        return len(self.types)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.types)

    def __getitem__(self, index: int) -> Any:
        return self.types[index]


class Bundle(Parts):
    """Its parts are attributes. A subclass names its methods, or what `load` and `store` call.

    The host value has `_parts()`, and `_plain_parts()` for a plain launch.
    """

    loader: Any
    storer: Any
    methods: ClassVar[dict[str, Operation]] = {}

    def __init_subclass__(cls) -> None:
        register_model(cls)(BundleModel)

    def __init__(self, name: str, parts: dict[str, Any]) -> None:
        self.names, self.types = tuple(parts), tuple(parts.values())
        self._label = name
        super().__init__(name)

    @property
    def key(self) -> tuple[Any, ...]:
        return self._label, self.types

    @property
    def mangling_args(self) -> tuple[str, list[Any]]:
        return self._label, list(self.types)


class BundleModel(models.StructModel):
    def __init__(self, manager: Any, bundle: Bundle) -> None:
        super().__init__(manager, bundle, list(zip(bundle.names, bundle, strict=True)))


def _part(place: int, bundle: Value) -> Any:
    return bundle.builder.extract_value(bundle.llvm, place)


@attributes(Bundle)
def _attribute(bundle: Bundle, name: str) -> Plan | Operation | None:
    if name not in bundle.names:
        return bundle.methods.get(name)
    place = bundle.names.index(name)
    return Plan(bundle[place], functools.partial(_part, place))


def _prepare_args(numba_type: Any, value: Any, **_: Any) -> tuple[Any, Any]:
    return numba_type, value._plain_parts() if isinstance(numba_type, Bundle) else value


marshal_in_plain_launches(_prepare_args, lambda numba_type: isinstance(numba_type, Bundle))
