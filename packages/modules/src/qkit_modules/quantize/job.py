"""The main job: from a model to a checkpoint and a report on it."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import writing
from ..checkpoints.description import describe
from ..checkpoints.loading import default_dtype, load_model, open_model
from ..evaluation.perplexity import Evaluation, evaluate
from ..formats import WeightFormat
from ..generation.sampling import check_tokens, context_length, reply
from ..hf.folder import checked_device, is_quantized, model_folder, read_config, read_tokenizer, weight_files
from ..hf.opened import Opened
from ..hf.stream import Stream, fits
from ..hf.swap import state_of, untie
from ..hf.tensor_files import write_weights
from ..hf.text import read_tokens
from .calibration import tokens as calibration
from .calibration.tokens import Calibration, Progress
from .passes.order import run_passes
from .passes.state import Run
from .plan import Plan, plan_model
from .ranks import join_ranks
from .recipe import Recipe, read_recipe
from .work import OnFirstRank, Store, Work, work_for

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
        remarks: What the optional passes did, by a label for each.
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
    remarks: dict[str, str]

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


def _sampled(stream: Stream, store: Store, *arguments: Any) -> Calibration:
    if "tokens" not in store:
        with stream.whole():
            store.put("tokens", vars(calibration.from_model(stream.model, *arguments)))
    return Calibration(**{name: tensor.clone() for name, tensor in store.get("tokens")[0].items()})


def _write_weights(folder: Path, opened: Opened, run: Run) -> None:
    """The packed and the tuned tensors from the work folder, and the others as the source stored them."""

    def new() -> Iterator[Mapping[str, Tensor]]:
        yield from (state_of(run.model, block) for block in run.blocks())
        yield {name: t.to(opened.stored.shapes[opened.sources[name]].dtype) for name, t in run.norms().items()}

    shapes = {name: tensor.to("meta") for batch in new() for name, tensor in batch.items()}
    names: dict[str, str] = {}  # a tied tensor is stored once, under the first name that still has it
    for name, source in opened.sources.items():
        if name not in shapes:
            names.setdefault(source, name)
    old = ({names[key]: t for key, t in batch.items()} for batch in opened.stored.batches(names))
    shapes |= {name: opened.stored.shapes[source] for source, name in names.items()}
    write_weights(folder, shapes, itertools.chain(new(), old))


def _summary(run: Run) -> tuple[dict[str, WeightFormat], dict[str, dict[str, Any]]]:
    formats, layers = {}, {}
    for block in run.blocks():
        for name, weight in block.items():
            size = sum(tensor.nbytes for tensor in (weight.tensors | weight.format.constants()).values())
            formats[name] = weight.format
            layers[name] = {
                "error": weight.error,
                "note": weight.note,
                "weights": run.plan.sizes[name],
                "bytes": size,
            }
    return formats, layers


def _check_room(job: Job, plan: Plan, stream: Stream, whole: bool) -> None:
    too_much = f"model {job.model!r} takes {stream.size / 1e9:.1f} GB, too much to"
    if plan.calibrates and job.calibration is None and not fits(stream.size, stream.device):
        raise ValueError(
            f"{too_much} sample its own calibration text on {stream.device}: give a text file with --calibration"
        )
    if plan.budgets and not whole:
        raise ValueError(
            f"{too_much} measure on {stream.device} where fractional bits are best spent: give whole --bits, or a "
            "--recipe with each layer's"
        )


def write_checkpoint(job: Job, progress: Progress) -> Written | None:
    """Everything that can be refused is refused before the long work starts. Only rank 0 gets a result."""
    device, folder = checked_device(job.device), job.output.expanduser().resolve()
    recipe = _recipe(job, device)
    calibration.check_budget(job.calibration_tokens)
    writing.check_destination(folder, job.overwrite)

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
    budget = job.calibration_tokens or calibration.budget(model, recipe.effort, sampled=text is None)
    whole = fits(2 * stream.size, device)  # with the packed layers, their statistics, and a backward pass
    _check_room(job, plan, stream, whole)

    ranks = join_ranks(device)
    with contextlib.ExitStack() as held:
        if ranks.rank == 0:
            settings = _settings(job, recipe, source, text, device)
            work = held.enter_context(work_for(folder, settings, restart=job.overwrite))
        else:
            work, progress = Work(folder), lambda *_: None  # neither is used
        store = OnFirstRank(work, ranks)
        tokens = None if text is None else calibration.from_text(text, tokenizer, budget, context)
        if tokens is None and plan.calibrates:
            tokens = _sampled(stream, store, tokenizer, budget, context, job.seed, progress)
        windows = None if tokens is None else tokens.used
        run = Run(model, plan, recipe, windows, job.seed, store, progress, stream, ranks, all(ranks.gather(whole)))
        run_passes(run)
        stream.release()
        if ranks.rank != 0:
            return None
        formats, layers = _summary(run)
        if model.get_output_embeddings() in plan.blocks:
            untie(model.config)

        def write(draft: Path) -> None:
            writing.write_settings(draft, model, tokenizer, describe(formats))
            _write_weights(draft, opened, run)

        writing.save(folder, write, {"layers": layers, "dense": plan.dense}, job.overwrite, beside=work.folder)
    used = tokens.used.numel() if tokens is not None and plan.calibrates else 0
    parameters, held_out = sum(p.numel() for p in model.parameters()), None if tokens is None else tokens.held_out
    return Written(
        source,
        folder,
        recipe,
        formats,
        plan.dense,
        layers,
        opened.stored.unused,
        parameters,
        used,
        held_out,
        run.remarks,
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
        # Streamed, each token reads every file.
        answer = sample = reply(model, tokenizer, PROMPT, 64 if whole else 8, streamed=not whole)
    except ValueError as error:  # the checkpoint is finished and sound, so this is no failure of the job
        answer, sample = "", f"(no sample: {error})"
    windows = written.held_out
    if windows is None:
        windows = torch.tensor([tokenizer(f"{PROMPT}\n{answer}")["input_ids"][: context_length(model.config)]])
    return evaluate(model, streamed(written.source), list(windows), lambda *_: None), sample
