"""More than 2^31 elements. The data repeats, so the end of each result must equal that of a small twin."""

import pytest
import qkit_blockwise as qb
import torch
from helpers import DEVICE, assert_near, assert_same, randint8, randn

pytestmark = [pytest.mark.slow] if DEVICE == "cpu" else []  # there they take 14 GB
REPEATS = 2**11 + 1  # of 2^20 values


def test_8bit():
    x = randn(256, 4096, dtype=torch.bfloat16)
    codes, state = qb.quantize_blockwise(x.repeat(REPEATS, 1))
    assert_same(qb.dequantize_blockwise(codes, state)[-256:], qb.dequantize_blockwise(*qb.quantize_blockwise(x)))


def test_4bit_and_its_products():
    w, x = randn(256, 4096, dtype=torch.bfloat16), randn(2, 4096, dtype=torch.bfloat16)
    packed, state = qb.quantize_nf4(torch.cat([w.new_zeros(1).expand(256 * (REPEATS - 1), 4096), w]))
    small = qb.dequantize_4bit(*qb.quantize_nf4(w))
    assert_same(qb.dequantize_4bit(packed, state)[-256:], small)
    assert_near(qb.matmul_4bit(x, packed, state)[:, -256:], x.double() @ small.double().T)
    state.shape, counts = (REPEATS, 256, 4096), torch.tensor([0] * (REPEATS - 1) + [2], device=DEVICE)
    y = qb.grouped_matmul_4bit(x.requires_grad_(), packed, state, counts)
    assert_near(y, x.double() @ small.double().T)
    assert_near(torch.autograd.grad(y, x, y)[0], y.double() @ small.double())


def test_int8():
    w, x = randn(256, 4096, dtype=torch.float16), randint8(2, 4096)
    small = qb.int8_vectorwise_quant(w)[0]
    codes = qb.int8_vectorwise_quant(w.repeat(REPEATS, 1))[0]
    assert_same(qb.int8_linear_matmul(x, codes)[:, -256:], qb.int8_linear_matmul(x, small))


def test_a_step():
    values = randn(2**20, dtype=torch.bfloat16)
    ps = [torch.nn.Parameter(values.repeat(repeats)) for repeats in (1, REPEATS)]
    for p in ps:
        p.grad = p.detach().cos()
    qb.optim.AdamW8bit(ps, lr=0.1).step()
    assert_same(ps[1][-(2**20) :], ps[0])
    assert not torch.equal(ps[0], values)
