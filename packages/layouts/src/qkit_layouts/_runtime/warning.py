"""The warning for work that runs on slower code than a user would expect."""

import functools
import warnings


class SlowPathWarning(UserWarning):
    """An operation cannot use its fastest kernel. In every package, the message starts with "qkit slow path"."""


@functools.cache
def warn_slow(reason: str) -> None:
    """Each reason is given once in a process."""
    warnings.warn(f"qkit slow path: {reason}", SlowPathWarning, stacklevel=2)
