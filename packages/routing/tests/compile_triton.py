"""Compiles the kernels that typical calls would launch, for the architecture given. The interpreter must be off."""

import sys

import torch
import triton
from qkit_routing._gpu import kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

ARCH = int(sys.argv[1])


def build(kernel, grid, tensors, numbers, constants, warps):
    values = dict(zip(kernel.arg_names, (*tensors, *numbers, *constants, ARCH >= 90), strict=True))
    unknown = [name for name in kernel.arg_names[: len(tensors) + len(numbers)] if values[name] is not None]
    # `launch` keeps one build for all values of the numbers.
    assert all(p.do_not_specialize for p in kernel.params[len(tensors) :][: len(numbers)])
    kinds = {name: mangle_type(value) if name in unknown else "constexpr" for name, value in values.items()}
    aligned = {(i,): [["tt.divisibility", 16]] for i, tensor in enumerate(tensors) if tensor is not None}
    source = ASTSource(kernel, kinds, {name: value for name, value in values.items() if name not in unknown}, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", ARCH, 32), options={"num_warps": warps, "num_stages": 1})
    assert built.metadata.shared <= 99 << 10, "more shared memory than the smallest supported GPU has"
    print(kernel.__name__)


kernels.launch = build
x, ids, limit = (
    torch.zeros(5000, 160, dtype=torch.bfloat16),
    torch.zeros(5000, 6, dtype=torch.int64),
    torch.zeros(1).int(),
)
kernels.route(x[:4], None, None, 4, 6, 1)
scale, gates, positions, _ = kernels.route(x.float(), None, limit, 5000, 6, 2)
kernels.sort(x[:99, :6], ids[:99], ids[0], None, 99, 3)
_, _, words = kernels.topk(x.half(), ids, None, 5000, 6, 0)
kernels.expt_data(ids[0], 100)
kernels.align(ids[:4], ids[0], 6, 16, 114, False)
kernels.compact(x[:, :6], ids, words, -1)
kernels.select(x, x[0], 6, True, 5, 3, True, 2.5)
kernels.select(x, None, 1, False, 1, 1, False, 1.0)
kernels.row_products(x, kernels.dispatch(x, scale, gates, positions, 6), gates, 6)
kernels.combine(kernels.dispatch(x, None, gates, positions, 6), scale, gates, positions, 6)
