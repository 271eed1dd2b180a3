"""Every operation in plain PyTorch. These define the results, run on any device, and check no arguments."""

from .grouped import grouped_transposed_matmul, grouped_trellis_linear, grouped_trellis_matmul
from .layer import decode_matrix, fused_trellis_linear, trellis_linear, trellis_matmul
from .packing import pack, pack_matrix, unpack, unpack_matrix
from .search import viterbi
from .states import decode
from .transform import hadamard

__all__ = [
    "decode",
    "decode_matrix",
    "fused_trellis_linear",
    "grouped_transposed_matmul",
    "grouped_trellis_linear",
    "grouped_trellis_matmul",
    "hadamard",
    "pack",
    "pack_matrix",
    "trellis_linear",
    "trellis_matmul",
    "unpack",
    "unpack_matrix",
    "viterbi",
]
