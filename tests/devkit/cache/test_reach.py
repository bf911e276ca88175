"""Each way in which a kernel can reach a value puts that value in the key. Nothing compiles."""

import re
import sys
import types
from unittest import mock

import pytest

from devkit.cache import extensions
from devkit.cache.identity import Identity
from devkit.cache.origins import Uncacheable
from tests.processes import output_of

PRELUDE = """
import collections, dataclasses, enum, functools, inspect, math, operator, os, sys, time, typing
import numpy as np, devkit as dk
from numba import cuda
from numba.cuda import extending, types
from numba.cuda.extending import intrinsic, overload, register_jitable
device = cuda.jit(device=True)
def stub(): pass
"""


def key_of(source, value="1"):
    """Return the key of `kernel` in a program, with the text `value` in place of each `$`.

    The program makes importable modules with `module(name, source, file)`.
    """
    made = []

    def module(name, source="", file=None, **given):
        new = sys.modules[name] = types.ModuleType(name)
        made.append(name)
        new.__package__, _, last = name.rpartition(".")
        if new.__package__:
            setattr(sys.modules[new.__package__], last, new)
        vars(new).update(given, __file__=file or f"{name}.py")
        exec(compile(source, new.__file__, "exec"), vars(new))
        return new

    extensions.refresh()
    with mock.patch.object(extensions, "_rules", {}):  # Other tests' keys must not see these.
        try:
            program = module("program", PRELUDE + source.replace("$", value), module=module)
            extensions.refresh()
            return Identity(program.kernel, extensions.rules_for(None)).digest
        finally:
            for name in made:
                del sys.modules[name]


def reading(expression, setup=""):
    """Return a program whose kernel evaluates the expression."""
    return f"{setup}\n@cuda.jit\ndef kernel(x):\n    x[0] = {expression}"


def overloaded(body, setup=""):
    """Return a program in which Python runs `body` while compiling, to find `found`."""
    rule = f"@overload(stub)\ndef rule():\n    {body}\n    return lambda: found"
    return reading("stub()", f"{setup}\n{rule}")


