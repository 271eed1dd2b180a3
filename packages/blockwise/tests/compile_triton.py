"""Compiles the kernels that typical calls launch, for the architecture given. The interpreter must be off."""

import sys
from types import SimpleNamespace

import qkit_blockwise as qb
import torch
import triton
from qkit_blockwise import _ops
from qkit_blockwise._gpu import kernels
from triton.backends.compiler import GPUTarget


def build(kernel, programs, warps, *arguments, stages=1):
    built = kernel.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=stages, enable_fp_fusion=False)
    assert built.metadata.shared <= 99 << 10, "more shared memory than the smallest supported GPU has"
    print(kernel.__name__)
    return built


def pretend(arch):
    """Makes CPU tensors take the GPU's path, as far as compiling."""
    target = GPUTarget("cuda", arch, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    kernels.launch, _ops.FORMS["cpu"] = build, lambda: kernels


def typical_calls():
    x, counts = torch.zeros(64, 256, dtype=torch.bfloat16), torch.tensor([3, 61])
    qb.dequantize_blockwise(*qb.quantize_blockwise(x, qb.create_dynamic_map(), blocksize=10_000))
    packed, state = qb.quantize_nf4(x, compress_statistics=True)
    qb.matmul_4bit(x[:1].float(), packed, state)
    state.shape = 2, 32, 256
    qb.grouped_matmul_4bit(x.clone().requires_grad_(), packed, state, counts, gather=torch.arange(64)).sum().backward()
    qb.int8_linear(x[:4], x.char(), torch.zeros(64), threshold=6.0)
    parameters = [torch.nn.Parameter(x.clone()) for _ in range(2)]
    for p in parameters:
        p.grad = x
    qb.optim.AdamW8bit(parameters, stochastic_rounding=True).step()
    qb.optim.LARS(parameters[:1], 0.1, skip_zeros=True).step()


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    typical_calls()
