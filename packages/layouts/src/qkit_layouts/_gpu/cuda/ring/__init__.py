"""A matmul that streams 4-bit weights through a ring in shared memory. `matmul.cu` explains it.

qkit-layouts and qkit-blockwise ship the same copy of this folder. Each adds a `.cu` file that reads its own format.
"""

from .plans import Operands, multiply
from .tiling import Format, Tiling, choose

__all__ = ["Format", "Operands", "Tiling", "choose", "multiply"]
