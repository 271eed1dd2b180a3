import itertools

import pytest
import torch
from helpers import codebook_of, golden, load
from hypothesis import given
from hypothesis import strategies as st
from qkit_codebooks import Codebook, reference, viterbi


def errors(values, states, x):
    return (values[states].flatten(1).double() - x.double()).square().sum(1)


def assert_path(states, L, k, closed):
    follows = states % (1 << (L - k)) == states.roll(-1, 1) >> k
    assert (follows if closed else follows[:, :-1]).all()


@golden("viterbi")
def test_golden_paths(name, backend, device):
    case = load(name, device)
    if backend == "interpreter" and case.T << case.L > 1 << 16:
        pytest.skip("minutes in the interpreter")
    book = codebook_of(case)
    values = book.values(device)
    x_hat, states = book.quantize(case.x)
    free = viterbi(case.x, values, case.K)
    assert torch.equal(x_hat, book.decode(states).flatten(1).half())
    assert_path(states, case.L, case.K * case.V, closed=True)
    assert_path(free, case.L, case.K * case.V, closed=False)
    assert errors(values, states, case.x).sum() <= 1.01 * case.sq_err.sum()
    torch.testing.assert_close(errors(values, free, case.x), case.free_sq_err, rtol=1e-4, atol=0)
    if backend == "reference":
        assert torch.equal(states, case.states)
        assert torch.equal(free, case.free_states)


def test_reference_finds_the_best_of_all_rings():
    values, x = torch.randn(8, 1), torch.randn(4, 8)
    rings = torch.tensor(list(itertools.product((0, 1), repeat=8)))
    paths = 4 * rings + 2 * rings.roll(-1, 1) + rings.roll(-2, 1)
    for overlap in range(4):
        admitted = values[paths[paths[:, 0] >> 1 == overlap], 0]
        best = (admitted[None] - x[:, None]).square().sum(2).amin(1)
        found = reference.viterbi(x, values, 1, torch.full((4,), overlap))
        torch.testing.assert_close(errors(values, found, x).float(), best)


