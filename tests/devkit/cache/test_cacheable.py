"""Ordinary code has a key, which compiling does not change and another process finds again."""

import dataclasses
import enum
import math
import operator
from unittest import mock

import numpy as np
import pytest
from llvmlite import ir
from ml_dtypes import bfloat16, float8_e4m3fn
from numba import cuda
from numba.cuda import extending, fp16, libdevice, types

import devkit as dk
from devkit.cache import compiled
from devkit.cache.identity import Identity
from devkit.cache.store import Entry
from devkit.runtime import calls
from devkit.runtime.device.target import Target
from tests.processes import output_of
from typing_ext.compat import kernels

X = np.ones((256, 256), bfloat16)
ROW, INDICES = np.ones(256, np.float32), np.arange(257, dtype=np.int32)


@dk.epilog
def scaled(v, at, scale):
    return dk.map_lanes(math.erf, v) * dk.load(scale, at) + np.float32(at.row)


def launches_of(call, capability=(9, 0)):
    """Return the launches that a host call would make on such a GPU."""
    with (
        mock.patch.object(calls, "target_of", return_value=Target("GPU", 0, capability, 132)),
        mock.patch.object(calls, "execute", side_effect=InterruptedError) as execute,
        pytest.raises(InterruptedError),
    ):
        call()
    return execute.call_args.args[0].launches


def csr():
    return dk.sparse.CSR(ROW, INDICES[:-1], INDICES, X.shape)


CALLS = {
    "apply": lambda: dk.apply(X, dk.bias(ROW) | dk.gelu | dk.dropout(0.5, 1) | scaled(ROW)),
    "hopper": lambda: dk.matmul(X, X, dk.bias(ROW) | dk.relu, alpha=2, c=X),
    "gated": lambda: dk.matmul(X, X, gate=dk.silu, dtype=np.float32),
    "fp8": lambda: dk.matmul(X.astype(float8_e4m3fn), X.astype(float8_e4m3fn).T, a_scale=ROW),
    "skinny": lambda: dk.matmul(X[:4], X.astype(float8_e4m3fn).T),
    "swapped": lambda: dk.matmul(X, X.astype(float8_e4m3fn).T),
    "warps": lambda: dk.matmul(X[:, 1:], X[1:]),
    "thin": lambda: dk.matmul(ROW[None], X.astype(np.float32)),
    "doubles": lambda: dk.matmul(X.astype(np.complex128), X.astype(np.complex128)),
    "plain": lambda: dk.matmul(X[:, :0], X[:0]),
    "groups": lambda: dk.matmul(X, X[None], groups=INDICES[-1:]),
    "sums": lambda: dk.apply(X[:, 1:], dk.stages.row_sums(ROW)),
    "rms_norm": lambda: dk.rms_norm(X, ROW),
    "layer_norm": lambda: dk.layer_norm(X, ROW, ROW),
    "softmax": lambda: dk.softmax(X),
    "swiglu": lambda: dk.swiglu(X, X),
    "quantize": lambda: dk.mx.quantize(X, layout="tiled"),
    "csr": lambda: dk.sparse.matmul(csr(), ROW, matrix_prolog=lambda v: v + v),
    "scatter": lambda: dk.sparse.matmul(csr().T, X, epilog=dk.relu),
    "dia": lambda: dk.sparse.matmul(dk.sparse.DIA(X[:2], [0, 1], X.shape), ROW),
}


def keys_of_our_kernels():
    launches = [launch for call in CALLS.values() for launch in launches_of(call)]
    return {Identity(launch.kernel, launch.signature).digest: launch.name for launch in launches}


@pytest.mark.slow
def test_our_own_kernels_have_the_same_keys_in_another_process():
    keys = keys_of_our_kernels()
    kinds = {f"matmul_{kind}" for kind in ("hopper", "swapped", "skinny", "warps", "thin", "plain")}
    assert len(keys) >= len(CALLS) and kinds <= set(keys.values())
    program = f"import devkit; from {__name__} import *; print(keys_of_our_kernels())"
    assert output_of(program, PYTHONHASHSEED="1") == str(keys)


def is_stored(kernel, signature):
    """Return whether a second request comes from the cache, after the first has lowered it."""
    lower = mock.Mock(side_effect=lambda: kernels.lower(kernel, signature, (9, 0, "a")))
    for _ in range(2):
        entry = Entry({"kind": "test"})
        compiled.through_cache("test", (kernel, signature), lower, lambda *_, e=entry: e, id)
    return lower.call_count == 1


