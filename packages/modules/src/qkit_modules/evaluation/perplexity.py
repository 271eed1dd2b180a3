"""Perplexity, and divergence from another model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..generation.sampling import check_tokens

_POSITIONS = 256  # softmaxes are taken this many at a time, since each is as wide as the vocabulary


@dataclass(frozen=True)
class Evaluation:
    """Means over `tokens` next-token predictions. `kl` is KL(reference ‖ model) in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None


@torch.no_grad()
def evaluate(
    model: Any, reference: Any | None, windows: Sequence[Tensor], progress: Callable[[str, int, int], None]
) -> Evaluation:
    """Runs each window alone and scores all its tokens but the first."""
    models = [model] if reference is None else [model, reference]
    losses, kl = [0.0] * len(models), 0.0
    for done, window in enumerate(windows, 1):
        check_tokens(model, window)
        window = window.to(model.device)
        logits = [each(window[None], use_cache=False).logits[0, :-1] for each in models]
        if logits[0].shape != logits[-1].shape:
            raise ValueError(f"reference must have the model's {logits[0].shape[1]} tokens, got {logits[1].shape[1]}")
        for start in range(0, len(window) - 1, _POSITIONS):
            part = slice(start, start + _POSITIONS)
            logs = [each[part].float().log_softmax(-1) for each in logits]
            for i, log in enumerate(logs):
                losses[i] -= log.gather(1, window[1:][part, None]).sum().item()
            if reference is not None:
                terms = logs[1].exp() * (logs[1] - logs[0])
                kl += terms.masked_fill(logs[1] == -torch.inf, 0).sum().item()
        progress("Evaluating", done, len(windows))
    tokens = sum(len(window) - 1 for window in windows)
    perplexities = [math.exp(min(loss / tokens, 700)) for loss in losses]
    if reference is None:
        return Evaluation(tokens, perplexities[0])
    return Evaluation(tokens, perplexities[0], perplexities[1], kl / tokens)
