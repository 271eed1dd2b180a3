"""Text from a model: for calibration, and for people."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig


def continue_tokens(model: Any, prompts: Tensor, count: int, choose: Callable[[Tensor], Tensor]) -> Tensor:
    """The prompts and exactly `count` more tokens, chosen from the raw logits, whatever the model's settings."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, choose(logits)[:, None], 0.0)

    prompts, own = prompts.to(model.device), model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=count, do_sample=False)
    try:
        return model.generate(prompts, attention_mask=torch.ones_like(prompts), logits_processor=[force]).cpu()
    finally:
        model.generation_config = own


def reply(
    model: Any, tokenizer: Any, prompt: str, max_new_tokens: int, temperature: float = 0, chat: bool = True
) -> str:
    """The model's answer, through its chat template if it has one. Temperature 0 takes the likeliest tokens."""
    if chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens = inputs["input_ids"].to(model.device)
    length, limit = tokens.shape[1], context_length(model.config)
    if not 0 < length < limit:
        raise ValueError(f"prompt must have between 1 and {limit - 1} tokens, got {length}")
    settings = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    output = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=min(max_new_tokens, limit - length), **settings
    )
    return str(tokenizer.decode(output[0, length:], skip_special_tokens=True))


def context_length(config: Any) -> int:
    stated = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    return stated if isinstance(stated, int) and stated > 1 else 1 << 20
