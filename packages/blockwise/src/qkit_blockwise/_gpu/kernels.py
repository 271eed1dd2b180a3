"""The functions of `reference`, on a GPU: chooses among the kernels."""

import functools
import math
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from .._coded import Coded
from .._rules import BLOCK, Batch
from .._tables import buckets, builtin, ranking
from .cuda import matmul as cuda_matmul
from .triton.codes import decode, encode
from .triton.int8 import int8_linear, int8_matmul, int8_quantize
from .triton.matmul import TALL_ROWS, multiply
from .triton.step import step, step_squares

FUSED_ROWS = 96  # with more rows of x, decoding all of W for cuBLAS is faster


def matmul_4bit(x: Tensor, w: Coded, bias: Tensor | None, transposed: bool) -> Tensor:
    if not transposed and x.shape[0] <= FUSED_ROWS and cuda_matmul.takes(x, w):
        return cuda_matmul.matmul(x, w, bias, None, None, 1)
    if not transposed and x.shape[0] <= 2:
        return multiply(x, w, bias, None, None, 1, False)
    weight = decode(w, x.dtype)
    return x.mm(weight) if transposed and bias is None else F.linear(x, weight.T if transposed else weight, bias)


def grouped_matmul_4bit(
    x: Tensor, w: Coded, counts: Tensor, gather: Tensor | None, top_k: int, bias: Tensor | None, transposed: bool
) -> Tensor:
    few = len(x if gather is None else gather) <= TALL_ROWS * len(counts)
    if not transposed and few and cuda_matmul.takes(x, w):
        return cuda_matmul.matmul(x, w, bias, counts, gather, top_k)
    return multiply(x, w, bias, counts, gather, top_k, transposed)
