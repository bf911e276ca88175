"""Bytecode is read alike under each supported version of Python that is installed."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from devkit.cache import reads

PROGRAM = """
import runpy, sys
reads = runpy.run_path(sys.argv[1])

def subject(x):
    import a.b, c.d as e
    from ..f import g
    class Local:
        held = IN_CLASS.h
    match x:
        case Point(i=0):
            pass
    [IN_LOOP.j for _ in x], lambda: NESTED.__k__.l(x)
    return (LEFT if x else RIGHT).m, x.n(), getattr(x, "o"), "{0.p} are words"

found = reads["reads_of"](subject.__code__)
wide = "lambda: (" + "".join(f"G{n}.a{n}.b, " for n in range(300)) + ")"
paths = reads["reads_of"](eval(wide).__code__).paths
assert paths == {(f"G{n}", f"a{n}", "b") for n in range(300)}
assert all(map(reads["opaque_name"], (open, eval, globals, __import__, sys.modules)))
assert not any(map(reads["opaque_name"], (len, print, subject, {})))
print(vars(found))
"""


def interpreter(minor):
    if sys.version_info.minor == minor:
        return sys.executable
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for path in (*pyenv.glob(f"versions/3.{minor}.*/bin/python"), shutil.which(f"python3.{minor}")):
        if path and not subprocess.run([path, "-V"], capture_output=True).returncode:
            return path
    pytest.skip(f"needs Python 3.{minor}")


@pytest.mark.parametrize("minor", [10, 11, 12, 13])
def test_globals_imports_and_attributes_are_found(minor):
    command = [interpreter(minor), "-I", "-c", PROGRAM, reads.__file__]
    found = ast.literal_eval(subprocess.check_output(command, text=True))
    assert found["imports"] == {"a", "a.b", "c", "c.d", "..f"}
    assert found["attributes"] >= {"d", "g", "h", "i", "j", "__k__", "l", "m", "n"}
    assert found["quoted"] >= {"o", "p"} and "words" not in found["quoted"]
    # Python 3.12 and later may copy what follows a branch into both of its arms.
    paths = {".".join(path).removesuffix(".m") for path in found["paths"]}
    expected = "IN_CLASS.h IN_LOOP.j NESTED.__k__.l LEFT RIGHT Point getattr __name__"
    assert paths == set(expected.split())
