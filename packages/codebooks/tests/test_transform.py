import hashlib

import pytest
import torch
from helpers import assert_rows_close, golden, load, rel, skip_bfloat16_in_interpreter
from hypothesis import given
from hypothesis import strategies as st
from qkit_codebooks import SlowPathWarning, hadamard, reference
from qkit_codebooks._runtime.warning import warn_slow
from qkit_codebooks.factors import factor, factor_order, transform_name


@golden("factor")
def test_golden_factors(name):
    case = load(name, "cpu")
    assert hashlib.sha256(factor(case.factor).to(torch.int8).numpy().tobytes()).hexdigest() == case.sha256_full


@golden("hadamard")
def test_golden_transforms(name, backend, device):
    case = load(name, device)
    assert (factor_order(case.n), transform_name(case.n)) == (case.factor, "hadamard")
    assert rel(hadamard(case.x.float()), case.y) <= 1e-5
    assert rel(hadamard(case.x.float(), transpose=True), case.y_t) <= 1e-5


@given(st.data(), st.booleans())
def test_any_size_is_orthogonal(backend, device, data, transpose):
    n = data.draw(st.integers(1, 140 if backend == "interpreter" else 700))  # there, a large odd size takes a minute
    x = torch.randn(n, 3, 2).to(device).permute(1, 2, 0)
    y = hadamard(x, transpose)
    assert_rows_close(y, reference.hadamard(x.double(), transpose))
    assert rel(hadamard(y, not transpose), x) <= 1e-5
    assert rel(y.norm(dim=-1), x.norm(dim=-1)) <= 1e-5


# Narrow and wide, in one chunk and several; a GPU takes other tiles for many rows.
@pytest.mark.parametrize("n", [576, 1376, 2880, 11008])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_many_rows(backend, device, n, dtype):
    x = torch.randn(600 if device.type == "cuda" else 2, n).to(device, dtype)
    assert_rows_close(hadamard(x), reference.hadamard(x.double()))


@pytest.mark.parametrize("n", [66, 2880, 4544, 4864, 5632, 18944, 29568])
def test_other_sizes_spread_an_outlier_everywhere(backend, device, n):
    spikes = torch.eye(3, n, device=device).roll(n // 2 - 1, 1)
    assert transform_name(n) == "hartley"
    assert hadamard(spikes, transpose=True).abs().max() <= (2 / n) ** 0.5 * 1.0001


def test_hartley_form_is_the_documented_matrix():
    i = torch.arange(9, dtype=torch.float64)
    angle = 2 * torch.pi * i[:, None] * i / 9
    expected = torch.kron(angle.cos() + angle.sin(), torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64)) / 18**0.5
    torch.testing.assert_close(hadamard(torch.eye(18, dtype=torch.float64)).T, expected)


def test_a_large_odd_factor_uses_the_fft_and_says_so(device):
    warn_slow.cache_clear()
    x = torch.randn(2, 1031, device=device)
    with pytest.warns(SlowPathWarning, match="size 1031"):
        y = hadamard(x)
    assert rel(y, x.double() @ factor(1031).to(device) / 1031**0.5) <= 1e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("n", [576, 8192, 28672])
def test_dtypes_and_ranges(backend, device, dtype, n):
    skip_bfloat16_in_interpreter(backend, dtype)
    sizes = torch.tensor([1e-2, 1, 1e3] if dtype == torch.float16 else [1e-25, 1, 1e25])
    x = (torch.randn(3, n) * sizes[:, None] * torch.linspace(0.01, 3, n)).to(device, dtype)
    y = hadamard(x)
    assert y.dtype == dtype
    assert_rows_close(y, reference.hadamard(x.double()))


def test_nan_stays_in_its_row_and_zero_stays_zero(backend, device):
    x = torch.zeros(2, 96, device=device)
    x[0, 5] = torch.nan
    y = hadamard(x)
    assert y[0].isnan().all()
    assert not y[1].any()


def test_gradient_and_empty_input(device):
    assert torch.autograd.gradcheck(hadamard, torch.randn(2, 24, dtype=torch.float64, device=device).requires_grad_())
    for shape in ((0, 24), (3, 0)):
        assert hadamard(torch.empty(shape, device=device)).shape == shape
    with pytest.raises(TypeError, match=r"x must be float16.*got torch\.int64"):
        hadamard(torch.arange(4))
