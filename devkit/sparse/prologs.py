"""Prologs map the matrix's and the vector's elements before they are multiplied."""

import functools
from collections.abc import Callable

from typing_ext.codegen.define import DeviceFunction, inlined
from typing_ext.core.formats import Format
from typing_ext.vectors.rearrange import map_lanes

from .. import cpp
from ..epilogs.chain import Epilog

Prolog = Callable[..., object] | cpp.Code | str | bytes | None


def _refusal(name: str, prolog: Prolog) -> TypeError:
    return TypeError(
        f"{name} must be a function of one number, C++ source or LTO-IR, not {prolog!r:.60}"
    )


def _scalar_function(
    name: str, prolog: cpp.Code | str | bytes | Callable[..., object], format: Format
) -> Callable[..., object]:
    if isinstance(prolog, cpp.Code):
        return cpp.function(prolog, prolog.name, format.dtype, format.dtype)
    if isinstance(prolog, (str, bytes)):
        return cpp.function(prolog, name, format.dtype, format.dtype)
    if isinstance(prolog, Epilog) and not all(
        stage.is_pointwise for stage in prolog._numba_type_.stages
    ):
        raise _refusal(name, prolog)
    return prolog


def entering(name: str, prolog: Prolog, compute: Format) -> DeviceFunction:
    """Return the device function that takes lanes as loaded to lanes of the compute type."""
    if not (prolog is None or callable(prolog) or isinstance(prolog, (str, bytes, cpp.Code))):
        raise _refusal(name, prolog)
    return _entering(name, prolog, compute)


@functools.lru_cache(maxsize=256)
def _entering(name: str, prolog: Prolog, compute: Format) -> DeviceFunction:
    dtype = compute.dtype
    if prolog is None:
        return inlined(lambda v: v.astype(dtype))
    function = _scalar_function(name, prolog, compute.widened)
    wide = compute.widened.dtype
    return inlined(lambda v: map_lanes(function, v.astype(wide)).astype(dtype))
