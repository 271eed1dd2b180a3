"""Each plan of the byte-sum CUDA kernels, and the ones that real sizes get."""

import pytest
import torch
from helpers import assert_rows_close, random_layer, rel
from qkit_codebooks import (
    Code,
    MatrixSpec,
    TrellisLayer,
    decode_matrix,
    fused_trellis_linear,
    grouped_trellis_linear,
    reference,
    trellis_linear,
)
from qkit_codebooks._gpu.cuda import bytesum
from qkit_codebooks._gpu.cuda.bytesum import plans
from qkit_codebooks._runtime import cards

CODES = [Code(L, K, V, "bytesum", 0) for L in (12, 16) for V in (1, 2) for K in range(1, 8 // V + 1)]
CODES += [Code(L, K, 2, "bytesum", 0) for L in (13, 14) for K in (3, 4)]
USUAL = Code(12, 3, 2, "bytesum", 0)


@pytest.fixture(autouse=True)
def _on_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("CUDA C++ needs a GPU")


def layer_for(m, n, code=USUAL):
    """An error grows with its column's scale. Among millions, Gaussian scales would let rounding pass the limit."""
    spec = MatrixSpec(code, m, n, "blocks")
    layer = TrellisLayer(*random_layer(spec, "cuda"), spec)
    return layer._replace(SV=layer.SV.sign() * (0.5 + torch.rand_like(layer.SV)) / n**0.5)


def check(rows, layers, kind, dtype=torch.float16):
    x = torch.randn(rows, layers[0].spec.in_features * (1 + (kind == "gated")), device="cuda", dtype=dtype)
    normed = {"residual": torch.randn_like(x), "alpha": 0.25, "norm": torch.randn_like(x[0]), "eps": 1e-5}
    steps = {"plain": {}, "gated": {"gated": True}, "normed": normed}[kind]
    assert bytesum.covers(x, layers, steps.get("norm"))
    got, total = fused_trellis_linear(x, layers, **steps)
    assert torch.equal(total, (normed["residual"].float() + x.float() / 4).to(dtype) if kind == "normed" else x)
    assert_rows_close(got, reference.fused_trellis_linear(total.float(), layers, **steps | {"residual": None})[0])
    assert torch.equal(got, fused_trellis_linear(x, layers, **steps)[0])


def few(warps, splits=1, ahead=4, clusters=False):
    return plans.Few(warps, splits, ahead, clusters)


def many(tokens, splits=1, blocks=1, span=2, integers=False, wgmma=False, clusters=False):
    return plans.Many(tokens, splits, blocks, span, integers, wgmma, clusters)


def name_of(tiling):
    return f"{type(tiling).__name__}{[int(value) for value in tiling]}" if hasattr(tiling, "splits") else str(tiling)


def force(monkeypatch, tiling):
    needs_hopper = getattr(tiling, "wgmma", False) or getattr(tiling, "clusters", False)
    if needs_hopper and not cards.card_of(torch.device("cuda", 0)).is_hopper:
        pytest.skip("needs Hopper")
    if tiling == "library":
        monkeypatch.setattr(plans, "plan", plans.library_plan)
    elif tiling != "usual":
        make = plans.few_plan if isinstance(tiling, plans.Few) else plans.many_plan
        monkeypatch.setattr(plans, "plan", lambda build, sizes, card: make(build, sizes, tiling, card))


@pytest.mark.parametrize("code", CODES, ids=lambda code: f"L{code.L} K{code.K} V{code.V}")
def test_every_code(code):
    layer = layer_for(192, 704, code)
    want = reference.decode_matrix(layer.trellis, None, layer.spec)
    assert torch.equal(decode_matrix(layer.trellis, None, layer.spec, torch.bfloat16), want.bfloat16())
    for rows in 1, 13, 70:
        check(rows, [layer], "plain")


@pytest.mark.parametrize("kind", ["gated", "normed"])
@pytest.mark.parametrize(
    ("plan", "counts"),
    [
        (few(8, ahead=8), (1, 2, 3)),
        (few(2, 3, ahead=2), (1, 4)),
        (few(16, 2, clusters=True), (1,)),
        (few(1, 5, clusters=True), (1, 3)),
        (many(16, integers=True), (5, 37)),
        (many(8, 5, integers=True, wgmma=True, clusters=True), (5, 19)),
        (many(16, 2, 3, integers=True, wgmma=True), (16, 21)),
        (many(32, 3, span=1), (33,)),
        (many(64), (1, 131)),
        (many(64, 3, 2, wgmma=True, clusters=True), (1, 131)),
        (many(128, 2, 2, span=1, wgmma=True), (301,)),
        (many(48, wgmma=True), (101,)),
        (many(192, 2, wgmma=True, clusters=True), (301,)),
        (many(256, wgmma=True), (301,)),
        ("library", (3, 301)),
    ],
    ids=name_of,
)
def test_every_plan_with_ragged_sizes(plan, counts, kind, monkeypatch):
    force(monkeypatch, plan)
    layers = [layer_for(m, 1472) for m in (192, 64, 256)]
    for rows in counts:
        check(rows, layers, kind, torch.bfloat16 if kind == "gated" else torch.float16)


@pytest.mark.parametrize(
    ("n", "outputs", "kind"),
    [
        (4096, (4096, 1024, 1024), "normed"),
        (14336, (4096,), "gated"),
        (2880, (5760,), "normed"),
        (32768, (128,), "gated"),
        (64, (128256,), "plain"),
    ],
)
def test_real_sizes(n, outputs, kind):
    layers = [layer_for(m, n) for m in outputs]
    for rows in 1, 4, 7, 16, 30, 90, 1100:
        check(rows, layers, kind)


def test_a_row_too_long_for_these_kernels():
    layer, x = layer_for(64, 32768 + 128), torch.randn(2, 32768 + 128, device="cuda", dtype=torch.float16)
    assert not bytesum.covers(x, [layer])
    assert_rows_close(trellis_linear(x, *layer), reference.trellis_linear(x.float(), *layer))


@pytest.mark.parametrize("plan", [few(4, 2), many(16, 2, integers=True), many(64), "library"], ids=name_of)
@pytest.mark.parametrize("normed", [False, True])
def test_rows_do_not_affect_each_other(plan, normed, monkeypatch):
    force(monkeypatch, plan)
    layers = [layer_for(192, 1024)._replace(bias=None)]
    steps = {"norm": torch.ones(1024, device="cuda").bfloat16(), "eps": 1e-30} if normed else {}
    for bad in torch.nan, torch.inf, -torch.inf:
        x = (torch.randn(4, 1024, device="cuda") * torch.tensor([[1e-12], [1], [1e12], [0]], device="cuda")).bfloat16()
        x[1, 700] = bad
        got, want = (
            fused_trellis_linear(x, layers, **steps)[0],
            reference.fused_trellis_linear(x.float(), layers, **steps)[0],
        )
        assert not got[1].isfinite().any()
        assert_rows_close(got[[0, 2, 3]], want[[0, 2, 3]])


@pytest.mark.parametrize("rows", [4, 16])
@pytest.mark.parametrize("outlier", [1.0, 100.0, 1e4])
def test_integer_activations_add_far_less_error_than_eight_bit_weights_have(outlier, rows):
    """Those have a relative error of 4e-3, and rounding the result to float16 one of 2e-4."""
    layer, x = layer_for(1024, 4096)._replace(bias=None), torch.randn(rows, 4096, device="cuda", dtype=torch.float16)
    x[:, 128] = outlier  # which the transform turns into a whole run of one value
    assert rel(trellis_linear(x, *layer), reference.trellis_linear(x.double(), *layer)) < 3e-4


@pytest.mark.parametrize("plan", [few(2), many(8, integers=True), many(64), many(64, wgmma=True), "usual"], ids=name_of)
@pytest.mark.parametrize("index", [torch.int16, torch.int64])
def test_experts_with_any_counts(plan, index, monkeypatch):
    force(monkeypatch, plan)
    layers = [layer_for(192, 320) for _ in range(140)]
    stack = [None if column[0] is None else torch.stack(column) for column in list(zip(*layers, strict=True))[:5]]
    x, spec = torch.randn(50, 320, device="cuda", dtype=torch.float16), layers[0].spec
    for rows, given, meant in (
        (9, {3: 1, 127: 2, 128: 1, 139: 3}, None),
        (200, {0: 3, 2: 19, 3: 1, 77: 64, 131: 75, 139: 1}, None),
        (100, {0: -5, 1: 70, 130: 30000, 131: 9}, {1: 70, 130: 30}),
        (20, {}, None),
    ):
        counts, sound = (
            torch.tensor([each.get(e, 0) for e in range(140)]).to("cuda", index) for each in (given, meant or given)
        )
        gather = torch.randint(100, (rows,), device="cuda").to(index)
        want = reference.grouped_trellis_linear(x.float(), *stack, sound, spec, gather, 2)
        gather[1], gather[2] = 100, -1
        got = grouped_trellis_linear(x, *stack, counts, spec, gather=gather, top_k=2)
        if given:
            assert got[1:3].isnan().all()
            got[1:3] = want[1:3]
            assert_rows_close(got, want)
        else:
            assert not got.any()


def test_a_chain_in_a_graph_sees_weights_that_were_just_written():
    layer, x = layer_for(1024, 1024), torch.randn(1, 1024, device="cuda", dtype=torch.float16)
    source = layer.trellis.clone()

    def chain(linear, y):
        layer.trellis.copy_(source)
        for _ in range(3):
            y = linear(y, *layer)
        return y

    chain(trellis_linear, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain(trellis_linear, x)
    source.random_(-(2**15), 2**15)
    graph.replay()
    assert_rows_close(got, chain(reference.trellis_linear, x.float()))
