"""The int8 product and LLM.int8."""

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, DTYPES, assert_near, assert_same, gpu_only, on_reference, randint8, randn, shifted, strided
from hypothesis import example, given
from hypothesis import strategies as st


def exact(a, b):
    return (a.double() @ b.double().T).int()


@given(M=st.integers(0, 70), N=st.integers(0, 70), K=st.integers(0, 1100), layout=st.sampled_from([strided, shifted]))
@example(M=1, N=96, K=4096, layout=torch.clone)
@example(M=1, N=7, K=128, layout=shifted)
@example(M=16, N=96, K=1024, layout=torch.clone)
@example(M=30, N=96, K=1024, layout=torch.clone)
@example(M=100, N=200, K=1024, layout=torch.clone)
@example(M=300, N=80, K=128, layout=shifted)
@example(M=300, N=67, K=131, layout=torch.clone)
def test_the_product_is_exact(backend, M, N, K, layout):
    a, b = randint8(M, K), randint8(N, K)
    assert_same(qb.int8_linear_matmul(layout(a), layout(b)), exact(a, b))


@gpu_only
@pytest.mark.parametrize("M", [17, 100, 200, 700])
def test_products_large_enough_to_fill_a_gpu(M):
    a, b = randint8(M, 1040), randint8(7300, 1040)
    assert_same(qb.int8_linear_matmul(a, b), exact(a, b))


@pytest.mark.parametrize("M", [2, 40])
def test_sums_beyond_float32_and_pairs_beyond_int16(backend, M):
    a, b = randint8(M, 8192) | 120, randint8(64, 8192) | 120
    a, b = a.abs(), b.abs()
    a[0], b[0], b[1] = -128, -128, 127
    assert_same(qb.int8_linear_matmul(a[None], b), exact(a, b)[None])


@given(
    M=st.integers(1, 9), K=st.integers(1, 5000), dtype=st.sampled_from(DTYPES), threshold=st.sampled_from([0, 2.7, 1e9])
)
@example(M=70, K=4096, dtype=torch.float16, threshold=4.0)
def test_row_codes_match_the_reference(backend, M, K, dtype, threshold):
    x = strided(randn(M, K, dtype=dtype))
    got = qb.int8_vectorwise_quant(x, threshold)
    with on_reference():
        assert_same(got, qb.int8_vectorwise_quant(x, threshold))


def test_row_codes_by_hand(backend):
    x = [[127, 0.5, 1.5, -2.5], [0, 0, 0, 0], [1, 200, -4, 2], [1e-40, 0, -1e-40, 0], [torch.nan, 1, 1, 1]]
    codes, scales, columns = qb.int8_vectorwise_quant(torch.tensor(x, device=DEVICE), 200)
    assert codes.tolist() == [[127, 0, 2, -2], [0] * 4, [32, 0, -127, 64], [127, 0, -127, 0], [0] * 4]
    assert_same(scales, torch.tensor([127, 0, 4, 1e-40, torch.nan], device=DEVICE))
    assert columns.tolist() == [1]


@pytest.mark.parametrize(("M", "K", "threshold"), [(1, 4200, 6.0), (5, 130, 0.0), (66, 130, 6.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_follows_its_formula(backend, dtype, M, K, threshold):
    x, bias, grad = randn(M, K, dtype=dtype), randn(70, dtype=dtype).requires_grad_(), randn(M, 70, dtype=dtype)
    x[0, [3, K - 1]] = 40
    codes, scales, _ = qb.int8_vectorwise_quant(randn(70, K) / 50)
    y = qb.int8_linear(x.requires_grad_(), codes, scales, bias, threshold=threshold)
    y.backward(grad)
    x_codes, x_scales, columns = qb.int8_vectorwise_quant(x.half(), threshold)
    seen, w = qb.int8_vectorwise_dequant(x_codes, x_scales).double(), qb.int8_vectorwise_dequant(codes, scales).double()
    if threshold:
        assert columns.tolist() == [3, K - 1]
        seen[:, columns] = x.half()[:, columns].double()
    assert_near(y, seen @ w.T + bias)
    assert_near(x.grad, grad.double() @ w)
    assert_near(bias.grad, grad.double().sum(0))


def test_the_steps_by_themselves_make_a_linear_layer():
    x, w, bias = randn(2, 3, 64, dtype=torch.float16), randn(8, 64), randn(8)
    (a, a_scales, _), (b, b_scales, _) = qb.int8_vectorwise_quant(x), qb.int8_vectorwise_quant(w)
    y = qb.int8_mm_dequant(qb.int8_linear_matmul(a, b), a_scales, b_scales, bias=bias)
    assert_near(y, qb.int8_linear(x, b, b_scales, bias))
    assert_near(y, x.float() @ w.T + bias, 0.02)
    assert qb.int8_linear(x[:0], b, b_scales, bias, threshold=6.0).shape == (0, 3, 8)


def test_double_quant():
    x = randn(5, 9)
    x[1, 2] = 50
    by_row, by_column, row_scales, column_scales, columns = qb.int8_double_quant(x, threshold=6.0)
    assert_same((by_row, row_scales, columns), qb.int8_vectorwise_quant(x, 6.0))
    x[1, 2] = 0
    assert_same((by_column.T, column_scales), qb.int8_vectorwise_quant(x.T)[:2])


REFUSALS = {
    r"B must have shape \[out_features, 8\]": lambda a: qb.int8_linear_matmul(a, a[:, :4]),
    "A must have dtype": lambda a: qb.int8_linear_matmul(a.float(), a),
    "dtype must be one of": lambda a: qb.int8_linear_matmul(a, a, dtype=torch.int8),
    "at most 131071 columns": lambda a: qb.int8_linear_matmul(a.repeat(1, 2**14), a.repeat(1, 2**14)),
    "threshold must be 0 or more": lambda a: qb.int8_vectorwise_quant(a.float(), -1),
    r"stats must have shape \[3\]": lambda a: qb.int8_linear(a.float(), a, a[0].float()),
    "stats must have 3 elements": lambda a: qb.int8_vectorwise_dequant(a, a[0].float()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message](randint8(3, 8))
