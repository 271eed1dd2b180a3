"""The main job: from a model to a checkpoint and a report on it."""

import contextlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ..checkpoints import destination, writing
from ..checkpoints.card import CARD, WITH_QKIT, with_card
from ..checkpoints.description import describe
from ..checkpoints.loading import default_dtype, load_model, open_model
from ..checkpoints.names import KEYS
from ..evaluation.perplexity import Evaluation, evaluate
from ..formats import WeightFormat, format_named
from ..generation.sampling import reply
from ..generation.static import context_length
from ..hf.folder import (
    checked_device,
    read_config,
    read_tokenizer,
    usable_path,
    weight_files,
)
from ..hf.stream import Stream, fits
from ..hf.swap import set_tied
from . import foreign_output
from .calibration import tokens as calibration
from .calibration.tokens import Calibration, Progress
from .output import summary, write_tensors
from .passes.order import run_passes
from .passes.state import Run
from .plan import Plan, plan_model
from .ranks import join_ranks
from .recipe import AUTO, Recipe, read_recipe
from .size import parse_size, room_within
from .source import Source, digest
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
    tokenizer: str | None = None
    code: str | None = None
    embedding_bits: int | None = None
    head_bits: int | None = None
    size: str | None = None
    mix: bool = True
    adapter: str | None = None

    @property
    def command(self) -> str:
        """The options that decide the result. Of a path, it has only the last name."""
        words = ["qkit", "quantize", "SOURCE", "-o", "OUTPUT"]
        for field in fields(self)[2:]:
            if (value := getattr(self, field.name)) != field.default and field.name != "overwrite":
                option = f"--{'no-' * (value is False)}{field.name.replace('_', '-')}"
                is_path = isinstance(value, Path) or (
                    field.name in ("tokenizer", "adapter") and Path(value).expanduser().exists()
                )
                for each in value if isinstance(value, tuple) else [Path(value).name if is_path else value]:
                    words += (
                        [option]
                        if isinstance(each, bool)
                        else [option, f"{each:g}" if type(each) is float else str(each)]
                    )
        return shlex.join(words)


@dataclass(frozen=True)
class Written:
    """A checkpoint that is complete on disk.

    Attributes:
        layers: Each packed layer's `error`, `note`, `weights` and `bytes`.
        tokens: Those it was calibrated on, and others to judge it on; None if there was no text.
    """

    folder: Path
    source: Source
    run: Run
    formats: dict[str, WeightFormat]
    layers: dict[str, dict[str, Any]]
    tokens: Calibration | None

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in weight_files(self.folder))


def recipe_of(job: Job, device: torch.device) -> Recipe:
    stored = {} if job.recipe is None else read_recipe(job.recipe)
    if job.format not in (None, stored.get("format", Recipe.format)):
        stored = {key: value for key, value in stored.items() if key not in ("bits", "code")}  # another format's
    keys = "format", "bits", "effort", "include", "exclude", "code", "embedding_bits", "head_bits"
    given = stored | {key: getattr(job, key) for key in keys if getattr(job, key) not in (None, ())}
    if job.size is not None and job.bits is not None:
        raise ValueError(f"give either --size or --bits, got {job.size} and {job.bits:g}")
    ends = {} if given.get("include") else {"embedding_bits": AUTO, "head_bits": AUTO}
    return Recipe.from_dict({"effort": calibration.usual_effort(device)} | ends | given)


def _settings(
    job: Job, recipe: Recipe, plan: Plan, budget: int, tokens: Calibration | None, device: torch.device
) -> dict[str, Any]:
    """All that decides the result, but the source. Defaults are filled in, so that naming one makes no other job."""
    layers = [(name, format.name, format.to_dict()) for name, format in plan.formats.items()]
    choices = [(name, list(choice.widths), choice.mean) for name, choice in plan.choices.items()]
    settings: dict[str, Any] = {"format": recipe.format, "bits": recipe.bits or format_named(recipe.format).usual_bits}
    if plan.calibrates:
        text = None if tokens is None else digest(tokens.used.tolist())
        settings |= {"effort": recipe.effort, "calibration-tokens": budget, "the calibration text": text}
        settings |= {} if tokens is None else {"mix": job.mix}
    settings |= {
        "the choice of layers": digest(layers, choices, plan.tied),
        "size": job.size and parse_size(job.size),
        "seed": job.seed,
        "device": device.type,
    }
    return settings | {name: version(name) for name in ("qkit-modules", "qkit-codebooks", "torch", "transformers")}


def _with_samples(
    text: Calibration | None, stream: Stream, store: Store, can_sample: bool, *arguments: Any
) -> Calibration:
    """A resumed job keeps its tokens, whatever memory is free now."""
    if "tokens" not in store:
        if text is None or can_sample:
            with stream.whole():
                model = stream.model
                text = calibration.mixed(text, model, *arguments) if text else calibration.from_model(model, *arguments)
        store.put("tokens", vars(text))
    return Calibration(**store.get("tokens")[0])


def _files(job: Job, source: Source, size: int, scores: Mapping[str, str]) -> dict[str, bytes]:
    facts = {"Source": source.origin, "Command": job.command, "Size of the weights": f"{size:,} bytes", **scores}
    return with_card(source.kept, facts, WITH_QKIT, source.hub_name)


def _check_room(job: Job, plan: Plan, stream: Stream) -> None:
    if plan.calibrates and job.calibration is None and not fits(stream.size, stream.device):
        raise ValueError(
            f"model {job.model!r} takes {stream.size / 1e9:.1f} GB, too much to sample its own calibration text on "
            f"{stream.device}: give a text file with --calibration"
        )


