"""What a format needs to know to multiply by a stack of experts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import gating

_USUAL = {"swiglu": (1.0, math.inf), "gpt-oss": (1.702, 7.0)}


class Rows(NamedTuple):
    """Rows sorted by expert: `counts` [experts] of them each. With `gather`, row i is x[gather[i] // top_k]."""

    counts: Tensor
    gather: Tensor | None = None
    top_k: int = 1


@dataclass(frozen=True)
class Gate:
    """`gate * sigmoid(alpha * gate) * up`, with gate at most `limit` and up within ±limit.

    With "swiglu" the gates are the first half of the features, alpha is 1 and there is no limit. With "gpt-oss" they
    are the even features, up is `up + 1`, alpha is 1.702 and the limit 7. `alpha` and `limit` replace those.
    """

    kind: str = "swiglu"
    alpha: float | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in _USUAL:
            raise ValueError(f"kind must be one of {', '.join(_USUAL)}, got {self.kind!r}")
        alpha, limit = self._activation[2:]
        if not (math.isfinite(alpha) and limit > 0):
            raise ValueError(f"alpha must be finite and limit positive, got {alpha} and {limit}")

    @property
    def _activation(self) -> gating.Activation:
        alpha, limit = _USUAL[self.kind]
        numbers = alpha if self.alpha is None else self.alpha, limit if self.limit is None else self.limit
        return gating.Activation(self.kind == "gpt-oss", False, *map(float, numbers))

    def __call__(self, z: Tensor) -> Tensor:
        is_plain = type(z) is Tensor and z.shape[-1] % 2 == 0 and not (z.requires_grad and torch.is_grad_enabled())
        return (gating.gate if z.is_cuda and is_plain else gating.reference.gate)(z, self._activation)
