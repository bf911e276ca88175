"""One program in new processes, with one thing edited at a time."""

import types

import numpy as np
import pytest
from numba import cuda
from numba.cuda import extending

import devkit as dk
from devkit.cache import compiled, origins, store
from devkit.cache.identity import Identity
from devkit.cache.origins import Uncacheable
from devkit.cache.store import Entry
from tests.processes import output_of, python

PROGRAM = """
import collections, enum, numpy as np, devkit as dk
from numba import cuda
from numba.cuda.extending import intrinsic, overload

class Mode(enum.IntEnum):
    A = 11
GAIN, TABLE, POINT = 1.5, np.array([1, 12]), collections.namedtuple("P", "x y")(13, 2)
HALVES = dk.half2(14, 0)
negated = dk.ptx("neg.f32 $0, $1;", np.float32, np.float32)
in_cpp = dk.cpp.function('extern "C" __device__ int f() { return 15; }', "f", np.int32)
declared = cuda.declare_device("g", "int32()", link=cuda.CUSource("/* 16 */"))

def stub(x): pass
@overload(stub)
def _(x): return lambda x: x + 17

@intrinsic
def lowered(context):
    return cuda.types.int64(), lambda c, b, s, a: c.get_constant(s.return_type, 18)

@cuda.jit(device=True)
def deepest(x, extra=19):
    return x * GAIN + TABLE[1] + POINT.x + Mode.A + settings.inner.LIMIT + stub(x) + lowered()

def make(offset):
    @cuda.jit(device=True, fastmath=False)
    def middle(x):
        return deepest(x) + offset + negated(x) + in_cpp() + declared() + HALVES.x
    return middle
middle = make(20)

@dk.epilog
def stage(v, at, operand):
    return dk.map_lanes(lambda x: middle(x) - 21, v)

@cuda.jit(max_registers=64)
def kernel(x, epilog):
    dk.store(x, 0, epilog(dk.load(x, 0, 4), 0))

types = (dk.gelu | stage(np.ones(4, np.float32)))._numba_type_
unrelated = 22
"""


def digest(source, limit=23):
    settings, inner = types.ModuleType("settings"), types.ModuleType("inner")
    settings.inner, inner.LIMIT = inner, limit
    names = {"settings": settings, "__name__": __name__}
    exec(compile(source, "program.py", "exec"), names)
    return Identity(names["kernel"], names["types"]).digest


@pytest.mark.parametrize(
    "old, new",
    [
        *((str(n), str(n + 100)) for n in range(11, 22)),
        ("1.5", "-1.5"),
        ("neg.f32", "abs.f32"),
        ("x * GAIN", "x / GAIN"),
        ("fastmath=False", "fastmath=True"),
        ("max_registers=64", "max_registers=32"),
        ("dk.gelu |", "dk.gelu_tanh |"),
        ("dk.gelu |", "dk.bias(np.ones(4), 0) |"),
        ("np.ones(4, np.float32)", "np.ones(4, np.float16)"),
        ('"x y"', '"y x"'),
    ],
)
def test_an_edit_changes_the_key(old, new):
    assert old in PROGRAM
    assert digest(PROGRAM.replace(old, new)) != digest(PROGRAM)


def test_so_does_a_modules_attribute():
    assert digest(PROGRAM, limit=24) != digest(PROGRAM)


def test_what_the_code_does_not_depend_on_keeps_the_key():
    assert digest("\n\n" + PROGRAM.replace("= 22", "= object()")) == digest(PROGRAM)
    traced = PROGRAM.replace("max_registers=64", "lineinfo=True")
    assert digest("\n" + traced) != digest(traced)


def test_the_key_is_the_same_in_another_process():
    program = f"from {__name__} import *; print(digest(PROGRAM))"
    assert output_of(program, PYTHONHASHSEED="1") == digest(PROGRAM)


