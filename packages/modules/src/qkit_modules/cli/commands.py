"""The commands and their options. Each imports transformers only when it runs, so that `--help` does not wait."""

import ctypes
import json
import math
import platform
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ..formats import FORMATS
from .progress import progress_display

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
Seed = Annotated[int, typer.Option(help="Decides every random choice.")]


def _device(name: str | None) -> str:
    return name or ("cuda" if torch.cuda.is_available() else "cpu")


def _check_range(name: str, value: float, least: float, below: float = math.inf) -> None:
    if not least <= value < below:
        raise ValueError(
            f"{name} must be at least {least}{f' and below {below}' if below < math.inf else ''}, got {value}"
        )


def _quiet_libraries() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))


def _share_freed_memory() -> None:
    """glibc gives each thread a heap of its own, so every calibration batch would hold on to its peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-8, 1)  # M_ARENA_MAX


def _tokenizer(model: str, trust_remote_code: bool) -> Any:
    from ..hf.folder import model_folder, read_tokenizer

    return read_tokenizer(model_folder(model, trust_remote_code), trust_remote_code)


@app.command()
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
) -> None:
    """Compress a model, save it, and report how the saved one does."""
    from ..quantize.job import Job, try_checkpoint, write_checkpoint
    from ..quantize.ranks import own_device
    from .report import how_it_does, what_was_written

    _quiet_libraries()
    _share_freed_memory()
    _check_range("seed", seed, 0, 2**63)
    job = Job(
        model, output, format, bits, effort, calibration, calibration_tokens, own_device(_device(device)), seed,
        overwrite, trust_remote_code, tuple(include or ()), tuple(exclude or ()), recipe,
    )  # fmt: skip
    with progress_display() as progress:
        written = write_checkpoint(job, progress)
    if written is not None:
        print(what_was_written(job, written), flush=True)
        print(how_it_does(job, written, *try_checkpoint(job, written)))


@app.command("eval")
def evaluate(
    model: Model,
    text: Annotated[Path, typer.Option(help="The text file to score.", show_default=False)],
    reference: Annotated[str | None, typer.Option(help="Also report the KL divergence from this model.")] = None,
    windows: Annotated[int, typer.Option(help="How many windows to score, from the start of the text.")] = 8,
    window_length: Annotated[int, typer.Option(help="Tokens in a window, if the model's context allows.")] = 1024,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: Device = None,
    trust_remote_code: Trust = False,
) -> None:
    """Measure a model's perplexity on a text, in float32."""
    from ..evaluation import perplexity as evaluation
    from ..generation.sampling import context_length
    from ..hf.text import read_tokens
    from ..integrations.transformers.api import load

    _quiet_libraries()
    _check_range("windows", windows, 1)
    _check_range("window-length", window_length, 2)
    tokenizer = _tokenizer(model, trust_remote_code)
    tokens = read_tokens(text, tokenizer, least=2)
    if reference is not None and _tokenizer(reference, trust_remote_code).get_vocab() != tokenizer.get_vocab():
        raise ValueError(f"reference must have the same tokenizer as the model, but {reference!r} has another")
    names = [model] if reference is None else [model, reference]
    models = [load(name, _device(device), torch.float32, trust_remote_code) for name in names]
    length = min(window_length, *(context_length(each.config) for each in models))
    parts = [part for part in tokens[: windows * length].split(length) if len(part) > 1]
    with progress_display() as progress:
        result = evaluation.evaluate(models[0], None if reference is None else models[1], parts, progress)
    if not math.isfinite(result.perplexity + (result.reference_perplexity or 0) + (result.kl or 0)):
        raise ValueError(f"the model or its reference gives logits that are not finite on {text}")
    if as_json:
        print(json.dumps({key: value for key, value in asdict(result).items() if value is not None}))
        return
    print(f"Perplexity {result.perplexity:.3f} on {result.tokens:,} tokens")
    if reference is not None:
        print(f"Reference  {result.reference_perplexity:.3f}; KL divergence from it {result.kl:.4f} nats per token")


@app.command()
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
) -> None:
    """Print a model's answer to a prompt."""
    from ..generation.sampling import reply
    from ..integrations.transformers.api import load
    from ..quantize.job import PROMPT

    _quiet_libraries()
    _check_range("max-new-tokens", max_new_tokens, 1)
    _check_range("temperature", temperature, 0)
    _check_range("seed", seed, 0, 2**63)
    given = [each for each in (prompt, prompt_option) if each is not None] or [PROMPT]
    if len(given) > 1:
        raise ValueError(f"give the prompt once, got {prompt!r} and --prompt {prompt_option!r}")
    loaded = load(model, _device(device), None, trust_remote_code)
    torch.manual_seed(seed)
    print(reply(loaded, _tokenizer(model, trust_remote_code), given[0], max_new_tokens, temperature, chat=not raw))


@app.command()
def inspect(
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    trust_remote_code: Trust = False,
) -> None:
    """Show each layer's format, bits and error."""
    from ..checkpoints.inspection import inspect_model
    from .report import layer_table

    _quiet_libraries()
    layers = inspect_model(model, trust_remote_code)
    print(json.dumps({name: asdict(layer) for name, layer in layers.items()}) if as_json else layer_table(layers))


@app.command()
def export(
    model: Model,
    output: Output,
    dense: Annotated[bool, typer.Option("--dense", help="Decode every layer.")] = False,
    overwrite: Overwrite = False,
    trust_remote_code: Trust = False,
) -> None:
    """Write a quantized model in a form that transformers opens without qkit."""
    from ..checkpoints.export import export_model

    _quiet_libraries()
    kept, decoded = export_model(model, output, dense, overwrite, trust_remote_code)
    print(f"Wrote {output}: {kept} layers stay packed, and {decoded} were decoded")


@app.command()
def doctor(device: Device = None) -> None:
    """Show which kernel each operation will use here, and why."""
    from ..hf.folder import checked_device
    from .doctor import diagnosis

    print(diagnosis(checked_device(_device(device))))


def main() -> None:
    try:
        app()
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        sys.exit(f"qkit: {' '.join(str(error).split())}")