SETTINGS = "s = module('settings', 'GAIN = $')"
PACKAGE = "p = module('package'); module('package.inner', 'GAIN = $')"
INSTALLED = "s = module('library', 'GAIN = $', '/site-packages/library.py')"
WAYS = {
    "module attribute": reading("s.GAIN", SETTINGS),
    "module dunder": reading("s.__gain__", "s = module('settings', '__gain__ = $')"),
    "module version": reading(
        "len(s.__version__)", "s = module('settings', '__version__ = \"$\"')"
    ),
    "module docstring": reading("len(s.__doc__)", "s = module('settings', '\"$\"')"),
    "own dunder": reading("__gain__", "__gain__ = $"),
    "attribute chain": reading("p.inner.GAIN", PACKAGE),
    "module __getattr__": reading("s.GAIN", "s = module('settings', '__getattr__ = lambda _: $')"),
    "installed module": reading("s.GAIN", INSTALLED),
    "attribute set on a library": reading("s.GAIN", "s = module('known', 'GAIN = $', np.__file__)"),
    "local alias": "s = module('settings', '__gain__ = $')\n"
    "@cuda.jit\ndef kernel(x):\n    alias = s\n    x[0] = alias.__gain__",
    "chosen module": reading("(s if x[0] else math).GAIN", SETTINGS),
    "module in a tuple": reading("both[0].GAIN", SETTINGS + "; both = s, s"),
    "module as an argument": reading("get(s)", SETTINGS + "; get = device(lambda m: m.GAIN)"),
    "module as a result": reading("get().inner.GAIN", PACKAGE + "; get = device(lambda: p)"),
    "module in a closure": reading(
        "get()", SETTINGS + "; get = (lambda m: device(lambda: m.GAIN))(s)"
    ),
    "module as a default": reading("get()", SETTINGS + "; get = device(lambda m=s: m.GAIN)"),
    "function of a module": reading(
        "s.get()", "s = module('settings', 'A = $; get = lambda: A'); s.get = device(s.get)"
    ),
    "nested function": reading("(lambda: s.GAIN)()", SETTINGS),
    "comprehension": reading("[GAIN for _ in x][0]", "GAIN = $"),
    "closure": reading("get()", "get = (lambda a: device(lambda: a))($)"),
    "default": reading("get()", "get = device(lambda a=$: a)"),
    "keyword default": reading("get()", "get = device(lambda *, a=$: a)"),
    "replaced builtin": reading("get()", "__builtins__ = {'GAIN': $}; get = device(lambda: GAIN)"),
    "declared signature": reading(
        "get(1)", "get = cuda.jit(f'int{32 * $}(int8)', device=True)(lambda a: a)"
    ),
    "register_jitable": reading("get()", "GAIN = $; get = register_jitable(lambda: GAIN)"),
    "array": reading("A[0]", "A = np.array([$])"),
    "array's layout": reading("A.strides[0]", "A = np.zeros(4)[::$][:2]"),
    "record": reading("A[0].b", "A = np.zeros(1, [('a', 'i$'), ('b', 'i1')])"),
    "NaN's sign": reading("A", "A = math.copysign(math.nan, $ - 1.5)"),
    "named tuple": reading("A.b", "A = collections.namedtuple('A', 'b')($)"),
    "enum": reading("A.B.value", "class A(enum.Enum): B = $"),
    "class attribute": overloaded("found = A.GAIN", "class A: GAIN = $"),
    "class dunder": overloaded("found = A.__gain__", "class A: __gain__ = $"),
    "class docstring": overloaded("found = int(A.__doc__)", "class A: '$'"),
    "inherited attribute": overloaded("found = B.GAIN", "class A: GAIN = $\nclass B(A): pass"),
    "metaclass": overloaded("found = B.GAIN", "class A(type): GAIN = $\nB = A('B', (), {})"),
    "class made at run time": overloaded(
        "found = A().get()", "A = type('A', (), {'__module__': 'abc', 'get': lambda _: $})"
    ),
    "property": overloaded("found = A().gain", "class A: gain = property(lambda _: $)"),
    "enum's method": overloaded(
        "found = A.B.get()", "class A(enum.Enum):\n    B = 0\n    def get(self): return $"
    ),
    "named tuple's method": overloaded(
        "found = A(0).get()", "class A(typing.NamedTuple):\n    b: int\n    def get(s): return $"
    ),
    "instance": overloaded("found = a.gain", "class A: pass\na = A(); a.gain = $"),
    "slot that pickle skips": overloaded(
        "found = a.gain",
        "class A:\n    __slots__ = 'gain',\n    def __getstate__(self): pass\na = A(); a.gain = $",
    ),
    "field that is not compared": overloaded(
        "found = a.gain",
        "@dataclasses.dataclass\nclass A: gain: int = dataclasses.field(compare=False)\na = A($)",
    ),
    "subclass of int": overloaded("found = a + 0", "class A(int): pass\na = A($)"),
    "dict": overloaded("found = A['gain']", "A = {'gain': $}"),
    "defaultdict": overloaded("found = A[0]", "A = collections.defaultdict(lambda: $)"),
    "set": overloaded("found = max(A)", "A = {'a', 'b', '$'}"),
    "bound builtin": overloaded("found = get('gain')", "get = {'gain': $}.get"),
    "partial": overloaded("found = get()", "get = functools.partial(abs, $)"),
    "cached function": overloaded("found = get()", "get = functools.cache(lambda: $)"),
    "function attribute": overloaded("found = f.gain", "f = lambda: 0; f.gain = $"),
    "function annotation": overloaded("found = f.__annotations__['a']", "def f(a: $): pass"),
    "dispatcher attribute": overloaded("found = f.gain", "f = device(lambda: 0); f.gain = $"),
    "import": overloaded("import settings; found = settings.GAIN", SETTINGS),
    "dotted import": overloaded("import package.inner; found = package.inner.GAIN", PACKAGE),
    "import as": overloaded("import package.inner as m; found = m.GAIN", PACKAGE),
    "from import": overloaded("from package.inner import GAIN as found", PACKAGE),
    "relative import": overloaded(
        "from .inner import GAIN as found", PACKAGE + "; __package__ = 'package'"
    ),
    "getattr": overloaded("found = getattr(s, 'GAIN', 0)", SETTINGS),
    "getattr of a docstring": overloaded("found = getattr(f, '__doc__')", "def f(): '$'"),
    "computed name": overloaded("found = getattr(s, 'gain'.upper())", SETTINGS),
    "computed name on a function": overloaded(
        "found = getattr(f, 'gain'.upper())", "f = lambda: 0; f.GAIN = $"
    ),
    "hasattr": overloaded("found = hasattr(s, 'A' + str(1))", "s = module('settings', 'A$ = 0')"),
    "vars": overloaded("found = vars(s)[NAME]", SETTINGS + "; NAME = 'GAIN'"),
    "attrgetter": overloaded(
        "found = get(p)", PACKAGE + "; get = operator.attrgetter('inner.GAIN')"
    ),
    "format": overloaded("found = int(TEXT.format(s))", SETTINGS + "; TEXT = '{0.GAIN}'"),
    "overload's options": reading(
        "stub()", "overload(stub, inline=['never', 'always'][$ - 1])(lambda: lambda: 0)"
    ),
    "overload by a partial": reading(
        "stub()", "overload(stub)(functools.wraps(stub)(functools.partial(lambda a: lambda: a, $)))"
    ),
    "intrinsic": reading("get()", SETTINGS + "; get = intrinsic(lambda context: s.GAIN)"),
    "lowering": reading("stub()", "extending.lower_builtin(stub)(lambda *_: $)"),
    "typing": reading("stub()", "extending.type_callable(stub)(lambda context: lambda: $)"),
    "typeof": reading("0", "extending.typeof_impl.register(type('A', (), {}))(lambda *_: $)"),
    "data model": reading(
        "0",
        "class A(types.Type): pass\n@extending.register_model(A)\n"
        "class Model(extending.models.StructModel): size = $",
    ),
    "stage": SETTINGS + "\nkernel = dk.epilog(lambda v, at: v * s.GAIN)._numba_type_",
}


