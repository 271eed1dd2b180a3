import qkit_routing as qr
import torch
from helpers import assert_same, golden, load, tables_of, tensors_of


@golden("routing")
def test_routing(name, backend, device):
    case, want = load(name, device)
    given, logits = want.get("expt_indx"), want["logits"].requires_grad_()
    runs = [lambda n_rows: qr.routing(logits, case.k, case.sm_first, given, case.simulated_ep, n_rows)]
    if case.simulated_ep == 1 and backend != "interpreter":
        runs.append(lambda n_rows: qr.routing_torch(logits, case.k, case.sm_first, given, n_rows))
    for n_rows in [None] if case.n_rows is None else [case.n_rows, torch.tensor([case.n_rows], device=device)]:
        for run in runs:
            data, *_ = triple = run(n_rows)
            assert (data.n_expts_tot, data.n_expts_act) == (case.E // case.simulated_ep, case.k)
            assert_same(tensors_of(triple), want)
            if "d_logits" in want:
                assert_same(torch.autograd.grad(data.gate_scal, logits, want["d_gate_scal"])[0], want["d_logits"])


@golden("routing")
def test_routing_step_by_step(name, backend, device):
    case, want = load(name, device)
    x = want["logits"].float().softmax(1).to(want["logits"].dtype) if case.sm_first else want["logits"]
    vals, ids, bits = qr.topk(x, case.k, not case.sm_first, y_indx=want.get("expt_indx"), n_rows=case.n_rows)
    assert bits.storage.data.dtype == torch.uint32
    assert_same({"topk_vals": vals, "topk_indx": ids, "bitmatrix": bits.storage.data.view(torch.int32)}, want)
    width, local = (case.E + 31) // 32 * 32, case.E // case.simulated_ep
    assert (bits.shape, bits.shape_max) == ([case.n_rows or case.T, width], [case.T, width])
    if case.simulated_ep > 1:
        vals, ids, bits = qr.prune_routing(vals, ids, bits, case.E, case.simulated_ep)
        assert bits.shape[1] == local
    assert torch.equal(bits.sum(32)[0][:local], want["hist"])

    *flat, padded, maps = qr.sort_tokens(vals, ids, local, bits)
    assert_same(dict(zip(("hist", "gather_src", "gather_dst", "gate_scal", "token_offs_raw"), flat, strict=True)), want)
    for i in range(4):
        assert_same({f"token_offs_pad_{16 << i}": padded[i], f"block_pid_map_{16 << i}": maps[i]}, want)


@golden("expt_data")
def test_expt_data(name, backend, device):
    case, want = load(name, device)
    for run in (qr.compute_expt_data, qr.compute_expt_data_torch):
        assert_same(tables_of(run(want["hist"], case.E, case.n_gates)), want)
        assert run(None, case.E, case.n_gates) == qr.ExptData(None, None, None, None)
    data = qr.RoutingData(None, None, case.E, 1)
    assert {b: data.n_blocks(case.n_gates, int(b)) for b in case.n_blocks} == case.n_blocks


@golden("compaction")
def test_compaction(name, backend, device):
    case, want = load(name, device)
    words = want["bitmask"]
    for run in (qr.compaction, qr.compaction_torch):
        for mask in (words, qr.Bitmatrix(words.view(torch.uint32), [len(words), 32 * words.shape[1]])):
            values, ids = run(want["yv"], want["yi"], mask, case.sentinel)
            torch.testing.assert_close((values, ids), (want["out_v"], want["out_i"]), rtol=0, atol=0)


@golden("from_topk")
def test_from_topk(name, backend, device):
    case, want = load(name, device)
    got = tensors_of(qr.routing_from_topk(want["weights"], want["ids"], case.n_local, want.get("expert_map")))
    torch.testing.assert_close(got, {key: want[key] for key in got}, rtol=0, atol=0)


@golden("router")
def test_routers(name, backend, device):
    case, want = load(name, device)
    weights, ids = qr.select_experts(want["logits"], bias=want.get("bias"), **vars(case))
    assert_same({"weights": weights, "ids": ids}, want)


@golden("align")
def test_align(name, backend, device):
    case, want = load(name, device)
    sorted_ids, expert_ids, total = qr.moe_align_block_size(
        want["ids"], case.block_size, case.E, want.get("expert_map")
    )
    used, blocks = len(want["sorted_ids"]), len(want["expert_ids"])
    assert_same(
        {"sorted_ids": sorted_ids[:used], "expert_ids": expert_ids[:blocks], "num_tokens_post_pad": total}, want
    )
    assert (sorted_ids[used:] == want["ids"].numel()).all()
    assert (expert_ids[blocks:] == -1).all()
