"""Compiles every Triton kernel for the architecture given. A process of its own, since the interpreter must be off."""

import sys

import triton
from qkit_codebooks import Code, MatrixSpec
from qkit_codebooks._gpu.triton import grouped as triton_grouped
from qkit_codebooks._gpu.triton import matmul as triton_matmul
from qkit_codebooks._gpu.triton import schedule as triton_schedule
from qkit_codebooks._gpu.triton import transform as triton_transform
from qkit_codebooks._gpu.triton import viterbi as triton_viterbi
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

ARCH = int(sys.argv[1])


def build(kernel, pointers, constants, **options):
    absent = {name: None for name, kind in pointers.items() if kind is None}
    kinds = {
        name: "constexpr" if name in constants | absent else pointers.get(name, "i32") for name in kernel.arg_names
    }
    source = ASTSource(kernel, kinds, constants | absent)
    built = triton.compile(source, target=GPUTarget("cuda", ARCH, 32), options={"num_stages": 1} | options)
    assert built.metadata.shared <= 99 << 10, "more shared memory than the smallest supported GPU has"
    print(kernel.__name__)


for overlap in (None, "*i32"):
    pointers = {"values": "*fp16", "x": "*fp32", "overlap": overlap, "states": "*i32", "history": "*fp32"}
    build(triton_viterbi.viterbi_kernel, pointers, triton_viterbi.constants(16, 4, 2))

for spec, dtype in (
    (MatrixSpec(Code(16, 3, 2, "lattice", 9), 64, 64), "*fp32"),
    (MatrixSpec(Code(16, 2, 2, "quantlut_sym", 9), 64, 64), "*bf16"),
    (MatrixSpec(Code(14, 3, 1, "quantlut", 7), 64, 64, "plain", 3, 5), "*fp16"),
    (MatrixSpec(Code(10, 2, 2, "lut", 10), 64, 64, "plain"), "*fp16"),
    *((MatrixSpec(Code(16, 2, 1, mode, 0), 64, 64), "*fp16") for mode in ("1mad", "2mad", "3inst")),
):
    stored = {"trellis": "*u8", "tlut": "*fp16" if spec.code.has_table else None}
    build(triton_matmul.decode_kernel, stored | {"out": dtype}, triton_matmul.constants(spec))
    if dtype != "*fp16":
        build(
            triton_matmul.matmul_kernel,
            stored | {"x": dtype, "y": dtype},
            triton_matmul.constants(spec) | {"BATCH": 16},
        )
    if dtype == "*bf16":
        pointers = stored | {"x": dtype, "y": "*fp32", "bands": "*i32"}
        build(triton_grouped.packed_kernel, pointers, triton_grouped.packed_constants(spec))

tiling = dict(triton_grouped.decoded_tiling(2, 99 << 10))
options = {name: tiling.pop(name) for name in ("num_warps", "num_stages")}
pointers = dict.fromkeys(("x", "matrices", "y"), "*bf16") | {"bands": "*i32"}
build(triton_grouped.decoded_kernel, pointers, tiling | {"column_stride": 1}, **options)

for counts, gather in (("*i32", "*i64"), ("*i64", None)):
    pointers = dict.fromkeys(("experts", "tokens", "bands"), "*i32") | {"counts": counts, "gather": gather}
    build(triton_schedule.schedule_kernel, pointers, {"BLOCK": triton_schedule.BLOCK, "EARLY": ARCH >= 90}, num_warps=1)
build(triton_schedule.gather_kernel, {"x": "*bf16", "tokens": "*i32", "out": "*bf16"}, {"BLOCK": 1024})

for n, shards, exact, inward, grouped in (
    (8192, 1, False, True, False),
    (11008, 1, False, False, False),
    (28672, 1, True, False, False),
    (24, 4, True, True, False),
    (96, 2, False, True, True),
    (96, 1, False, False, True),
):
    pointers = dict.fromkeys(("pre", "post", "bias")) | dict.fromkeys(("pre",) if inward else ("post", "bias"), "*fp32")
    pointers |= {
        "x": "*bf16",
        "row_scale": "*fp32",
        "out": "*fp32" if exact else "*fp16",
        "left": "*fp16",
        "right": "*fp16",
        "experts": "*i32" if grouped else None,
        "tokens": "*i32" if grouped and inward else None,
    }
    constants = triton_transform.constants(n, shards, inward, exact, ARCH >= 90) | {"NORMALISE": inward}
    build(triton_transform.transform_kernel, pointers, constants, num_warps=4)
