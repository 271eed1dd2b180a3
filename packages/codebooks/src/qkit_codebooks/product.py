"""A layer that native code can call, with no Python in between."""

import torch

from ._checks import check_float, check_same_device, check_shape, check_tensor
from ._cpu import kernels
from ._ops import OPS
from ._runtime.native import Product
from .spec import TrellisLayer


def cpu_product(layer: TrellisLayer) -> Product | None:
    """The layer as the C struct of `_runtime/product.h`, or None if it is not on a CPU or has no integer kernels.

    Its tensors may be stacks, with the experts first. The result shares them where it can. It has no gradient, and
    rounds its inputs about as float16 would. For over 16 rows at up to 4 bits, it may round the weights to 8 bits.
    """
    trellis, _, SU, SV, bias, spec = layer
    if not (check_tensor("trellis", trellis).is_cpu and OPS[trellis.device] is kernels and kernels.sums_bytes(spec)):
        return None
    if trellis.dtype != torch.int16:
        raise TypeError(f"trellis must be int16, got {trellis.dtype}")
    experts = trellis.shape[:-2]
    check_shape("trellis", trellis, (*experts, *spec.trellis_shape))
    check_float("SU", SU, (*experts, spec.in_features))
    check_float("SV", SV, (*experts, spec.out_features))
    if bias is not None:
        check_float("bias", bias, (*experts, spec.out_features))
    check_same_device("trellis", trellis, SU=SU, SV=SV, bias=bias)
    return kernels.bytesum_product(trellis, SU, SV, bias, spec, 1, in_bytes=True)
