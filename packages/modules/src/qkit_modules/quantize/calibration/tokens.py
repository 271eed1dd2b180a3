"""Chooses the tokens to calibrate on, and others to judge the result on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...generation.sampling import check_tokens, continue_tokens
from ...hf.text import spread_tokens

Progress = Callable[[str, int, int], None]  # the stage, steps done, steps in all

LEAST_TOKENS, _MOST_SAMPLED = 256, 1 << 24
_WINDOW, _HELD_OUT_TOKENS = 1024, 2048
# Many short samples: a step costs little more for 64 sequences than for one, and their cache stays small.
_SAMPLE_LENGTH, _SAMPLE_BATCH = 256, 64
# The least and the most tokens, by effort. Between them, it is so many for each of the model's hidden features.
_BUDGETS, _TOKENS_PER_FEATURE = {"fast": (32768, 32768), "best": (32768, 131072)}, 32


def usual_effort(device: torch.device) -> str:
    return "fast" if device.type == "cpu" else "best"


def check_budget(asked: int | None, sampled: bool) -> None:
    if asked is not None and asked < LEAST_TOKENS:
        raise ValueError(f"calibration-tokens must be at least {LEAST_TOKENS}, got {asked}")
    if asked is not None and sampled and asked > _MOST_SAMPLED:
        raise ValueError(f"calibration-tokens must be at most {_MOST_SAMPLED} if the model samples them, got {asked}")


def budget(model: Any, effort: str, sampled: bool) -> int:
    """Half as many if they are sampled, which costs another pass through the model."""
    least, most = _BUDGETS[effort]
    tokens = min(max(_TOKENS_PER_FEATURE * model.get_input_embeddings().weight.shape[1], least), most)
    return tokens // 2 if sampled else tokens


@dataclass(frozen=True)
class Calibration:
    """Windows of tokens [count, length]. No held-out token is among those used."""

    used: Tensor
    held_out: Tensor


def some_of(windows: Tensor, tokens: int) -> Tensor:
    """About that many tokens, in windows that are evenly spread."""
    count = min(max(tokens // windows.shape[1], 1), len(windows))
    return windows[(2 * torch.arange(count) + 1) * len(windows) // (2 * count)]


def _opening(tokenizer: Any) -> list[int]:
    """The token that this tokenizer puts before every text, if any: some models go astray without it."""
    first = tokenizer("a")["input_ids"][:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def from_text(tokens: Tensor, tokenizer: Any, budget: int, context: int) -> Calibration:
    """The end of the text is held out; windows spread evenly over the rest fill the budget."""
    opening = torch.tensor(_opening(tokenizer), dtype=tokens.dtype)

    def windows(part: Tensor, most: int) -> Tensor:
        length = min(min(_WINDOW, context) - len(opening), len(part), most)
        count = min(len(part), most + length - 1) // length
        starts = (i * (len(part) // count) for i in range(count))
        return torch.stack([torch.cat([opening, part[start : start + length]]) for start in starts])

    held = min(_HELD_OUT_TOKENS, len(tokens) // 8)
    return Calibration(windows(tokens[:-held], budget), windows(tokens[-held:], held))


def from_file(model: Any, path: Path, tokenizer: Any, budget: int, context: int) -> Calibration:
    check_tokens(model, tokens := spread_tokens(path, tokenizer, LEAST_TOKENS, budget + _HELD_OUT_TOKENS))
    return from_text(tokens, tokenizer, budget, context)


def from_model(model: Any, tokenizer: Any, budget: int, context: int, seed: int, progress: Progress) -> Calibration:
    """Samples at temperature 1 with no cut-off, so that the text has the variety of what the model was trained on.

    Most samples start from a random token, which gives prose, code and lists of all kinds; one in eight starts from the
    beginning-of-text token, which in a chat model opens a conversation.
    """
    generator, opening, length = torch.Generator().manual_seed(seed), _opening(tokenizer), min(_SAMPLE_LENGTH, context)
    used = -(-budget // length)
    count = used + max(min(_HELD_OUT_TOKENS // 2 // length, used), 1)
    vocabulary = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    prompts = torch.randint(vocabulary, (count, 1), generator=generator)
    if opening:
        prompts = torch.cat([torch.full_like(prompts, opening[0]), prompts], dim=1)
    elif tokenizer.bos_token_id is not None:
        prompts[::8] = tokenizer.bos_token_id
    batches = prompts.tensor_split(max(round(count / _SAMPLE_BATCH), 1))
    steps, done = length - prompts.shape[1], 0

    def choose(logits: Tensor) -> Tensor:
        nonlocal done
        progress("Sampling calibration text", done := done + 1, steps * len(batches))
        running = logits.float().softmax(-1).cumsum(-1)
        if not running[:, -1].isfinite().all():
            raise ValueError("the model's logits are not finite, so it cannot sample text to calibrate on")
        draws = torch.rand(len(logits), 1, generator=generator).to(logits.device) * running[:, -1:]
        return torch.searchsorted(running, draws)[:, 0]

    samples = torch.cat([continue_tokens(model, batch, steps, choose) for batch in batches])
    return Calibration(samples[:used], samples[used:])
