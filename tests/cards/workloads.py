"""Calls the GPU kernels' launchers with the shapes of real models. Tensors are on the meta device, so nothing runs."""

import itertools

import qkit_blockwise as qb
import qkit_blockwise._gpu.kernels as blockwise
import qkit_codebooks._gpu.kernels as codebooks
import qkit_layouts._gpu.kernels as layouts
import qkit_modules.decoding._gpu.kernels as decoding
import qkit_modules.gating._gpu.kernels as gating
import qkit_routing._gpu.kernels as routing
import torch
from qkit_blockwise._coded import Coded
from qkit_codebooks import Code, MatrixSpec, TrellisLayer, exl3_spec
from qkit_codebooks._gpu.cuda import bytesum, factored
from qkit_codebooks.steps import Steps
from qkit_modules import TrellisFormat
from qkit_modules.decoding import storage
from qkit_modules.decoding.parts import Attention, Cache, DeltaRule, Latent
from qkit_modules.gating import Activation
from torch import bfloat16, float16, float32, int16, int32, uint8

# [out, in] of SmolLM2-135M, Llama-3-8B, Qwen2.5-7B and Llama-3-70B.
LINEARS = (1536, 576), (4096, 4096), (4096, 14336), (18944, 3584), (8192, 28672)
# The experts and their [out, in], in gpt-oss-20b and Qwen3-30B-A3B.
STACKS = (32, 5760, 2880), (128, 2048, 768)
ROWS = 1, 16, 32, 64, 128, 512, 4096


