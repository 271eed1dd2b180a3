"""One random trellis matrix beside a dense one. Any bits are a valid matrix, which saves the search."""

from functools import partial

import torch
import torch.nn.functional as F
from qkit_codebooks import Codebook, MatrixSpec, reference, trellis_linear, trellis_matmul


def setup(device, shape, batch, K, whole_layer, mode="lattice", L=16):
    dtype, tolerance = (torch.float16, 1e-3) if device.type == "cuda" else (torch.float32, 1e-5)
    x = torch.randn(batch, shape[1], device=device, dtype=dtype)
    scales = (torch.randn(shape[1], device=device), torch.randn(shape[0], device=device) / 64, None) * whole_layer
    run, exact = (
        (trellis_linear, reference.trellis_linear) if whole_layer else (trellis_matmul, reference.trellis_matmul)
    )
    book = Codebook(L, K, 2, mode, 9).to(device)
    spec = MatrixSpec(book.code, *shape)
    trellis = torch.randint(-(2**15), 2**15, spec.trellis_shape, dtype=torch.int16, device=device)
    dense, rest = torch.randn(shape, device=device, dtype=dtype), (book.tlut, *scales, spec)
    activations = batch * sum(shape) * dtype.itemsize
    baseline = {"run": partial(F.linear, x), "weights": dense.clone, "bytes": dense.nbytes + activations}
    return {
        "ours": {"run": lambda w: run(x, w, *rest), "weights": trellis.clone},
        "check": lambda got: (got, exact(x.float(), trellis, *rest), tolerance),
        "baselines": {str(dtype).removeprefix("torch."): baseline},
        "bytes": trellis.nbytes + activations,
        "flops": 2 * batch * dense.numel(),
    }


def title(shape):
    return f"{shape[0]} × {shape[1]}"
