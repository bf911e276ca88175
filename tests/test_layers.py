"""Each folder imports only from itself and from the layers before it."""

import ast
import importlib.util

from .processes import ROOT

LAYERS = [
    *(f"typing_ext.{name}" for name in "compat core codegen vectors memory threads".split()),
    *("typing_ext.tensor_cores", "typing_ext.language", "devkit.memory", "devkit.cache"),
    *("devkit.runtime.device", "devkit.runtime.arrays", "devkit.emulator", "devkit.runtime.launch"),
    *("devkit.runtime.operations", "devkit.runtime.native", "devkit.runtime"),
    *(f"devkit.{name}" for name in "approx random rounding vectors views epilogs reduce".split()),
    *(f"devkit.{name}" for name in "tile cpp tools mx rows gemm sparse".split()),
    *("devkit.nvmath_api", "devkit.distributed", "devkit.testing"),
]


def layer_of(module):
    matches = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(matches, key=len)) if matches else None


def test_imports_run_one_way():
    upward = []
    for path in [*ROOT.glob("devkit/**/*.py"), *ROOT.glob("typing_ext/**/*.py")]:
        parts = path.relative_to(ROOT).with_suffix("").parts
        own = layer_of(".".join(parts))
        assert own is not None or parts[1:] in [("__init__",), ("__main__",)], path
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and own is not None:
                written = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(written, ".".join(parts[:-1]))
                names = (f"{base}.{alias.name}" for alias in node.names)
                upward += [(path.name, name) for name in names if (layer_of(name) or 0) > own]
    assert not upward
