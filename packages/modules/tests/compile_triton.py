"""Compiles what each step would launch, for sm_80 and sm_90. A process of its own: the interpreter must be off."""

import torch
import triton
from qkit_modules.decoding import Attention
from qkit_modules.decoding._gpu import kernels
from qkit_modules.decoding.parts import Cache
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", int: "i32", float: "fp32"}


def build(kernel, grid, warps, stages, *arguments):
    given = dict(zip(kernel.arg_names, (*arguments, arch >= 90), strict=True))
    constants = {p.name: given[p.name] for p in kernel.params if p.is_constexpr or given[p.name] is None}
    kinds = {
        name: "constexpr" if name in constants else TYPES[getattr(v, "dtype", type(v))] for name, v in given.items()
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds.values()) if kind[0] == "*"}
    options = {"num_warps": warps, "num_stages": stages}
    built = triton.compile(ASTSource(kernel, kinds, constants, aligned), GPUTarget("cuda", arch, 32), options)
    assert built.metadata.shared <= (227 if arch == 90 else 99) << 10, f"{kernel.__name__} needs too much shared memory"
    print(kernel.__name__)
    return built


kernels.launch = build
x, extra = torch.empty(1, 2, 1280, dtype=torch.bfloat16), torch.empty(64, dtype=torch.bfloat16)
cache = Cache([], torch.empty(2), *[torch.empty(1, dtype=torch.int32)] * 3)
for arch, attention in ((80, Attention(8, 1, 128, 1.0)), (90, Attention(16, 2, 64, 1.0, 8, extra, extra, extra))):  # noqa: B007
    kernels.add_norm(x, x, 1.0, extra, 0.0)
    kernels.gate(x)
    for tokens in (1, 2):
        kernels.attend(x[:, :tokens], attention, x.new_empty(2, 1, 1, 4, 4), cache)
