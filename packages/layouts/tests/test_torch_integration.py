import pytest
import qkit_layouts as ql
import torch
from helpers import assert_rounded, random_bytes, random_codes, random_weight


def moe(x, up, down, counts, gather, bias, gate_weights):
    hidden = ql.grouped_mxfp4_matmul(x, up, counts, gather=gather, top_k=2, bias=bias, activation="gpt-oss")
    return ql.grouped_mxfp4_matmul(hidden, down, counts, gate_weights=gate_weights)


def moe_arguments(device, tokens=5):
    up, down = (random_weight(3, n, 64, device=device)[0] for n in (128, 64))
    x, bias, gate_weights = (torch.randn(shape, device=device) for shape in ((tokens, 64), (3, 128), (2 * tokens,)))
    counts = torch.tensor([tokens, 0, tokens - 1], device=device)
    return x, up, down, counts, torch.randperm(2 * tokens, device=device), bias, gate_weights


def test_opcheck(device):
    ops, (x, up, _, counts, gather, bias, gate_weights) = torch.ops.qkit_layouts, moe_arguments(device)
    data, scales = random_codes(3, 20, 70, device=device)
    leaves = [t.clone().requires_grad_() for t in (x, bias, gate_weights, bias)]
    settings = 128, 1, 2, 2, 1.702, 7.0, x.dtype
    for op, arguments in {
        ops.quantize: (x[..., None], "e2m1", "up", "even"),
        ops.dequantize: (data.mT, scales.mT, "e2m1", torch.float16),
        ops.swizzle_values: (data, 3),
        ops.unswizzle_values: (up.data, 120, 30, 2),
        ops.swizzle_scales: (scales, 4),
        ops.unswizzle_scales: (up.scales, 128, 2, 1),
        ops.matmul: (leaves[0], up.data, up.scales, counts, gather, *leaves[1:3], *settings),
        ops.matmul_transposed: (leaves[3], up.data, up.scales, counts, 64, 1),
    }.items():
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_the_layer_and_its_gradient_compile_whole(device):
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager" if device.type == "cpu" else "inductor")
    for tokens in (5, 8):
        x, *rest = moe_arguments(device, tokens)
        got, want = compiled(x.requires_grad_(), *rest), moe(x, *rest)
        assert torch.equal(got, want)
        assert_rounded(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)))


def test_quantizing_and_packing_compile_whole(device):
    def run(x, w):
        weight = ql.MXFP4Weight.pack(*ql.quantize_mx(w, scale_mode="mse"))
        return ql.mxfp4_matmul(x, weight), weight.dequantize(x.dtype)

    x, w = torch.randn(2, 3, 96, device=device), torch.randn(96, 40, device=device).T
    torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(x, w), run(x, w), rtol=0, atol=0)


def test_autocast_and_the_default_dtype_change_nothing(device):
    arguments, w = moe_arguments(device), torch.randn(4, 64, device=device)
    want = moe(*arguments), ql.quantize_mx(w)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(device.type):
            torch.testing.assert_close((moe(*arguments), ql.quantize_mx(w)), want, rtol=0, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_cuda_graph_follows_new_routing(gpu, matmul_backend):
    arguments = moe_arguments(gpu)
    moe(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = moe(*arguments)
    arguments[0].normal_()
    arguments[3].copy_(torch.tensor([1, 9, 0]))
    graph.replay()
    assert torch.equal(out, moe(*arguments))


def needs_memory(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes << 30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def test_a_stacked_weight_past_2_to_the_32_bytes(gpu, matmul_backend):
    needs_memory(16)
    data, scales = random_codes(130, 8192, 8192, device=gpu)
    weight, counts = ql.MXFP4Weight.pack(data, scales), torch.tensor([0] * 129 + [3], device=gpu)
    assert torch.equal(weight.unpack()[0][-1], data[-1])
    dense = ql.dequantize_mx(data[-1], scales[-1], dtype=torch.float32).double()
    x = torch.randn(3, 8192, device=gpu).bfloat16().requires_grad_()
    y = ql.grouped_mxfp4_matmul(x, weight, counts)
    assert_rounded(y, x.double() @ dense.T)
    assert_rounded(torch.autograd.grad(y, x, y.detach())[0], y.double() @ dense)


@pytest.mark.parametrize("axis", [1, 2])
def test_quantizing_past_2_to_the_31_elements(gpu, axis):
    needs_memory(16)
    x = torch.randn(33, 8192, 8192, device=gpu, dtype=torch.bfloat16)
    values = ql.dequantize_mx(*ql.quantize_mx(x, axis), axis, dtype=x.dtype)
    assert torch.equal(values[-1], ql.dequantize_mx(*ql.quantize_mx(x[-1], axis - 1), axis - 1, dtype=x.dtype))


@pytest.mark.parametrize("order", ["rows", "columns"])
def test_swizzling_needs_no_memory_beyond_its_output(gpu, order):
    data = random_bytes(4, 1440, 5760, device=gpu)
    data = data.mT if order == "rows" else data
    layout = ql.HopperMXValueLayout(data.shape, 1)
    torch.cuda.reset_peak_memory_stats()
    swizzled = layout.swizzle_data(data)
    again = layout.unswizzle_data(swizzled)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.equal(again, data)
