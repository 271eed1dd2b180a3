"""Products with 4-bit weights, against float64 products with the decoded weight."""

import itertools

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, DTYPES, assert_near, assert_same, randn, shifted, strided, terms_of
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
    assert_near(y, x.double() @ w.T + bias, terms=terms_of(x, w, bias))
    assert_near(x.grad, grad.double() @ w)
    assert_near(bias.grad, grad.double().sum(0))


# Each side of each change of kernel, and of the tiles within one.
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 8, 9, 17, 33, 70, 130])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_batch(matmul_backend, rows, dtype):
    check_dense(rows, 37, 160, dtype, compress_statistics=rows % 2 == 1)


@pytest.mark.parametrize("backend", ["interpreter" if DEVICE == "cpu" else "gpu"], indirect=True)
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_weight_is_decoded_in_halves_for_many_rows(backend, has_bias, monkeypatch):
    from qkit_blockwise._gpu import kernels

    (packed, state, w), x, sizes, decode = weight(48, 96), randn(1024, 96, dtype=torch.float16), [], kernels.decode
    monkeypatch.setattr(kernels, "_LARGE", 4000)
    monkeypatch.setattr(kernels, "decode", lambda w, dtype: sizes.append(w.size) or decode(w, dtype))
    bias = has_bias * randn(48, dtype=torch.float16)
    y = qb.matmul_4bit(x, packed, state, bias=bias if has_bias else None)
    assert_near(y, x.double() @ w.T + bias, terms=terms_of(x, w, bias))
    assert sizes == [24 * 96] * 2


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
    ("rows", "N", "K"),
    [
        (1, 24, 8352),
        (6, 24, 8352),
        (1, 2300, 64),
        (5, 2300, 4160),
        (3, 9000, 1056),
        (9, 2300, 64),
        (9, 9000, 64),
        (40, 2300, 96),
        (12, 4500, 96),
        (130, 600, 8352),
        *((rows, 8200, 448) for rows in (33, 100, 256, 500, 1000)),
        (70, 37, 64),
    ],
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


@pytest.mark.parametrize("blocksize", [64, 128, 4096])
@pytest.mark.parametrize("low_first", [False, True])
def test_many_rows_with_blocks_that_span_rows(matmul_backend, blocksize, low_first):
    (packed, state, w), x = weight(75, 192, blocksize=blocksize), randn(40, 192, dtype=torch.float16)
    y = qb.matmul_4bit(x, packed << 4 | packed >> 4 if low_first else packed, state, low_nibble_first=low_first)
    assert_near(y, x.double() @ w.T, terms=terms_of(x, w, x.new_zeros(1)))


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
    "one token": [0, 1, 0, 1, 1, 0],
    "some rows": [20, 3],
    "many rows": [140, 1, 34],
    "very many rows": [270, 5],
    "many experts": [*[0] * 22, 2] * 3,
    "no rows": [0, 0],
}


