"""Rewriting NVVM's IR into IR that the host's LLVM takes.

What only a GPU has becomes a call to an undefined function: `nvvm.NAME` for an intrinsic and
`ptx.TEXT` for inline PTX. `definitions` supplies those that the emulator knows.
"""

import itertools
import re
from collections.abc import Iterator

from typing_ext.compat.notes import PREFIX

from .fibers import THREAD, field
from .guards import leading_type, size_of, split_operands

_STRING = r'"[^"]*"'  # IR writes a quote inside a string as \22
_INLINE_PTX = re.compile(r'(\S+) asm (?:sideeffect )?\s*"([^"]*)", "([^"]*)"\s*(?=\((.*)\))')
_GPU_ONLY = re.compile(rf"{_STRING}|( addrspace\(\d+\)|\b(?:alwaysinline|optnone|noinline)\b)")
_SAME_SPACE_CAST = re.compile(rf"{_STRING}|\b(addrspacecast)\b")
_METADATA = re.compile(r"(?:,? ![\w.]+ !\d+)+(?=\s*\{?\s*$)")
_NOTE = re.compile(rf" +; {PREFIX}(.*)")
_PLACE = re.compile(r"call void @emu\.(?:line\(i64 (\d+)|returns\()\)")
_DROPPED = re.compile(r'!|target |source_filename|@"?llvm\.used|\s*#dbg_|[^=]*@"?llvm\.dbg\.')
_REFLECT = re.compile(r'call i32 @"?__nvvm_reflect"?\(.*')
_CONVERGENT = re.compile(r'call .*@"?(nvvm\.barrier|ptx\.activemask|cudaCGSynchronize)')
_ZEROED_ARRAY = re.compile(r"store (\[\d{3,} x .*\]) zeroinitializer, \1\* (%\S+)$")
_site_numbers = itertools.count(1)


def _set(name: str, value: int) -> str:
    return f"  call void @emu.set(i64 {field(THREAD, name)}, i64 {value})"


def _without_gpu_syntax(line: str) -> str:
    line = _GPU_ONLY.sub(lambda m: "" if m[1] else m[0], line)
    line = _SAME_SPACE_CAST.sub(lambda m: "bitcast" if m[1] else m[0], line)
    # LLVM would split the store that clears a large local array into one for each element.
    line = _ZEROED_ARRAY.sub(
        lambda m: f"call void @llvm.memset.p0.i64(ptr {m[2]}, i8 0, {size_of(m[1])}, i1 false)",
        line,
    )
    # No architecture, so every instruction takes its portable form. And the linker must keep a
    # device function that it meets before its caller.
    return _REFLECT.sub("add i32 0, 0", line).replace("define linkonce_odr", "define weak_odr")


def _lines(text: str, traced: str | None) -> Iterator[str]:
    is_traced = False
    for line in text.splitlines():
        if _DROPPED.match(line):
            continue
        if line.startswith("define"):
            is_traced = f'@"{traced}"(' in line
        elif note := _NOTE.match(line):
            if place := _PLACE.match(note[1]):
                if is_traced:
                    yield _set("line", int(place[1])) if place[1] else _set("returned", 1)
                continue
            line = f"  {note[1]}"
        if line.startswith(" ") and _CONVERGENT.search(line):
            yield _set("site", next(_site_numbers))
        yield _without_gpu_syntax(_METADATA.sub("", line))


def for_host(text: str, traced: str | None = None) -> str:
    """Return a module's IR for the host. Threads keep their line in the function `traced`."""
    statements: dict[str, None] = {}

    def as_call(match: re.Match[str]) -> str:
        result, statement, constraints, operands = match.groups()
        # Numba gives floats the constraints of integers, and the host's calls tell them apart.
        kinds = [result] * constraints.count("=") + [
            leading_type(x) for x in split_operands(operands)
        ]
        pairs = itertools.zip_longest(constraints.split(","), kinds, fillvalue="")
        classes = [c[:-1] + kind[0] if kind in ("float", "double") else c for c, kind in pairs if c]
        statements[name := f'@"ptx.{statement} :: {",".join(classes)}"'] = None
        return f"{result} {name}"

    text = _INLINE_PTX.sub(as_call, re.sub(r'(@"?)llvm\.nvvm\.', r"\1nvvm.", text))
    defined = "".join(re.findall(r"(?m)^define.*", text))
    declarations = [f"declare void {name}()" for name in statements if f" {name}(" not in defined]
    declarations += ["declare void @emu.index(i64, i64, i64)"]
    declarations += ["declare void @emu.set(i64, i64)"] * ("emu.set" not in text)
    return "\n".join([*_lines(text, traced), *declarations])
