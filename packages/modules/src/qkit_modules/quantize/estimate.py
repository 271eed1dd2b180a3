"""What a job would write and need, from the model's config and the headers of its files alone."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..checkpoints.loading import default_dtype, dense_config, open_model
from ..generation import samples
from ..generation.static import context_length
from ..hf.classes import built
from ..hf.experts import is_experts
from ..hf.folder import checked_device, is_quantized, read_config, settings_folder
from ..hf.headers import Headers
from ..hf.stream import fits
from .calibration import tokens as calibration
from .job import Job, recipe_of
from .plan import Plan, plan_model
from .recipe import Recipe
from .size import parse_size, planned_size, room_within, size_range
from .source import check_source

_USUAL_CONTEXT = 8192
_LIBRARIES = 0.9e9  # bytes that Python, torch and transformers take
# Products with the weights for each token of calibration. A job does nothing but products for about half of that time.
_PASSES, _SAMPLING_PASSES, _EFFICIENCY = {"fast": 2.5, "best": 9}, 2, 0.5


@dataclass(frozen=True)
class Estimate:
    """Sizes are in bytes.

    Attributes:
        size: Of the weight files; with a size to fill, the most that they will take.
        cache: Of the keys and values for `context` tokens, in 16 bits; None if the model must run to tell.
        memory: The job's peak on its device.
        disk: The job's peak, without the source.
    """

    recipe: Recipe
    plan: Plan
    source: int
    size: int
    context: int
    cache: int | None
    memory: int
    disk: int
    seconds: float


def _cache_bytes(model: Any, context: int) -> int | None:
    """From the cache that the model builds on the meta device."""
    try:
        model.to("meta", torch.bfloat16).set_experts_implementation("batched_mm")
        with torch.no_grad():
            output = model(torch.zeros(1, context, dtype=torch.long, device="meta"), use_cache=True)
        cache = getattr(output, "past_key_values", None) or output.cache_params
        return sum(
            t.nbytes for layer in cache.layers for t in tree_leaves(vars(layer)) if isinstance(t, Tensor) and t.dim()
        )
    except (RuntimeError, ValueError, AttributeError):  # such as code that looks at its tensors' values
        return None


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    torch.ones(1, device=device).item()
    return time.perf_counter() - start


def _rounding_seconds(recipe: Recipe, plan: Plan, device: torch.device) -> float:
    """Times two small matrices in the largest layer's format. Their difference leaves out what every call costs."""
    name = max(plan.formats.keys() - plan.uncalibrated or plan.formats, key=lambda name: (plan.sizes[name], name))
    side, times = 256 if device.type == "cpu" else 2048, []
    for rows in side, side, 5 * side:  # the first call may compile
        shape = rows, side
        format = recipe.format_for(name, shape) or recipe.end_format(name, False, shape, 4)
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
        times.append(_seconds(functools.partial(format.quantize, weight, None), device))
    return max(times[2] - times[1], times[2] / 4) * sum(plan.sizes.values()) / (4 * side * side)


def _active_weights(model: Any) -> float:
    """Those that one token is multiplied by."""
    config, count = model.config.get_text_config(), float(sum(p.numel() for p in model.parameters()))
    for module in filter(is_experts, model.modules()):
        share = getattr(config, "num_experts_per_tok", 2) / len(module.down_proj)
        count -= (1 - min(share, 1)) * sum(p.numel() for p in module.parameters())
    return count


def estimate(job: Job, context: int | None) -> Estimate:
    device, folder = checked_device(job.device), settings_folder(job.model, job.trust_remote_code, "model")
    recipe, config = recipe_of(job, device), read_config(folder, job.trust_remote_code)
    calibration.check_budget(job.calibration_tokens, sampled=job.calibration is None)
    check_source(job.model, folder, config, job.trust_remote_code, job.adapter is not None)
    context = min(_USUAL_CONTEXT, context_length(config)) if context is None else context
    if not 0 < context <= context_length(config):
        raise ValueError(f"context must be from 1 to the model's {context_length(config)} tokens, got {context}")
    headers = Headers(job.model, folder)
    source = sum(tensor.nbytes for tensor in headers.shapes.values())
    if is_quantized(config):  # decoded, it has the tensors that its config describes
        with torch.device("meta"):
            dense = built(config := dense_config(config), config.dtype or torch.bfloat16, job.trust_remote_code)
        headers.shapes = {name: p.data for name, p in dense.named_parameters()} | dict(dense.named_buffers())
    opened = open_model(folder, config, default_dtype(device), job.trust_remote_code, headers)
    model, plan = opened.model, plan_model(opened.model, recipe, job.size is not None, runs=False)
    if job.size is None:
        size = planned_size(opened, plan)
    else:
        room_within(size := parse_size(job.size), opened, plan)
        size = min(size, size_range(opened, plan)[2])

    tokens = job.calibration_tokens or calibration.budget(model, recipe.effort, sampled=job.calibration is None)
    tokens, whole = tokens * plan.calibrates, sum(p.nbytes for p in model.parameters())
    sampled = tokens if job.calibration is None else tokens // 2 * (job.mix and fits(whole, device))
    decoder = [block for block in plan.blocks if block is not model.get_output_embeddings()]
    blocks, dtype = [sum(p.nbytes for p in block.parameters()) for block in decoder], model.dtype
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    # Beside what is outside the blocks: a block with its Hessians and the copies that rounding makes, each token's
    # hidden states, and the logits of a batch with their gradients.
    streamed = (
        whole
        - sum(blocks)
        + 6 * max(blocks)
        + 6 * tokens * hidden * dtype.itemsize
        + 16_384 * vocabulary * plan.calibrates
    )
    holds = 2 * whole * (recipe.effort == "best" and plan.calibrates and fits(2 * whole, device))
    square = torch.ones(2 * [1024 if device.type == "cpu" else 8192], dtype=dtype, device=device)
    rate = _EFFICIENCY * len(square) ** 3 / min(_seconds(lambda: square @ square, device) for _ in range(3))
    products = _active_weights(model) * (_PASSES[recipe.effort] * tokens + _SAMPLING_PASSES * sampled)
    seconds = _rounding_seconds(recipe, plan, device) + products / rate
    sampling = (
        whole + 2 * 72 * (_cache_bytes(model, min(samples.LENGTH, context_length(config))) or 0) if sampled else 0
    )
    memory = math.ceil(_LIBRARIES + max(streamed + holds, sampling))
    return Estimate(recipe, plan, source, size, context, _cache_bytes(model, context), memory, 2 * size, seconds)