@pytest.mark.parametrize("name", GROUPS)
@pytest.mark.parametrize(
    ("K", "dtype", "top_k"),
    [(96, torch.bfloat16, 3), (160, torch.float16, 0), (320, torch.float16, 2), (45, torch.float32, 1)],
)
def test_grouped(matmul_backend, name, K, dtype, top_k):
    bounds, experts = [0, *itertools.accumulate(GROUPS[name])], len(GROUPS[name])
    rows, (packed, state, w) = bounds[-1] + 3, weight(experts, 19, K, compress_statistics=top_k > 0)
    counts, options = torch.tensor(GROUPS[name], device=DEVICE, dtype=torch.int64 if top_k else torch.int32), {}
    if top_k:
        options = {"top_k": top_k, "gather": torch.randint(10 * top_k, (rows,), device=DEVICE)}
        options["gather"][-2:] = -1  # as routing marks dropped gates
    inputs = randn(10 if top_k else rows, K, dtype=dtype), randn(experts, 19, dtype=dtype)
    (x, bias), (x64, bias64) = ([t.to(to, copy=True).requires_grad_() for t in inputs] for to in (dtype, torch.float64))

    torch.full((rows, 19), torch.nan, dtype=dtype, device=DEVICE)  # the result is likely to reuse this memory
    y = qb.grouped_matmul_4bit(x, packed, state, counts, bias=bias, **options)
    sources, want = x64[options["gather"] // top_k] if top_k else x64, x64.new_zeros(rows, 19)
    terms = torch.zeros_like(want)
    for expert, (begin, end) in enumerate(itertools.pairwise(bounds)):
        terms[begin:end] = terms_of(sources[begin:end], w[expert], bias64[expert])
        want[begin:end] = sources[begin:end] @ w[expert].T + bias64[expert]
    y.backward(grad := randn(rows, 19, dtype=dtype))
    want.backward(grad.double())
    assert_near(y, want, terms=terms)
    assert_near(x.grad, x64.grad)
    assert_near(bias.grad, bias64.grad)


def test_grouped_with_empty_sizes():
    (packed, state, _), bias, counts = weight(2, 4, 0), randn(2, 4), torch.tensor([1, 1], device=DEVICE)
    assert_same(qb.grouped_matmul_4bit(randn(3, 0), packed, state, counts, bias=bias), torch.cat([bias, 0 * bias[:1]]))
    packed, state, _ = weight(2, 4, 32)
    assert qb.grouped_matmul_4bit(randn(0, 32), packed, state, 0 * counts).shape == (0, 4)
    gather = torch.full((3,), -1, device=DEVICE)
    assert_same(qb.grouped_matmul_4bit(randn(0, 32), packed, state, 0 * counts, gather=gather), 0 * randn(3, 4))


@pytest.mark.parametrize(("counts", "index"), [([-3, 4], 0), ([2, 2**40], 0), ([2, 2], -1), ([2, 2], 12)])
def test_counts_and_indices_out_of_range(matmul_backend, counts, index):
    (packed, state, _), x = weight(2, 8, 64), randn(6, 64, dtype=torch.bfloat16)

    def run(counts, index):
        counts, gather = torch.tensor(counts, device=DEVICE), torch.tensor([3, index, 11, 5], device=DEVICE)
        return qb.grouped_matmul_4bit(x, packed, state, counts, gather=gather, top_k=2)

    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="gather must be at least 0" if index else "counts must be at least 0"):
            run(counts, index)
    else:  # a check would synchronise
        want = run([max(counts[0], 0), 4 - max(counts[0], 0)], 0)
        want[1] += torch.nan if index else 0
        assert_same(run(counts, index), want)


REFUSALS = {
    "the last size of A": lambda x, q, s: qb.matmul_4bit(x[:, :8], q, s),
    "A must have dtype": lambda x, q, s: qb.matmul_4bit(x.double(), q, s),
    r"bias must have shape \[8\]": lambda x, q, s: qb.matmul_4bit(x, q, s, bias=x[0]),
    "needs 256 bytes": lambda x, q, s: qb.matmul_4bit(x, q[:100], s),
    "quant_state must be a QuantState": lambda x, q, s: qb.matmul_4bit(x, q, None),
    "transposed_B": lambda x, q, s: qb.gemv_4bit(x, q, transposed_B=True, state=s),
    "state must be the QuantState": lambda x, q, s: qb.gemv_4bit(x, q),
    r"must be \[experts,": lambda x, q, s: qb.grouped_matmul_4bit(x, q, s, x[0].int()),
    r"counts must have shape \[2\]": lambda x, q, s: qb.grouped_matmul_4bit(x, *weight(2, 4, 64)[:2], x[0].int()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](randn(3, 64), *weight(8, 64)[:2])


def test_the_comparison_notices_a_wrong_row_beside_a_large_one():
    want = torch.randn(2, 64) * torch.tensor([[1e6], [1]])
    assert_near(want * (1 + 1e-6), want)
    with pytest.raises(AssertionError):
        assert_near(want * torch.tensor([[1], [1.001]]), want)
