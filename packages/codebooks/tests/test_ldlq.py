import pytest
import torch
from helpers import codebook_of, golden, load, rel, spec_of
from qkit_codebooks import Codebook, MatrixSpec, ldlq, quantize_matrices, quantize_matrix, trellis_linear
from qkit_codebooks.hessian import feedback_for
from qkit_codebooks.ldlq import rotate
from qkit_codebooks.reference.packing import to_tiles
from qkit_codebooks.two_sided import round_two_sided

BOOK = Codebook(10, 3, 2, "lattice", 9)


def problem(m, n, device):
    inputs = torch.randn(4 * n, n) @ (torch.randn(n, n) * torch.logspace(0, -2, n)[:, None])
    return torch.randn(m, n).to(device) * 0.02, (inputs.T @ inputs / len(inputs)).to(device)


def proxy_error(result, weight, hessian, sigma=0.01):
    weight, hessian = weight.double(), hessian.double()
    damped = hessian + sigma * hessian.diagonal().mean() * torch.eye(len(hessian), device=hessian.device)
    error = weight - result.dequantize()
    return ((error @ damped * error).sum() / (weight @ damped * weight).sum()).item()


@golden("ldlq")
def test_golden_quantization(name, device):
    case = load(name, device)
    spec, u, v = spec_of(case), case.sign_in.float(), case.sign_out.float()
    stored = case.trellis, case.tlut, case.SU, case.SV, None, spec
    assert rel(trellis_linear(case.x.float(), *stored), case.y) <= 1e-5
    scale = case.w_scale.repeat_interleave(spec.shape[spec.rcp == 1] // len(case.w_scale))
    assert rel(rotate(case.W.float(), u, v, spec) / (scale if spec.rcp == 1 else scale[:, None]), case.W_rot) <= 1e-5
    if hasattr(case, "feedback"):
        assert rel(feedback_for(case.hessian, u, spec, case.sigma_reg).matrix, case.feedback) <= 1e-3

    settings = {"layout": spec.layout, "rcp": spec.rcp, "tp_rank": spec.tp_rank, "signs": (u, v)}
    result = quantize_matrix(case.W, case.hessian, codebook_of(case), scale_override=case.scale_override, **settings)
    assert result.spec == spec
    assert rel(result.SU, case.SU) <= 1e-5
    assert rel(result.SV, case.SV) <= 1e-5
    assert result.proxy_error <= 1.35 * case.proxy_err
    assert result.proxy_error == pytest.approx(proxy_error(result, case.W, case.hessian), rel=1e-3)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((48, 576), {}),  # fault 11
        ((50, 101), {}),
        ((45, 90), {"layout": "plain", "td_x": 4, "td_y": 8}),
        ((64, 120), {"rcp": 1, "tp_rank": 3}),
        ((100, 64), {"rcp": 2, "tp_rank": 5}),
    ],
)
def test_any_shape_gains_from_its_hessian(shape, settings, device):
    weight, hessian = problem(*shape, device)
    result = quantize_matrix(weight.T.contiguous().T, hessian, BOOK, **settings)
    blind = quantize_matrix(weight, None, BOOK, **settings)
    assert result.note is None
    assert result.proxy_error == pytest.approx(proxy_error(result, weight, hessian), rel=1e-3)
    assert blind.proxy_error == pytest.approx(rel(blind.dequantize(), weight) ** 2, rel=1e-3)
    assert result.proxy_error < 0.7 * proxy_error(blind, weight, hessian) < 0.7 * 0.03
    x = torch.randn(2, shape[1], device=device)
    y = trellis_linear(x, result.trellis, result.tlut, result.SU, result.SV, None, result.spec)
    assert rel(y, x @ result.dequantize().T) <= 1e-5


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1)])
def test_tiny_matrices(shape, device):
    weight, hessian = problem(*shape, device)
    assert rel(quantize_matrix(weight, hessian, BOOK).dequantize(), weight) < 0.3


