"""The closing report of `qkit quantize`."""

import math
import textwrap
from collections.abc import Mapping

from ..models.evaluation import Evaluation
from ..models.job import PROMPT, Job, Written


def _line(label: str, text: str) -> str:
    return f"  {label:<17}" + textwrap.indent(text, " " * 19).lstrip()


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _by_reason(reasons: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return "\n".join(
        f"{', '.join(names[:3])}{f' and {len(names) - 3} more' if len(names) > 3 else ''}: {reason}"
        for reason, names in groups.items()
    )


def what_was_written(job: Job, written: Written) -> str:
    (before, after), formats = written.sizes, written.plan.formats.values()
    bits = 8 * sum(form.nbytes for form in formats) / sum(math.prod(form.shape) for form in formats)
    notes = {name: result.note for name, result in written.layers.items() if result.note}
    notes |= dict.fromkeys(written.unused, "not part of the language model, so left out, which the size above includes")
    lines = [
        f"Wrote {job.output} ({job.format}, {job.bits:g} bits, effort {written.effort})",
        _line("Size", f"{_size(before)} -> {_size(after)} ({before / after:.2f}x smaller)"),
        _line(
            "Bits per weight",
            f"{bits:.2f} in the {len(formats)} quantized layers, with scales and tables; "
            f"{8 * after / written.parameters:.2f} in the whole model",
        ),
        _line("Calibration", f"{written.calibration_tokens:,} tokens, {_origin(job)}"),
        _line("Left dense", _by_reason(written.plan.dense)),
    ]
    return "\n".join([*lines, _line("Warnings", _by_reason(notes))] if notes else lines)


def _origin(job: Job) -> str:
    return "sampled from the model" if job.calibration is None else f"from {job.calibration}"


def how_it_does(job: Job, result: Evaluation, sample: str) -> str:
    held_out = f"{result.tokens:,} tokens {_origin(job)} and not used for calibration"
    return "\n".join(
        [
            _line("KL divergence", f"{result.kl:.4f} nats per token from the original, on {held_out}"),
            _line("Sample", f"> {PROMPT}\n{sample.strip()}"),
        ]
    )