def check_against_reference(L, K, V, steps, rows, closed, device, dtype=torch.float16):
    values = torch.randn(1 << L, V).to(device, dtype)
    x = torch.randn(steps * V, 2 * rows).to(device).T[::2]
    overlap = torch.randint(1 << (L - K * V), (rows,)).to(device) if closed else None
    states, expected = viterbi(x, values, K, overlap), reference.viterbi(x, values, K, overlap)
    assert_path(states, L, K * V, closed)
    assert not closed or torch.equal(states[:, 0] >> (K * V), overlap.int())
    torch.testing.assert_close(errors(values, states, x), errors(values, expected, x), rtol=1e-4, atol=1e-5)


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 3), st.integers(0, 5), st.integers(1, 7), st.booleans())
def test_any_trellis(backend, device, spare_bits, K, V, extra_steps, rows, closed):
    L = K * V + spare_bits
    steps = (-(-L // (K * V)) if closed else 1) + extra_steps
    check_against_reference(L, K, V, steps, min(rows, 2) if backend == "interpreter" else rows, closed, device)


# Row counts that give a GPU block 1, 2, 4 and 8 sequences, with a ragged last block and a second round.
@pytest.mark.parametrize("rows", [3, 263, 527, 1201])
@pytest.mark.parametrize(
    ("L", "K", "V"), [(16, 2, 2), (16, 3, 2), (16, 4, 2), (16, 2, 1), (14, 4, 2), (13, 4, 2), (12, 4, 2), (12, 8, 1)]
)
def test_large_trellises(backend, device, L, K, V, rows):
    if backend in ("interpreter", "reference") or (rows > 3 and backend != "tuned"):
        pytest.skip("only the tuned GPU kernel depends on the number of rows")
    check_against_reference(L, K, V, 10, rows, True, device)
    check_against_reference(L, K, V, 3, rows, False, device, torch.float32)


@pytest.mark.parametrize("scale", [2**-12, 300])
def test_a_float16_table_of_any_size(backend, device, scale):
    values, x = (torch.randn(256, 2, device=device) * scale).half(), torch.randn(3, 16, device=device) * scale
    found, best = viterbi(x, values, 2), reference.viterbi(x, values, 2)
    torch.testing.assert_close(errors(values, found, x), errors(values, best, x), rtol=1e-4, atol=0)


def test_ties_go_to_the_smallest_state(backend, device):
    assert not viterbi(torch.randn(2, 6, device=device), torch.ones(256, 1, device=device), 2).any()
    assert not viterbi(torch.randn(2, 6, device=device), torch.ones(256, 2, device=device).half(), 2).any()


def test_default_code_distortion(device):
    x = torch.randn(256, 256).to(device)
    for K, limit, gain in zip((2, 3, 4), (0.073, 0.0195, 0.0056), (0.98, 0.91, 0.85), strict=True):
        x_hat, _ = Codebook(12, K, 2, "lattice", 9).quantize(x * gain, seam=64)
        assert (x_hat / gain - x).square().mean() < limit


@pytest.mark.parametrize("T", [29, 30, 31, 32])
def test_fault_1_every_step_is_searched(T, device):
    book, x = Codebook(10, 2, 1, "1mad", 0), torch.randn(64, T).to(device)
    x_hat, states = book.quantize(x)
    assert torch.equal(book.unpack(book.pack(states), T), states)
    assert (x_hat - x).square().mean() < 0.095


@pytest.mark.parametrize("outlier", [300.0, 70000.0, -3e38])
def test_fault_2_an_outlier_spoils_only_itself(backend, device, outlier):
    book, x = Codebook(8, 2, 1, "lut", 8), torch.randn(2, 64).to(device)
    x[:, 20] = outlier
    x_hat, states = book.quantize(x)
    assert_path(states, 8, 2, closed=True)
    assert (x_hat[:, 20] * outlier / abs(outlier) > 1.8).all()
    assert (x_hat - x).index_fill(1, torch.tensor([20], device=device), 0).square().mean() < 0.14


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_fault_2_non_finite_input_is_refused(value, device):
    x = torch.zeros(2, 16, device=device)
    x[1, 3] = value
    with pytest.raises(ValueError, match=rf"x must be finite, got {value} at index \[1, 3\]"):
        Codebook(8, 2, 1, "lut", 8).quantize(x)


def test_empty_input(backend, device):
    x_hat, states = Codebook(8, 2, 2, "lut", 8).quantize(torch.empty(0, 16, device=device))
    assert (x_hat.shape, states.shape) == ((0, 16), (0, 8))


@pytest.mark.parametrize(
    ("x", "values", "K", "overlap", "message"),
    [
        (torch.zeros(8), torch.ones(16, 1), 1, None, r"x must have shape \[rows, T\].*got \[8\]"),
        (torch.zeros(1, 7), torch.ones(16, 2), 1, None, r"multiple of V=2, got \[1, 7\]"),
        (torch.zeros(1, 8), torch.ones(12, 1), 1, None, r"values must have shape \[2\^L, V\].*got \[12, 1\]"),
        (torch.zeros(1, 8), torch.ones(16, 2), 2, None, "K .* between 1 and 1, got 2"),
        (torch.zeros(1, 8), torch.ones(16, 1), 2, torch.tensor([4]), r"overlap must lie in \[0, 4\), got 4"),
        (torch.zeros(1, 8), torch.ones(16, 1), 2, torch.tensor([1, 1]), r"overlap must have shape \[1\]"),
        (torch.zeros(1, 1), torch.ones(16, 1), 2, torch.tensor([1]), "x must have at least L / K"),
    ],
)
def test_bad_arguments(x, values, K, overlap, message):
    with pytest.raises(ValueError, match=message):
        viterbi(x, values, K, overlap)
