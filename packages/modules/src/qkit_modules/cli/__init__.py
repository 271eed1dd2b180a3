"""The `qkit` command."""

from . import bench  # noqa: F401 (it registers its command)
from .commands import main

__all__ = ["main"]
