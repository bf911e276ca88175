"""Checks around everything in a kernel that could bring the process down.

They work on IR as LLVM prints it, after every value has been given a plain name.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from .errors import EmulatorError
from .fibers import THREAD, Fault, State, field
from .races import Access

_OPENERS, _CLOSERS = "([{<", ")]}>"
_ACCESS = re.compile(
    r"  (?:%\S+ = )?(load|store|atomicrmw|cmpxchg) ((?:atomic |volatile |weak )*)(.*)"
)
_ORDERING = re.compile(
    r'( syncscope\(".*"\))?( (unordered|monotonic|acquire|release|acq_rel|seq_cst))*$'
)
_BLOCK_CALL = re.compile(r".*call void @llvm\.mem(cpy|move|set)[\w.]*\((.*)\)")
_DIVISION = re.compile(r"  (%\S+) = ([su])(div|rem) (?:exact )?(i\d+) (\S+), (\S+)$")
_TO_INTEGER = re.compile(r"  (%\S+) = (fpto[su]i) (float|double) (\S+) to (i32|i64)$")
_INDIRECT_CALL = re.compile(r"\bcall [^@]*? %[\w.]+\(")
_serial_numbers = itertools.count()
_TRAP = f"  call i64 @emu.wait(i64 {State.FAULT:d}, i64 {Fault.TRAP:d}, i64 0, i64 0, i64 0)"


def split_operands(text: str) -> list[str]:
    """Split a list of operands at the commas that no bracket encloses."""
    operands, depth, start = [], 0, 0
    for i, character in enumerate(text):
        depth += (character in _OPENERS) - (character in _CLOSERS)
        if character == "," and not depth:
            operands.append(text[start:i].strip())
            start = i + 1
    return [*operands, text[start:].strip()]


def leading_type(operand: str) -> str:
    """Return the type that an operand starts with, such as "i32" for "i32 %x"."""
    depth = 0
    for i, character in enumerate(operand):
        depth += (character in _OPENERS) - (character in _CLOSERS)
        if character in " ," and not depth:
            return operand[:i]
    return operand


def size_of(llvm_type: str, count: str = "i32 1") -> str:
    """Return a constant operand for the bytes that `count` values of a type take."""
    return f"i64 ptrtoint (ptr getelementptr ({llvm_type}, ptr null, {count}) to i64)"


def _alignment(operands: list[str]) -> str:
    return next(operand for operand in operands if operand.startswith("align ")).split()[1]


class _Touch(NamedTuple):
    """One access that an instruction makes. All but `kind` are operands, as IR writes them."""

    pointer: str
    size: str
    alignment: str
    kind: Access


def _watched(line: str, accesses: list[_Touch]) -> Iterator[str]:
    """Yield an instruction, with a check before and a search for races after each access."""
    names = [f"%emu.cells{next(_serial_numbers)}" for _ in accesses]
    for name, (pointer, size, alignment, kind) in zip(names, accesses, strict=True):
        writes = int(Access.WRITE in kind)
        yield f"  {name} = call ptr @emu.check({pointer}, {size}, i64 {alignment}, i64 {writes})"
    yield line
    for name, (pointer, size, _, kind) in zip(names, accesses, strict=True):
        yield f"  call void @emu.track(ptr {name}, {pointer}, {size}, i64 {kind.value})"


def _access(opcode: str, qualifiers: str, text: str) -> _Touch:
    operands = split_operands(text.split(" ", 1)[1] if opcode == "atomicrmw" else text)
    value, pointer = operands[:2] if opcode in ("load", "store") else operands[1::-1]
    kind = Access.READ if opcode == "load" else Access.WRITE
    if qualifiers or opcode not in ("load", "store"):
        kind |= Access.ATOMIC
    size = size_of(leading_type(value))
    return _Touch(_ORDERING.sub("", pointer), size, _alignment(operands), kind)


def _block_accesses(kind: str, text: str) -> list[_Touch]:
    target, source, size, _ = split_operands(text)
    read, write = _Touch(source, size, "1", Access.READ), _Touch(target, size, "1", Access.WRITE)
    return [write] if kind == "set" else [read, write]


def _safe_division(result: str, sign: str, opcode: str, kind: str, a: str, b: str) -> Iterator[str]:
    """Yield a division that, as on a GPU, does not trap for x / 0 or the lowest integer / -1."""
    lowest = -(2 ** (int(kind[1:]) - 1))
    yield f"  {result}.zero = icmp eq {kind} {b}, 0"
    yield f"  {result}.lowest = icmp eq {kind} {a}, {lowest}"
    yield f"  {result}.minus = icmp eq {kind} {b}, {-1 if sign == 's' else 0}"
    yield f"  {result}.overflows = and i1 {result}.lowest, {result}.minus"
    yield f"  {result}.traps = or i1 {result}.zero, {result}.overflows"
    yield f"  {result}.divisor = select i1 {result}.traps, {kind} 1, {kind} {b}"
    yield f"  {result} = {sign}{opcode} {kind} {a}, {result}.divisor"


def _local_array(line: str) -> str:
    result, text = line.split(" = alloca ")
    llvm_type, *rest = operands = split_operands(text)
    count = rest[0] if len(rest) > 1 else "i32 1"
    if "%" in count:
        raise EmulatorError("the CPU emulator cannot run a local array whose size is not constant")
    size = size_of(llvm_type, count)
    return f"{result} = call ptr @emu.allocate({size}, i64 {_alignment(operands)})"


def _guarded_instruction(line: str, earlier_labels: set[str]) -> Iterator[str]:
    if match := _DIVISION.match(line):
        yield from _safe_division(*match.groups())
        return
    if match := _TO_INTEGER.match(line):  # A GPU saturates.
        result, opcode, source, value, target = match.groups()
        suffix = "f32" if source == "float" else "f64"
        yield f"  {result} = call {target} @llvm.{opcode}.sat.{target}.{suffix}({source} {value})"
        return
    if match := _ACCESS.match(line):
        yield from _watched(line, [_access(*match.groups())])
        return
    if match := _BLOCK_CALL.match(line):
        yield from _watched(line, _block_accesses(*match.groups()))
        return
    if line.startswith("  ret "):
        yield f"  call void @emu.set(i64 {field(THREAD, 'top')}, i64 %emu.top)"
    elif line.startswith("  unreachable") or re.search(r"@llvm\.(debug)?trap", line):
        yield _TRAP
    elif earlier_labels.intersection(re.findall(r"label %([\w.]+)", line)):
        yield "  call void @emu.turn()"
    elif _INDIRECT_CALL.search(line):
        raise EmulatorError("the CPU emulator cannot run a call through a function pointer")
    yield line


def _guarded_function(match: re.Match[str]) -> str:
    # A switch is printed with each case on a line of its own.
    header, entry_label, *body = re.sub(r"\n(    i\d|  \])", r" \1", match[0]).splitlines()
    lines = [header, entry_label, "  %emu.top = call i64 @emu.enter()"]
    lines += [_local_array(line) for line in body if " = alloca " in line]
    labels: set[str] = set()
    for line in body:
        if label := re.match(r"([\w.]+):", line):
            labels.add(label[1])
        if " = alloca " not in line and "@llvm.lifetime" not in line:
            lines += _guarded_instruction(line, labels)
    return "\n".join(lines)


def guarded(text: str) -> str:
    """Return a module's IR with the checks added to each of its functions."""
    return re.sub(r"(?ms)^define .*?^\}$", _guarded_function, text)
