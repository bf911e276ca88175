"""A kernel as machine code for the host."""

import ast
import ctypes
import functools
import itertools
import linecache
import re
from collections.abc import Sequence

import numpy as np

from typing_ext.compat.kernel_code import KernelCode

from ..runtime.device.geometry import MAX_SHARED_BYTES
from . import jit
from .errors import EmulatorError
from .fibers import DECLARATIONS, LAUNCH, REGION, Records, State, Use, fibers, field
from .guards import guarded, leading_type, size_of, split_operands
from .linking import exception_variables, host_module

_VARIABLE = re.compile(r'^(@(?:"[^"]*"|\S+)) = ((?:\w+ )*?)(global|constant) (.*)$', re.MULTILINE)
_STATIC_SHARED_BYTES, _GAP_BYTES = 48 * 1024, 4096


def _with_variable_table(text: str) -> tuple[str, int]:
    """Add `emu.variables`, and return the IR with that table's number of rows.

    The table has the region of dynamic shared memory, and then one for each variable.
    """
    rows = [f"{{ptr @emu.dynamic, i64 0, i64 {Use.SHARED:d}, i64 0}}"]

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
        use = Use.READ_ONLY if kind == "constant" else Use.SHARED if is_shared else Use.WRITABLE
        rows.append(f"{{ptr {name}, {size_of(llvm_type)}, i64 {use:d}, i64 0}}")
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


def _thread_main(text: str, entry: str) -> tuple[str, int]:
    """Return the IR of `emu.main` and `emu.offsets`, and the number of those offsets.

    The function reads the parameters as the driver would, and runs the kernel. The table says
    where each parameter starts, and where the last one ends.
    """
    header = re.search(rf'^define .*?(\w+) (@"?{re.escape(entry)}"?)\((.*)\)', text, re.MULTILINE)
    assert header
    has_status = header[1] != "void"
    kinds = [leading_type(p) for p in split_operands(header[3])[has_status:] if p]
    packed = f"{{{', '.join([*kinds, 'i8'])}}}"
    arguments = ["ptr %result"] * has_status + [f"{k} %value{i}" for i, k in enumerate(kinds)]
    offsets = [
        f"i64 ptrtoint (ptr getelementptr ({packed}, ptr null, i32 0, i32 {i}) to i64)"
        for i in range(len(kinds) + 1)
    ]
    call = f"call {header[1]} {header[2]}({', '.join(arguments)})"
    lines = [
        f"@emu.offsets = constant [{len(offsets)} x i64] [{', '.join(offsets)}]",
        "define void @emu.main() {",
        f"%address = call i64 @emu.launch_field(i64 {field(LAUNCH, 'parameters')})",
        "%parameters = inttoptr i64 %address to ptr",
        *(
            f"%slot{i} = getelementptr {packed}, ptr %parameters, i32 0, i32 {i}\n"
            f"%value{i} = load {kind}, ptr %slot{i}, align 1"
            for i, kind in enumerate(kinds)
        ),
        "%result = call ptr @emu.allocate(i64 8, i64 8)",
        f"%status = {call}" if has_status else f"{call}\n%status = add i32 0, 0",
        "%code = sext i32 %status to i64",
        f"call i64 @emu.wait(i64 {State.DONE:d}, i64 0, i64 %code, i64 0, i64 0)",
        "unreachable\n}",
    ]
    return "\n".join(lines), len(offsets)


@functools.lru_cache(maxsize=64)
def _return_lines(source: str) -> list[int] | None:
    """Return the lines that a file's `return` statements cover, or None if it cannot be parsed."""
    try:
        returns = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Return)]
    except SyntaxError:
        return None
    return [line for r in returns for line in range(r.lineno, (r.end_lineno or r.lineno) + 1)]


class Program:
    """Compiles a kernel for the host. The caller must hold the compiler's lock."""

    def __init__(self, code: KernelCode) -> None:
        self.name, self.file, self.exception_of = code.name, code.source_file(), code.exception_of
        self.is_cooperative = bool(code.library.use_cooperative)
        self._source = "".join(linecache.getlines(self.file or ""))
        module, helpers = host_module(code, self.name)
        self.allocates = any(f.name.startswith("NRT_MemInfo_alloc") for f in module.functions)
        exports = ["emu.main", "emu.variables", "emu.offsets"]
        exports += exception_variables(module, code.entry)
        jit.transform(module, "strip_symbols", "instruction_namer")
        text = re.sub(r"(?m)^(target |declare .*@emu\.).*", "", guarded(str(module)))
        text, variable_count = _with_variable_table(text)
        main, offset_count = _thread_main(text, code.entry)
        self._library = jit.load(text + DECLARATIONS + main, exports, helpers, fibers().library)
        self.entry = self.address_of("emu.main")
        self._offsets = (ctypes.c_int64 * offset_count).from_address(self.address_of("emu.offsets"))
        table = ctypes.string_at(self.address_of("emu.variables"), variable_count * REGION.itemsize)
        self._variables = np.frombuffer(table, REGION)
        static = self._variables["size"][self._variables["use"] == Use.SHARED].sum()
        if static > _STATIC_SHARED_BYTES:
            raise ValueError(
                f"{self.name} has {static} bytes of shared arrays, and a GPU allows "
                f"{_STATIC_SHARED_BYTES}; use dynamic shared memory for more"
            )

    def address_of(self, symbol: str) -> int:
        return int(self._library[symbol])

    def return_lines(self) -> list[int] | None:
        """Return the lines on which a thread may return early, or None if there is no source."""
        return _return_lines(self._source) if self._source else None

    def regions(self, dynamic_shared_bytes: int) -> Records:
        """Return the regions of the kernel's variables, which include its shared memory."""
        regions = self._variables.copy()
        regions["size"][0] = dynamic_shared_bytes
        return regions

    def packed(self, parameters: Sequence[bytes]) -> bytearray:
        """Lay out the parameters. As the driver does, this ignores any surplus bytes."""
        places = list(itertools.pairwise(self._offsets))
        if len(parameters) != len(places):
            raise TypeError(f"{self.name} has {len(places)} parameters, and got {len(parameters)}")
        sizes = (end - start for start, end in places)
        return bytearray().join(
            p[:n].ljust(n, b"\0") for p, n in zip(parameters, sizes, strict=True)
        )
