"""mma.sync for each type of operand, with the forms that older cards and the emulator run.

A thread holds a *share* of neighbouring elements: one register's worth, or one float64. Its first
operand is four shares, of rows g, g + 8, g and g + 8, and its second is two, of column g.
"""

import functools

import numpy as np

from typing_ext.codegen.define import DeviceFunction, inlined, specialised
from typing_ext.compat import types
from typing_ext.core.errors import refuse
from typing_ext.core.formats import (
    BFLOAT16,
    COMPLEX,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INTEGERS,
    Format,
)
from typing_ext.core.hints import Vector
from typing_ext.core.signatures import called_as
from typing_ext.core.types import Vector as VectorType
from typing_ext.core.types import describe
from typing_ext.language.inline_ptx import ptx
from typing_ext.tensor_cores import signatures
from typing_ext.vectors.classes import vector
from typing_ext.vectors.rearrange import concat

from .exchange import peek, post
from .fragments import fragment_place

_INT8, _COMPLEX128 = INTEGERS["int", 8], COMPLEX[FLOAT64]
SUMS_OF = {FLOAT16: FLOAT32, BFLOAT16: FLOAT32, FLOAT32: FLOAT32, _INT8: INT32}
SUMS_OF |= {FLOAT64: FLOAT64, _COMPLEX128: _COMPLEX128}
_OPERANDS = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
_TF32_BITS = 0xFFFFE000


