"""A kernel as machine code for the host."""

import ast
import ctypes
import inspect
import re
import textwrap
from typing import Any

import numpy as np

from typing_ext.compat import kernels
from typing_ext.compat.workarounds import ASSUMED_CAPABILITY

from ..runtime.device.geometry import MAX_SHARED_BYTES
from . import jit
from .errors import EmulatorError
from .fibers import DECLARATIONS, LAUNCH, REGION, State, fibers, field
from .guards import guarded, leading_type, size_of, split_operands
from .linking import host_module

_VARIABLE = re.compile(r'^(@(?:"[^"]*"|\S+)) = ((?:\w+ )*?)(global|constant) (.*)$', re.MULTILINE)
_READ_ONLY, _WRITABLE, _SHARED = range(3)  # the `writable` of a region
_STATIC_SHARED_BYTES, _GAP_BYTES = 48 * 1024, 4096


def _with_variable_table(text: str) -> tuple[str, int]:
    """Adds `emu.variables`: the region of dynamic shared memory, then one for each variable."""
    rows = [f"{{ptr @emu.dynamic, i64 0, i64 {_SHARED}, i64 0}}"]

    def note(match: re.Match[str]) -> str:
        name, qualifiers, kind, rest = match.groups()
        llvm_type = leading_type(rest)
        if "external" in qualifiers:
            if not llvm_type.startswith("[0 x"):
                raise EmulatorError(
                    f"the CPU emulator cannot run a kernel that uses the variable {name[1:]}"
                )
            return f"{name} = internal alias i8, ptr @emu.dynamic"
        is_shared = rest[len(llvm_type) :].startswith(" undef")
        use = _READ_ONLY if kind == "constant" else _SHARED if is_shared else _WRITABLE
        rows.append(f"{{ptr {name}, {size_of(llvm_type)}, i64 {use}, i64 0}}")
        if is_shared:  # An overrun must not land in the next array.
            padded = f"{{{llvm_type}, [{_GAP_BYTES} x i8]}}{rest[len(llvm_type) :]}"
            return f"{name} = {qualifiers}{kind} {padded}"
        return match[0]

    text = _VARIABLE.sub(note, text)
    table = ", ".join(f"{{ptr, i64, i64, i64}} {row}" for row in rows)
    return (
        f"{text}\n@emu.dynamic = internal global [{MAX_SHARED_BYTES} x i8] undef, align 1024\n"
        f"@emu.variables = global [{len(rows)} x {{ptr, i64, i64, i64}}] [{table}]\n"
    ), len(rows)


def _thread_main(text: str, entry: str) -> str:
    """Reads the parameters as the driver would, and runs the kernel."""
    header = re.search(rf'^define .*?(@"?{re.escape(entry)}"?)\((.*)\)', text, re.MULTILINE)
    assert header
    kinds = [leading_type(parameter) for parameter in split_operands(header[2])[1:]]
    packed = f"{{{', '.join(kinds)}}}"
    arguments = "".join(f", {kind} %value{i}" for i, kind in enumerate(kinds))
    lines = [
        "define void @emu.main() {",
        f"%address = call i64 @emu.launch_field(i64 {field(LAUNCH, 'parameters')})",
        "%parameters = inttoptr i64 %address to ptr",
        *(
            f"%slot{i} = getelementptr {packed}, ptr %parameters, i32 0, i32 {i}\n"
            f"%value{i} = load {kind}, ptr %slot{i}, align 1"
            for i, kind in enumerate(kinds)
        ),
        "%result = call ptr @emu.allocate(i64 8, i64 8)",
        f"%status = call i32 {header[1]}(ptr %result{arguments})",
        "%code = sext i32 %status to i64",
        f"call i64 @emu.wait(i64 {State.DONE:d}, i64 0, i64 %code, i64 0, i64 0)",
        "unreachable\n}",
    ]
    return "\n".join(lines)


def _return_lines(function: Any) -> list[int] | None:
    """The lines of its `return` statements, or None if it has no source."""
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, SyntaxError):
        return None
    return [first + node.lineno - 1 for node in ast.walk(tree) if isinstance(node, ast.Return)]


class Program:
    def __init__(self, kernel: Any, parameters: tuple[Any, ...]) -> None:
        self.name, self.file = kernel.__name__, kernel.py_func.__code__.co_filename
        self.return_lines = _return_lines(kernel.py_func)
        self.raises = bool(kernel.targetoptions.get("debug"))
        self.lowered = kernels.lower(kernel, parameters, ASSUMED_CAPABILITY, lines=True)
        module, helpers = host_module(self.lowered, self.name)
        jit.transform(module, "strip_symbols", "instruction_namer")
        text = re.sub(r"(?m)^(target |declare .*@emu\.).*", "", guarded(str(module)))
        text, count = _with_variable_table(text)
        text += DECLARATIONS + _thread_main(text, kernels.entry_function(self.lowered).name)
        self._library = jit.load(text, ["emu.main", "emu.variables"], helpers, fibers().library)
        self.entry = self._library["emu.main"]
        table = ctypes.string_at(self._library["emu.variables"], count * REGION.itemsize)
        self._variables = np.frombuffer(table, REGION)
        static = self._variables["size"][self._variables["writable"] == _SHARED].sum()
        if static > _STATIC_SHARED_BYTES:
            raise ValueError(
                f"{self.name} has {static} bytes of shared arrays, and a GPU allows "
                f"{_STATIC_SHARED_BYTES}; use dynamic shared memory for more"
            )

    def regions(self, dynamic_shared_bytes: int) -> tuple[Any, Any]:
        """The regions of its variables, and which of them are shared memory."""
        regions = self._variables.copy()
        regions["size"][0] = dynamic_shared_bytes
        return regions, (regions["writable"] == _SHARED) & (regions["size"] > 0)
