"""Chooses the tokens to calibrate on, and others to judge the result on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...generation import samples
from ...generation.sampling import check_tokens
from ...hf.text import spread_tokens

Progress = Callable[[str, int, int], None]  # the stage, steps done, steps in all

LEAST_TOKENS, _MOST_SAMPLED = 256, 1 << 24
_WINDOW, _HELD_OUT_TOKENS = 1024, 2048
# The least and the most tokens, by effort. Between them, it is so many for each of the model's hidden features.
_BUDGETS, _TOKENS_PER_FEATURE = {"fast": (32768, 32768), "best": (32768, 131072)}, 32
_HELD_OUT_SAMPLES = 4  # of each kind
_HELD_BACK_SHARE = 16  # one window in so many


def usual_effort(device: torch.device) -> str:
    return "fast" if device.type == "cpu" else "best"


def check_budget(asked: int | None, sampled: bool) -> None:
    if asked is not None and asked < LEAST_TOKENS:
        raise ValueError(f"calibration-tokens must be at least {LEAST_TOKENS}, got {asked}")
    if asked is not None and sampled and asked > _MOST_SAMPLED:
        raise ValueError(f"calibration-tokens must be at most {_MOST_SAMPLED} if the model samples them, got {asked}")


def budget(model: Any, effort: str, sampled: bool) -> int:
    """Half as many if they are all sampled, which costs another pass through the model."""
    least, most = _BUDGETS[effort]
    tokens = min(max(_TOKENS_PER_FEATURE * model.get_input_embeddings().weight.shape[1], least), most)
    return tokens // 2 if sampled else tokens


@dataclass(frozen=True)
class Calibration:
    """Windows of tokens [count, length]. Calibration sees only those that are `used`.

    Attributes:
        held_out: From the user's text, or else sampled outside the chat template.
        chat: The model's answers to other prompts than calibration's; none if it could not chat.
        answers: Which of those tokens are no prompt's.
        sampled: How many of the used tokens the model sampled, and how many of those are in its chat template.
    """

    used: Tensor
    held_out: Tensor
    chat: Tensor
    answers: Tensor
    sampled: Tensor


def some_of(windows: Tensor, tokens: int) -> Tensor:
    """About that many tokens, in windows that are evenly spread."""
    count = min(max(tokens // windows.shape[1], 1), len(windows))
    return windows[(2 * torch.arange(count) + 1) * len(windows) // (2 * count)]


def held_back(windows: Tensor) -> tuple[Tensor, Tensor]:
    """The windows to fit on, and a few of every kind to tell when tuning no longer helps."""
    if len(windows) == 1:
        return windows, windows
    count = max(len(windows) // _HELD_BACK_SHARE, min(len(windows) // 8, _HELD_OUT_SAMPLES), 1)
    is_held = torch.zeros(len(windows), dtype=torch.bool, device=windows.device)
    is_held[(2 * torch.arange(count) + 1) * len(windows) // (2 * count)] = True
    return windows[~is_held], windows[is_held]


def from_text(tokens: Tensor, tokenizer: Any, budget: int, context: int) -> Calibration:
    """The end of the text is held out; windows spread evenly over the rest fill the budget."""
    opening = torch.tensor(samples.opening(tokenizer), dtype=tokens.dtype)

    def windows(part: Tensor, most: int) -> Tensor:
        length = min(min(_WINDOW, context) - len(opening), len(part), most)
        count = min(len(part), most + length - 1) // length
        starts = (i * (len(part) // count) for i in range(count))
        return torch.stack([torch.cat([opening, part[start : start + length]]) for start in starts])

    held, nothing = min(_HELD_OUT_TOKENS, len(tokens) // 8), tokens.new_zeros(0, 0)
    used = windows(tokens[:-held], budget)
    return Calibration(used, windows(tokens[-held:], held), nothing, nothing.bool(), tokens.new_zeros(2))


def from_file(model: Any, path: Path, tokenizer: Any, budget: int, context: int) -> Calibration:
    check_tokens(model, tokens := spread_tokens(path, tokenizer, LEAST_TOKENS, budget + _HELD_OUT_TOKENS))
    return from_text(tokens, tokenizer, budget, context)


def from_model(model: Any, tokenizer: Any, budget: int, context: int, seed: int, progress: Progress) -> Calibration:
    """Half of the samples are conversations, if the model has a chat template. Those come first."""
    length = min(samples.LENGTH, context)
    used = -(-budget // length)
    held = min(_HELD_OUT_SAMPLES, used)
    chats, held_chats = (-(-used // 2), held) if samples.can_chat(tokenizer, length) else (0, 0)
    scripts = samples.chats(tokenizer, chats, seed) + samples.free_texts(model, tokenizer, used - chats + held, seed)
    scripts += samples.held_out_chats(tokenizer, held_chats)
    step = functools.partial(progress, "Sampling calibration text")
    tokens, own = samples.sample(model, tokenizer, scripts, length, seed, step)
    windows, held_out, chat = tokens.split([used, held, held_chats])
    return Calibration(windows, held_out, chat, own[used + held :], length * torch.tensor([used, chats]))


def mixed(
    text: Calibration, model: Any, tokenizer: Any, budget: int, context: int, seed: int, progress: Progress
) -> Calibration:
    """Half of the budget goes to the user's text, and as much again to the model's own samples.

    A model that is fitted to one kind of text alone gets worse on every other, its own conversations among them.
    """
    length = min(text.used.shape[1], budget // 2)
    theirs = some_of(text.used[:, :length], budget // 2)
    try:
        own = from_model(model, tokenizer, theirs.numel(), context, seed, progress)
    except samples.NotFiniteError:
        return text
    joined = own.used.flatten()[: theirs.numel()].view_as(theirs)  # as texts are packed for training
    counts = own.sampled.clamp(max=theirs.numel())
    return Calibration(torch.cat([theirs, joined]), text.held_out, own.chat, own.answers, counts)