def _share(format: Format) -> int:
    return max(1, 32 // format.bits)


@specialised
def as_multiplied(v: VectorType) -> DeviceFunction:
    """Return lanes in the type of their sums, as the tensor cores see them."""
    if v.format is FLOAT32:
        return lambda v: (v.view(np.uint32) & _TF32_BITS).view(np.float32)
    wide = SUMS_OF.get(v.format, FLOAT32).dtype
    return lambda v: v.astype(wide)


def _by_lanes(format: Format) -> DeviceFunction:
    dtype, q, fragment = format.dtype, _share(format), vector(SUMS_OF[format].dtype, 4)

    # Doubles are too many to post at once, so they go as two products of half the depth.
    shares = 1 if format is FLOAT64 else 2
    first, end = 2 * shares * q, 3 * shares * q

    @inlined
    def held_by(own: Vector, lane: int) -> Vector:
        return as_multiplied(peek(own, lane).view(dtype))

    @inlined
    def multiply(a: Vector, b: Vector, c: Vector) -> Vector:
        own, (row, column) = concat(a, b, b).view(np.uint32), fragment_place()
        post(own)
        for holder in range(4):
            top, bottom = by_rows(held_by(own, 4 * row + holder))
            left = held_by(own, 4 * column + holder)[first:end]
            right = held_by(own, 4 * column + 4 + holder)[first:end]
            c += fragment(
                (top * left).sum(),
                (top * right).sum(),
                (bottom * left).sum(),
                (bottom * right).sum(),
            )
        return c

    if format is FLOAT64:
        by_rows = inlined(lambda v: (v[:1], v[1:2]))
        return lambda a, b, c: multiply(a[2:], b[1:], multiply(a[:2], b[:1], c))
    by_rows = inlined(
        lambda v: (concat(v[:q], v[2 * q : 3 * q]), concat(v[q : 2 * q], v[3 * q : 4 * q]))
    )
    return multiply.py_func


def _forms(format: Format) -> list[tuple[tuple[int, int], str]]:
    """Return the PTX for each architecture that has a new form, oldest first."""
    kinds = {FLOAT32: "f32.tf32.tf32.f32", _INT8: "s32.s8.s8.s32", FLOAT64: "f64.f64.f64.f64"}
    kind = kinds.get(format, f"f32.{format.ptx}.{format.ptx}.f32")

    def opcode(rows: int, depth: int) -> str:
        return f"mma.sync.aligned.m{rows}n8k{depth}.row.col.{kind}"

    whole = f"{opcode(16, 8 * _share(format))} {_OPERANDS};"
    if format is FLOAT16:  # Turing has half the depth.
        halves = (
            f"{{ .reg .f32 t<4>; {opcode(16, 8)} {{t0, t1, t2, t3}}, {{$4, $5}}, {{$8}},"
            f" {{$10, $11, $12, $13}}; {opcode(16, 8)} {{$0, $1, $2, $3}}, {{$6, $7}}, {{$9}},"
            " {t0, t1, t2, t3}; }"
        )
        return [((7, 5), halves), ((8, 0), whole)]
    if format in (FLOAT64, _INT8):  # The first cards to have these take a quarter at a time.
        quarter, register = opcode(8, 4 * _share(format)), "f64" if format is FLOAT64 else "s32"
        steps = (
            f" {quarter} {{t0, t1}}, {{$4}}, {{$8}}, {{$10, $11}};"
            f" {quarter} {{t2, t3}}, {{$5}}, {{$8}}, {{$12, $13}};"
            f" {quarter} {{$0, $1}}, {{$6}}, {{$9}}, {{t0, t1}};"
            f" {quarter} {{$2, $3}}, {{$7}}, {{$9}}, {{t2, t3}};"
        )
        first, later = ((8, 0), (9, 0)) if format is FLOAT64 else ((7, 5), (8, 0))
        return [(first, f"{{ .reg .{register} t<4>;{steps} }}"), (later, whole)]
    return [((8, 0), whole)]


@functools.cache
def _instruction(format: Format) -> DeviceFunction:
    sums = vector(SUMS_OF[format].dtype, 4)
    dtype, words = format.dtype, np.float64 if format is FLOAT64 else np.uint32
    operands, by_lanes = (vector(words, 4), vector(words, 2), sums), inlined(_by_lanes(format))

    def or_newer(older: DeviceFunction, form: tuple[tuple[int, int], str]) -> DeviceFunction:
        newer = ptx(form[1], sums, *operands, portable=older, cc=form[0])
        return lambda a, b, c: newer(a, b, c)

    def portable(a: Vector, b: Vector, c: Vector) -> Vector:
        return by_lanes(a.view(dtype), b.view(dtype), c)

    on_words = inlined(functools.reduce(or_newer, _forms(format), portable))
    return inlined(lambda a, b, c: on_words(a.view(words), b.view(words), c))


def _complex(a: Vector, b: Vector, c: Vector) -> Vector:
    real = mma(-a.imag, b.imag, mma(a.real, b.real, c.real))
    return c.dtype(real, mma(a.imag, b.real, mma(a.real, b.imag, c.imag)))


@called_as(signatures.mma)
@specialised
def mma(a: types.Type, b: types.Type, c: types.Type) -> DeviceFunction:
    """Multiply 16 x K by K x 8 and add a fragment, on the tensor cores, with the whole warp.

    K is 16 for float16 and bfloat16, 32 for int8, and 8 for float32, which counts as TF32. It is
    also 8 for float64 and complex128: there thread t of a row's four holds columns t and t + 4.

    Args:
        a: The first operand, from `load_a`.
        b: The second operand, from `load_b`, of the same type.
        c: The fragment to add: int32 for int8, the operands' type for doubles, and else float32.

    Returns:
        The fragment a @ b + c, in the type of `c`.

    Raises:
        KernelTypeError: If an operand has another type or number of lanes.

    Example:
        >>> sums[0, 0] = tile.mma(a, left, sums[0, 0])
    """
    format = a.format if getattr(a, "format", None) in SUMS_OF else FLOAT16
    wanted = (VectorType(format, n * _share(format)) for n in (4, 2))
    if (a, b, c) != (*wanted, VectorType(SUMS_OF[format], 4)):
        given = ", ".join(map(describe, (a, b, c)))
        raise refuse(
            f"mma() takes {4 * _share(format)} and {2 * _share(format)} lanes of a type such as "
            f"{format}, and a {SUMS_OF[format]}x4, not {given}"
        )
    if format is _COMPLEX128:
        return _complex
    instruction = _instruction(format)
    return lambda a, b, c: instruction(a, b, c)
