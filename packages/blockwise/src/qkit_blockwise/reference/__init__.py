"""Every operation in plain PyTorch. These define the results, run on any device, and do not check their arguments."""

from .._coded import Coded
from .._rules import Batch, Coefficients, Slots
from ._codes import decode, encode
from ._products import grouped_matmul_4bit, int8_linear, int8_matmul, int8_quantize, matmul_4bit
from ._steps import step, step_squares

__all__ = [
    "Batch",
    "Coded",
    "Coefficients",
    "Slots",
    "decode",
    "encode",
    "grouped_matmul_4bit",
    "int8_linear",
    "int8_matmul",
    "int8_quantize",
    "matmul_4bit",
    "step",
    "step_squares",
]
