"""The `qkit` command."""

from . import bench, serve  # noqa: F401 (they register their commands)
from .commands import main

__all__ = ["main"]
