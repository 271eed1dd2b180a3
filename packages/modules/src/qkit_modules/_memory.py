"""Tells a lack of memory from other errors, which libraries raise under many names."""

import errno
import re

import torch

_WORDS = re.compile(
    "can't allocate memory|cannot allocate memory|not enough memory|bad_alloc|can't start new thread", re.IGNORECASE
)


def lack_of_memory(error: BaseException | None) -> BaseException | None:
    """The error or its cause, if one of them says that memory ran out."""
    while error is not None:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return error
        if isinstance(error, RuntimeError) and _WORDS.search(str(error)):
            return error
        error = error.__cause__
    return None
