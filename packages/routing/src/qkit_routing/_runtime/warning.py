"""The warning for work that runs on slower code than a user would expect."""

import functools
import warnings


class SlowPathWarning(UserWarning):
    """An operation cannot use its fastest kernel. In every package, the message starts with "qkit slow path"."""


def warn_slow_again(reason: str, stacklevel: int = 2) -> None:
    warnings.warn(f"qkit slow path: {reason}", SlowPathWarning, stacklevel=stacklevel)


warn_slow = functools.cache(warn_slow_again)  # gives each reason once in a process
