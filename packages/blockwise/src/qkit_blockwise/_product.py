"""A 4-bit layer that native code can call, with no Python in between."""

from torch import Tensor

from ._checks import FLOATS, check_tensor
from ._cpu import kernels
from ._ops import OPS
from ._quant_state import QuantState
from ._quantize import coded_4bit
from ._runtime.native import Product


def cpu_product(
    B: Tensor, quant_state: QuantState, bias: Tensor | None = None, *, low_nibble_first: bool = False
) -> Product | None:
    """`matmul_4bit`'s weight, or a stack of them, as the C struct of `_runtime/product.h`. It shares their tensors.

    Returns None if there are no C++ kernels for their device, or if the inputs are not a multiple of four.
    """
    w = coded_4bit("B", B, quant_state, low_nibble_first)
    if not (B.is_cpu and OPS[B.device] is kernels) or len(w.shape) not in (2, 3) or not w.size or w.shape[-1] % 4:
        return None
    w = w.checked(B.device)
    if bias is not None:
        check_tensor("bias", bias, FLOATS, B.device, count=w.size // w.shape[-1])
        bias = bias.float().contiguous()
    return Product(
        "qkit_4bit_product", *w.shape[-2:], *w.tensors, w.blocksize, w.nested_blocksize, int(w.low_first), bias
    )