@pytest.mark.parametrize("way", WAYS)
def test_the_value_decides_the_key(way):
    assert key_of(WAYS[way]) == key_of(WAYS[way]) != key_of(WAYS[way], "2")


def test_each_key_is_the_same_in_another_process():
    program = f"from {__name__} import *; print(*map(key_of, WAYS.values()))"
    theirs = dict(zip(WAYS, output_of(program, PYTHONHASHSEED="1").split(), strict=True))
    assert theirs == {way: key_of(source) for way, source in WAYS.items()}


@pytest.mark.parametrize(
    "source",
    [
        reading("s.GAIN", "s = module('settings', 'GAIN = 0; OTHER = $; __other__ = $')"),
        reading("(s,)[0].GAIN", "s = module('settings', 'GAIN = 0; OTHER = $; __other__ = $')"),
        overloaded("found = getattr(types, f'int{s.BITS}')(0)", SETTINGS + "; s.BITS = 8"),
        reading("get()", "get = device(lambda: 0); get.other = $"),
    ],
    ids=["named", "handed on", "beside a computed name", "of a function"],
)
def test_an_attribute_that_nothing_reads_keeps_the_key(source):
    assert key_of(source) == key_of(source, "2")


@pytest.mark.parametrize(
    "body, reason",
    [
        ("found = globals()['GAIN']", "globals"),
        ("found = eval('GAIN')", "eval"),
        ("found = stub.__globals__['GAIN']", "__globals__"),
        ("found = sys.modules['settings'].GAIN", "sys.modules"),
        ("found = __import__('settings').GAIN", "__import__"),
        ("import importlib; found = importlib.import_module('settings')", "importlib"),
        ("found = inspect.currentframe()", "inspect.currentframe"),
        ("found = os.environ['GAIN']", "os.environ"),
        ("from os import getenv; found = getenv('GAIN')", "os.getenv"),
        ("found = open('gain').read()", "io.open"),
        ("found = np.load('gain.npy')", "numpy.load"),
        ("found = time.time()", "time.time"),
        ("from not_yet_imported import found", "imports not_yet_imported"),
        ("found = getattr(s, 'gain'.upper())", "the whole of library"),
    ],
)
def test_what_no_key_can_follow_is_refused(body, reason):
    with pytest.raises(Uncacheable, match=re.escape(reason)):
        key_of(overloaded(body, INSTALLED))
