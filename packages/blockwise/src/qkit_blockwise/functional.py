"""Every function of the package, where users of `bitsandbytes.functional` expect it."""

from ._int8 import (
    int8_double_quant,
    int8_linear,
    int8_linear_matmul,
    int8_mm_dequant,
    int8_vectorwise_dequant,
    int8_vectorwise_quant,
)
from ._matmul import gemv_4bit, grouped_matmul_4bit, matmul_4bit
from ._quant_state import QuantState
from ._quantize import (
    dequantize_4bit,
    dequantize_blockwise,
    dequantize_fp4,
    dequantize_nf4,
    quantize_4bit,
    quantize_blockwise,
    quantize_fp4,
    quantize_nf4,
)
from ._table_op import create_dynamic_map, get_4bit_type
from ._update import optimizer_update_8bit_blockwise, optimizer_update_32bit

__all__ = [
    "QuantState",
    "create_dynamic_map",
    "dequantize_4bit",
    "dequantize_blockwise",
    "dequantize_fp4",
    "dequantize_nf4",
    "gemv_4bit",
    "get_4bit_type",
    "grouped_matmul_4bit",
    "int8_double_quant",
    "int8_linear",
    "int8_linear_matmul",
    "int8_mm_dequant",
    "int8_vectorwise_dequant",
    "int8_vectorwise_quant",
    "matmul_4bit",
    "optimizer_update_8bit_blockwise",
    "optimizer_update_32bit",
    "quantize_4bit",
    "quantize_blockwise",
    "quantize_fp4",
    "quantize_nf4",
]
