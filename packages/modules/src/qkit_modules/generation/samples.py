"""A model's own text, in and out of its chat template, to calibrate it on and to judge it on."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor

from ..hf.text import has_chat_template, in_template
from . import prompts
from .sampling import check_tokens, continue_tokens

# Many short samples: a step costs little more for 64 sequences than for one, and their cache stays small.
LENGTH, _BATCH = 256, 64

Script = Iterator[Sequence[int]]  # the tokens that a sample starts with, and those that follow each end of a text


class NotFiniteError(ValueError):
    """The model gives no chances to draw from."""


class Samples(NamedTuple):
    """Both are [count, length]. `own` marks the tokens that the model chose, which those of a prompt are not."""

    tokens: Tensor
    own: Tensor


def opening(tokenizer: Any) -> list[int]:
    """The token that this tokenizer puts before every text, if any: some models go astray without it."""
    first = tokenizer("a")["input_ids"][:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def _asking(tokenizer: Any, prompt: str) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    return list(in_template(tokenizer, messages, add_generation_prompt=True, return_dict=True)["input_ids"])


def can_chat(tokenizer: Any, length: int) -> bool:
    """Whether it has a template that takes a lone question, and leaves room in a sample for the answer."""
    try:
        return has_chat_template(tokenizer) and 0 < len(_asking(tokenizer, prompts.HELD_OUT[0])) <= 0.75 * length
    except TemplateError:
        return False


def chats(tokenizer: Any, count: int, seed: int) -> list[Script]:
    """Each starts a new conversation when an answer ends."""
    return [(_asking(tokenizer, prompt) for prompt in prompts.for_calibration(seed))] * count


def held_out_chats(tokenizer: Any, count: int) -> list[Script]:
    """On prompts that `chats` never uses."""
    return [(_asking(tokenizer, prompt) for prompt in itertools.cycle(prompts.HELD_OUT))] * count


def free_texts(model: Any, tokenizer: Any, count: int, seed: int) -> list[Script]:
    """Each starts from a random token, which gives prose, code and lists of all kinds."""
    vocabulary = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    starts = torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(seed))
    return [iter([[*opening(tokenizer), start]]) for start in starts.tolist()]


def _endings(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


def sample(
    model: Any, tokenizer: Any, scripts: Sequence[Script], length: int, seed: int, step: Callable[[int, int], None]
) -> Samples:
    """At temperature 1 with no cut-off, so that the text has the variety of what the model was trained on.

    A prompt is fed a token a step, beside the other rows' samples, so that nothing needs padding.
    """
    generator, endings, done = torch.Generator().manual_seed(seed), _endings(model, tokenizer), itertools.count(1)
    batches = torch.arange(len(scripts)).tensor_split(max(round(len(scripts) / _BATCH), 1))
    waiting = [deque(next(script)) for script in scripts]
    own = [[False] for _ in scripts]

    def continued(rows: list[int]) -> Tensor:
        def choose(logits: Tensor) -> Tensor:
            step(next(done), (length - 1) * len(batches))
            running = logits.float().softmax(-1).cumsum(-1)
            if not running[:, -1].isfinite().all():
                raise NotFiniteError("the model's logits are not finite, so it cannot sample text")
            draws = torch.rand(len(logits), 1, generator=generator).to(logits.device) * running[:, -1:]
            tokens = torch.searchsorted(running, draws)[:, 0].tolist()
            for i, row in enumerate(rows):
                own[row].append(not waiting[row])
                if waiting[row]:
                    tokens[i] = waiting[row].popleft()
                elif tokens[i] in endings:
                    waiting[row].extend(next(scripts[row], ()))
            check_tokens(model, chosen := torch.tensor(tokens))
            return chosen.to(logits.device)

        check_tokens(model, first := torch.tensor([[waiting[row].popleft()] for row in rows]))
        return continue_tokens(model, first, length - 1, choose)

    return Samples(torch.cat([continued(rows.tolist()) for rows in batches]), torch.tensor(own))
