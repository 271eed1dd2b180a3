"""What it takes to decode a quantized tensor, and its stored form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._checks import FLOATS, check_tensor
from ._coded import Coded
from ._runtime.checks import check_choice

# Version 1 is bitsandbytes' layout. It is written without `format_version`, since bitsandbytes refuses unknown fields.
FORMAT_VERSION = 1
_PACKED = "quant_state.bitsandbytes__"
_PLAIN = ("quant_type", "absmax", "blocksize", "quant_map", "dtype", "shape")
_NESTED = ("nested_absmax", "nested_blocksize", "nested_quant_map", "nested_dtype", "nested_offset")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


class QuantState:
    """The scales (`absmax`), table (`code`), block size, shape and dtype of a quantized tensor.

    If `nested`, `absmax` holds 8-bit codes: `state2` decodes them, and `offset` is added.
    """

    def __init__(
        self,
        absmax: Tensor,
        shape: Sequence[int] | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | None = None,
        state2: "QuantState | None" = None,
    ) -> None:
        self.absmax, self.shape, self.code, self.blocksize = absmax, shape, code, blocksize
        self.quant_type, self.dtype, self.offset, self.state2 = quant_type, dtype, offset, state2

    @property
    def nested(self) -> bool:
        return self.state2 is not None

    def __repr__(self) -> str:
        shown = ("quant_type", "shape", "dtype", "blocksize", "nested")
        return f"QuantState({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return NotImplemented

        def same(a: Any, b: Any) -> bool:
            if isinstance(a, Tensor) or isinstance(b, Tensor):
                return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a.cpu(), b.cpu())
            return list(a) == list(b) if isinstance(a, tuple | list) and b is not None else a == b

        return all(same(value, getattr(other, name)) for name, value in vars(self).items())

    def to(self, device: torch.device | str) -> "QuantState":
        """Moves the tensors, in place."""
        for name, value in vars(self).items():
            if isinstance(value, Tensor | QuantState):
                setattr(self, name, value.to(device))
        return self

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """The fields by their stored names. If `packed`, those that are not tensors become one tensor of JSON."""
        shape = None if self.shape is None else tuple(self.shape)
        values = self.quant_type, self.absmax, self.blocksize, self.code, _name(self.dtype), shape
        fields: dict[str, Any] = dict(zip(_PLAIN, values, strict=True))
        if (inner := self.state2) is not None:
            if inner.code is None or self.offset is None:
                raise ValueError("a nested QuantState must have offset and state2.code, got None")
            nested = inner.absmax, inner.blocksize, inner.code.clone(), _name(inner.dtype), float(self.offset)
            fields.update(zip(_NESTED, nested, strict=True))
        if not packed:
            return fields
        tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        text = json.dumps({name: value for name, value in fields.items() if name not in tensors})
        return tensors | {_PACKED + (self.quant_type or "8bit"): torch.tensor(list(text.encode()), dtype=torch.uint8)}

    @classmethod
    def from_dict(cls, qs_dict: Mapping[str, Any], device: torch.device | str) -> "QuantState":
        """Reads either result of `as_dict`. Keys may have a prefix, such as "layer.weight."."""
        fields = _unpacked(qs_dict)
        check_choice("format_version", fields.pop("format_version", 1), (FORMAT_VERSION,))
        nested = any(name in fields for name in _NESTED)
        expected = {*_PLAIN, *_NESTED} if nested else set(_PLAIN)
        if fields.keys() != expected:
            missing, unknown = sorted(expected - fields.keys()), sorted(fields.keys() - expected)
            raise ValueError(f"qs_dict must hold one QuantState: it lacks {missing} and has unknown keys {unknown}")

        def level(prefix: str) -> "QuantState":
            absmax, code, dtype = (fields[prefix + name] for name in ("absmax", "quant_map", "dtype"))
            check_tensor(prefix + "absmax", absmax, (torch.uint8 if nested and not prefix else torch.float32,))
            check_tensor(prefix + "quant_map", code, (torch.float32,))
            check_choice(prefix + "dtype", dtype, list(_DTYPES))
            return cls(absmax, code=code, blocksize=fields[prefix + "blocksize"], dtype=_DTYPES[dtype])

        state = level("")
        state.quant_type = fields["quant_type"]
        state.shape = None if fields["shape"] is None else torch.Size(fields["shape"])
        if nested:
            state.state2, state.offset = level("nested_"), torch.tensor(fields["nested_offset"], dtype=torch.float32)
        return state.to(device)


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype or torch.float32).removeprefix("torch.")


def _unpacked(stored: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in stored.items():
        entries = {key.rsplit(".", 1)[-1]: value}
        if _PACKED in key:
            check_tensor(key, value, (torch.uint8,))
            try:
                entries = dict(json.loads(bytes(value.flatten().tolist())))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{key} must hold a JSON object: {error}") from None
        if fields.keys() & entries.keys():
            raise ValueError(f"qs_dict must hold one QuantState, but {key} repeats a field")
        fields |= entries
    return fields


def coded(codes: Tensor, state: QuantState, table: Tensor, shape: Sequence[int], low_first: bool = False) -> Coded:
    """The arguments of an op. `state` may be bitsandbytes' own."""
    if state.blocksize is None:
        raise ValueError("quant_state.blocksize must be an integer, got None")
    if not isinstance(state.absmax, Tensor):
        raise TypeError(f"quant_state.absmax must be a tensor, got {type(state.absmax).__name__}")
    table, absmax = (tensor.detach() if tensor.requires_grad else tensor for tensor in (table, state.absmax))
    inner = state.state2
    scales, code, blocksize = (None, None, 256) if inner is None else (inner.absmax, inner.code, inner.blocksize or 0)
    return Coded(codes, table, absmax, scales, code, state.offset, list(shape), state.blocksize, blocksize, low_first)
