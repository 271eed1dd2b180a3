"""Routing against a model of it in plain Python, and the inputs that have broken other implementations."""

import math

import pytest
import qkit_routing as qr
import torch
from helpers import assert_same, strided, tensors_of
from hypothesis import example, given
from hypothesis import strategies as st
from qkit_routing._runtime.warning import warn_slow

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
ODD_VALUES = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0])


def by_hand(row, k):
    return sorted(range(len(row)), key=lambda e: (not math.isnan(row[e]), 0 if math.isnan(row[e]) else -row[e], e))[:k]


def assert_sorted(triple, ids, experts):
    flat = ids.flatten().tolist()
    live = sorted((g for g, e in enumerate(flat) if 0 <= e < experts), key=lambda g: (flat[g], g))
    places = {gate: place for place, gate in enumerate(live)}
    assert triple[1].src_indx.tolist() == live + [-1] * (len(flat) - len(live))
    assert triple[1].dst_indx.tolist() == [places.get(gate, -1) for gate in range(len(flat))]
    assert triple[0].expt_hist.tolist() == [flat.count(e) for e in range(experts)]
    assert not triple[0].gate_scal[len(live) :].any()
    return live


@given(st.integers(0, 70), st.integers(1, 70), st.integers(1, 45), st.sampled_from(DTYPES), st.booleans())
@example(3, 64, 6, torch.float16, True)
@example(5, 64, 10, torch.float32, False)
@example(5, 64, 40, torch.bfloat16, False)
def test_any_k_with_ties_nans_and_zeros(backend, device, tokens, experts, k, dtype, sm_first):
    if backend == "interpreter":  # it sorts one element at a time
        tokens, k = tokens % 4, min(k, 12)
    k, logits = min(k, experts), torch.randn(tokens, experts).mul(2).round()
    logits[::2] = ODD_VALUES[torch.randint(8, logits[::2].shape)]
    logits = strided(logits.to(device, dtype))
    best = torch.tensor([by_hand(row, k) for row in logits.tolist()], dtype=torch.int32, device=device).view(tokens, k)
    assert torch.equal(qr.topk_torch(logits, k, None)[1], best)
    assert torch.equal(qr.topk(logits, k)[1], best.sort().values.short())
    triple = qr.routing(logits, k, sm_first)
    assert_sorted(triple, best.sort().values, experts)
    assert_same(tensors_of(triple), tensors_of(qr.routing_torch(logits, k, sm_first)))


@given(
    st.integers(0, 90), st.integers(1, 40), st.integers(1, 10), st.sampled_from([torch.int16, torch.int32, torch.int64])
)
def test_any_ids(backend, device, tokens, experts, k, dtype):
    """Repeated, negative and too large, in a strided view."""
    ids, weights = (
        torch.randint(-2, experts + 2, (tokens, 2 * k), dtype=dtype).to(device)[:, :k],
        torch.rand(tokens, k).to(device),
    )
    if dtype == torch.int64:
        ids[::5, 0] += 2**32  # not the id that its low bits spell
    triple = qr.routing_from_topk(strided(weights), ids, experts)
    live = assert_sorted(triple, ids, experts)
    assert torch.equal(triple[0].gate_scal[: len(live)], weights.flatten()[live])
    if k <= experts and (backend != "interpreter" or k <= 3):
        logits = torch.randn(tokens, experts).to(device)
        triple = qr.routing(logits, k, expt_indx=ids)
        assert_sorted(triple, ids, experts)
        assert_same(tensors_of(triple), tensors_of(qr.routing_torch(logits, k, expt_indx=ids)))
        used = torch.stack([(ids == e).any(1) for e in range(experts)], dim=1)
        assert torch.equal(qr.topk(logits, k, y_indx=ids)[2].sum(1)[1][:, :experts], used.int())


