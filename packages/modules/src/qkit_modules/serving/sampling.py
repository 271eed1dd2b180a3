"""The next token of each row of a batch, by that row's own settings and random numbers."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..generation.decoder import likeliest
from ..generation.sampling import COLDEST

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Sampling:
    """
    Attributes:
        top_k: 0 keeps every token.
        presence_penalty, frequency_penalty: Taken off the logit of a token that the answer has, once or each time.
        repetition_penalty: Scales the logits of the tokens of the prompt and the answer, as in transformers.
        logprobs: How many of the likeliest tokens to report beside the chosen one, or None to report nothing.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None


def model_sampling(model: Any) -> dict[str, Any]:
    """The fields of `Sampling` that the model's own settings give."""
    names = ("temperature", "top_k", "top_p", "min_p") if model.generation_config.do_sample else ()
    return {name: value for name in names if (value := getattr(model.generation_config, name)) is not None}


class Sampler:
    """One answer's state. `grammar` is an llguidance matcher, which its owner keeps up to date."""

    def __init__(self, settings: Sampling, prompt: Sequence[int], logits: Tensor, grammar: Any = None) -> None:
        self.settings, self.grammar, self.is_greedy = settings, grammar, settings.temperature < COLDEST
        seed = secrets.randbits(63) if settings.seed is None else settings.seed % 2**64
        self.generator = torch.Generator(logits.device).manual_seed(seed)
        self.counts: Tensor | None = None
        penalties = settings.presence_penalty, settings.frequency_penalty, settings.repetition_penalty - 1
        if settings.logit_bias or any(penalties):
            self.counts, self.bias, self.in_prompt = logits.new_zeros(3, logits.shape[-1], dtype=torch.float32)
            self.bias[list(settings.logit_bias)] = self.bias.new_tensor(list(settings.logit_bias.values()))
            self.in_prompt[[token for token in set(prompt) if token < len(self.bias)]] = 1

    def adjust(self, scores: Tensor) -> None:
        if self.counts is not None:
            settings, factor = self.settings, self.settings.repetition_penalty
            scaled = torch.where(scores > 0, scores / factor, scores * factor)
            scores.copy_(scaled.where(self.counts + self.in_prompt > 0, scores) + self.bias)
            scores -= settings.presence_penalty * self.counts.sign() + settings.frequency_penalty * self.counts
        if self.grammar is not None:
            allowed = torch.frombuffer(bytearray(self.grammar.compute_logit_bias()), dtype=torch.uint8)
            scores.masked_fill_(allowed[: len(scores)].to(scores.device, non_blocking=True) == 0, -torch.inf)


def _filtered(scores: Tensor, rows: Sequence[Sampling]) -> Tensor:
    """In transformers' order: temperature, top-k, top-p and min-p. Tokens that tie are kept or dropped together."""
    known = scores.shape[1]
    table = [(max(s.temperature, COLDEST), min(s.top_k or known, known), s.top_p, s.min_p) for s in rows]
    temperature, top_k, top_p, min_p = torch.tensor(table).to(scores.device, non_blocking=True).T[..., None]
    scores = (scores - scores.amax(1, keepdim=True)) / temperature
    least = min_p.log()
    if widths := [k for _, k, p, _ in table if k < known or p < 1]:
        top = scores.topk(max(widths)).values
        within = torch.arange(top.shape[1], device=top.device) < top_k
        shares = top.where(within, -torch.inf).softmax(1)
        within &= (shares.cumsum(1) - shares < top_p) | (top_p >= 1)
        edge = top.gather(1, (within.sum(1, keepdim=True) - 1).clamp_(min=0))
        least = least.maximum(edge.where((top_k < known) | (top_p < 1), -torch.inf))
    return scores.where(scores >= least, -torch.inf)


def choose(logits: Tensor, rows: Sequence[Sampler]) -> Tensor:
    """One token a row. Nothing here waits for a GPU."""
    scores = logits
    if any(not row.is_greedy or row.counts is not None or row.grammar is not None for row in rows):
        scores = logits.to(torch.float32, copy=True)
        for row, own in zip(rows, scores, strict=True):
            row.adjust(own)
    if not all(row.is_greedy for row in rows):
        # In a race of exponential clocks, each token wins in proportion to its probability.
        clocks = torch.ones_like(scores)
        for row, own in zip(rows, clocks, strict=True):
            if not row.is_greedy:
                own.exponential_(generator=row.generator)
        scores = _filtered(scores, [row.settings for row in rows]) - clocks.clamp_(min=1e-30).log_()
    tokens = likeliest(scores)
    for number, row in enumerate(rows):
        if row.counts is not None:
            row.counts.index_add_(0, tokens[number : number + 1], row.counts.new_ones(1))
    return tokens


def log_probabilities(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's token and then its `count` likeliest, with the model's own logarithms of their probabilities."""
    logs = logits.float().log_softmax(1)
    ids = torch.cat([tokens[:, None], logs.topk(min(count, logs.shape[1])).indices], 1)
    return ids, logs.gather(1, ids).clamp_(min=_LEAST_LOGPROB)
