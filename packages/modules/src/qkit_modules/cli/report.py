"""What `qkit quantize` and `qkit inspect` print."""

import textwrap
from collections.abc import Mapping

from ..checkpoints.inspection import Layer
from ..evaluation.perplexity import Evaluation
from ..formats import format_named
from ..quantize.job import PROMPT, Job, Written
from .terminal import one_line


def _line(label: str, text: str) -> str:
    return f"  {label:<17}" + textwrap.indent(text, " " * 19).lstrip()


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _by_reason(reasons: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(one_line(name))
    return "\n".join(
        f"{', '.join(names[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}: {reason}"
        for reason, names in groups.items()
    )


def what_was_written(job: Job, written: Written) -> str:
    before, after, layers = written.source.size, written.size, written.layers.values()
    run, recipe, plan = written.run, written.run.recipe, written.run.plan
    assert run.stream is not None
    parameters = sum(parameter.numel() for parameter in run.model.parameters())
    tokens = written.tokens.used.numel() if written.tokens and plan.calibrates else 0
    bits = 8 * sum(layer["bytes"] for layer in layers) / sum(layer["weights"] for layer in layers)
    notes = {name: layer["note"] for name, layer in written.layers.items() if layer["note"]}
    notes |= dict.fromkeys(
        run.stream.opened.stored.unused, "not part of the language model, so left out, which the size above includes"
    )
    notes |= plan.ignored
    settings = [" and ".join(dict.fromkeys(format.name for format in written.formats.values()))]
    settings += [] if recipe.layers else [f"{recipe.bits or format_named(recipe.format).usual_bits:g} bits"]
    settings += [f"effort {recipe.effort}"] if tokens else []
    used = f"{tokens:,} tokens, {_origin(job)}" if tokens else "none needed"
    lines = [
        f"Wrote {one_line(job.output)} ({', '.join(settings)})",
        _line("Size", f"{_size(before)} -> {_size(after)} ({before / after:.2f}x smaller)"),
        _line(
            "Bits per weight",
            f"{bits:.2f} in the {len(layers)} quantized layers, with scales and tables; "
            f"{8 * after / parameters:.2f} in the whole model",
        ),
        _line("Calibration", used),
        *(_line(label, text) for label, text in run.remarks.items()),
        _line("Left dense", _by_reason(plan.dense)),
    ]
    return "\n".join([*lines, _line("Warnings", _by_reason(notes))] if notes else lines)


def _origin(job: Job) -> str:
    return "sampled from the model" if job.calibration is None else f"from {one_line(job.calibration)}"


def how_it_does(job: Job, written: Written, result: Evaluation, sample: str) -> str:
    origin = "of the sample" if written.tokens is None else f"{_origin(job)} and not used for calibration"
    return "\n".join(
        [
            _line(
                "KL divergence",
                f"{result.kl:.4f} nats per token from the original, on {result.tokens:,} tokens {origin}",
            ),
            _line("Sample", f"> {PROMPT}\n{sample.strip()}"),
        ]
    )


def layer_table(layers: Mapping[str, Layer]) -> str:
    width = max(map(len, layers), default=0)
    lines = [f"{'layer':<{width}}  {'shape':<22}{'format':<9}{'bits':>6}{'error':>10}"]
    for name, layer in layers.items():
        shape, error = " x ".join(map(str, layer.shape)), "" if layer.error is None else f"{layer.error:.2%}"
        lines.append(
            f"{name:<{width}}  {shape:<22}{layer.format:<9}{layer.bits:>6.2f}{error:>10}  {one_line(layer.note or '')}"
        )
    return "\n".join(line.rstrip() for line in lines)
