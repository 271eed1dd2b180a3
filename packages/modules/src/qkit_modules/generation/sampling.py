"""Text from a model: for calibration, and for people."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import GenerationConfig

from ..hf.text import has_chat_template, well_formed
from .decoder import Decoder
from .static import context_length
from .streaming import Detokenizer, Streamer

COLDEST = 1e-5  # below this temperature logits overflow, and sampling is greedy anyway
_ENDINGS = "bos_token_id", "eos_token_id", "pad_token_id", "stop_strings"


@contextlib.contextmanager
def with_settings(model: Any, settings: Any) -> Iterator[None]:
    """An argument of `generate` cannot do this: what it leaves unset is taken from the model."""
    before, model.generation_config = model.generation_config, settings
    try:
        yield
    finally:
        model.generation_config = before


def continue_tokens(model: Any, prompts: Tensor, count: int, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """The prompts and exactly `count` more tokens, chosen from the raw logits, whatever the model's settings."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, choose(logits)[:, None], 0.0)

    prompts = prompts.to(model.device)
    with with_settings(model, GenerationConfig(max_new_tokens=count, do_sample=False)):
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[force]).cpu()


def check_tokens(model: Any, tokens: Tensor | None) -> None:
    known = model.get_input_embeddings().weight.shape[0]
    if tokens is not None and (highest := int(tokens.max())) >= known:
        raise ValueError(f"the tokenizer must fit the model's {known} embeddings, but gave token {highest}")


def _prompt_tokens(tokenizer: Any, prompt: str, chat: bool) -> Any:
    if not (chat and has_chat_template(tokenizer)):
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    messages = [{"role": "user", "content": prompt}]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    except TemplateError as error:
        raise ValueError(f"the model's chat template refuses a lone user message ({error}): try --raw") from error


def reply(
    model: Any,
    tokenizer: Any,
    prompt: str,
    max_new_tokens: int,
    temperature: float = 0,
    chat: bool = True,
    streamed: bool = False,
    inputs: Mapping[str, Any] | None = None,
    show: Callable[[str], None] | None = None,
    cache_bits: int = 16,
) -> str:
    """The model's answer, through its chat template if it has one. Temperature 0 takes the likeliest tokens,
    whatever penalties, beams or banned words the model's settings have.

    A `streamed` model loads its blocks in hooks, so `Decoder` would only decline it, with a warning. `inputs` are
    what a processor has made of the prompt. `show` gets the text as it comes.
    """
    media = {name: value.to(model.device) for name, value in (inputs or {}).items() if name != "attention_mask"}
    media = {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in media.items()}
    tokens = media.pop("input_ids") if inputs else _prompt_tokens(tokenizer, well_formed("prompt", prompt), chat)
    tokens = tokens.to(model.device)
    length, limit = tokens.shape[1], context_length(model.config)
    if not 0 < length < limit:
        raise ValueError(f"prompt must have between 1 and {limit - 1} tokens, got {length}")
    check_tokens(model, None if media else tokens)
    settings, options = model.generation_config, {"do_sample": True, "temperature": temperature}
    if temperature < COLDEST:
        settings, options = GenerationConfig(**{key: getattr(settings, key) for key in _ENDINGS}), {"do_sample": False}
    streamer = Streamer(tokenizer, show) if show and (settings.num_beams or 1) == 1 else None  # beams change their past
    with with_settings(model, settings):
        output = (model if streamed else Decoder(model, cache_bits=cache_bits)).generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=min(max_new_tokens, limit - length),
            num_return_sequences=1,
            return_dict_in_generate=False,
            tokenizer=tokenizer,
            streamer=streamer,
            **options,
            **media,
        )
    text = Detokenizer(tokenizer)(output[0, length:].tolist(), last=True)
    if show and not streamer:
        show(text)
    return text
