"""Plans for an H100, made with no GPU."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import devkit as dk
from devkit.gemm.configs import HopperConfig
from devkit.nvmath_api import Matmul, MatmulEpilog, execution
from devkit.nvmath_api.kernels import Choice
from devkit.nvmath_api.planning import plan_product
from devkit.runtime import calls
from devkit.runtime.device.target import Target

H100 = Target("an H100", 0, (9, 0), 132)


def plan_for_h100(product, choice):
    options = execution._options(product._operands, product._recipe, choice)
    return calls.plan_of(plan_product, (product._operands.folded(),), options, H100)


@pytest.mark.parametrize("epilog", ["DEFAULT", "RELU_AUX", "BGRADA"])
@pytest.mark.parametrize("kind", ["bfloat16", "FP8", "MXFP8"])
@pytest.mark.parametrize("shape", [(16, 256), (2, 250, 256)])
def test_every_suitable_config_has_a_plan_that_uses_it(shape, kind, epilog):
    dtype = bfloat16 if kind == "bfloat16" else float8_e4m3fn
    a, b = np.zeros(shape, dtype), np.zeros((384, 256), dtype).T
    scales = {
        "bfloat16": None,
        "FP8": {"a": 2, "b": 1, "d": 1},
        "MXFP8": {"a": dk.mx.create_mxfp8_scale(a, 0), "b": dk.mx.create_mxfp8_scale(b, 0)},
    }
    product = Matmul(
        a, b, quantization_scales=scales[kind], options={"block_scaling": "MX" in kind}
    )
    product.plan(epilog=MatmulEpilog[epilog], preferences={"limit": 1})
    default = plan_for_h100(product, Choice())
    assert default.choice.config in default.suitable
    assert HopperConfig(128, 256, 2) in default.suitable
    for config in default.suitable:
        for parts in (1, 2):
            assert plan_for_h100(product, Choice(config, parts)).choice[:2] == (config, parts)


def test_only_the_callers_arrays_are_checked_for_overlaps():
    a, c = np.zeros((8, 8), np.float32), np.zeros((8, 8), np.float32)
    product = Matmul(a, a, c, beta=1, options={"inplace": True, "result_amax": True})
    plan = plan_for_h100(product, Choice())
    assert {declared.array.owner.role for declared in plan.declared} == {"argument"}
    product.reset_operands(b=c)
    with pytest.raises(ValueError, match="overlaps"):
        product.plan()
