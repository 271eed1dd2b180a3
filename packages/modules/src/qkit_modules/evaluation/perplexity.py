"""Perplexity, and divergence from another model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..generation.decoder import Decoder, fused_engine
from ..generation.sampling import check_tokens
from ..generation.static import steady_length

_POSITIONS = 256  # softmaxes are taken this many at a time, since each is as wide as the vocabulary


@dataclass(frozen=True)
class Evaluation:
    """Means over `tokens` next-token predictions. `kl` is KL(reference ‖ model) in nats.

    Attributes:
        kl_p99: The divergence that one token in a hundred exceeds.
        top1: The share of tokens at which both models find the same one likeliest.
    """

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    kl_p99: float | None = None
    top1: float | None = None

    @property
    def divergence(self) -> str:
        return f"{self.kl:.4f} nats per token (99th percentile {self.kl_p99:.3f}, top-1 agreement {self.top1:.1%})"


def _logits_of(model: Any, cache_bits: int = 16) -> Callable[[Tensor], Tensor]:
    """From a window's tokens to the logits after each."""
    if cache_bits == 16:
        return lambda window: model(window[None], use_cache=False).logits[0]
    engine, steady = fused_engine(Decoder(model, exact=True, cache_bits=cache_bits)), steady_length(model.config)
    assert engine is not None

    def through_cache(window: Tensor) -> Tensor:
        if len(window) > steady:
            raise ValueError(f"with a packed cache, a window must have at most {steady} tokens, got {len(window)}")
        cache, parts = engine.new_cache(1, len(window)), window.split(_POSITIONS)
        return torch.cat([engine(part[None], cache, torch.arange(len(part), device=part.device)) for part in parts])

    return through_cache


@torch.no_grad()
def evaluate(
    model: Any,
    reference: Any | None,
    windows: Sequence[Tensor],
    progress: Callable[[str, int, int], None],
    scored: Tensor | None = None,
    cache_bits: int = 16,
) -> Evaluation:
    """Runs each window alone and scores all its tokens but the first, or those that `scored` marks."""
    models = [_logits_of(model, cache_bits), *([] if reference is None else [_logits_of(reference)])]
    losses, divergences, agreed, tokens = [0.0] * len(models), list[Tensor](), 0, 0
    for done, window in enumerate(windows, 1):
        check_tokens(model, window)
        window = window.to(model.device)
        logits = [each(window)[:-1] for each in models]
        if logits[0].shape != logits[-1].shape:
            raise ValueError(f"reference must have the model's {logits[0].shape[1]} tokens, got {logits[1].shape[1]}")
        places = torch.arange(len(window) - 1) if scored is None else scored[done - 1, 1:].nonzero()[:, 0]
        tokens += len(places)
        for part in places.to(model.device).split(_POSITIONS):
            logs = [each[part].float().log_softmax(-1) for each in logits]
            for i, log in enumerate(logs):
                losses[i] -= log.gather(1, window[1:][part, None]).sum().item()
            if reference is not None:
                terms = logs[1].exp() * (logs[1] - logs[0])
                divergences.append(terms.masked_fill(logs[1] == -torch.inf, 0).sum(-1).cpu())
                agreed += int((logs[0].argmax(-1) == logs[1].argmax(-1)).sum())
        progress("Evaluating", done, len(windows))
    perplexities = [math.exp(min(loss / tokens, 700)) for loss in losses]
    if reference is None:
        return Evaluation(tokens, perplexities[0])
    kl = torch.cat(divergences).double()
    p99 = kl.kthvalue(math.ceil(0.99 * tokens)).values.item()
    return Evaluation(tokens, perplexities[0], perplexities[1], kl.mean().item(), p99, agreed / tokens)
