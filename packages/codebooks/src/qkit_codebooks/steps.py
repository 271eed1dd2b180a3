"""The steps of a decoder block that come just before a layer, and that its kernels can take in."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GATES = None, "swiglu", "gpt-oss"  # the kernels number them by their place here


class Steps(NamedTuple):
    """Either a gate, or a sum with `residual` and then an RMS norm.

    Attributes:
        gate: "swiglu" has its gates in the first half of x. "gpt-oss" has them at the even places, and adds 1 to `up`.
        alpha: The factor of x in the sum, or that of the gate inside its sigmoid.
        limit: The most that a gate may be, and the most size of an `up`.
    """

    gate: str | None = None
    residual: Tensor | None = None
    alpha: float = 1.0
    norm: Tensor | None = None
    eps: float = 0.0
    limit: float = math.inf

    @staticmethod
    def of(gated: bool, residual: Tensor | None, alpha: float, norm: Tensor | None, eps: float) -> "Steps":
        """From the arguments of `fused_trellis_linear`."""
        return Steps("swiglu") if gated else Steps(None, residual, alpha, norm, eps)

    def apply(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """What the layer reads, in float32 or better; and the sum, or else x."""
        wide = torch.promote_types(x.dtype, torch.float32)
        if self.residual is not None:
            x = self.residual.to(wide).add(x, alpha=self.alpha).to(x.dtype)
        z = x.to(wide)
        if self.gate:
            gate, up = z.tensor_split(2, -1) if self.gate == "swiglu" else (z[..., ::2], z[..., 1::2])
            if self.limit < math.inf:
                gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            gate = F.silu(gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)
            z = gate * (up if self.gate == "swiglu" else up + 1)
        return z if self.norm is None else F.rms_norm(z, z.shape[-1:], self.norm.to(wide), self.eps), x