def test_linked_files_and_their_headers(tmp_path):
    source, header = tmp_path / "f.cu", tmp_path / "f.h"
    kernel, digests = cuda.jit(link=[str(source)])(lambda: None), set()
    for text, included in [("a", "a"), ("b", "a"), ("b", "b")]:
        source.write_text(f'#include "{header}"\n#include <cuda_fp16.h>\n// {text}')
        header.write_text(f'#include "f.h"\n// {included}')
        digests.add(Identity(kernel).digest)
    assert len(digests) == 3
    source.write_text("#include NAME")
    with pytest.raises(Uncacheable):
        Identity(kernel)


def test_what_cannot_be_described_is_not_cached():
    for value in (len, types.SimpleNamespace(a=1)):
        Identity(value)
    for value in ((n for n in range(3)), type("OnGPU", (), {"__cuda_array_interface__": {}})()):
        with pytest.raises(Uncacheable):
            Identity(lambda: value)  # noqa: B023


class Counter:
    def __init__(self, *subject):
        self.subject, self.count = subject, 0

    def compiles(self):
        before = self.count

        def compute():
            self.count += 1

        entry = Entry({"kind": "test"})
        compiled.through_cache("test", self.subject, compute, lambda *_: entry, lambda _: None)
        return self.count > before


def test_settings_versions_and_extensions_give_new_entries(cache_folder, monkeypatch):
    counter = Counter("subject")
    assert counter.compiles() and not counter.compiles()
    for change in (
        lambda: monkeypatch.setenv("NUMBA_OPT", "0"),
        lambda: monkeypatch.setattr(np, "__version__", "9"),
        lambda: monkeypatch.setattr(origins, "_compilers", lambda: ["another NVVM"]),
        lambda: monkeypatch.setattr(origins, "_own_source", lambda: "edited"),
        lambda: extending.overload_method(cuda.types.Array, "of_a_user")(lambda array: None),
    ):
        change()
        assert counter.compiles() and not counter.compiles()
    monkeypatch.setenv("DEVKIT_CACHE_SIZE", "0")
    assert counter.compiles()


def test_code_that_numba_froze_before_an_edit_is_not_stored(cache_folder):
    gain = 2

    @cuda.jit(device=True)
    def scaled(x):
        return x * gain

    @cuda.jit
    def kernel(x):
        x[0] = scaled(x[0])

    dk.summary(kernel, np.ones(1))
    counter = Counter(kernel)
    assert counter.compiles() and not counter.compiles()
    gain = 3
    assert counter.compiles() and counter.compiles()


SCRIPT = """
import sys, numpy as np, devkit as dk
from numba import cuda

@cuda.jit(device=True)
def scaled(v):
    return v * {gain}

@dk.epilog
def keep(v, at, side):
    dk.store(side, at, v)
    return scaled(v)

@cuda.jit
def kernel(x):
    x[0] = scaled(x[0])

x = np.ones(8, np.float32)
try:
    dk.apply(x, keep(np.ones(7, np.float32)))
except ValueError as error:
    print("side" in str(error), end=" ")
if dk.uses_gpu():
    dk.launch(kernel, 1, 1, x)
    kernel[1, 1](x)
    print(dk.apply(x, keep(x.copy()))[0], dk.mx.quantize(x).dequantize()[1], end=" ")
print("numba.cuda.cudadecl" in sys.modules, end=" ")
print(all(".entry" in ptx for ptx in kernel.inspect_asm().values()))
"""


@pytest.mark.slow
def test_a_warm_start_types_nothing_and_still_checks_operands(cache_folder):
    def run(gain):
        finished = python("-c", SCRIPT.format(gain=gain))
        assert finished.returncode == 0, finished.stderr
        results = f"{gain**3}.0 1.0 " * dk.uses_gpu()
        return {f"True {results}{t} True": t for t in (True, False)}[finished.stdout.strip()]

    assert [run(2), run(2), run(3)] == [True, False, True]
    for key, _ in store.listing():
        (cache_folder / f"{key}.devkit-entry").write_bytes(b"torn")
    assert run(2)
