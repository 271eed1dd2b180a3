"""One random trellis matrix beside a dense one. Any bits are a valid matrix, which saves the search."""

from functools import partial

import torch
import torch.nn.functional as F
from qkit_codebooks import Codebook, MatrixSpec, TrellisLayer

EXL3 = "mul1", "3inst", "mcg"


def random_layer(device, shape, K, mode):
    is_computed = mode in ("bytesum", *EXL3)
    book = Codebook(16, K, 1 if mode in EXL3 else 2, mode, 0 if is_computed else 9).to(device)
    spec = MatrixSpec(book.code, *shape, "blocks" if is_computed else "kernel")
    trellis = torch.randint(-(2**15), 2**15, spec.trellis_shape, dtype=torch.int16, device=device)
    scales = torch.randn(shape[1], device=device), torch.randn(shape[0], device=device) / 64
    return TrellisLayer(trellis, book.tlut, *scales, None, spec)


def beside_dense(x, shape, trellis):
    dense, activations = torch.randn(shape, device=x.device, dtype=x.dtype), len(x) * sum(shape) * x.itemsize
    baseline = {"run": partial(F.linear, x), "weights": dense.clone, "bytes": dense.nbytes + activations}
    return {
        "baselines": {str(x.dtype).removeprefix("torch."): baseline},
        "bytes": trellis.nbytes + activations,
        "flops": 2 * len(x) * dense.numel(),
    }


def title(shape):
    return f"{shape[0]} × {shape[1]}"