@pytest.mark.parametrize(
    "name", [n if n == "apply" else pytest.param(n, marks=pytest.mark.slow) for n in CALLS]
)
def test_our_own_kernels_are_stored(name, cache_folder):
    launch = launches_of(CALLS[name])[0]
    assert is_stored(launch.kernel, launch.signature)


@pytest.mark.parametrize(
    "module",
    [cuda, fp16, cuda.atomic, libdevice, types, math, operator, dk, dk.tile, dk.mx, dk.approx],
    ids=lambda module: module.__name__,
)
def test_every_function_and_type_of_a_library_has_a_key(module):
    values = [getattr(module, name) for name in dir(module) if not name.startswith("_")]
    functions = [value for value in values if callable(value) and value is not cuda.compile]
    assert len({Identity(lambda f=f: f.shape).digest for f in functions}) > len(functions) / 2


class Mode(enum.IntEnum):
    FAST, EXACT = range(2)


@dataclasses.dataclass(frozen=True)
class Options:
    bits: int | None = 32
    mode: Mode = Mode.FAST


OPTIONS = Options()


def clamp(x, limit=6):
    raise NotImplementedError


@extending.overload(clamp)
def _clamp(x, limit=6):
    from numba.cuda.np import numpy_support

    if not isinstance(x, types.Float) or hasattr(x, "ndim"):
        raise TypeError("clamp takes a float, not {}".format(x))  # noqa: UP032
    wide = numpy_support.as_dtype(getattr(types, f"float{OPTIONS.bits}")).type
    if OPTIONS.mode is Mode.FAST:
        return lambda x, limit=6: min(wide(x), wide(limit))


def _emit_lane(context, builder, signature, args):
    return ir.Constant(ir.IntType(32), 3)


@extending.intrinsic
def lane(context):
    return types.int32(), _emit_lane


def test_a_kernel_with_an_overload_and_an_intrinsic_is_stored(cache_folder):
    @cuda.jit
    def kernel(x):
        shared = cuda.shared.array(32, np.float32)
        shared[cuda.threadIdx.x] = clamp(x[cuda.grid(1)]) * math.pi + Mode.EXACT.value
        cuda.syncthreads()
        cuda.atomic.add(x, lane(), libdevice.fast_expf(shared[x.shape[0] % 32]))

    assert is_stored(kernel, (types.float32[::1],))


@pytest.mark.parametrize("kind", ["overload", "intrinsic"])
def test_a_result_that_numba_kept_from_before_an_edit_is_not_stored(kind, cache_folder):
    gain = 2

    def by_overload():
        raise NotImplementedError

    @extending.overload(by_overload)
    def _():
        kept = gain
        return lambda: kept

    @extending.intrinsic
    def by_intrinsic(context):
        kept = gain
        return types.int64(), lambda context, *_: context.get_constant(types.int64, kept)

    get = by_overload if kind == "overload" else by_intrinsic

    @cuda.jit
    def kernel(x):
        x[0] = get()

    assert is_stored(kernel, (types.int64[::1],))
    gain = 3
    assert not is_stored(kernel, (types.int64[::1],))


def test_a_device_function_that_was_handed_a_module_is_not_stored(cache_folder):
    """Numba keeps what it read from the module, and nothing tells whether that has changed."""
    get = cuda.jit(device=True)(lambda module: module.pi)

    @cuda.jit
    def kernel(x):
        x[0] = get(math)

    assert not is_stored(kernel, (types.float32[::1],))


@pytest.mark.slow
def test_the_modules_that_a_first_compile_loads_do_not_change_a_key():
    program = """
from numba import cuda
from devkit.cache.identity import Identity
from typing_ext.compat import kernels
def rule():
    from numba.cuda import mathimpl
    return cuda.fp16.hadd, mathimpl
before = Identity(rule).digest
kernels.lower(cuda.jit(lambda: None), (), (9, 0))
print(Identity(rule).digest == before)
"""
    assert output_of(program) == "True"


def test_an_overload_that_ran_before_devkit_was_imported_is_not_trusted():
    program = """
from numba.cuda import extending
from numba.cuda.typing import templates
def stub(): pass
extending.overload(stub)(lambda: None)
templates.builtin_registry.functions[-1](None).generic((), {})
from devkit.cache import frozen, identity
print(frozen.is_current(identity.Identity(stub)))
"""
    assert output_of(program) == "False"
