"""cuBLAS's enumerations, with its values, so that nvmath-python's own members work too."""

from enum import IntEnum, IntFlag

from typing_ext.core.formats import BFLOAT16, COMPLEX, E4M3, E5M2, FLOAT16, FLOAT32, FLOAT64


class MatmulEpilog(IntEnum):
    """The function that follows the product.

    An AUX epilog also returns what the matching DRELU or DGELU epilog needs in the backward pass.
    A BGRAD epilog also returns the gradient of a bias.
    """

    DEFAULT, RELU, BIAS, RELU_BIAS, GELU, GELU_BIAS = 1, 2, 4, 6, 32, 36
    RELU_AUX, RELU_AUX_BIAS, DRELU, DRELU_BGRAD = 130, 134, 136, 152
    GELU_AUX, GELU_AUX_BIAS, DGELU, DGELU_BGRAD = 160, 164, 192, 208
    BGRADA, BGRADB = 256, 512


class CudaDataType(IntEnum):
    """CUDA's element types. A result may be a real or complex float of 8 bits or more."""

    CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_8I, CUDA_C_32F, CUDA_C_64F = range(6)
    CUDA_C_16F, CUDA_C_8I, CUDA_R_8U, CUDA_C_8U, CUDA_R_32I, CUDA_C_32I = range(6, 12)
    CUDA_R_32U, CUDA_C_32U, CUDA_R_16BF, CUDA_C_16BF, CUDA_R_4I, CUDA_C_4I = range(12, 18)
    CUDA_R_4U, CUDA_C_4U, CUDA_R_16I, CUDA_C_16I, CUDA_R_16U, CUDA_C_16U = range(18, 24)
    CUDA_R_64I, CUDA_C_64I, CUDA_R_64U, CUDA_C_64U, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2 = range(24, 30)
    CUDA_R_4F_E2M1 = 33


FORMATS = {
    CudaDataType.CUDA_R_8F_E4M3: E4M3,
    CudaDataType.CUDA_R_8F_E5M2: E5M2,
    CudaDataType.CUDA_R_16F: FLOAT16,
    CudaDataType.CUDA_R_16BF: BFLOAT16,
    CudaDataType.CUDA_R_32F: FLOAT32,
    CudaDataType.CUDA_R_64F: FLOAT64,
    CudaDataType.CUDA_C_16F: COMPLEX[FLOAT16],
    CudaDataType.CUDA_C_32F: COMPLEX[FLOAT32],
    CudaDataType.CUDA_C_64F: COMPLEX[FLOAT64],
}


class ComputeType(IntEnum):
    """The precision of the accumulator. `MatmulComputeType` is another name for this class.

    The 64-bit types convert narrower operands to float64 first. Every other float type
    accumulates in float32, or in float64 for operands of that precision.
    """

    COMPUTE_16F, COMPUTE_16F_PEDANTIC = 64, 65
    COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_64F, COMPUTE_64F_PEDANTIC = range(68, 72)
    COMPUTE_32I, COMPUTE_32I_PEDANTIC, COMPUTE_32F_FAST_16F, COMPUTE_32F_FAST_16BF = range(72, 76)
    COMPUTE_32F_FAST_TF32, COMPUTE_32F_EMULATED_16BFX9, COMPUTE_64F_EMULATED_FIXEDPOINT = 77, 78, 79


MatmulComputeType = ComputeType


class MatmulInnerShape(IntEnum):
    """The shape of the mma.sync instruction that an `Algorithm` uses, if it uses one."""

    UNDEFINED, MMA884, MMA1684, MMA1688, MMA16816 = range(5)


class MatmulReductionScheme(IntFlag):
    """How split-K adds its parts. devkit's kernels have only COMPUTE_TYPE, in a fixed order."""

    NONE, INPLACE, COMPUTE_TYPE, OUTPUT_TYPE, MASK = 0, 1, 2, 4, 7


class MatmulNumericalImplFlags(IntEnum):
    """Properties of a kernel's arithmetic. Planning looks only at the OP_TYPE flags."""

    OP_TYPE_FMA, OP_TYPE_TENSOR_HMMA, OP_TYPE_TENSOR_IMMA, OP_TYPE_TENSOR_DMMA = 1, 2, 4, 8
    OP_TYPE_TENSOR_MASK, OP_TYPE_MASK = 0xFE, 0xFF
    ACCUMULATOR_16F, ACCUMULATOR_32F, ACCUMULATOR_64F, ACCUMULATOR_32I = 0x100, 0x200, 0x400, 0x800
    ACCUMULATOR_TYPE_MASK = 0xFF00
    INPUT_TYPE_16F, INPUT_TYPE_16BF, INPUT_TYPE_TF32 = 1 << 16, 1 << 17, 1 << 18
    INPUT_TYPE_32F, INPUT_TYPE_64F, INPUT_TYPE_8I = 1 << 19, 1 << 20, 1 << 21
    INPUT_TYPE_8F_E4M3, INPUT_TYPE_8F_E5M2, INPUT_TYPE_MASK = 1 << 22, 1 << 23, 0xFF0000
    GAUSSIAN, ALL = 1 << 32, 2**64 - 1
