"""Products with 4-bit weights, against float64 products with the decoded weight."""

import itertools

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, DTYPES, assert_near, assert_same, randn, shifted, strided
from hypothesis import given
from hypothesis import strategies as st


def weight(*shape, **options):
    """Codes, their state, and their values. Rows differ in size, so that a wrong scale shows."""
    packed, state = qb.quantize_nf4(randn(*shape) * randn(*shape[:-1], 1).exp() / 8, **options)
    return packed, state, qb.dequantize_4bit(packed, state).double()


def check_dense(rows, N, K, dtype, layout=torch.clone, **options):
    packed, state, w = weight(N, K, **options)
    x, bias, grad = randn(rows, K, dtype=dtype), randn(N, dtype=dtype).requires_grad_(), randn(rows, N, dtype=dtype)
    x = layout(x).requires_grad_()
    y = qb.matmul_4bit(x, layout(packed), state, bias=bias)
    y.backward(grad)
    assert y.dtype == dtype
    assert_near(y, x.double() @ w.T + bias)
    assert_near(x.grad, grad.double() @ w)
    assert_near(bias.grad, grad.double().sum(0))


# Each side of each change of kernel, and of the tiles within one.
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 8, 9, 17, 33, 70, 130])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_batch(matmul_backend, rows, dtype):
    check_dense(rows, 37, 160, dtype, compress_statistics=rows % 2 == 1)


@given(
    rows=st.integers(1, 20),
    N=st.integers(8, 70),
    K=st.integers(8, 300) | st.integers(1, 40).map(lambda runs: 32 * runs),
    power=st.integers(5, 12),
    dtype=st.sampled_from(DTYPES),
    nested=st.booleans(),
    layout=st.sampled_from([torch.clone, strided, shifted]),
)
def test_any_shape(matmul_backend, rows, N, K, power, dtype, nested, layout):
    check_dense(rows, N, K, dtype, layout, blocksize=2**power, compress_statistics=nested)


@pytest.mark.parametrize(
    ("rows", "N", "K"), [(1, 24, 8352), (6, 24, 8352), (1, 2300, 64), (12, 4500, 96), (130, 600, 8352)]
)
def test_long_rows_and_many_rows(matmul_backend, rows, N, K):
    if matmul_backend == "interpreter" and N > 24:
        pytest.skip("too slow there")
    check_dense(rows, N, K, torch.bfloat16, compress_statistics=True)


@pytest.mark.parametrize(
    ("batch", "N", "K"), [((), 5, 64), ((2, 3), 5, 64), ((0,), 5, 64), ((2, 0), 5, 64), ((2,), 0, 64), ((2,), 5, 0)]
)
def test_leading_and_empty_dimensions(batch, N, K):
    (packed, state, w), x, bias = weight(N, K), randn(*batch, K), randn(N)
    assert_near(qb.matmul_4bit(x, packed, state, bias=bias), x.double() @ w.T + bias)
    out = x.new_empty(*batch, N)
    assert qb.gemv_4bit(x, packed.t(), out, state=state) is out
    assert_near(out, x.double() @ w.T)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp4_is_a_table_with_the_low_nibble_first(matmul_backend, rows, dtype):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    table, x = torch.cat([table, -table]), randn(rows, 96, dtype=dtype)
    codes, scales = torch.randint(16, (20, 96), device=DEVICE), randn(20, 3).round().exp2()
    packed = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    y = qb.matmul_4bit(x, packed, qb.QuantState(scales, (20, 96), table, 32), low_nibble_first=True)
    assert_near(y, x.double() @ (table[codes] * scales.repeat_interleave(32, 1)).double().T)


def test_a_nan_stays_in_its_row_and_column(matmul_backend):
    (packed, state, _), x = weight(20, 192), randn(3, 192, dtype=torch.float16)
    x[1, 190], state.absmax[3 * 7] = torch.nan, torch.nan
    want = torch.zeros(3, 20, dtype=torch.bool, device=DEVICE)
    want[1], want[:, 7] = True, True
    assert_same(qb.matmul_4bit(x, packed, state).isnan(), want)


