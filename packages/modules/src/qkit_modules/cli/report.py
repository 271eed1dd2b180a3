"""What `qkit quantize` and `qkit inspect` print."""

import textwrap
from collections.abc import Mapping

from ..checkpoints.inspection import Layer
from ..evaluation.perplexity import Evaluation
from ..formats import format_named
from ..quantize.estimate import Estimate
from ..quantize.job import PROMPT, Job, Written
from ..quantize.plan import Plan
from .terminal import one_line


def _line(label: str, text: str) -> str:
    return f"  {label:<17}" + textwrap.indent(text, " " * 19).lstrip()


def size_text(count: int) -> str:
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
        run.stream.opened.stored.unused,
        "transformers has no use for it, so it is left out; the source's size includes it",
    )
    notes |= plan.ignored
    own = [format for name, format in written.formats.items() if name not in plan.uncalibrated]
    settings = [" and ".join(dict.fromkeys(format.name for format in own))]
    bits_asked = f"{recipe.bits or format_named(recipe.format).usual_bits:g} bits"
    settings += [f"at most {job.size}"] if job.size else [] if recipe.layers else [bits_asked]
    settings += [f"effort {recipe.effort}"] if tokens else []
    used = f"{tokens:,} tokens, {_origin(job, written)}" if tokens else "none needed"
    lines = [
        f"Wrote {one_line(job.output)} ({', '.join(settings)})",
        _line("Size", f"{size_text(before)} -> {size_text(after)} ({before / after:.2f}x smaller)"),
        _line(
            "Bits per weight",
            f"{bits:.2f} in the {len(layers)} quantized layers, with scales and tables; "
            f"{8 * after / parameters:.2f} in the whole model",
        ),
        _line("Calibration", used),
        *(_line(label, text) for label, text in run.remarks.items()),
        *_ends(plan),
        _line("Left dense", _by_reason(plan.dense) or "no matrix"),
    ]
    return "\n".join([*lines, _line("Warnings", _by_reason(notes))] if notes else lines)


def _ends(plan: Plan) -> list[str]:
    ends = [
        name
        for name, format in plan.formats.items()
        if format.looks_up or name in plan.uncalibrated - plan.tables.keys()
    ]
    bits = {name: f"{8 * plan.formats[name].nbytes / plan.sizes[name]:.2f} bits" for name in ends}
    bits |= {plan.tied: f"{bits[plan.tied]}, stored once for the head too"} if plan.tied else {}
    return [_line("Embeddings, head", _by_reason(bits))] if bits else []


def _origin(job: Job, written: Written) -> str:
    assert written.tokens is not None
    sampled, chat = written.tokens.sampled.tolist()
    own = f"sampled from the model{f', {chat:,} of them in its chat template' if chat else ''}"
    if job.calibration is None:
        return own
    rest = f" and {sampled:,} {own}" if sampled else " alone, since the model could not sample here" * job.mix
    return f"{f'{written.tokens.used.numel() - sampled:,} ' * bool(sampled)}from {one_line(job.calibration)}{rest}"


def how_it_does(written: Written, scores: Mapping[str, Evaluation], sample: str) -> str:
    unseen = "" if written.tokens is None else ", not used for calibration"
    lines = [f"{each.divergence} on {each.tokens:,} tokens of {kind}{unseen}" for kind, each in scores.items()]
    return "\n".join([_line("KL divergence", "\n".join(lines)), _line("Sample", f"> {PROMPT}\n{sample.strip()}")])


def what_would_be_written(job: Job, found: Estimate) -> str:
    plan, minutes = found.plan, found.seconds / 60
    bound = "at most " if plan.choices else ""
    cache = "unknown until the model runs" if found.cache is None else f"{size_text(found.cache)} in 16 bits"
    time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes:.0f} minutes" if minutes > 1.5 else "a minute"
    lines = [
        f"Would write {one_line(job.output)}, with {len(plan.formats)} quantized layers",
        _line("Size", f"{size_text(found.source)} -> {bound}{size_text(found.size)} ({found.size:,} bytes)"),
        *([] if job.size else _ends(plan)),
        _line("Left dense", _by_reason(plan.dense) or "no matrix"),
        _line("Cache", f"{cache}, for a context of {found.context:,} tokens"),
        _line("Peak memory", f"about {size_text(found.memory)} on {job.device}"),
        _line("Disk", f"about {size_text(found.disk)} at the peak, beside the source"),
        _line("Time", f"roughly {time}, at effort {found.recipe.effort}"),
    ]
    return "\n".join(lines)


def layer_table(layers: Mapping[str, Layer]) -> str:
    width = max(map(len, layers), default=0)
    lines = [f"{'layer':<{width}}  {'shape':<22}{'format':<9}{'bits':>6}{'error':>10}"]
    for name, layer in layers.items():
        shape, error = " x ".join(map(str, layer.shape)), "" if layer.error is None else f"{layer.error:.2%}"
        lines.append(
            f"{name:<{width}}  {shape:<22}{layer.format:<9}{layer.bits:>6.2f}{error:>10}  {one_line(layer.note or '')}"
        )
    return "\n".join(line.rstrip() for line in lines)