def write_checkpoint(job: Job, progress: Progress) -> Written | None:
    """Only rank 0 gets a result."""
    # Everything that can be refused is refused before the long work starts.
    device, folder = checked_device(job.device), usable_path("output", job.output, resolve=True)
    recipe = recipe_of(job, device)
    size = None if job.size is None else parse_size(job.size)
    calibration.check_budget(job.calibration_tokens, sampled=job.calibration is None)
    destination.check_destination(folder, job.overwrite)
    source = Source(job.model, job.tokenizer, job.trust_remote_code, job.adapter)
    destination.check_apart(folder, [*source.paths, job.calibration, job.recipe])

    # The model is built with no weights, and the stream brings them a block at a time.
    stored_dtype, context = source.config.dtype, context_length(source.config)
    opened, keys = source.opened(default_dtype(device))
    if size is not None:  # before the trial run, which reads every weight
        room_within(size, opened, plan_model(opened.model, recipe, sized=True, runs=False))
    stream = Stream(opened, device)
    model = stream.model
    model.config.dtype = stored_dtype or next(t.dtype for t in opened.stored.shapes.values() if t.is_floating_point())
    budget = job.calibration_tokens or calibration.budget(model, recipe.effort, sampled=job.calibration is None)
    tokens = None
    if job.calibration is not None:
        tokens = calibration.from_file(model, job.calibration, source.tokenizer, budget, context)
    plan = plan_model(model, recipe, sized=size is not None)
    headers = foreign_output.check_plan(model, plan) if recipe.container else 0
    room = 0 if size is None else room_within(size - headers, opened, plan)
    fits_twice = fits(2 * stream.size, device)
    _check_room(job, plan, stream)

    ranks = join_ranks(device)
    identities = ranks.gather(source.identity())
    if any(each != identities[0] for each in identities):
        raise ValueError(f"model {job.model!r} must have the same contents for every rank, but differs")
    with contextlib.ExitStack() as held:
        if ranks.rank == 0:
            settings = identities[0] | _settings(job, recipe, plan, budget, tokens, device)
            work = held.enter_context(work_for(folder, settings, restart=job.overwrite))
        else:
            work, progress = Work(folder), lambda *_: None  # neither is used
        store = OnFirstRank(work, ranks)
        if plan.calibrates and (tokens is None or job.mix):
            can_sample = all(ranks.gather(fits(stream.size, device)))
            tokens = _with_samples(
                tokens, stream, store, can_sample, source.tokenizer, budget, context, job.seed, progress
            )
        windows = tokens.used if tokens and plan.calibrates else None
        run = Run(
            model, plan, recipe, windows, job.seed, store, progress, stream, ranks, all(ranks.gather(fits_twice)), room
        )
        run_passes(run)
        stream.release()
        if ranks.rank != 0:
            return None

        formats, layers = summary(run)
        if model.get_output_embeddings() in plan.blocks or model.get_input_embeddings() in plan.tables.values():
            set_tied(model, False)

        def write(draft: Path) -> None:
            if recipe.container:
                settings = foreign_output.write_folder(draft, recipe.container, opened, run, keys)
            else:
                write_tensors(draft, opened, run)
                settings = describe(formats, plan.tied is not None)
            files = _files(job, source, sum(path.stat().st_size for path in weight_files(draft)), {})
            writing.write_settings(draft, model, files, settings)
            source.check_unchanged()

        destination.save(folder, work.folder, write, {"layers": layers, "dense": plan.dense, KEYS: keys}, job.overwrite)
    return Written(folder, source, run, formats, layers, tokens)


def try_checkpoint(job: Job, written: Written) -> tuple[dict[str, Evaluation], str]:
    """Reloads the checkpoint; returns how it compares with the original on held-out text, and its answer to PROMPT.

    The scores are by the kind of text, and go into the model card too. With no held-out text, that question and answer
    stand in for it.
    """
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    device, folder, trust = checked_device(job.device), written.folder, job.trust_remote_code
    if whole := fits(2 * written.size, device):
        model = load_model(folder, device, None, trust)
    else:
        model = Stream(open_model(folder, read_config(folder, trust), default_dtype(device), trust), device).model
    tokenizer = read_tokenizer(folder, trust)
    try:
        # Streamed, each token reads every file.
        answer = sample = reply(model, tokenizer, PROMPT, 64 if whole else 8, streamed=not whole)
    except ValueError as error:  # the checkpoint is finished and sound, so this is no failure of the job
        answer, sample = "", f"(no sample: {error})"
    if (tokens := written.tokens) is None:
        windows = torch.tensor([tokenizer(f"{PROMPT}\n{answer}")["input_ids"][: context_length(model.config)]])
        texts: dict[str, Any] = {"the sample": (windows, None)}
    else:
        texts = {"the text" if job.calibration else "sampled text": (tokens.held_out, None)}
        texts |= {"its chat answers": (tokens.chat, tokens.answers)} if tokens.answers.any() else {}
    scores = {
        kind: evaluate(model, written.run.model, list(windows), lambda *_: None, scored)
        for kind, (windows, scored) in texts.items()
    }
    lines = {
        f"KL divergence from the source on {kind}": f"{each.divergence}, on {each.tokens:,} tokens"
        for kind, each in scores.items()
    }
    destination.amend(folder, CARD, _files(job, written.source, written.size, lines)[CARD])
    return scores, sample
