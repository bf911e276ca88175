"""`ptx`: a user's inline PTX as a typed device function."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from llvmlite import ir
from numpy.typing import DTypeLike

from ..codegen.asm import REGISTERS, emit_ptx, is_at_least
from ..codegen.define import DeviceFunction, Plan, Value, device_function, inlined, plan_call
from ..codegen.models import members
from ..codegen.registers import Registers, lanes_in_a_word
from ..codegen.softfloat import I8, I16
from ..compat import types
from ..core.errors import refuse
from ..core.formats import BOOL, format_of_dtype
from ..core.types import Packed, count_of, describe, format_of, require_format
from ..memory.transfer import branch
from ..vectors.arithmetic import operand

PtxType: TypeAlias = DTypeLike | types.Type  # devkit's vector and complex types count as dtypes.
MOST_CHARACTERS = 65536
_LETTERS = {register: letter for letter, register in REGISTERS.items()} | {I8: "h"}


def _numba_type(given: PtxType) -> types.Type:
    named = getattr(given, "numba_type", given)
    numba_type = (
        named if isinstance(named, Packed) else format_of_dtype(given, "a type of ptx()").scalar
    )
    if format_of(numba_type) is BOOL:
        raise TypeError("ptx() has no predicate operands; pass an integer, and use setp or selp")
    return numba_type


def _words_of(numba_type: types.Type) -> list[ir.Type]:
    """Return the type of each register that a value takes. A complex number is its two parts."""
    format = require_format("", numba_type)
    count, part = count_of(numba_type) * (2 if format.part else 1), format.real
    packing = lanes_in_a_word(part, count)
    return [part.llvm if packing == 1 else ir.IntType(part.bits * packing)] * (count // packing)


def _escaped(text: str, registers: int) -> str:
    """Check each $N, and escape every other dollar sign, on which LLVM would stop the process."""

    def check(match: re.Match[str]) -> str:
        if match[1] and int(match[1]) >= registers:
            raise ValueError(f"the PTX names ${match[1]}, and its types make {registers} registers")
        return match[0] if match[1] else "$$"

    return re.sub(r"\$([0-9]*)", check, text)


def _to_registers(value: Value, numba_type: types.Type) -> list[ir.Value]:
    v = operand(value, require_format("", numba_type), count_of(numba_type))
    words = (v.components() if v.format.part else v).words()
    return [v.builder.zext(word, I16) if word.type == I8 else word for word in words]


def _from_registers(site: Value, numba_type: types.Type, registers: Iterator[ir.Value]) -> ir.Value:
    format, builder = require_format("", numba_type), site.builder
    words = [
        builder.trunc(next(registers), I8) if w == I8 else next(registers)
        for w in _words_of(numba_type)
    ]
    v = Registers(builder, format.real, count_of(numba_type) * (2 if format.part else 1), words)
    return site.beside(numba_type, v.as_complex() if format.part else v).llvm


def ptx(
    text: str,
    result: PtxType | tuple[PtxType, ...] | None,
    *parameters: PtxType,
    portable: DeviceFunction | None = None,
    cc: tuple[int, int] = (7, 5),
    pure: bool = False,
) -> DeviceFunction:
    """Return a device function that runs the PTX in `text`.

    Args:
        text: The PTX. $0, $1 and so on are the registers of the results, then of the parameters.
        result: A type, a tuple of types, or None.
        *parameters: The types to which the arguments are converted.
        portable: A Python function of the same parameters, which runs instead before `cc` and on
            the emulator.
        cc: The first compute capability that has the instructions.
        pure: Whether the compiler may move, merge or drop the statement.

    Raises:
        TypeError: A type has no registers.
        ValueError: The text is too long, or names a register that there is not.

    Example:
        >>> square = dk.ptx("mul.f32 $0, $1, $1;", np.float32, np.float32, portable=lambda x: x * x)
    """
    if (
        not isinstance(text, str)
        or len(text) > MOST_CHARACTERS
        or not re.fullmatch(r"[\s -~]*", text, re.ASCII)
    ):
        raise ValueError(f"text must be a string of at most {MOST_CHARACTERS} ASCII characters")
    if portable is not None and not callable(portable):
        raise TypeError(f"portable must be a function, not {type(portable).__name__}")
    outputs = [
        _numba_type(t)
        for t in (result if isinstance(result, tuple) else [result] * (result is not None))
    ]
    inputs, first = [_numba_type(t) for t in parameters], 10 * cc[0] + cc[1]
    returned = (
        types.BaseTuple.from_types(outputs)
        if isinstance(result, tuple)
        else [*outputs, types.none][0]
    )
    letters = "".join(_LETTERS[word] for t in outputs for word in _words_of(t))
    text = _escaped(text, len(letters) + sum(len(_words_of(t)) for t in inputs))
    fallback = portable and inlined(getattr(portable, "py_func", portable))

    def native(site: Value, values: tuple[Value, ...]) -> ir.Value:
        operands = [r for pair in zip(values, inputs, strict=True) for r in _to_registers(*pair)]
        made = emit_ptx(site.builder, text, letters, operands, pure)
        registers = iter(members(site.builder, made) if len(letters) > 1 else [made])
        results = [_from_registers(site, t, registers) for t in outputs]
        if isinstance(result, tuple):
            return site.context.make_tuple(site.builder, returned, results)
        return results[0] if results else site.context.get_dummy_value()

    def inline_ptx(*given: types.Type) -> Plan:
        fits = len(given) == len(inputs) and all(
            format_of(g) and count_of(g) in (1, count_of(t))
            for g, t in zip(given, inputs, strict=True)
        )
        if not fits:
            expected, got = (", ".join(map(describe, listed)) for listed in (inputs, given))
            raise refuse(f"this PTX takes ({expected}), and got ({got})")
        call = plan_call(fallback, *inputs) if fallback else None

        def emit(site: Value, *values: Value) -> ir.Value:
            if call is None:
                return native(site, values)

            def otherwise() -> list[ir.Value]:
                converted = [
                    v.beside(t, operand(v, require_format("", t), count_of(t)))
                    for v, t in zip(values, inputs, strict=True)
                ]
                return [site.beside(call.result, call.emit(*converted, site=site)).cast(returned)]

            return branch(
                site.builder,
                is_at_least(site.builder, first),
                lambda: [native(site, values)],
                otherwise,
            )[0]

        return Plan(returned, emit, needs_site=True)

    return device_function(inline_ptx)
