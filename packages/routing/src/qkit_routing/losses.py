"""The two auxiliary losses of a router, as float32 scalars. With no real row, each is 0."""

import torch
from torch import Tensor

from ._checks import FLOATS, INTEGERS, check_n_rows, check_shaped, check_tensor
from .reference import real_rows


def _real(logits: Tensor, n_rows: int | Tensor | None) -> tuple[Tensor, Tensor]:
    """The logits with padding rows zeroed, and each row's share in a mean over the real ones."""
    check_tensor("logits", logits, 2, FLOATS)
    real = real_rows(logits.shape[0], *check_n_rows(n_rows, logits), logits.device)
    return torch.where(real, logits.float(), 0), real.float() / real.sum().clamp(min=1)


def load_balancing_loss(logits: Tensor, expt_hist: Tensor, n_rows: int | Tensor | None = None) -> Tensor:
    """E · Σ (an expert's share of the gates) · (its mean softmax probability), which is 1 at an even load.

    Args:
        logits: [T, E].
        expt_hist: [E], the gates of every expert, as in `RoutingData` when all experts are local.
        n_rows: See `topk`.
    """
    logits, share = _real(logits, n_rows)
    check_shaped("expt_hist", expt_hist, logits.shape[1:], INTEGERS, logits)
    load = expt_hist.float() / expt_hist.float().sum().clamp(min=1)
    return logits.shape[1] * (load * (logits.softmax(1) * share).sum(0)).sum()


def z_loss(logits: Tensor, n_rows: int | Tensor | None = None) -> Tensor:
    """The mean over tokens of logsumexp(logits)², which keeps the logits small."""
    logits, share = _real(logits, n_rows)
    return (logits.logsumexp(1, keepdim=True).square() * share).sum()
