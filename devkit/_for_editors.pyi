"""The names that devkit makes from tables, for tools that do not import it."""

from typing import Any, TypeVar

import numpy as np

from typing_ext.core import hints
from typing_ext.core.types import Packed
from typing_ext.vectors.classes import Complex, Vector

_X = TypeVar("_X", hints.Vector, float, complex)
_Operand = hints.Vector | float

_V: Vector
_C: Complex
_D: np.dtype[Any]
_T: Packed

half2 = half4 = _V
complex32 = complex64 = complex128 = _C
np_float16x2 = np_float16x4 = _D
half2_type = half4_type = complex32_type = complex64_type = complex128_type = _T

int8x2 = int8x4 = int8x8 = int8x16 = int8x32 = _V
int16x2 = int16x4 = int16x8 = int16x16 = int16x32 = _V
int32x2 = int32x4 = int32x8 = int32x16 = int32x32 = _V
int64x2 = int64x4 = int64x8 = int64x16 = int64x32 = _V
uint8x2 = uint8x4 = uint8x8 = uint8x16 = uint8x32 = _V
uint16x2 = uint16x4 = uint16x8 = uint16x16 = uint16x32 = _V
uint32x2 = uint32x4 = uint32x8 = uint32x16 = uint32x32 = _V
uint64x2 = uint64x4 = uint64x8 = uint64x16 = uint64x32 = _V
float8_e4m3fnx2 = float8_e4m3fnx4 = float8_e4m3fnx8 = float8_e4m3fnx16 = float8_e4m3fnx32 = _V
float8_e5m2x2 = float8_e5m2x4 = float8_e5m2x8 = float8_e5m2x16 = float8_e5m2x32 = _V
float16x2 = float16x4 = float16x8 = float16x16 = float16x32 = _V
bfloat16x2 = bfloat16x4 = bfloat16x8 = bfloat16x16 = bfloat16x32 = _V
float32x2 = float32x4 = float32x8 = float32x16 = float32x32 = _V
float64x2 = float64x4 = float64x8 = float64x16 = float64x32 = _V
complex32x2 = complex32x4 = complex32x8 = complex32x16 = complex32x32 = _V
complex64x2 = complex64x4 = complex64x8 = complex64x16 = complex64x32 = _V
complex128x2 = complex128x4 = complex128x8 = complex128x16 = complex128x32 = _V
int8x3 = int16x3 = int32x3 = int64x3 = _V
uint8x3 = uint16x3 = uint32x3 = uint64x3 = _V
float8_e4m3fnx3 = float8_e5m2x3 = _V
float16x3 = bfloat16x3 = float32x3 = float64x3 = _V
complex32x3 = complex64x3 = complex128x3 = _V

int8x2_type = int8x4_type = int8x8_type = int8x16_type = int8x32_type = _T
int16x2_type = int16x4_type = int16x8_type = int16x16_type = int16x32_type = _T
int32x2_type = int32x4_type = int32x8_type = int32x16_type = int32x32_type = _T
int64x2_type = int64x4_type = int64x8_type = int64x16_type = int64x32_type = _T
uint8x2_type = uint8x4_type = uint8x8_type = uint8x16_type = uint8x32_type = _T
uint16x2_type = uint16x4_type = uint16x8_type = uint16x16_type = uint16x32_type = _T
uint32x2_type = uint32x4_type = uint32x8_type = uint32x16_type = uint32x32_type = _T
uint64x2_type = uint64x4_type = uint64x8_type = uint64x16_type = uint64x32_type = _T
float8_e4m3fnx2_type = float8_e4m3fnx4_type = float8_e4m3fnx8_type = _T
float8_e4m3fnx16_type = float8_e4m3fnx32_type = _T
float8_e5m2x2_type = float8_e5m2x4_type = float8_e5m2x8_type = _T
float8_e5m2x16_type = float8_e5m2x32_type = _T
float16x2_type = float16x4_type = float16x8_type = float16x16_type = float16x32_type = _T
bfloat16x2_type = bfloat16x4_type = bfloat16x8_type = bfloat16x16_type = bfloat16x32_type = _T
float32x2_type = float32x4_type = float32x8_type = float32x16_type = float32x32_type = _T
float64x2_type = float64x4_type = float64x8_type = float64x16_type = float64x32_type = _T
complex32x2_type = complex32x4_type = complex32x8_type = complex32x16_type = complex32x32_type = _T
complex64x2_type = complex64x4_type = complex64x8_type = complex64x16_type = complex64x32_type = _T
complex128x2_type = complex128x4_type = complex128x8_type = _T
complex128x16_type = complex128x32_type = _T
int8x3_type = int16x3_type = int32x3_type = int64x3_type = _T
uint8x3_type = uint16x3_type = uint32x3_type = uint64x3_type = _T
float8_e4m3fnx3_type = float8_e5m2x3_type = _T
float16x3_type = bfloat16x3_type = float32x3_type = float64x3_type = _T
complex32x3_type = complex64x3_type = complex128x3_type = _T

def exp(x: _X) -> _X: ...
def exp2(x: _X) -> _X: ...
def log(x: _X) -> _X: ...
def log2(x: _X) -> _X: ...
def sqrt(x: _X) -> _X: ...
def rsqrt(x: _X) -> _X: ...
def sin(x: _X) -> _X: ...
def cos(x: _X) -> _X: ...
def erf(x: _X) -> _X: ...
def floor(x: _X) -> _X: ...
def ceil(x: _X) -> _X: ...
def trunc(x: _X) -> _X: ...
def round(x: _X) -> _X: ...
def isnan(x: _Operand) -> hints.Vector | bool: ...
def isinf(x: _Operand) -> hints.Vector | bool: ...
def isfinite(x: _Operand) -> hints.Vector | bool: ...
def copysign(x: _X, y: _Operand) -> _X: ...
def hypot(x: _X, y: _Operand) -> _X: ...
def pow(x: _X, y: _Operand) -> _X: ...
def clamp(x: _X, low: _Operand, high: _Operand) -> _X: ...
def dot(a: hints.Vector, b: hints.Vector) -> float: ...
