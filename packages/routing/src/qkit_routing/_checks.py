"""Argument checks. None reads a value from a GPU, except `check_load` on a very large call."""

from typing import Any

import torch
from torch import Tensor

from ._runtime._compat import assert_async
from ._runtime.checks import check_int

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32)
MOST_EXPERTS = 2**15 - 1  # ids are int16
MOST_GATES_OF_AN_EXPERT = 16 << 15  # `block_pid_map` has 15 bits for an expert's blocks of 16
MOST_GATES = 2**31 - 2**16  # positions are int32, and kernels count a little past the last


def check_tensor(
    name: str, value: Any, rank: int, dtypes: tuple[torch.dtype, ...], beside: Tensor | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != rank:
        raise ValueError(f"{name} must have {rank} {'axis' if rank == 1 else 'axes'}, got shape {list(value.shape)}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(map(str, dtypes))}, got {value.dtype}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{name} must be on the device of the other tensors ({beside.device}), got {value.device}")


def check_shaped(
    name: str, value: Any, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...], beside: Tensor
) -> None:
    check_tensor(name, value, len(shape), dtypes, beside)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")


def check_gates(name: str, tokens: int, k: int) -> None:
    if tokens * k > MOST_GATES:
        raise ValueError(f"{name} must make at most {MOST_GATES} gates, got {tokens} tokens with {k} each")


def check_logits(name: str, logits: Tensor, k_name: str, k: int) -> int:
    """Returns k."""
    check_tensor(name, logits, 2, FLOATS)
    tokens, experts = logits.shape
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"{name} must have between 1 and {MOST_EXPERTS} experts, got shape {list(logits.shape)}")
    k = check_int(k_name, k, 1, experts)
    check_gates(name, tokens, k)
    return k


def check_n_rows(n_rows: int | Tensor | None, rows: Tensor) -> tuple[Tensor | None, int]:
    """How many of `rows` are real, as the ops take it: the least of a one-element tensor, if any, and an int."""
    if n_rows is None:
        return None, rows.shape[0]
    if not isinstance(n_rows, Tensor):
        return None, check_int("n_rows", n_rows, 0, rows.shape[0])
    if n_rows.numel() != 1:
        raise ValueError(f"n_rows must have one element, got shape {list(n_rows.shape)}")
    check_tensor("n_rows", n_rows, n_rows.dim(), INTEGERS, rows)
    return n_rows, rows.shape[0]


def check_load(hist: Tensor, n_gates: int) -> None:
    """Refuses an expert whose blocks `block_pid_map` cannot number. Free unless there are that many gates in all."""
    if n_gates <= MOST_GATES_OF_AN_EXPERT:
        return
    rule = f"an expert must have at most {MOST_GATES_OF_AN_EXPERT} gates, which is all that block_pid_map can hold"
    if torch.compiler.is_compiling() or (hist.is_cuda and torch.cuda.is_current_stream_capturing()):
        assert_async(hist.max() <= MOST_GATES_OF_AN_EXPERT, rule)
    elif (most := int(hist.max())) > MOST_GATES_OF_AN_EXPERT:
        raise ValueError(f"{rule}, but expert {int(hist.argmax())} has {most}: route fewer tokens at once")
