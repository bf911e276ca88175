import numpy as np
import pytest
from numba import cuda

import devkit as dk
from tests.lanewise import run_once

sum_and_swap = dk.ptx(
    '{ add.u32 $0, $2, $3; prmt.b32 $1, $4, 0, 0x1032; } // "100%" \\ $ @llvm.nvvm.x\n',
    (np.uint32, dk.half2),
    np.uint32,
    np.uint32,
    dk.half2,
    portable=lambda a, b, v: (a + b, v.yx),
    cc=(8, 0),
    pure=True,
)
lane = dk.ptx("mov.u32 $0, %laneid;", np.int32, portable=lambda: cuda.laneid)
conjugate = dk.ptx(
    "mov.f32 $0, $2; neg.f32 $1, $3;", dk.complex64, dk.complex64, portable=lambda z: z.conj()
)
clock = dk.ptx("mov.u64 $0, %gridid;", np.uint64)


@cuda.jit
def kernel(out):
    total, swapped = sum_and_swap(lane(), 2, dk.float32x2(3, 4))
    out[0, lane()] = total + swapped.x * 10
    out[1, lane()] = conjugate(dk.complex32(1, 2)).imag


def test_it_is_a_typed_function():
    out = np.zeros((2, 2))
    dk.launch(kernel, 1, 2, out)
    assert out.tolist() == [[42, 43], [-2, -2]]


def test_the_text_arrives_as_written_from_its_architecture_on():
    text = '// "100%" \\ $ @llvm.nvvm.x'
    assert [text in dk.summary(kernel, np.zeros((2, 2)), cc=cc).ptx for cc in ((7, 5), (8, 0))] == [
        0,
        1,
    ]


@pytest.mark.emulator
def test_without_a_portable_form_the_emulator_names_it():
    with pytest.raises(dk.EmulatorError, match=r"inline PTX `mov\.u64 \$0, %gridid;`"):
        run_once(lambda out: dk.store(out, 0, clock()), np.zeros(1))


def test_mistakes():
    with pytest.raises(ValueError, match=r"names \$2, and its types make 2 registers"):
        dk.ptx("add.u32 $0, $1, $2;", np.uint32, np.uint32)
    with pytest.raises(ValueError, match="at most 65536 ASCII"):
        dk.ptx(" " * 70_000, None)
    with pytest.raises(TypeError, match="no predicate operands"):
        dk.ptx("", bool)
    with pytest.raises(dk.KernelTypeError, match=r"takes \(\), and got \(int64\)"):
        run_once(lambda: lane(1))
