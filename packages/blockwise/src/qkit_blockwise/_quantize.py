"""Blockwise quantization to 8 and 4 bits, and back."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, check_int, check_tensor, deliver
from ._coded import BLOCKSIZES_4BIT, SCHEMA, Coded
from ._ops import OPS
from ._quant_state import QuantState, coded
from ._runtime.cards import widest_float
from ._runtime.checks import check_choice
from ._table_op import table_beside
from ._tables import SIZES, builtin

STORAGE = (torch.uint8, torch.int8, torch.int16, torch.int32, *FLOATS)


def _empty_codes(x: Tensor, table: Tensor | None, kind: str, blocksize: int) -> tuple[Tensor, Tensor]:
    count = x.numel()
    codes = x.new_empty((count + 1) // 2 if SIZES.get(kind) == 16 else count, dtype=torch.uint8)
    return codes, x.new_empty((count + blocksize - 1) // blocksize, dtype=torch.float32)


def _run_encode(
    kernels: ModuleType, x: Tensor, table: Tensor | None, kind: str, blocksize: int
) -> tuple[Tensor, Tensor]:
    """Flat codes and scales, by the built-in table `kind`, or by `table` if `kind` is "custom"."""
    check_tensor("A", x, FLOATS)
    check_choice("kind", kind, SIZES if table is None else ("custom",))
    check_int("blocksize", blocksize, 1)
    if SIZES.get(kind) == 16:
        check_choice("blocksize", blocksize, BLOCKSIZES_4BIT)
    if table is None:
        table = builtin(kind, x.device)
    else:
        check_tensor("code", table, (torch.float32,), x.device, shape=(256,))
    if x.numel() == 0:
        return _empty_codes(x, table, kind, blocksize)
    return kernels.encode(x.contiguous().view(-1), table, blocksize, kind)


encode = OPS.define(
    "encode", "(Tensor x, Tensor? table, str kind, int blocksize) -> (Tensor, Tensor)", _empty_codes, run=_run_encode
)


def _empty_values(*arguments: Any) -> Tensor:
    return arguments[0].new_empty(Coded(*arguments[:-1]).shape, dtype=arguments[-1])


def _run_decode(kernels: ModuleType, *arguments: Any) -> Tensor:
    w, dtype = Coded(*arguments[:-1]).checked(arguments[0].device), arguments[-1]
    check_choice("quant_state.dtype", dtype, FLOATS)
    return kernels.decode(w, dtype) if w.size else _empty_values(*arguments)


decode = OPS.define("decode", f"({SCHEMA}, ScalarType dtype) -> Tensor", _empty_values, run=_run_decode)


def _nest(state: QuantState, blocksize: int) -> None:
    """Replaces the scales by 8-bit codes of their distance from the mean."""
    finite = state.absmax.nan_to_num(0, 0)  # one NaN must not reach every block through the mean
    state.offset = (finite.sum(dtype=widest_float(finite.device)) / max(finite.numel(), 1)).float()
    state.absmax, state.state2 = quantize_blockwise(state.absmax - state.offset, blocksize=blocksize)


def _refuse_conflicts(state: QuantState, **given: Any) -> None:
    for name, value in given.items():
        stored = getattr(state, name)
        if value is not None and (value is not stored if isinstance(value, Tensor) else value != stored):
            shown = "another tensor" if isinstance(value, Tensor) else f"{value!r} against its {stored!r}"
            raise ValueError(f"{name} must be left out or be quant_state's, got {shown}")


def quantize_blockwise(
    A: Tensor,
    code: Tensor | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int = 4096,
    nested: bool = False,
) -> tuple[Tensor, QuantState]:
    """The nearest 8-bit codes of A, in its shape, with one scale for each `blocksize` values.

    `code` is a table of 256 finite float32 values; by default the signed dynamic one. With `nested`, the scales are
    quantized in turn. `out` and `absmax` receive the codes and the scales.
    """
    check_tensor("A", A, FLOATS)
    check_int("blocksize", blocksize, 1)
    A = A.detach()
    if code is None:
        code = table_beside(A, "signed")
        codes, scales = encode(A, None, "signed", blocksize)
    else:
        check_tensor("code", code, (torch.float32,), shape=(256,))
        code = code.detach().to(A.device, copy=True)
        codes, scales = encode(A, code, "custom", blocksize)
    state = QuantState(scales, code=code, blocksize=blocksize, dtype=A.dtype)
    if nested:
        _nest(state, blocksize)
    codes, state.absmax = deliver(("out", out, codes.view(A.shape)), ("absmax", absmax, state.absmax))
    return codes, state


def dequantize_blockwise(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    code: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    nested: bool = False,
) -> Tensor:
    """The values of 8-bit codes. Without `quant_state` it takes `absmax`, `code` and `blocksize` (4096), and the result
    has the dtype of `out`, or float32."""
    check_tensor("A", A, (torch.uint8,))
    if quant_state is not None:
        _refuse_conflicts(quant_state, absmax=absmax, code=code, blocksize=blocksize)
    elif absmax is None:
        raise ValueError("quant_state or absmax must be given, got neither")
    else:
        dtype = None if out is None else out.dtype
        quant_state = QuantState(absmax, code=code, blocksize=4096 if blocksize is None else blocksize, dtype=dtype)
    if nested and quant_state.state2 is None:
        raise ValueError("nested=True needs a quant_state with nested scales, got plain ones")
    table = table_beside(A, "signed") if quant_state.code is None else quant_state.code
    check_tensor("code", table, (torch.float32,), count=256)
    values = decode(*coded(A, quant_state, table.to(A.device), A.shape), quant_state.dtype or torch.float32)
    return deliver(("out", out, values))[0]


def quantize_4bit(
    A: Tensor,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    compress_statistics: bool = False,
    quant_type: str = "fp4",
    quant_storage: torch.dtype = torch.uint8,
) -> tuple[Tensor, QuantState]:
    """The nearest "nf4" or "fp4" codes of A, two to a byte, as a column of dtype `quant_storage`.

    `blocksize` is a power of two from 32 to 4096; by default 64. `compress_statistics` quantizes the scales in turn.
    `out` and `absmax` receive the codes and the scales.
    """
    check_tensor("A", A, FLOATS)
    blocksize = 64 if blocksize is None else blocksize
    check_choice("blocksize", blocksize, BLOCKSIZES_4BIT)
    check_choice("quant_type", quant_type, ("nf4", "fp4"))
    check_choice("quant_storage", quant_storage, STORAGE)
    if (size := (A.numel() + 1) // 2) % quant_storage.itemsize:
        raise ValueError(
            f"quant_storage {quant_storage} needs a multiple of {quant_storage.itemsize} bytes, got {size}"
        )
    A = A.detach()
    codes, scales = encode(A, None, quant_type, blocksize)
    state = QuantState(scales, A.shape, table_beside(A, quant_type), blocksize, quant_type, A.dtype)
    if compress_statistics:
        _nest(state, 256)
    codes, state.absmax = deliver(("out", out, codes.view(quant_storage)[:, None]), ("absmax", absmax, state.absmax))
    return codes, state


def coded_4bit(name: str, packed: Tensor, state: QuantState, low_first: bool) -> Coded:
    """The arguments of an op, from codes in any storage dtype, as a column or as a row."""
    check_tensor(name, packed, STORAGE)
    if getattr(state, "shape", None) is None or not hasattr(state, "absmax"):
        raise TypeError(f"quant_state must be a QuantState with a shape, as from quantize_4bit, got {state!r:.100}")
    assert state.shape is not None
    if packed.dtype != torch.uint8:
        packed = packed.detach().flatten().contiguous().view(torch.uint8)
    if (table := state.code) is None:
        check_choice("quant_type", state.quant_type, ("nf4", "fp4"))
        table = table_beside(packed, state.quant_type)
    check_tensor("quant_state.code", table, (torch.float32,), count=16)
    return coded(packed, state, table, state.shape, low_first)


def dequantize_4bit(
    A: Tensor,
    quant_state: QuantState | None = None,
    absmax: Tensor | None = None,
    out: Tensor | None = None,
    blocksize: int | None = None,
    quant_type: str | None = None,
    *,
    low_nibble_first: bool = False,
) -> Tensor:
    """The values of 4-bit codes, in the shape and dtype they had. A matrix comes transposed if A is, as `A.t()`.

    Without `quant_state` it takes `absmax`, `blocksize` (64) and `quant_type` ("fp4"), and `out` gives shape and dtype.
    """
    check_tensor("A", A, STORAGE)
    transposed = quant_state is not None and A.dim() == 2 and A.shape[0] == 1 and A.shape[1] > 1
    if quant_state is not None:
        _refuse_conflicts(quant_state, absmax=absmax, blocksize=blocksize, quant_type=quant_type)
    elif absmax is None or out is None:
        raise ValueError("without quant_state, both absmax and out must be given")
    else:
        blocksize, quant_type = 64 if blocksize is None else blocksize, "fp4" if quant_type is None else quant_type
        quant_state = QuantState(absmax, out.shape, None, blocksize, quant_type, out.dtype)
    values = decode(*coded_4bit("A", A, quant_state, low_nibble_first), quant_state.dtype or torch.float32)
    return deliver(("out", out, values.t() if transposed and values.dim() == 2 else values))[0]


def _shorthands(quant_type: str) -> Any:
    def quantize(
        A: Tensor,
        absmax: Tensor | None = None,
        out: Tensor | None = None,
        blocksize: int | None = None,
        compress_statistics: bool = False,
        quant_storage: torch.dtype = torch.uint8,
    ) -> tuple[Tensor, QuantState]:
        """`quantize_4bit`, with the `quant_type` in this function's name."""
        return quantize_4bit(A, absmax, out, blocksize, compress_statistics, quant_type, quant_storage)

    def dequantize(
        A: Tensor,
        quant_state: QuantState | None = None,
        absmax: Tensor | None = None,
        out: Tensor | None = None,
        blocksize: int | None = None,
    ) -> Tensor:
        """`dequantize_4bit`, with the `quant_type` in this function's name."""
        return dequantize_4bit(A, quant_state, absmax, out, blocksize, quant_type)

    for function in quantize, dequantize:
        function.__name__ = function.__qualname__ = f"{function.__name__}_{quant_type}"
    return quantize, dequantize


quantize_nf4, dequantize_nf4 = _shorthands("nf4")
quantize_fp4, dequantize_fp4 = _shorthands("fp4")
