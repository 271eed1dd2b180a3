"""The commands and their options. Each imports transformers only when it runs, so that `--help` does not wait."""

import contextlib
import ctypes
import json
import math
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from .._memory import lack_of_memory
from ..decoding.balance import CACHE_BITS
from ..formats import FORMATS
from .progress import progress_display
from .terminal import Escaping, escaping, note, one_line, printable, show

app = typer.Typer(
    help="Compress language models to 2-4 bits and run them.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(help="A model folder, or a name on the Hugging Face Hub.", show_default=False)]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu, cuda or cuda:1.", show_default="the GPU, if there is one")
]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Allow the model's folder to bring Python code.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.", show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what qkit wrote at the output.")]
Tokenizer = Annotated[
    str | None, typer.Option(help="A folder or a name on the Hub to take the tokenizer from.", show_default="the model")
]
Adapter = Annotated[
    str | None, typer.Option(help="A PEFT adapter to run the model with: a folder or a name on the Hub.")
]
Merge = Annotated[str | None, typer.Option("--adapter", help="A PEFT adapter to merge: a folder or a name on the Hub.")]
Seed = Annotated[int, typer.Option(help="Decides every random choice.")]
CacheBits = Annotated[int, typer.Option(help="8 or 4 packs the cache of keys and values, for long contexts.")]


def _device(name: str | None) -> str:
    return name or ("cuda" if torch.cuda.is_available() else "cpu")


def _check_range(name: str, value: float, least: float, below: float = math.inf) -> None:
    if not least <= value < below:
        raise ValueError(
            f"{name} must be at least {least}{f' and below {below}' if below < math.inf else ''}, got {value}"
        )


def _check_cache_bits(bits: int) -> None:
    if bits not in CACHE_BITS:
        raise ValueError(f"cache-bits must be one of {', '.join(map(str, CACHE_BITS))}, got {bits}")


def _quiet_libraries() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))


def _share_freed_memory() -> None:
    """glibc gives each thread a heap of its own, so every calibration batch would hold on to its peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX


def _tokenizer_of(model: str, given: str | None, trust_remote_code: bool, adapter: Path | None) -> Any:
    from ..hf.folder import model_folder, read_tokenizer, tokenizer_folder

    folder = tokenizer_folder(model_folder(model, trust_remote_code), adapter, given, trust_remote_code)
    return read_tokenizer(folder, trust_remote_code)


def _adapter(name: str | None) -> Path | None:
    from ..hf.folder import adapter_folder

    return None if name is None else adapter_folder(name)


@contextlib.contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """By default SIGTERM ends Python at once, and runs no `finally`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@app.command()
@escaping()
def quantize(
    model: Model,
    output: Output,
    format: Annotated[str | None, typer.Option(help=f"{', '.join(FORMATS)}.", show_default="trellis")] = None,
    bits: Annotated[
        float | None,
        typer.Option(
            help="Bits per weight; trellis takes 1 to 8, and fractions such as 2.5.", show_default="4, or the format's"
        ),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="A text file to calibrate on.", show_default="text that the model samples")
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(help="How many tokens to calibrate on.", show_default="set by --effort")
    ] = None,
    effort: Annotated[
        str | None, typer.Option(help="fast or best.", show_default="fast on a CPU, best on a GPU")
    ] = None,
    include: Annotated[list[str] | None, typer.Option(help="Quantize only the layers that match. Repeatable.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="Leave the layers that match dense. Repeatable.")] = None,
    recipe: Annotated[Path | None, typer.Option(help="A TOML file with the format and bits of each layer.")] = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
    tokenizer: Tokenizer = None,
    code: Annotated[
        str | None, typer.Option(help="The trellis code: bytesum or lattice.", show_default="bytesum")
    ] = None,
    embedding_bits: Annotated[
        int | None, typer.Option(help="Bits for the embeddings: 1 to 8, or 16 for dense.", show_default="as the layers")
    ] = None,
    head_bits: Annotated[
        int | None,
        typer.Option(help="Bits for the head, and embeddings tied to it.", show_default="2 above the layers"),
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="The most that the weights may take, such as 3.5GB. It chooses every width.")
    ] = None,
    mix: Annotated[bool, typer.Option(help="Add the model's own samples to the text of --calibration.")] = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what the job would write and need, and stop.")
    ] = False,
    context: Annotated[
        int | None, typer.Option(help="For --dry-run, the tokens to size the cache for.", show_default="8192 at most")
    ] = None,
    adapter: Merge = None,
) -> None:
    """Compress a model, save it, and report how the saved one does."""
    from ..quantize.estimate import estimate
    from ..quantize.job import Job, try_checkpoint, write_checkpoint
    from ..quantize.ranks import own_device
    from .report import how_it_does, what_was_written, what_would_be_written

    _quiet_libraries()
    _share_freed_memory()
    _check_range("seed", seed, 0, 2**63)
    job = Job(
        model, output, format, bits, effort, calibration, calibration_tokens, own_device(_device(device)), seed,
        overwrite, trust_remote_code, tuple(include or ()), tuple(exclude or ()), recipe, tokenizer, code,
        embedding_bits, head_bits, size, mix, adapter,
    )  # fmt: skip
    if dry_run:
        print(what_would_be_written(job, estimate(job, context)))
        return
    if context is not None:
        raise ValueError(f"--context is only for --dry-run, got {context} without it")
    with progress_display() as progress:
        written = write_checkpoint(job, progress)
    if written is not None:
        print(what_was_written(job, written), flush=True)
        print(how_it_does(written, *try_checkpoint(job, written)))


