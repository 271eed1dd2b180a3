"""Quantizes a model that is already loaded."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..generation.sampling import check_tokens
from ..generation.static import context_length
from ..hf.folder import is_quantized, read_tokenizer, settings_folder
from ..hf.swap import own_config, swap_in
from .calibration import tokens as tokens_from
from .passes.order import run_passes
from .passes.state import Run
from .plan import plan_model
from .recipe import Recipe
from .work import InMemory


def _windows(model: Any, given: Any, tokenizer: Any, asked: int | None, effort: str, seed: int, mix: bool) -> Tensor:
    if isinstance(given, Tensor):
        if given.dim() != 2 or not given.numel() or given.dtype not in (torch.int32, torch.int64) or given.min() < 0:
            raise ValueError(f"calibration must be token ids [windows, length], got {given.dtype} {list(given.shape)}")
        check_tokens(model, given)
        return given
    if tokenizer is None:
        if not model.name_or_path:
            raise ValueError("tokenizer must be given for a model that has no folder, unless calibration is token ids")
        tokenizer = read_tokenizer(settings_folder(model.name_or_path, False), trust_remote_code=False)
    tokens_from.check_budget(asked, sampled=given is None)
    budget, context = asked or tokens_from.budget(model, effort, sampled=given is None), context_length(model.config)
    if given is None:
        return tokens_from.from_model(model, tokenizer, budget, context, seed, lambda *_: None).used
    text = tokens_from.from_file(model, Path(given), tokenizer, budget, context)
    return (tokens_from.mixed(text, model, tokenizer, budget, context, seed, lambda *_: None) if mix else text).used


def quantize_in_place(
    model: Any,
    recipe_for: Callable[[str], Recipe],
    calibration: str | os.PathLike[str] | Tensor | None = None,
    tokenizer: Any = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    mix: bool = True,
) -> None:
    """See `quantize_model`. `recipe_for` takes the effort that is usual on the model's device."""
    if is_quantized(model.config):
        raise ValueError("model is already quantized: start from the original")
    for name, tensor in model.named_parameters():
        if tensor.is_meta or not tensor.isfinite().all():
            raise ValueError(f"weights must be in memory and finite, but {name} is not: `qkit quantize` streams them")
    recipe, training = recipe_for(tokens_from.usual_effort(model.device)), model.training
    try:
        plan = plan_model(model.eval(), recipe)
        arguments = model, calibration, tokenizer, calibration_tokens, recipe.effort, seed, mix
        with torch.inference_mode(False):
            run_passes(
                run := Run(model, plan, recipe, _windows(*arguments) if plan.calibrates else None, seed, InMemory())
            )
        packed = {name: weight for block in run.blocks() for name, weight in block.items()}
        own_config(model)
        swap_in(model, packed, plan.tied is not None)
        for name, tensor in run.norms().items():
            model.get_parameter(name).detach().copy_(tensor)
    finally:
        model.train(training)
