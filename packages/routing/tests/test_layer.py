"""What an MoE layer needs around the sort: other routers, moving rows, vLLM's layout, and the losses."""

import math

import pytest
import qkit_routing as qr
import torch
from helpers import assert_same, strided
from hypothesis import given
from hypothesis import strategies as st


@given(st.integers(0, 20), st.integers(1, 6), st.integers(1, 11), st.data())
def test_any_router(backend, device, tokens, n_group, size, data):
    topk_group = data.draw(st.integers(1, n_group))
    k, (sigmoid, biased, renormalize) = (
        data.draw(st.integers(1, topk_group * size)),
        data.draw(st.tuples(*[st.booleans()] * 3)),
    )
    logits = torch.randn(tokens, n_group * size).to(device)
    logits[:1], logits[1:2] = 0, math.nan  # all tied, and padding
    logits, bias = strided(logits).requires_grad_(), (torch.randn(n_group * size).to(device) - 2) if biased else None
    settings = {"n_group": n_group, "topk_group": topk_group, "renormalize": renormalize, "scale": 2.5}
    weights, ids = qr.select_experts(logits, k, scoring="sigmoid" if sigmoid else "softmax", bias=bias, **settings)
    want = qr.reference.select(logits, bias, k, sigmoid, *settings.values())
    assert_same(ids, want[1])
    assert_same(weights, want[0])
    assert (ids.diff() > 0).all()
    grad = torch.randn_like(weights)
    got, expected = (torch.autograd.grad(w, logits, grad)[0][2:] for w in (weights, want[0]))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("k", "width"), [(1, 1), (4, 2880), (10, 70)])
def test_expert_parallel_ranks_add_up_to_the_dense_layer(backend, device, k, width):
    x, logits, gains = (torch.randn(shape).to(device).requires_grad_() for shape in ((9, width), (9, 12), (12, width)))
    weights, ids = qr.select_experts(logits, k, renormalize=False)
    total = 0
    for rank in range(3):
        every = torch.arange(12, device=device)
        data, gather, scatter = qr.routing_from_topk(weights, ids, 4, torch.where(every % 3 == rank, every // 3, -1))
        rows, live = qr.dispatch(strided(x), data, gather), int(data.expt_hist.sum())
        assert not rows[live:].any()
        done = rows[:live] * gains[rank::3].repeat_interleave(data.expt_hist, 0)
        total = total + qr.combine(torch.cat([done, torch.full_like(rows[live:], math.nan)]), data, scatter)
    dense = x * (logits.softmax(1).gather(1, ids.long())[:, :, None] * gains[ids.long()]).sum(1)
    assert_same(total, dense)
    grad = torch.randn_like(dense)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, logits, gains), grad) for y in (total, dense)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7, 1500), (0, 8), (3, 0)])
def test_moving_rows_equals_the_cpu_bit_for_bit(backend, device, dtype, shape):
    if (backend, dtype) == ("interpreter", torch.bfloat16):
        pytest.skip("Triton's interpreter rounds to bfloat16 wrongly")
    ids, x = torch.randint(-1, 5, (shape[0], 3)).to(device), torch.randn(shape).to(device, dtype)
    data, gather, scatter = qr.routing_from_topk(torch.rand(ids.shape).to(device, dtype), ids, 5)
    indices, y = (
        (gather.src_indx.cpu(), gather.dst_indx.cpu(), 3),
        torch.randn(3 * shape[0], shape[1]).to(device, dtype),
    )
    assert torch.equal(qr.dispatch(x, data, gather).cpu(), qr.reference.dispatch(x.cpu(), None, *indices))
    assert torch.equal(
        qr.combine(y, data, scatter).cpu(), qr.reference.combine(y.cpu(), data.gate_scal.cpu(), *indices)
    )
    data.gate_scal = None
    assert torch.equal(qr.combine(y, data, scatter).cpu(), qr.reference.combine(y.cpu(), None, *indices))


@given(st.integers(0, 40), st.integers(1, 12), st.sampled_from([1, 5, 16, 300]), st.tuples(*[st.booleans()] * 3))
def test_any_alignment(backend, device, tokens, experts, block, flags):
    (mapped, pad, ignore), ids = flags, torch.randint(-1, experts + 1, (tokens, 3))
    names = [e // 2 if e % 2 else -1 for e in range(experts)] if mapped else list(range(experts))
    slots, owners = [], []
    for e in range(experts):
        run = (ids.flatten() == e).nonzero()[:, 0].tolist() if names[e] >= 0 or not ignore else []
        slots += run + [ids.numel()] * (-len(run) % block)
        owners += [names[e]] * math.ceil(len(run) / block)
    length = ids.numel() + experts * (block - 1)
    length = math.ceil(length / block) * block if pad else length
    length = min(length, ids.numel() * block) if ids.numel() < experts else length
    expert_map = torch.tensor(names, device=device) if mapped else None
    got = qr.moe_align_block_size(strided(ids.to(device)), block, experts, expert_map, pad, ignore)
    assert got[0].tolist() == slots + [ids.numel()] * (length - len(slots))
    assert got[1].tolist() == owners + [-1] * (math.ceil(length / block) - len(owners))
    assert got[2].tolist() == [len(slots)]


def test_losses(device):
    logits = torch.tensor([[3.0, 1], [1, 1], [math.nan, 0]], device=device).log().requires_grad_()
    hist = torch.tensor([3, 1], device=device)
    balance, z = qr.load_balancing_loss(logits, hist, n_rows=2), qr.z_loss(logits, torch.tensor(2, device=device))
    assert balance.item() == pytest.approx(2 * (3 / 4 * 5 / 8 + 1 / 4 * 3 / 8))
    assert z.item() == pytest.approx((math.log(4) ** 2 + math.log(2) ** 2) / 2)
    (balance + z).backward()
    assert logits.grad[:2].all()
    assert not logits.grad[2].any()
    assert qr.z_loss(logits[:0]).item() == qr.load_balancing_loss(logits[:0], hist * 0).item() == 0
