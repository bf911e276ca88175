import logging

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_allclose, assert_array_equal

import devkit as dk
from devkit import nvmath_api as api
from devkit.nvmath_api import CudaDataType, Matmul, MatmulEpilog, matmul
from tests.devkit.epilogs.test_stages import FORWARD
from tests.devkit.gemm.test_kernels import exact, small


@pytest.mark.parametrize("epilog", MatmulEpilog, ids=lambda epilog: epilog.name)
def test_every_epilog_on_a_ragged_batch(rng, epilog):
    a, b, bias = (small(rng, s, np.float32) / 2 for s in [(2, 13, 9), (9, 10), (13,)])
    name, z, inputs, expected = epilog.name, a @ b, {}, {}
    if name.endswith("BIAS"):
        z, inputs["bias"] = z + bias[:, None], bias
    if "RELU_AUX" in name:
        expected["relu_aux"] = np.pad(np.packbits(z >= 0, 1, "little"), [(0, 0), (0, 14), (0, 0)])
    if "GELU_AUX" in name:
        expected["gelu_aux"] = np.pad(z, [(0, 0), (0, 3), (0, 0)])
    earlier = small(rng, (2, 16, 10), np.float64)
    if name.startswith("DRELU"):
        inputs["relu_aux"], z = np.packbits(earlier > 0, 1, "little"), z * (earlier[:, :13] > 0)
    elif name.startswith("DGELU"):
        slope = (FORWARD["gelu_tanh"](earlier + 1e-6) - FORWARD["gelu_tanh"](earlier - 1e-6)) / 2e-6
        inputs["gelu_aux"], z = earlier.astype(np.float32), z * slope[:, :13]
    elif "ELU" in name:
        z = np.maximum(z, 0) if "RELU" in name else FORWARD["gelu_tanh"](z)
    if "BGRAD" in name:
        sums = {"BGRADA": a.sum(2), "BGRADB": np.tile(b.sum(0), (2, 1))}.get(name, z.sum(2))
        expected[name.lower()] = sums[..., None]
    returned = matmul(a, b, epilog=epilog, epilog_inputs=inputs)
    result, outputs = returned if expected else (returned, {})
    assert outputs.keys() == expected.keys()
    for given, wanted in [(result, z), *((outputs[key], expected[key]) for key in expected)]:
        assert given.shape == wanted.shape
        assert_allclose(given, wanted, atol=1e-4)


def test_fp8_scales_and_amaxes(rng):
    a, b, c = (small(rng, shape, float8_e4m3fn) for shape in [(16, 32), (32, 24), (16, 24)])
    z = 3 * 0.5 * 0.25 * exact(a) @ exact(b) + 2 * 4 * exact(c)
    result, outputs = matmul(
        a,
        b,
        c,
        alpha=3,
        beta=2,
        epilog=MatmulEpilog.GELU_AUX,
        epilog_inputs={"aux_quantization_scale": 8},
        quantization_scales=api.MatmulQuantizationScales(
            0.5, np.float32([0.25]), 4, np.float32([2])
        ),
        options={"result_amax": True},
        preferences={"epilog": {"aux_type": CudaDataType.CUDA_R_8F_E4M3, "aux_amax": True}},
    )
    assert result.dtype == outputs["gelu_aux"].dtype == float8_e4m3fn
    assert_allclose(exact(result), 2 * FORWARD["gelu_tanh"](z), rtol=2**-4, atol=2**-9)
    assert_array_equal(outputs["gelu_aux"], (8 * z).astype(float8_e4m3fn))
    assert (outputs["gelu_aux_amax"], outputs["result_amax"]) == (abs(z).max(), z.max())


@pytest.mark.parametrize("epilog", [None, MatmulEpilog.RELU])
def test_block_scaling_returns_the_results_scales(rng, epilog):
    a = dk.mx.quantize(small(rng, (128, 128)) * 64, layout="tiled")
    b = dk.mx.quantize(small(rng, (128, 128)), layout="tiled", axis=0)
    scales, z = {"a": a.scales, "b": b.scales}, exact(a) @ exact(b)
    result, outputs = matmul(
        a.data, b.data, epilog=epilog, quantization_scales=scales, options={"block_scaling": True}
    )
    values = dk.mx.apply_mxfp8_scale(result, outputs["d_out_scale"])
    assert_allclose(values, np.maximum(z, 0) if epilog else z, rtol=2**-4)