GROUPS = {
    "one token": [0, 0, 1, 1, 2, 3, 3],
    "rows before and after": [11, 12, 12, 30, 33],
    "many rows": [0, 140, 141, 175],
    "many experts": [i // 3 for i in range(71)],
    "no expert has a row": [2, 2, 2],
}


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize(
    ("K", "dtype", "gathers"), [(96, torch.bfloat16, True), (160, torch.float16, False), (45, torch.float32, True)]
)
def test_grouped(matmul_backend, name, K, dtype, gathers):
    bounds = GROUPS[name]
    experts, rows = len(bounds) - 1, bounds[-1] + 3
    packed, state, w = weight(experts, 35, K, compress_statistics=gathers)
    gather = torch.randint(-1, 11, (rows,), device=DEVICE) if gathers else None  # -1 and 10 name no row
    offsets = torch.tensor(bounds, device=DEVICE, dtype=torch.int64 if gathers else torch.int32)
    inputs = randn(10 if gathers else rows, K, dtype=dtype), randn(experts, 35, dtype=dtype)
    (x, bias), (x64, bias64) = (
        [t.clone().requires_grad_() for t in inputs],
        [t.double().requires_grad_() for t in inputs],
    )

    torch.full((rows, 35), torch.nan, dtype=dtype, device=DEVICE)  # the result is likely to reuse this memory
    y = qb.grouped_matmul_4bit(x, packed, state, offsets, gather=gather, bias=bias)
    sources, want = torch.cat([x64, 0 * x64[:1]])[gather] if gathers else x64, x64.new_zeros(rows, 35)
    for expert, (begin, end) in enumerate(itertools.pairwise(bounds)):
        want[begin:end] = sources[begin:end] @ w[expert].T + bias64[expert]
    grad = randn(rows, 35, dtype=dtype)
    y.backward(grad)
    want.backward(grad.double())
    assert_near(y, want)
    assert_near(x.grad, x64.grad)
    assert_near(bias.grad, bias64.grad)


def test_grouped_without_inputs_gives_the_bias():
    (packed, state, _), bias = weight(2, 4, 32), randn(2, 4)
    offsets, gather = torch.tensor([1, 2, 3], device=DEVICE), torch.full((4,), -1, device=DEVICE)
    y = qb.grouped_matmul_4bit(randn(0, 32), packed, state, offsets, gather=gather, bias=bias)
    assert_same(y, torch.nn.functional.pad(bias, (0, 0, 1, 1)))


@pytest.mark.parametrize("bounds", [[0, 5, 2], [-3, 1, 2], [0, 1, 10**6]])
def test_offsets_out_of_order(matmul_backend, bounds):
    (packed, state, _), x = weight(2, 8, 64), randn(6, 64, dtype=torch.bfloat16)
    offsets = torch.tensor(bounds, device=DEVICE)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="offsets must ascend"):
            qb.grouped_matmul_4bit(x, packed, state, offsets)
    else:  # a check would synchronise, so they are clamped
        want = qb.grouped_matmul_4bit(x, packed, state, torch.tensor([0, 1, 1], device=DEVICE))
        assert_same(qb.grouped_matmul_4bit(x, packed, state, offsets)[0], want[0])


REFUSALS = {
    "the last size of A": lambda x, q, s: qb.matmul_4bit(x[:, :8], q, s),
    "A must have dtype": lambda x, q, s: qb.matmul_4bit(x.double(), q, s),
    r"bias must have shape \[8\]": lambda x, q, s: qb.matmul_4bit(x, q, s, bias=x[0]),
    "needs 256 bytes": lambda x, q, s: qb.matmul_4bit(x, q[:100], s),
    "quant_state must be a QuantState": lambda x, q, s: qb.matmul_4bit(x, q, None),
    "transposed_B": lambda x, q, s: qb.gemv_4bit(x, q, transposed_B=True, state=s),
    "state must be the QuantState": lambda x, q, s: qb.gemv_4bit(x, q),
    r"must be \[experts,": lambda x, q, s: qb.grouped_matmul_4bit(x, q, s, x[0].int()),
    r"offsets must have shape \[3\]": lambda x, q, s: qb.grouped_matmul_4bit(x, *weight(2, 4, 64)[:2], x[0].int()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](randn(3, 64), *weight(8, 64)[:2])
