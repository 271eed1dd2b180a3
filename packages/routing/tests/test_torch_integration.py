"""The operations as citizens of torch: opcheck, torch.compile and CUDA graphs; and the kernels' builds."""

import pytest
import qkit_routing as qr
import torch
from helpers import assert_same, tensors_of
from torch.fx.experimental.proxy_tensor import make_fx

OPS = torch.ops.qkit_routing


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


def test_opcheck(device):
    x, limit = torch.randn(12, 9, device=device).T.requires_grad_(), torch.tensor([7], device=device)
    weights, ids, words = OPS.topk(x.detach(), None, None, 9, 3, 1)
    scale, gates, positions, tables = OPS.route(x.detach(), None, limit, 9, 3, 1)
    y = torch.randn(27, 12, device=device, requires_grad=True)
    for op, arguments in (
        (OPS.topk, (x, ids.T.contiguous().T, limit, 9, 3, 2)),
        (OPS.route, (x, None, limit, 9, 3, 1)),
        (OPS.sort, (weights.requires_grad_(), ids, None, None, 8, 12)),
        (OPS.expt_data, (tables[:12], 27)),
        (OPS.compact, (weights, ids, words & 0x55, -1)),
        (OPS.select, (x, None, 3, True, 2, 1, True, 2.0)),
        (OPS.align, (ids, None, 12, 4, 63, False)),
        (OPS.dispatch, (x, scale.requires_grad_(), gates, positions, 3)),
        (OPS.combine, (y, scale, gates, positions, 3)),
        (OPS.row_products, (x.detach(), y.detach(), gates, 3)),
    ):
        torch.library.opcheck(op, arguments)


def everything(x, n_rows):
    data, gather, scatter = triple = qr.routing(x, 3, n_rows=n_rows)
    weights, ids = qr.select_experts(x, 2, scoring="sigmoid", n_group=2)
    pruned, other = qr.routing(x, 3, simulated_ep=2, n_rows=n_rows)[0], qr.routing_from_topk(weights, ids, 12)[0]
    y = qr.combine(qr.dispatch(x, data, gather).sin(), data, scatter)
    loss = y.sum() + qr.load_balancing_loss(x, data.expt_hist) + qr.z_loss(x, n_rows)
    loss = loss + pruned.gate_scal.square().sum() + other.gate_scal.square().sum()
    return loss, triple, qr.moe_align_block_size(ids, 4, 12)[0]


def test_compiles_as_one_graph(device):
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for tokens in (5, 50, 70):
        x, n_rows = torch.randn(tokens, 12, device=device, requires_grad=True), torch.tensor(tokens - 1, device=device)
        got, want = compiled(x, n_rows), everything(x, n_rows)
        assert_same(tensors_of(got[1]), tensors_of(want[1]))
        assert torch.equal(got[2], want[2])
        torch.testing.assert_close(*(torch.autograd.grad(each[0], x) for each in (got, want)))


@pytest.mark.parametrize("tokens", [8, 300, 20000])
def test_cuda_graph_follows_its_inputs(gpu, tokens):
    x, n_rows = torch.randn(tokens, 12, device=gpu), torch.tensor(tokens, device=gpu)
    everything(x, n_rows)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # capturing fails at any host sync
        _, triple, _ = everything(x, n_rows)
    for real in (tokens // 2, 0, tokens):
        x.normal_(), n_rows.fill_(real)
        graph.replay()
        assert_same(tensors_of(triple), tensors_of(qr.routing_torch(x, 3, n_rows=real)))


def test_a_decode_batch_is_one_launch(gpu):
    logits = torch.randn(16, 256, device=gpu).bfloat16()
    qr.routing(logits, 8)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        qr.routing(logits, 8)
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == 1


def test_rows_past_2_to_the_31_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GB of free GPU memory")
    x = torch.randn(2**16 + 8, 8192, device=gpu, dtype=torch.float16)
    data, gather, scatter = qr.routing(x[:, :32], 4)
    data.gate_scal = torch.full_like(data.gate_scal, 0.25)
    assert torch.equal(qr.combine(qr.dispatch(x, data, gather), data, scatter), x)


def test_a_tracer_sees_the_op_that_eager_calls_skip(device):
    logits = torch.randn(5, 8, device=device)
    traced = make_fx(lambda x: qr.routing(x, 2)[1].src_indx)(logits)
    assert "qkit_routing.route" in traced.code
    assert torch.equal(traced(-logits), qr.routing(-logits, 2)[1].src_indx)