def test_a_dropped_slot_takes_no_part_in_the_softmax(backend, device):
    logits = torch.tensor([[9.0, 9, 9], [0, 0, math.nan], [1, 2, 3]], device=device, requires_grad=True)
    vals, ids, _ = qr.topk(logits, 3, y_indx=torch.tensor([[-1, 3, -1], [1, -1, 0], [2, 2, -1]], device=device))
    assert vals.tolist() == [[0, 0, 0], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    assert ids.tolist() == [[-1, -1, -1], [1, -1, 0], [2, 2, -1]]
    vals[:, 0].sum().backward()
    assert logits.grad.tolist() == [[0, 0, 0], [-0.25, 0.25, 0], [0, 0, 0]]


@pytest.mark.parametrize("sm_first", [False, True])
@pytest.mark.parametrize("simulated_ep", [1, 3])
def test_nan_padding_is_harmless_in_both_directions(backend, device, sm_first, simulated_ep):
    logits, grad = torch.randn(50, 12).to(device), torch.randn(300).to(device)
    logits[37:] = -math.nan
    assert qr.topk(logits, 6)[1][37:].tolist() == [list(range(6))] * 13
    logits.requires_grad_()
    data, gather, _ = qr.routing(logits, 6, sm_first, simulated_ep=simulated_ep, n_rows=torch.tensor(37, device=device))

    real = logits[:37]
    ids = real.topk(6).indices.sort().values
    weights = real.softmax(1).gather(1, ids) if sm_first else real.gather(1, ids).softmax(1)
    expected = torch.cat([weights[ids == e] for e in range(12 // simulated_ep)])
    assert_same(data.gate_scal, torch.nn.functional.pad(expected, (0, 300 - len(expected))))
    assert (gather.dst_indx[37 * 6 :] == -1).all()
    assert_same(*(torch.autograd.grad(y, logits, grad[: len(y)])[0] for y in (data.gate_scal, expected)))


# Sizes for each way of counting: alone, summed, scanned, and blocks of several tiles.
@pytest.mark.parametrize("tokens", [1, 16, 17, 600, 40000])
@pytest.mark.parametrize(("experts", "k"), [(32, 4), (256, 8), (2048, 3)])
def test_every_size_equals_the_cpu(backend, device, tokens, experts, k):
    if backend == "reference" or (backend == "interpreter" and tokens * experts > 160_000):
        pytest.skip("nothing to compare, or minutes in the interpreter")
    logits = torch.randn(tokens, experts).half()
    logits[: tokens // 2, 5] = 9  # half the tokens on one expert
    want = {key: t.to(device) for key, t in tensors_of(qr.routing_torch(logits, k)).items()}
    first, again = (tensors_of(qr.routing(logits.to(device), k)) for _ in range(2))
    assert_same(first, want)
    torch.testing.assert_close(first, again, rtol=0, atol=0)


@pytest.mark.parametrize(("enough_blocks", "tokens"), [(2, 75), (5000, 20000)], ids=["long blocks", "long scan"])
def test_the_paths_of_huge_batches(backend, device, monkeypatch, enough_blocks, tokens):
    if backend == "reference" or (backend == "interpreter" and tokens > 100):
        pytest.skip("nothing to compare, or minutes in the interpreter")
    monkeypatch.setattr("qkit_routing._gpu.triton.sort._ENOUGH_BLOCKS", enough_blocks)
    logits = torch.randn(tokens, 24).half()
    want = {key: t.to(device) for key, t in tensors_of(qr.routing_torch(logits, 7, n_rows=tokens - 9)).items()}
    assert_same(tensors_of(qr.routing(logits.to(device), 7, n_rows=tokens - 9)), want)


def test_zero_tokens(backend, device):
    logits = torch.empty(0, 8, device=device, requires_grad=True)
    for triple in (qr.routing(logits, 2), qr.routing(logits, 2, simulated_ep=2), qr.routing_torch(logits, 2)):
        for name, tensor in tensors_of(triple).items():
            assert not tensor.any() if name.startswith(("hist", "token_offs")) else tensor.shape == (0,)
        assert torch.autograd.grad(triple[0].gate_scal.sum(), logits)[0].shape == (0, 8)
    assert qr.sort_tokens(*qr.topk(logits, 2)[:2], 8, qr.topk(logits, 2)[2])[-1].shape == (4, 0)
    assert [t.tolist() for t in qr.moe_align_block_size(qr.select_experts(logits, 2)[1], 16, 8)] == [[], [], [0]]


def test_the_16_bit_fields_never_wrap(device):
    ids = torch.zeros(2**19 + 1, 1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match=r"at most 524288 gates.*expert 0 has 524289"):
        qr.routing_from_topk(ids.float(), ids, 2)
    with pytest.raises(ValueError, match="at most 524288 gates"):
        qr.compute_expt_data(torch.tensor([0, 2**20 + 1], device=device), 2, 2**21)
    assert qr.moe_align_block_size(ids, 16, 2)[2].item() == 2**19 + 16  # vLLM's layout has no such field
    ids[0] = 1
    assert qr.routing_from_topk(ids.float(), ids, 2)[0].expt_data.block_pid_map[16][32767:32769].tolist() == [
        32767 << 16,
        1,
    ]
    with pytest.raises(ValueError, match=r"between 1 and 32767 experts, got shape \[1, 32768\]"):
        qr.routing(torch.zeros(1, 32768, device=device), 1)


def test_sizes_beyond_the_kernels_warn_and_work(backend, device, recwarn):
    warn_slow.cache_clear()
    logits = torch.randn(3, 32767).to(device)
    assert_sorted(qr.routing(logits[:, :200], 150), logits[:, :200].topk(150).indices.sort().values, 200)
    assert torch.equal(qr.topk(logits, 1)[1][:, 0], logits.argmax(1).short())
    assert sum(w.category is qr.SlowPathWarning for w in recwarn) == (0 if backend == "reference" else 2)


def test_a_callers_own_bitmatrix(backend, device):
    weights, ids = torch.rand(5, 2).to(device), torch.tensor([[0, 33], [-1, 1], [33, 0], [2, 3], [4, 5]], device=device)
    words = torch.tensor([[1, 2, 1, 12, 48], [2, 0, 2, 0, 0]], dtype=torch.int32, device=device).view(torch.uint32).T
    bits = qr.Bitmatrix(words, shape=[3, 64], shape_max=[5, None], scratchpad=None)
    assert bits.shape_max == [5, 64]
    assert bits.sum(2)[1][:, [0, 1, 2, 33]].tolist() == [[1, 1, 0, 1], [1, 0, 0, 1], [0, 0, 0, 0]]
    assert qr.routing_from_bitmatrix(bits, weights, ids, 40, 2)[1].src_indx.tolist() == [0, 5, 3, 1, 4] + [-1] * 5
    assert qr.compaction(weights, ids, bits)[1].tolist() == [[0, 33], [1, -1], [33, 0], [2, 3], [4, 5]]


X, IDS = torch.zeros(3, 8), torch.zeros(3, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qr.routing(X, 9), "n_expts_act must be between 1 and 8, got 9"),
        (lambda: qr.topk(X, 0), "k must be between 1 and 8, got 0"),
        (lambda: qr.topk(X, 2.0), "k must be an integer, got 2.0"),
        (lambda: qr.topk(X, 2, dim=0), "dim must be 1"),
        (lambda: qr.routing(X[0], 2), r"logits must have 2 axes, got shape \[8\]"),
        (lambda: qr.routing(X.long(), 2), r"logits must have one of the dtypes .* got torch.int64"),
        (lambda: qr.routing(X, 3, expt_indx=IDS), r"expt_indx must have shape \[3, 3\], got \[3, 2\]"),
        (lambda: qr.routing(X, 2, expt_indx=IDS.to("meta")), r"expt_indx must be on the device .* got meta"),
        (lambda: qr.routing(X, 2, n_rows=4), "n_rows must be between 0 and 3, got 4"),
        (lambda: qr.routing(X, 2, n_rows=torch.ones(1)), "n_rows must have one of the dtypes"),
        (lambda: qr.routing(X, 2, simulated_ep=3), r"simulated_ep must divide the number of experts \(8\), got 3"),
        (lambda: qr.routing(X[:1].expand(2**30, 8), 2), "logits must make at most 2147418112 gates"),
        (lambda: qr.routing_from_topk(X, IDS, 8), r"ids must have shape \[3, 8\]"),
        (lambda: qr.routing_from_topk(X[:, :2], IDS, 40000), "n_experts must be between 1 and 32767, got 40000"),
        (lambda: qr.routing_from_bitmatrix(IDS, X[:, :2], IDS, 8, 2), "bitmatrix must be a Bitmatrix, got Tensor"),
        (lambda: qr.compaction(X[:, :2], IDS, IDS[:2]), "bitmask must have a row for each of the 3 tokens, got 2"),
        (lambda: qr.compute_expt_data(IDS[0] + 3, 2, 5), "expt_hist must hold counts that add up to at most n_gates=5"),
        (lambda: qr.select_experts(X, 2, scoring="relu"), "scoring must be 'softmax' or 'sigmoid', got 'relu'"),
        (lambda: qr.select_experts(X, 2, n_group=3), "n_group must divide"),
        (lambda: qr.select_experts(X, 3, n_group=4), r"k \(with topk_group groups to choose from\) .* 1 and 2, got 3"),
        (lambda: qr.select_experts(X, 2, bias=X[0, :4]), r"bias must have shape \[8\]"),
        (lambda: qr.moe_align_block_size(IDS, 0, 8), "block_size must be at least 1, got 0"),
        (lambda: qr.dispatch(X, *qr.routing(X, 2)[::2]), "gather_indx must be a GatherIndx, got ScatterIndx"),
        (lambda: qr.dispatch(X[:2], *qr.routing(X, 2)[:2]), r"gather_indx.src_indx must have shape \[4\], got \[6\]"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
