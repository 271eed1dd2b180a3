"""One layer's tensors under bitsandbytes' keys, which `Linear4bit` and `Linear8bitLt` have in their state dicts."""

import math
from collections.abc import Mapping, Sequence

import torch
from qkit_blockwise import QuantState
from torch import Tensor

from ..formats import QuantizedWeight, WeightFormat
from ..formats.four_bit import NESTED_BLOCK, STATE_KEYS, FourBitFormat, tensors_of
from ..formats.int8 import Int8Format


def take(tensors: dict[str, Tensor], prefix: str, keys: Sequence[str]) -> dict[str, Tensor]:
    """Removes the tensors that exist of `prefix` + each key, and returns them by key."""
    return {key: tensors.pop(prefix + key) for key in keys if prefix + key in tensors}


def read_4bit(kind: type[FourBitFormat], tensors: dict[str, Tensor], prefix: str = "") -> QuantizedWeight | None:
    """Takes the layer out of `tensors`, if it is there in this format."""
    if f"{prefix}weight.{(mark := f'quant_state.bitsandbytes__{kind.name}')}" not in tensors:
        return None
    if prefix + "weight" not in tensors:
        raise ValueError(f"{prefix}weight is missing")
    packed = tensors.pop(prefix + "weight")
    state = QuantState.from_dict(take(tensors, f"{prefix}weight.", (*STATE_KEYS, mark)), packed.device)
    if state.shape is None or len(state.shape) != 2 or (state.state2 and state.state2.blocksize != NESTED_BLOCK):
        raise ValueError(f"{prefix}weight must be a matrix whose nested blocks have 256 scales, got {state}")
    format = kind(state.shape[0], state.shape[1], state.blocksize or 0, state.nested)
    return QuantizedWeight(format, tensors_of(packed.reshape(-1).view(torch.uint8)[:, None], state), math.nan)


def read_int8(threshold: float, tensors: dict[str, Tensor], prefix: str = "") -> QuantizedWeight:
    """Takes the layer out of `tensors`."""
    found = take(tensors, prefix, ("weight", "SCB", "weight_format"))
    if (order := found.pop("weight_format", torch.tensor(0)).tolist()) != 0:
        raise ValueError(f"{prefix}weight_format must be 0, which is row-major, got {order}")
    if "weight" not in found or found["weight"].dim() != 2:
        raise ValueError(f"{prefix}weight must be a matrix, and is missing or is not one")
    format = Int8Format(len(found["weight"]), found["weight"].shape[1], threshold)
    return QuantizedWeight(format, found | {"weight": found["weight"].reshape(-1, 1)}, math.nan)


def write_layer(format: WeightFormat, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if isinstance(format, FourBitFormat):
        packed, state = format.quant_state(tensors, torch.float32)
        return {"weight": packed} | {f"weight.{key}": tensor for key, tensor in state.as_dict(packed=True).items()}
    row_major = torch.tensor(0, dtype=torch.uint8)
    return {"weight": tensors["weight"].view(format.shape), "SCB": tensors["SCB"], "weight_format": row_major}
