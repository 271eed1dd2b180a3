"""The pictures of the docs. The plot of measurements records their digest, so that a test can see if it is stale."""

import hashlib
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from qkit_codebooks import Codebook
from tables import FOLDER, read

QUALITY = "quality-smol", "quality-granite"
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "qkit", "font.size": 9}
_LEVELS = -1.510, -0.453, 0.453, 1.510  # the best four for a normal distribution


def digest(*files: str) -> str:
    return hashlib.sha256(repr([read(file) for file in files]).encode()).hexdigest()


def _quality_panel(axes: Any, report: dict[str, Any]) -> None:
    for label, color, is_ours in ("qkit", "C0", True), ("llama.cpp", "grey", False):
        points = sorted(
            (scores["bytes"] / 1e6, scores["chat"]["kl"], scores["kl"], name)
            for name, scores in report["results"].items()
            if (name.startswith("--size") if is_ours else not name.startswith("-"))
        )
        sizes, chat, text, _ = zip(*points, strict=True)
        axes.plot(sizes, chat, "o-", color=color, label=f"{label}, on chat")
        axes.plot(sizes, text, "s:", color=color, label=f"{label}, on WikiText", markersize=4)
        for size, kl, _, name in [] if is_ours else points:
            axes.annotate(name, (size, kl), (4, 5), textcoords="offset points", color=color)
    axes.set(title=report["model"].partition("/")[2], xlabel="Size of the weights (MB)", yscale="log")
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
    axes.margins(0.2)
    axes.grid(alpha=0.3)


def quality() -> Figure:
    figure = Figure((8, 3.2), layout="constrained")
    panels = figure.subplots(1, len(QUALITY))
    for axes, file in zip(panels, QUALITY, strict=True):
        _quality_panel(axes, read(file))
    panels[0].set_ylabel("KL divergence (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def trellis() -> Figure:
    weights, levels = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)), torch.tensor(_LEVELS)
    results = {
        "Rounding to four levels": levels[(weights[..., None] - levels).abs().argmin(-1)],
        "A trellis code": Codebook(L=12, K=2, V=2, decode_mode="bytesum", tlut_bits=0).quantize(weights)[0],
    }
    figure, places = Figure((8, 2.8), layout="constrained"), range(32)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, stored) in zip(panels, results.items(), strict=True):
        given, kept = weights[0, places], stored[0, places]
        axes.vlines(places, given, kept, color="C3", label="error")
        axes.plot(places, given, "o", color="grey", fillstyle="none", markersize=5, label="weight")
        axes.plot(places, kept, "_", color="C0", markersize=8, markeredgewidth=2, label="its value at 2 bits")
        axes.set(title=f"{title}: mean squared error {(stored - weights).square().mean():.3f}", xticks=[])
    panels[0].hlines(_LEVELS, -1, len(places), color="C0", linewidth=0.4)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def draw_all() -> None:
    with matplotlib.rc_context(_STYLE):
        for draw, files in (quality, QUALITY), (trellis, ()):
            metadata = {"Date": None, "Creator": None, "Description": digest(*files) if files else None}
            draw().savefig(FOLDER / f"{draw.__name__}.svg", metadata=metadata)
