"""Each folder imports only from itself and from the layers before it."""

import ast
import importlib.util

from .processes import ROOT

TYPING_EXT = "compat core codegen vectors memory threads tensor_cores language derivatives"
DEVKIT = """
    environment signatures
    memory cache runtime.device runtime.arrays emulator runtime.launch runtime.operations
    runtime.native runtime approx random rounding vectors views reduce epilogs fft tile cpp tools
    geometry halo mx rows gemm sparse gradients nvmath_api distributed torch mlir testing
"""
LAYERS = [f"typing_ext.{name}" for name in TYPING_EXT.split()]
LAYERS += [f"devkit.{name}" for name in DEVKIT.split()]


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
