"""The main job: from a model to a checkpoint and a report on it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats import format_named
from . import calibration, checkpoint
from .calibration import Progress
from .evaluation import Evaluation, evaluate
from .loading import default_dtype, load_dense, load_model
from .pipeline import LayerResult, quantize_layers
from .sampling import check_tokens, context_length, reply
from .source import checked_device, model_folder, read_config, read_tensors, read_tokenizer, weight_files
from .structure import Plan, plan_model
from .text import read_tokens

PROMPT = "Explain in two sentences why the sky is blue."
# Calibration tokens by effort: from a file, and sampled, which costs a second pass through the model.
_BUDGETS = {"fast": (32768, 16384), "best": (131072, 65536)}


@dataclass(frozen=True)
class Job:
    """The arguments of `qkit quantize`. An effort of None is "fast" on the CPU and "best" elsewhere."""

    model: str
    output: Path
    format: str = "trellis"
    bits: float = 4
    effort: str | None = None
    calibration: Path | None = None
    calibration_tokens: int | None = None
    device: str = "cpu"
    seed: int = 0
    overwrite: bool = False
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Written:
    """A checkpoint that is complete on disk. `unused` are the source's tensors that the language model lacks."""

    source: Path
    folder: Path
    effort: str
    plan: Plan
    layers: dict[str, LayerResult]
    unused: list[str]
    parameters: int
    calibration_tokens: int
    held_out: Tensor

    @property
    def sizes(self) -> tuple[int, int]:
        """Bytes of weights, before and after."""
        before, after = (sum(path.stat().st_size for path in weight_files(each)) for each in (self.source, self.folder))
        return before, after


def _open_source(job: Job, source: Path, config: Any) -> tuple[Any, list[str]]:
    model, unused = load_dense(source, config, None, job.trust_remote_code)
    for name, tensor in model.named_parameters():
        if not tensor.isfinite().all():
            raise ValueError(f"weights must be finite, but {name} of {job.model} holds NaN or infinity")
    return model.eval(), unused


def write_checkpoint(job: Job, progress: Progress) -> Written:
    """Everything that can be refused is refused before the long work starts."""
    device, form, folder = checked_device(job.device), format_named(job.format), job.output.expanduser().resolve()
    effort = job.effort or ("fast" if device.type == "cpu" else "best")
    form.plan((1, 1), job.bits, effort)
    if job.calibration_tokens is not None and job.calibration_tokens < calibration.LEAST_TOKENS:
        raise ValueError(
            f"calibration-tokens must be at least {calibration.LEAST_TOKENS}, got {job.calibration_tokens}"
        )
    budget = job.calibration_tokens or _BUDGETS[effort][job.calibration is None]
    checkpoint.check_destination(folder, job.overwrite)

    source = model_folder(job.model, job.trust_remote_code)
    config = read_config(source, job.trust_remote_code)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"model {job.model!r} is already quantized: start from the original")
    tokenizer, context = read_tokenizer(source, job.trust_remote_code), context_length(config)
    text = None if job.calibration is None else read_tokens(job.calibration, tokenizer, calibration.LEAST_TOKENS)
    model, unused = _open_source(job, source, config)
    check_tokens(model, text)
    dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
    parameters = sum(p.numel() for p in model.parameters())
    model.to(device, default_dtype(device))
    plan = plan_model(model, lambda shape: form.plan(shape, job.bits, effort))
    if not plan.formats:
        reasons = "; ".join(dict.fromkeys(plan.dense.values()))
        raise ValueError(f"model {job.model!r} has no layer that can be quantized ({reasons})")

    if text is None:
        tokens = calibration.from_model(model, tokenizer, budget, context, job.seed, progress)
    else:
        tokens = calibration.from_text(text, tokenizer, budget, context)
    layers = quantize_layers(model, plan.formats, tokens.used, job.seed, progress)

    record = {"layers": {name: asdict(result) for name, result in layers.items()}, "dense": plan.dense}
    tensors = checkpoint.tensors_to_store(model, read_tensors(source), dtypes)
    checkpoint.save(folder, model, tokenizer, tensors, record, job.overwrite)
    return Written(source, folder, effort, plan, layers, unused, parameters, tokens.used.numel(), tokens.held_out)


def try_checkpoint(job: Job, written: Written) -> tuple[Evaluation, str]:
    """Reloads the checkpoint; returns how it compares with the original on held-out text, and its answer to PROMPT."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    model, original = (
        load_model(str(folder), job.device, None, job.trust_remote_code) for folder in (written.folder, written.source)
    )
    tokenizer = read_tokenizer(written.folder, job.trust_remote_code)
    result = evaluate(model, original, list(written.held_out), lambda *_: None)
    try:
        return result, reply(model, tokenizer, PROMPT, 64)
    except ValueError as error:  # the checkpoint is finished and sound, so this is no failure of the job
        return result, f"(no sample: {error})"