@pytest.mark.parametrize(("K", "V"), [(1, 2), (2, 2), (4, 2), (8, 1)])
def test_scale_search_matches_the_best_fixed_scale(K, V, device):
    (weight, hessian), book = problem(256, 256, device), Codebook(11, K, V, "lattice", 9)
    fixed = [quantize_matrix(weight, hessian, book, scale_override=rho).proxy_error for rho in (0.6, 0.7, 0.8, 0.9, 1)]
    assert quantize_matrix(weight, hessian, book).proxy_error <= (1.03 if K < 8 else 1.15) * min(fixed)


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda h: h * 0, "is zero; quantized without it"),  # fault 11
        (lambda h: h.index_fill(0, h.new_tensor([3]).long(), torch.nan), "is not finite; quantized without it"),
        (lambda h: h * torch.inf, "is not finite; quantized without it"),
        (lambda h: -h, "is negative; quantized without it"),
        (lambda h: h[0].outer(h[0]), "singular or indefinite; damping raised to 0.01"),
        (lambda h: torch.diag(h.new_tensor([-100.0] + [2.0] * 63)), "is indefinite; quantized without it"),
    ],
)
def test_a_bad_hessian_costs_no_layer(spoil, note, device):
    weight, hessian = problem(32, 64, device)
    result = quantize_matrix(weight, spoil(hessian), BOOK, sigma_reg=0)
    assert note in result.note
    assert rel(result.dequantize(), weight) < 0.25


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_units_do_not_matter(size, device):
    weight, hessian = problem(32, 64, device)
    usual, scaled = quantize_matrix(weight, hessian, BOOK), quantize_matrix(weight * size, hessian * size, BOOK)
    assert torch.equal(scaled.trellis, usual.trellis)
    assert torch.equal(scaled.SV, usual.SV * size)