def empty(*shape, dtype=bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def trellis_layer(spec, *experts):
    table = empty(1 << spec.code.tlut_bits, spec.code.V, dtype=float16) if spec.code.has_table else None
    scales = (empty(*experts, size, dtype=float32) for size in reversed(spec.shape))
    return TrellisLayer(empty(*experts, *spec.trellis_shape, dtype=int16), table, *scales, None, spec)


def trellis_codes():
    for L, K in itertools.product((12, 16), range(1, 9)):
        V = 2 if K <= 4 else 1
        for tiles in 256, 8448:
            codebooks.viterbi(empty(tiles, 256, dtype=float32), empty(1 << L, V, dtype=float16), K, None)
    for K in 2, 3, 4:
        codebooks.viterbi(empty(8448, 256, dtype=float32), empty(1 << 16, 1, dtype=float16), K, None)
    codebooks.viterbi(empty(8, 255, dtype=float32), empty(1 << 12, 3, dtype=float32), 2, empty(8, dtype=int32))

    for shape, bits, rows in itertools.product(LINEARS, (2, 3, 4, 8), ROWS):
        layer = trellis_layer(TrellisFormat.plan(shape, bits, "best").spec)
        codebooks.trellis_linear(empty(rows, shape[1]), *layer)
        codebooks.hadamard(empty(rows, shape[1], dtype=float32), True)  # as in a backward pass, and in quantizing
    layer = trellis_layer(TrellisFormat.plan((4096, 4096), 4, "best").spec)
    for rows in 1, 512:
        x = empty(rows, 4096)
        factored.run(x, [layer] * 3, factored.Prologue(adds=True, norms=True, eps=1e-5), x, empty(4096))
        factored.run(empty(rows, 8192), [layer], factored.Prologue(gated=True))
        codebooks.trellis_linear(x.float(), *layer)
        for code in Code(16, 2, 2, "quantlut_sym", 9), Code(16, 2, 1, "3inst", 0), Code(16, 2, 1, "1mad", 0):
            codebooks.trellis_linear(x, *trellis_layer(MatrixSpec(code, 4096, 4096, rcp=1)))

    for (experts, *shape), rows, dtype in itertools.product(STACKS, (4, 256, 1024, 32768), (bfloat16, float32)):
        *tensors, spec = trellis_layer(TrellisFormat.plan(shape, 4, "best").spec, experts)
        x, counts, gather = empty(rows, shape[1], dtype=dtype), empty(experts, dtype=int32), empty(rows, dtype=int32)
        codebooks.grouped_trellis_linear(x, *tensors, counts, spec, gather, 4)
        codebooks.grouped_trellis_matmul(x, *tensors[:2], counts, spec, gather, 4)
        codebooks.grouped_transposed_matmul(empty(rows, shape[0], dtype=dtype), *tensors[:2], counts, spec)


def bytesum_layers():
    for (m, n), bits, rows in itertools.product(LINEARS, (1, 3, 4, 6, 8), (2, 4, 256, *ROWS)):
        layer, x = trellis_layer(TrellisFormat.plan((m, n), bits, "best", "bytesum").spec), empty(rows, n)
        bytesum.run(x, [layer] * 3, Steps(None, x, norm=empty(n)))
        bytesum.run(empty(rows, 2 * n), [layer], Steps("swiglu"))
    for rows in 1, 512:
        codebooks.trellis_linear(empty(rows, n, dtype=float32), *layer)
    bytesum.decode(layer.trellis, layer.spec, bfloat16)
    for (codebook, bits), rows in itertools.product((("mul1", 2.5), ("mul1", 4), ("3inst", 3), ("mcg", 8)), ROWS):
        layer = trellis_layer(exl3_spec(codebook, bits, 4096, 4096))
        bytesum.run(empty(rows, 4096), [layer])
        bytesum.decode(layer.trellis, layer.spec, bfloat16)
    for (experts, m, n), rows in itertools.product(STACKS, (4, 256, 1024, 32768)):
        layer = trellis_layer(TrellisFormat.plan((m, n), 3, "fast", "bytesum").spec, experts)
        routing = bytesum.Routing(empty(experts, dtype=int32), None, 1)
        bytesum.run(empty(rows, 2 * n), [layer], Steps("gpt-oss"), routing)


def mx_layouts():
    data, scales = layouts.quantize(empty(4096, 2880, 1), "e2m1", "mse", "even")
    layouts.dequantize(data, scales, "e2m1", bfloat16)
    layouts.dequantize(*layouts.quantize(empty(1, 2880, 4096, dtype=float32), "e4m3", "up", "even"), "e4m3", float16)
    for experts, n, k in (1, 4096, 14336), (1, 1152, 4304), *STACKS:  # SigLIP's 4304 takes Triton on Hopper too
        data = layouts.swizzle_values(empty(experts, n, k // 2, dtype=uint8), 3)
        scales = layouts.swizzle_scales(empty(experts, n, -(-k // 32), dtype=uint8), 4)
        layouts.unswizzle_values(data, n, k // 2, 3)
        layouts.unswizzle_scales(scales, n, -(-k // 32), 4)
        for rows, dtype in itertools.product((*ROWS, 32768), (bfloat16, float16, float32)):
            routed = (empty(experts, dtype=int32), empty(rows, dtype=int32)) if experts > 1 else (None, None)
            settings = n, 4, 4 if experts > 1 else 1, 2 * (experts == 32), 1.702, 7.0, dtype
            layouts.matmul(empty(rows, k, dtype=dtype), data, scales, *routed, None, None, *settings)
            layouts.matmul_transposed(empty(rows, n, dtype=dtype), data, scales, routed[0], k, 4)


def expert_routing():
    for (experts, k), tokens in itertools.product(((32, 4), (256, 8), (2048, 8)), (1, 256, 16384)):
        logits, ids, x = empty(tokens, experts), empty(tokens, k, dtype=int32), empty(tokens, 2880)
        weights, gates, positions, _ = routing.route(logits, None, None, tokens, k, 1)
        values, _, words = routing.topk(logits, None, None, tokens, k, 1)
        routing.sort(values, ids, None, None, tokens, experts)
        routing.compact(values, ids, words, -1)
        routing.expt_data(empty(experts, dtype=int32), tokens * k)
        routing.align(ids, None, experts, 16, tokens * k + 15 * experts, False)
        routing.select(logits, empty(experts, dtype=float32), k, True, 8, 4, True, 2.5)
        y = routing.dispatch(x, None, gates, positions, k)
        routing.combine(y, weights, gates, positions, k)
        routing.row_products(x, y, gates, k)


def nf4(*shape, nested=False):
    size, table = torch.Size(shape).numel(), empty(16, dtype=float32)
    inner = [empty(count, dtype=float32) if nested else None for count in (size // 64 // 256, 256, 1)]
    absmax = empty(size // 64, dtype=uint8 if nested else float32)
    return Coded(empty(size // 2, dtype=uint8), table, absmax, *inner, shape, 64)


def blockwise_codes():
    for kind, size, blocksize in ("nf4", 16, 64), ("fp4", 16, 64), ("signed", 256, 4096), ("signed", 256, 10_000):
        blockwise.encode(empty(1 << 24), empty(size, dtype=float32), blocksize, kind)
    for (n, k), rows, dtype in itertools.product(LINEARS, ROWS, (bfloat16, float32)):
        for nested in False, True:
            blockwise.matmul_4bit(empty(rows, k, dtype=dtype), nf4(n, k, nested=nested), None, False)
        blockwise.int8_linear(empty(rows, k), empty(n, k, dtype=torch.int8), empty(n, dtype=float32), None, 6.0)
    blockwise.int8_matmul(empty(64, 1000, dtype=torch.int8), empty(1000, 1000, dtype=torch.int8))
    for (experts, n, k), rows, dtype in itertools.product(STACKS, (4, 256, 1024, 32768), (bfloat16, float32)):
        weight, counts = nf4(experts, n, k), empty(experts, dtype=int32)
        blockwise.grouped_matmul_4bit(
            empty(rows, k, dtype=dtype), weight, counts, empty(rows, dtype=int32), 4, None, False
        )
        blockwise.grouped_matmul_4bit(empty(rows, n, dtype=dtype), weight, counts, None, 1, None, True)

    qb._ops.OPS[torch.device("cpu")] = blockwise  # a step reads the addresses of its tensors, so they must be real
    parameters = [torch.nn.Parameter(torch.zeros(64, 256, dtype=bfloat16)) for _ in range(2)]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    qb.optim.AdamW8bit(parameters, stochastic_rounding=True).step()
    qb.optim.LARS(parameters[:1], 0.1, skip_zeros=True).step()


def decoder_steps():
    cache = Cache([], empty(512, 256, dtype=float32), *[empty(1, dtype=int32)] * 4)

    def attend(attention, tokens, dtype):
        qkv, balance = empty(1, tokens, 80 * attention.width, dtype=dtype), empty(3, 8, 512, dtype=float32)
        for (bits, packing), places in itertools.product({16: None, 8: balance, 4: balance}.items(), (512, 32768)):
            shape, kind = storage.layout(each := attention._replace(bits=bits, balance=packing), 1, places, dtype)
            decoding.attend(qkv, each, empty(*shape, dtype=kind), cache)

    for (heads, kv_heads, width), dtype in itertools.product(
        ((32, 8, 128), (64, 8, 64), (16, 2, 256)), (bfloat16, float32)
    ):
        x, extras = empty(1, 8192, dtype=dtype), [empty(width, dtype=dtype)] * 3 if width == 64 else []
        decoding.add_norm(x, x, 1.0, x[0], 0.0)
        decoding.logits(x, empty(128, 8192, dtype=dtype), None)
        gating.gate(x, Activation(width == 64, width == 256))
        for tokens in 1, 512:
            attend(Attention(heads, kv_heads, width, 1.0, 128, *extras), tokens, dtype)
    for dtype, tokens in itertools.product((bfloat16, float32), (1, 512)):
        norms = [empty(512, dtype=dtype)] * 2
        gemma_4 = Attention(8, 2, 512, 1.0, 128, None, *norms, 0.01, norms_values=True)
        qwen_3_5 = Attention(16, 4, 256, 1.0, rotated=64, gated=True)
        for attention in gemma_4, gemma_4._replace(shares=0), qwen_3_5:
            attend(attention, tokens, dtype)
        shapes = (128, 1, tokens, 512), (1, tokens, 128, 192), (1, tokens, 576), (1, 512, 576)
        *inputs, states = (empty(*shape, dtype=dtype) for shape in shapes)
        decoding.attend_latent(*inputs, Latent(norms[0], 0.01, 1.0, 64, True), states, cache)
        heads, inputs = empty(32, dtype=float32), (empty(1, tokens, size, dtype=dtype) for size in (12288, 64))
        rule = DeltaRule(empty(12352, dtype=int32), empty(8192, 4), heads, heads, empty(128), 0.01, 16, 128)
        decoding.delta_rule(*inputs, rule, empty(1, 32 * 128 * 128 + 3 * 8192, dtype=float32), cache)


WORKLOADS = trellis_codes, bytesum_layers, mx_layouts, expert_routing, blockwise_codes, decoder_steps
