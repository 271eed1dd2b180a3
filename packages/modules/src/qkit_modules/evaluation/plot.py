"""Divergence against size, for several models."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Text stays text, and is never read as mathematics. Ids depend on nothing but the figure.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "qkit", "font.size": 8, "text.parse_math": False}


def plot_divergences(path: Path, sizes: Mapping[str, int], panels: Mapping[str, Mapping[str, float]]) -> None:
    """A panel for each kind of text, with each model's KL divergence. The file's suffix decides its format."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2 * len(panels), 3.2), layout="constrained")
        for axes, (title, scores) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            for name, kl in scores.items():
                axes.plot(sizes[name] / 1e6, kl, "o")
                axes.annotate(name, (sizes[name] / 1e6, kl), (4, 4), textcoords="offset points")
            axes.set(title=title, xlabel="Size of the weights (MB)", ylabel="KL divergence (nats per token)")
            if min(scores.values()) > 0:
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
            axes.margins(0.15)
            axes.grid(alpha=0.3, which="both")
        figure.savefig(path)