def test_zero_weights_stay_zero_and_seeds_decide(device):
    weight, hessian = problem(32, 64, device)
    assert not quantize_matrix(weight * 0, hessian, BOOK).dequantize().any()
    first, again, other = (quantize_matrix(weight, hessian, BOOK, seed=seed).trellis for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.full((4, 4), torch.nan)}, r"weight must be finite, got nan at index \[0, 0\]"),
        ({"weight": torch.ones(4)}, r"weight must be a matrix .* got shape \[4\]"),
        ({"hessian": torch.eye(5)}, r"hessian must have shape \[4, 4\], got \[5, 5\]"),
        ({"sensitivity": torch.ones(5)}, r"sensitivity must have shape \[4\], got \[5\]"),
        ({"scale_override": 0}, "scale_override must be finite and positive, got 0"),
        ({"sigma_reg": -1}, "sigma_reg must be finite and not negative, got -1"),
        ({"signs": (torch.ones(4), torch.zeros(4))}, r"signs\[1\] must hold only 1 and -1, got 0"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        quantize_matrix(**{"weight": torch.ones(4, 4), "hessian": None, "codebook": BOOK} | changes)


def test_a_stack_is_quantized_like_its_matrices_alone(device, monkeypatch):
    for name in ("_CPU_BATCH_BYTES", "_GPU_BATCH_BYTES"):
        monkeypatch.setattr(ldlq, name, 3 * 8 * 64 * 128)  # a batch of three, then one
    weights, hessians = zip(*(problem(40, 48, device) for _ in range(4)), strict=True)
    hessians = [hessians[0], None, hessians[2] * torch.nan, hessians[3]]
    results = quantize_matrices(torch.stack(weights), hessians, BOOK, seed=5)
    assert [result.note is None for result in results] == [True, True, False, True]
    for i, result in enumerate(results):
        alone = quantize_matrix(weights[i], hessians[i], BOOK, seed=5 + i)
        assert all(torch.equal(getattr(result, name), getattr(alone, name)) for name in ("trellis", "SU", "SV"))
        assert (result.spec, result.proxy_error) == (alone.spec, alone.proxy_error)
        assert result.tlut is results[0].tlut


@pytest.mark.parametrize(
    ("weights", "hessians", "message"),
    [
        (torch.ones(4, 4), [None] * 4, r"weights must be a stack of matrices .*, got shape \[4, 4\]"),
        (torch.ones(2, 4, 4), [None], "hessians must have one entry for each of the 2 matrices, got 1"),
        (torch.ones(2, 4, 4), [None, torch.eye(3)], r"hessians\[1\] must have shape \[4, 4\]"),
        (torch.full((1, 4, 4), torch.inf), [None], r"weights\[0\] must be finite"),
    ],
)
def test_a_bad_stack_is_refused(weights, hessians, message):
    with pytest.raises(ValueError, match=message):
        quantize_matrices(weights, hessians, BOOK)


def two_sided_error(result, weight, hessian, sensitivity):
    error = (result.dequantize() - weight).double()
    return ((sensitivity.double() @ error) * (error @ hessian.double())).sum().item()


@pytest.mark.parametrize(("shape", "options"), [((96, 72), {}), ((40, 128), {"rcp": 2, "tp_rank": 2, "td_x": 8})])
def test_a_sensitivity_lowers_the_error_that_it_measures(shape, options, device):
    (weight, hessian), (_, sensitivity) = problem(*shape, device), problem(1, shape[0], device)
    plain, weighted = (quantize_matrix(weight, hessian, BOOK, sensitivity=s, **options) for s in (None, sensitivity))
    errors = [two_sided_error(result, weight, hessian, sensitivity) for result in (weighted, plain)]
    assert errors[0] < 0.7 * errors[1]


def test_a_diagonal_sensitivity_gives_each_channel_its_scale(device):
    weight, hessian = problem(64, 96, device)
    sizes = torch.logspace(-1, 1, 64, device=device)
    weight, costs = weight * sizes[:, None], sizes**-2
    plain, weighted = (quantize_matrix(weight, hessian, BOOK, sensitivity=s) for s in (None, costs))
    errors = [two_sided_error(result, weight, hessian, costs.diag()) for result in (weighted, plain)]
    assert errors[0] < 0.05 * errors[1]


@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_two_sided_rounding_feeds_back_exactly_the_errors_below_and_to_the_right(shape, device):
    (weight, hessian), (_, sensitivity) = problem(*shape, device), problem(1, shape[0], device)
    spec, values = MatrixSpec(BOOK.code, *shape), BOOK.values(weight.device)
    inputs = feedback_for(hessian, torch.ones_like(weight[0]), spec, 0.01)
    outputs = feedback_for(sensitivity, torch.ones_like(weight[:, 0]), spec, 0.01, outputs=True)
    weight = weight / weight.std() * values.std()
    error, _ = round_two_sided(weight, inputs, outputs, values, spec, None)
    left, right = (side.matrix + torch.eye(len(side.matrix), device=device) for side in (outputs, inputs))
    targets = to_tiles(weight + left.T @ error @ right - error, spec).flatten(0, 1)
    best = (BOOK.quantize(targets)[0] - targets).square().sum()
    assert (left.T @ error @ right).square().sum().item() == pytest.approx(best.item(), rel=0.01)


@pytest.mark.parametrize(("value", "note"), [(0.0, "is zero"), (torch.nan, "is not finite"), (-1.0, "is negative")])
def test_a_bad_sensitivity_costs_no_layer(value, note, device):
    weight, hessian = problem(32, 64, device)
    weight[3], weight[:, 5] = 0, 0
    for sensitivity in (torch.full((32,), value, device=device), value * torch.eye(32, device=device)):
        result = quantize_matrix(weight, hessian, BOOK, sensitivity=sensitivity)
        assert rel(result.dequantize(), weight) < 0.4
    assert result.note == f"the sensitivity {note}; quantized without it"