def test_a_stateful_product(rng, caplog):
    a, b, c = (small(rng, (8, 8), np.float32) for _ in range(3))
    options = api.MatmulOptions(
        inplace=True, logger=logging.getLogger("mine"), blocking=True, memory_limit=0.5
    )
    before = c.copy()
    with caplog.at_level(logging.INFO, "mine"), Matmul(a, b, c, beta=1, options=options) as product:
        with pytest.raises(api.InvalidMatmulState, match="plan"):
            product.execute()
        assert len(product.plan()) == 1
        product.autotune(iterations=2)
        assert product.execute() is c
        with pytest.raises(ValueError, match="a must stay float32 of shape"):
            product.reset_operands(a=a[1:], alpha=9)
        product.reset_operands(a=b, alpha=2)
        assert_array_equal(product.execute(), before + a @ b + 2 * b @ b)
    assert "planned" in caplog.text
    with pytest.raises(api.InvalidMatmulState, match="freed"):
        product.execute()


def test_vectors_conjugates_and_a_wider_compute_type(rng):
    a, x = small(rng, (5, 7), np.complex64) * (1 + 1j), small(rng, 7, np.complex64)
    qualifiers = np.zeros(3, api.matrix_qualifiers_dtype)
    qualifiers["is_conjugate"][0] = True
    assert_array_equal(matmul(a, x, qualifiers=qualifiers), a.conj() @ x)
    row, wide = np.float32([2**24, 1, -(2**24)]), {"compute_type": api.ComputeType.COMPUTE_64F}
    assert matmul(row, np.ones(3, np.float32), options=wide) == 1


A, NARROW = np.ones((4, 4), np.float16), np.ones((4, 4), float8_e4m3fn)


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((A, A[1:]), {}, "a has shape"),
        ((A, A.astype(bfloat16)), {}, "b has dtype bfloat16"),
        ((A, A, A), {}, "c needs a beta"),
        ((A, A), {"epilog": MatmulEpilog.RELU_BIAS}, "needs 'bias'"),
        ((A, A), {"epilog": MatmulEpilog.DGELU}, "needs 'gelu_aux'"),
        ((A, A), {"epilog_inputs": {"bias": A[0]}}, "takes no 'bias'"),
        ((A, A), {"epilog": 4, "epilog_inputs": {"bias": A}}, "bias has shape"),
        ((A, A), {"epilog": 192, "epilog_inputs": {"gelu_aux": A[1:]}}, "gelu_aux has shape"),
        ((A, A), {"epilog": 3}, "MatmulEpilog"),
        ((NARROW, NARROW), {"quantization_scales": {"a": 1, "b": 1}}, "scale of d is missing"),
        ((A, A), {"quantization_scales": {"a": 1}}, "scale of a is only for FP8"),
        ((A, A), {"options": {"block_scaling": True}}, "block_scaling needs"),
        ((A, A), {"options": {"result_type": CudaDataType.CUDA_R_8I}}, "result_type must"),
        ((A, A), {"options": {"memory_limit": "much"}}, "memory_limit must"),
        ((A, A), {"options": {"inplace": True}}, "inplace needs"),
        ((A, A), {"options": {"allocator": 3}}, "allocator must"),
        ((A, A), {"options": {"blocks": 3}}, "blocks"),
    ],
)
def test_refusals(args, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        matmul(*args, **options)


@pytest.mark.gpu
def test_a_stream_and_an_allocator(torch):
    class Allocator:
        def memalloc(self, size):
            block = torch.empty(size, dtype=torch.uint8, device="cuda")
            sizes.append(size)
            return type("Memory", (), {"device_ptr": block.data_ptr(), "block": block})

    sizes, stream = [], torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        a = torch.ones(515, 515, device="cuda", dtype=torch.float16)
    result = matmul(a, a, options={"allocator": Allocator(), "sm_count_target": 8}, stream=stream)
    stream.synchronize()
    assert (result == 515).all() and sizes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["RELU_AUX_BIAS", "GELU_AUX", "BGRADB"])
def test_against_nvmath_itself(torch, name):
    theirs = pytest.importorskip("nvmath.linalg.advanced")
    a, b = (torch.randint(-2, 3, s, device="cuda").half() / 4 for s in [(256, 128), (128, 192)])
    a, b = a.T.contiguous().T, b if name == "BGRADB" else b.T.contiguous().T
    given = {"epilog": theirs.MatmulEpilog[name], "options": theirs.MatmulOptions()}
    given["epilog_inputs"] = {"bias": a[:, 0].clone()} if "BIAS" in name else None
    torch.testing.assert_close(
        matmul(a, b, **given), theirs.matmul(a, b, **given), atol=2e-3, rtol=2e-3
    )
