"""The main job: from a model to a checkpoint and a report on it."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats import WeightFormat, format_named
from . import calibration, checkpoint
from .calibration import Calibration, Progress
from .evaluation import Evaluation, evaluate
from .loading import Opened, default_dtype, load_model, open_model
from .pipeline import quantize_blocks
from .recipe import Recipe, read_recipe
from .sampling import check_tokens, context_length, reply
from .source import checked_device, is_quantized, model_folder, read_config, read_tokenizer, weight_files
from .stream import Stream, fits
from .structure import Plan, plan_model
from .swap import state_of, untie
from .tensor_files import write_weights
from .text import read_tokens
from .work import Work, work_for

PROMPT = "Explain in two sentences why the sky is blue."


@dataclass(frozen=True)
class Job:
    """The arguments of `qkit quantize`. What is None comes from the recipe file, or is the default."""

    model: str
    output: Path
    format: str | None = None
    bits: float | None = None
    effort: str | None = None
    calibration: Path | None = None
    calibration_tokens: int | None = None
    device: str = "cpu"
    seed: int = 0
    overwrite: bool = False
    trust_remote_code: bool = False
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    recipe: Path | None = None


@dataclass(frozen=True)
class Written:
    """A checkpoint that is complete on disk.

    Attributes:
        layers: Each packed layer's `error`, `note`, `weights` and `bytes`.
        unused: The source's tensors that the language model lacks.
        held_out: Windows of tokens to judge it on; None if there was no text.
    """

    source: Path
    folder: Path
    recipe: Recipe
    formats: dict[str, WeightFormat]
    dense: dict[str, str]
    layers: dict[str, dict[str, Any]]
    unused: list[str]
    parameters: int
    calibration_tokens: int
    held_out: Tensor | None

    @property
    def sizes(self) -> tuple[int, int]:
        """Bytes of weights, before and after."""
        before, after = (sum(path.stat().st_size for path in weight_files(each)) for each in (self.source, self.folder))
        return before, after


def _recipe(job: Job, device: torch.device) -> Recipe:
    stored = {} if job.recipe is None else read_recipe(job.recipe)
    if job.format not in (None, stored.get("format", Recipe.format)):
        stored.pop("bits", None)  # they were another format's
    given = {key: getattr(job, key) for key in ("format", "bits", "effort", "include", "exclude")}
    given = {key: value for key, value in given.items() if value not in (None, ())}
    return Recipe.from_dict({"effort": calibration.usual_effort(device)} | stored | given)


def _settings(job: Job, recipe: Recipe, source: Path, text: Tensor | None, device: torch.device) -> dict[str, Any]:
    """All that decides the result."""
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in weight_files(source)]

    def digest(data: bytes) -> str:
        return hashlib.sha256(data).hexdigest()[:12]

    return asdict(recipe) | {
        "the model": digest((source / "config.json").read_bytes() + repr(files).encode()),
        "the calibration text": None if text is None else digest(text.numpy().tobytes()),
        "calibration-tokens": job.calibration_tokens,
        "seed": job.seed,
        "device": device.type,
        **{name: version(name) for name in ("qkit-modules", "qkit-codebooks", "torch", "transformers")},
    }


def _sampled(stream: Stream, work: Work, *arguments: Any) -> Calibration:
    if "tokens" not in work:
        stream.hold = True
        work.put("tokens", vars(calibration.from_model(stream.model, *arguments)))
        stream.hold = False
        stream.release()
    return Calibration(**{name: tensor.clone() for name, tensor in work.get("tokens")[0].items()})


def _quantize(stream: Stream, plan: Plan, windows: Tensor | None, seed: int, work: Work, progress: Progress) -> None:
    finished = {place for place in range(len(plan.blocks)) if f"block-{place}" in work}
    progress("Quantizing blocks", len(finished), len(plan.blocks))
    blocks = quantize_blocks(stream.model, plan, windows, seed, finished, stream.load)
    for done, (place, packed) in enumerate(blocks, len(finished) + 1):
        record = {
            name: {
                "format": weight.format.name,
                "settings": weight.format.to_dict(),
                "error": weight.error,
                "note": weight.note,
                "weights": stream.tensors.get(name, stream.tensors.get(f"{name}.weight", torch.empty(0))).numel(),
                "bytes": sum(t.nbytes for t in (weight.tensors | weight.format.constants()).values()),
            }
            for name, weight in packed.items()
        }
        work.put(f"block-{place}", state_of(stream.model, packed), record)
        progress("Quantizing blocks", done, len(plan.blocks))
    stream.release()


def _write_weights(folder: Path, opened: Opened, work: Work, blocks: list[str]) -> None:
    """The packed tensors from the work folder, and the others as the source stored them."""
    packed = {name: tensor.to("meta") for block in blocks for name, tensor in work.get(block)[0].items()}
    names: dict[str, str] = {}  # a tied tensor is stored once, under the first name that still has it
    for name, source in opened.sources.items():
        if name not in packed:
            names.setdefault(source, name)

    def batches() -> Iterator[Mapping[str, Tensor]]:
        yield from (work.get(block)[0] for block in blocks)
        yield from ({names[key]: t for key, t in batch.items()} for batch in opened.stored.batches(names))

    write_weights(folder, packed | {name: opened.stored.shapes[source] for source, name in names.items()}, batches())


def write_checkpoint(job: Job, progress: Progress) -> Written:
    """Everything that can be refused is refused before the long work starts."""
    device, folder = checked_device(job.device), job.output.expanduser().resolve()
    recipe = _recipe(job, device)
    budget = calibration.budget(job.calibration_tokens, recipe.effort, sampled=job.calibration is None)
    checkpoint.check_destination(folder, job.overwrite)

    source = model_folder(job.model, job.trust_remote_code)
    config = read_config(source, job.trust_remote_code)
    if is_quantized(config):
        raise ValueError(f"model {job.model!r} is already quantized: start from the original")
    tokenizer, context, own_dtype = read_tokenizer(source, job.trust_remote_code), context_length(config), config.dtype
    text = None if job.calibration is None else read_tokens(job.calibration, tokenizer, calibration.LEAST_TOKENS)
    opened = open_model(source, config, default_dtype(device), job.trust_remote_code)
    stream = Stream(opened, device)
    model = stream.model
    model.config.dtype = own_dtype or next(t.dtype for t in opened.stored.shapes.values() if t.is_floating_point())
    check_tokens(model, text)
    plan = plan_model(model, recipe)
    if plan.calibrates and text is None and not fits(stream.size, device):
        raise ValueError(
            f"model {job.model!r} takes {stream.size / 1e9:.1f} GB, too much to sample its own calibration text on "
            f"{device}: give a text file with --calibration"
        )

    with work_for(folder, _settings(job, recipe, source, text, device), restart=job.overwrite) as work:
        tokens = None if text is None else calibration.from_text(text, tokenizer, budget, context)
        if tokens is None and plan.calibrates:
            tokens = _sampled(stream, work, tokenizer, budget, context, job.seed, progress)
        _quantize(stream, plan, None if tokens is None else tokens.used, job.seed, work, progress)

        blocks = [f"block-{place}" for place in range(len(plan.blocks))]
        layers = {name: entry for block in blocks for name, entry in work.get(block)[1].items()}
        formats = {name: format_named(e.pop("format")).from_dict(e.pop("settings")) for name, e in layers.items()}
        if model.get_output_embeddings() in plan.blocks:
            untie(model.config)

        def write(draft: Path) -> None:
            checkpoint.write_settings(draft, model, tokenizer, checkpoint.describe(formats))
            _write_weights(draft, opened, work, blocks)

        checkpoint.save(folder, write, {"layers": layers, "dense": plan.dense}, job.overwrite, beside=work.folder)
    used = tokens.used.numel() if tokens is not None and plan.calibrates else 0
    parameters, held_out = sum(p.numel() for p in model.parameters()), None if tokens is None else tokens.held_out
    return Written(
        source, folder, recipe, formats, plan.dense, layers, opened.stored.unused, parameters, used, held_out
    )


def try_checkpoint(job: Job, written: Written) -> tuple[Evaluation, str]:
    """Reloads the checkpoint; returns how it compares with the original on held-out text, and its answer to PROMPT.

    With no held-out text, that question and answer stand in for it.
    """
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    device, trust = checked_device(job.device), job.trust_remote_code

    def streamed(folder: Path) -> Any:
        return Stream(open_model(folder, read_config(folder, trust), default_dtype(device), trust), device).model

    whole = fits(2 * written.sizes[1], device)
    model = load_model(str(written.folder), device, None, trust) if whole else streamed(written.folder)
    tokenizer = read_tokenizer(written.folder, trust)
    try:
        answer = sample = reply(model, tokenizer, PROMPT, 64 if whole else 8)  # streamed, each token reads every file
    except ValueError as error:  # the checkpoint is finished and sound, so this is no failure of the job
        answer, sample = "", f"(no sample: {error})"
    windows = written.held_out
    if windows is None:
        windows = torch.tensor([tokenizer(f"{PROMPT}\n{answer}")["input_ids"][: context_length(model.config)]])
    return evaluate(model, streamed(written.source), list(windows), lambda *_: None), sample
