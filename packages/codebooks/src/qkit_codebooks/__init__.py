"""Trellis-coded weights for PyTorch, bit-compatible with QTIP."""

from . import reference
from ._ops import describe_kernels
from ._runtime.warning import SlowPathWarning
from .code import Code
from .codebook import Codebook
from .exl3 import exl3_spec, from_exl3, to_exl3
from .fused import fused_trellis_linear
from .grouped import grouped_trellis_linear, grouped_trellis_matmul
from .ldlq import QuantizedMatrix, quantize_matrices, quantize_matrix
from .linear import rotated_matrix, trellis_linear
from .matmul import decode_matrix, trellis_matmul
from .product import cpu_product
from .rows import trellis_rows
from .search import viterbi
from .spec import MatrixSpec, TrellisLayer
from .tables import default_table
from .transform import hadamard

__all__ = [
    "Code",
    "Codebook",
    "MatrixSpec",
    "QuantizedMatrix",
    "SlowPathWarning",
    "TrellisLayer",
    "cpu_product",
    "decode_matrix",
    "default_table",
    "describe_kernels",
    "exl3_spec",
    "from_exl3",
    "fused_trellis_linear",
    "grouped_trellis_linear",
    "grouped_trellis_matmul",
    "hadamard",
    "quantize_matrices",
    "quantize_matrix",
    "reference",
    "rotated_matrix",
    "to_exl3",
    "trellis_linear",
    "trellis_matmul",
    "trellis_rows",
    "viterbi",
]
