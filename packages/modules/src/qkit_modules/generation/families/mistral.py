"""Mistral, Mixtral and Phi, which read their window from the config."""

from typing import Any

from .base import Family


class Mistral(Family):
    architectures = "mistral", "mixtral", "phi3"

    def window(self, layer: Any) -> int | None:
        return self.config.sliding_window
