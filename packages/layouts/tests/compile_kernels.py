"""Compiles the kernels that typical calls would launch, for the architecture given. The interpreter must be off."""

import sys

import qkit_layouts as ql
import torch
import triton
from qkit_layouts import _ops
from qkit_layouts._gpu import kernels, nvrtc
from qkit_layouts._gpu.cuda import matmul as cuda_matmul
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

ARCH = int(sys.argv[1])


def build(kernel, programs, *arguments, **options):
    values = dict(zip(kernel.params, arguments, strict=True))
    fixed = {p.name: v for p, v in values.items() if p.is_constexpr or v is None or (v is True or str(v) == "1")}
    fixed = {p.name: fixed[p.name] for p in values if p.name in fixed and not p.do_not_specialize}
    kinds = {p.name: "constexpr" if p.name in fixed else mangle_type(v) for p, v in values.items()}
    aligned = [p for p, v in values.items() if torch.is_tensor(v) or (kinds[p.name] == "i32" and v % 16 == 0)]
    hints = {(p.num,): [["tt.divisibility", 16]] for p in aligned if not p.do_not_specialize}
    built = triton.compile(ASTSource(kernel, kinds, fixed, hints), target=GPUTarget("cuda", ARCH, 32), options=options)
    assert built.metadata.shared <= 99 << 10, "more shared memory than the smallest supported GPU has"
    print(kernel.__name__)


def build_hopper(tiling, variant, device):
    assert tiling.stages_and_bytes(variant.planes)[0] >= 2, "a consumer holds one stage while it waits for the next"
    assert nvrtc.build(cuda_matmul.source(tiling, variant), "90a")
    print("hopper")
    return lambda blocks, parameter: None


kernels.launch, kernels._has_packed_bf16, cuda_matmul._kernel = build, lambda device: ARCH >= 90, build_hopper
_ops.FORMS["default"] = lambda: kernels

if __name__ == "__main__":
    x, counts = torch.zeros(4096, 2880, dtype=torch.bfloat16), torch.tensor([1, 2], dtype=torch.int32)
    weight = ql.MXFP4Weight.pack(*ql.quantize_mx(x.view(2, 2048, 2880)))
    weight.dequantize(torch.bfloat16)
    ql.dequantize_mx(*ql.quantize_mx(x[:70].float(), 0, elem="e4m3", scale_mode="mse"), 0, elem="e4m3", dtype=x.dtype)
    ql.HopperMXValueLayout((70, 33), 0, 2).swizzle_data(torch.zeros(70, 33, dtype=torch.uint8))
    ql.grouped_mxfp4_matmul(x, weight, counts, activation="swiglu")
    options = {"gather": torch.arange(4), "bias": x[:2, :2048], "gate_weights": x[0, :4], "activation": "gpt-oss"}
    ql.grouped_mxfp4_matmul(x[:4].half().requires_grad_(), weight, counts, **options).sum().backward()
    if ARCH == 90:
        cuda_matmul.processors = lambda device: 132
        for rows in (4, 24, 64, 128, 512, 4096):
            ql.grouped_mxfp4_matmul(x[:rows], weight, counts, activation="swiglu")
            ql.grouped_mxfp4_matmul(x[:rows].float(), weight, counts)