@app.command("eval")
@escaping()
def evaluate(
    model: Annotated[list[str], typer.Argument(help="Model folders, or names on the Hub.", show_default=False)],
    text: Annotated[Path | None, typer.Option(help="The text file to score.", show_default=False)] = None,
    reference: Annotated[str | None, typer.Option(help="Also report the KL divergence from this model.")] = None,
    windows: Annotated[int, typer.Option(help="How many windows to score, from the start of the text.")] = 8,
    window_length: Annotated[int, typer.Option(help="Tokens in a window, if the model's context allows.")] = 1024,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: Device = None,
    trust_remote_code: Trust = False,
    tokenizer: Tokenizer = None,
    chat: Annotated[
        bool | None, typer.Option(help="Score the reference's own answers too.", show_default="if it has a template")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw KL against size in this SVG, PNG or PDF file.")] = None,
    adapter: Adapter = None,
    tasks: Annotated[
        str | None, typer.Option(help="lm-evaluation-harness tasks or YAML files, with commas between them.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="How many questions of each task.", show_default="all")] = None,
    cache_bits: CacheBits = 16,
) -> None:
    """Measure models' perplexity, and their divergence from a reference on text and chat, in float32."""
    from .evaluate import Comparison

    _quiet_libraries()
    _check_range("windows", windows, 1)
    _check_range("window-length", window_length, 2)
    _check_range("limit", 1 if limit is None else limit, 1)
    _check_cache_bits(cache_bits)
    settings = (
        windows,
        window_length,
        plot,
        _device(device),
        trust_remote_code,
        tokenizer is not None,
        _adapter(adapter),
        [] if tasks is None else [name.strip() for name in tasks.split(",")],
        limit,
        cache_bits,
    )
    comparison = Comparison(model, reference, text, chat, *settings)
    with progress_display() as progress:
        results = comparison.scores(_tokenizer_of(model[0], tokenizer, trust_remote_code, comparison.adapter), progress)
    print(comparison.as_json(results) if as_json else comparison.as_text(results))
    comparison.draw(results)


@app.command()
@escaping()
def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="What to say to the model.", show_default="a sample question")
    ] = None,
    prompt_option: Annotated[str | None, typer.Option("--prompt", "-p", help="The same as PROMPT.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    device: Device = None,
    seed: Seed = 0,
    trust_remote_code: Trust = False,
    tokenizer: Tokenizer = None,
    adapter: Adapter = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture to show a vision model. Repeatable.")] = None,
    cache_bits: CacheBits = 16,
) -> None:
    """Print a model's answer to a prompt."""
    from ..generation.pictures import pictured_prompt, read_pictures, read_processor
    from ..generation.sampling import reply
    from ..hf.classes import check_causal
    from ..hf.folder import model_folder, read_config
    from ..hf.text import well_formed
    from ..integrations.transformers.api import load_adapted
    from ..quantize.job import PROMPT

    _quiet_libraries()
    _check_range("max-new-tokens", max_new_tokens, 1)
    _check_range("temperature", temperature, 0)
    _check_range("seed", seed, 0, 2**63)
    _check_cache_bits(cache_bits)
    given = [each for each in (prompt, prompt_option) if each is not None] or [PROMPT]
    if len(given) > 1:
        raise ValueError(f"give the prompt once, got {prompt!r} and --prompt {prompt_option!r}")
    folder, added, inputs = model_folder(model, trust_remote_code), _adapter(adapter), None
    check_causal(folder, config := read_config(folder, trust_remote_code), trust_remote_code, "generate")
    reader = _tokenizer_of(model, tokenizer, trust_remote_code, added)
    if image:
        processor = read_processor(folder, config, trust_remote_code)
        inputs = pictured_prompt(processor, well_formed("prompt", given[0]), read_pictures(image), not raw)
    loaded = load_adapted(folder, added, _device(device), None, trust_remote_code)
    torch.manual_seed(seed)
    reply(
        loaded,
        reader,
        given[0],
        max_new_tokens,
        temperature,
        chat=not raw,
        inputs=inputs,
        show=show,
        cache_bits=cache_bits,
    )
    print()


@app.command()
@escaping()
def inspect(
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    trust_remote_code: Trust = False,
    verify: Annotated[bool, typer.Option("--verify", help="Read every byte, and hold it to its checksum.")] = False,
) -> None:
    """Show each layer's format, bits and error."""
    from ..checkpoints.inspection import inspect_model, verify_model
    from ..hf.folder import has_adapter, model_folder
    from .report import layer_table

    _quiet_libraries()
    folder = model_folder(model, trust_remote_code)
    verdict = verify_model(folder, trust_remote_code) if verify else None
    layers = inspect_model(folder, trust_remote_code)
    print(json.dumps({name: asdict(layer) for name, layer in layers.items()}) if as_json else layer_table(layers))
    if has_adapter(folder):
        note("An adapter in the folder is part of the model. The layers above are those under it.")
    if verdict:
        (note if as_json else print)(f"Verified: {one_line(verdict)}")


@app.command()
@escaping()
def export(
    model: Model,
    output: Output,
    dense: Annotated[bool, typer.Option("--dense", help="Decode every layer.")] = False,
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
    tokenizer: Tokenizer = None,
    adapter: Merge = None,
) -> None:
    """Write a quantized model in a form that transformers opens without qkit."""
    from ..checkpoints.export import export_model

    _quiet_libraries()
    with _cleaning_up_when_terminated():
        kept, decoded = export_model(model, output, dense, overwrite, trust_remote_code, tokenizer, adapter)
    print(f"Wrote {one_line(output)}: {kept} layers stay packed, and {decoded} were decoded")


@app.command()
@escaping()
def doctor(device: Device = None) -> None:
    """Show which kernel each operation will use here, and why."""
    from ..hf.folder import checked_device
    from .doctor import diagnosis

    print(diagnosis(checked_device(_device(device))))


def _complaint(error: Exception) -> str | None:
    """One line for what a user can mend, and None for a fault of ours."""
    if lack := lack_of_memory(error):
        return f"out of memory{f': {lack}' if str(lack) else ''}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}"
    return str(error) if isinstance(error, ValueError | OSError) else None


def main() -> None:
    # A message about the usage repeats the arguments.
    is_tame = all(printable(argument) == argument for argument in sys.argv)
    try:
        with contextlib.redirect_stderr(sys.stderr if is_tame else Escaping(sys.stderr)):
            app()
    except Exception as error:
        if (complaint := _complaint(error)) is None:
            raise
        sys.exit(f"qkit: {' '.join(printable(complaint).split())}")
