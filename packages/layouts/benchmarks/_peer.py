"""triton_kernels 3.5.1's matmul, as a black box, on weights that we swizzle.

That release is the folder vllm/third_party/triton_kernels in the wheel of vllm 0.35.0; PyPI's is another project.
"""

import qkit_layouts as ql
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.swiglu import swiglu_fn
from triton_kernels.tensor import FP4, Storage, Tensor
from triton_kernels.tensor_details import layout

GPT_OSS = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit")), (1.702, 7.0), 2)


def weight_for_peer(data, scales, warps):
    """From plain [experts, N, K / 2]. It reads past its scales unless K is a multiple of 128, so they get a margin."""
    data, scales = data.mT, scales.mT
    values = ql.HopperMXValueLayout(data.shape, 1).swizzle_data(data)
    swizzled = ql.HopperMXScaleLayout(scales.shape, 1, warps).swizzle_data(scales)
    swizzled = swizzled.new_zeros(len(swizzled) + 1, *swizzled.mT.shape[1:])[:-1].mT.copy_(swizzled)
    shape = [len(data), 2 * data.shape[1], data.shape[2]]
    weight = Tensor(Storage(values, layout.HopperMXValueLayout(data.shape, 1)), dtype=FP4, shape=shape)
    storage = Storage(swizzled, layout.HopperMXScaleLayout(scales.shape, 1, warps))
    return weight, PrecisionConfig(weight_scale=Tensor(storage, shape=list(scales.shape)))


def matmul(x, weight, bias=None, *arguments, **options):
    return matmul_ogs(x, weight[0], bias, *arguments, precision_config=weight[1], **options)
