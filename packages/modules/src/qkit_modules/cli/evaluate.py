"""The work of `qkit eval`."""

import functools
import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.destination import check_apart
from ..evaluation.harness import Metrics, Tasks
from ..evaluation.perplexity import Evaluation, evaluate
from ..generation import samples
from ..generation.static import context_length
from ..hf.classes import check_causal
from ..hf.folder import TOKENIZER_FILES, model_folder, read_config, read_files, read_tokenizer, weight_files
from ..hf.text import first_tokens
from ..integrations.transformers.api import load_adapted
from .report import size_text
from .terminal import one_line

_CHATS, _SUFFIXES = 8, (".svg", ".png", ".pdf")
TEXT, CHAT = "Text", "Chat"
Scores = dict[str, Evaluation]  # by the kind of text


@dataclass(frozen=True)
class Comparison:
    """The arguments of the command."""

    models: Sequence[str]
    reference: str | None
    text: Path | None
    chat: bool | None
    windows: int
    window_length: int
    plot: Path | None
    device: str
    trust_remote_code: bool
    has_other_tokenizer: bool
    adapter: Path | None = None  # for the models, and not for the reference
    tasks: Sequence[str] = ()
    limit: int | None = None
    cache_bits: int = 16  # likewise only for the models
    metrics: dict[str | None, Metrics] = field(default_factory=dict)  # once scored, by the model; None is the reference

    def __post_init__(self) -> None:
        if self.limit is not None and not self.tasks:
            raise ValueError("--limit needs --tasks, whose questions it counts")
        if self.cache_bits < 16 and self.tasks:
            raise ValueError(
                f"--cache-bits must be 16 with --tasks, which run without our cache, got {self.cache_bits}"
            )
        for option, given in ("--chat", self.chat), ("--plot", self.plot):
            if given and self.reference is None:
                raise ValueError(f"{option} needs --reference, the model that the others are compared with")
        if self.plot and (self.plot.suffix.lower() not in _SUFFIXES or not self.plot.parent.is_dir()):
            raise ValueError(
                f"plot must be a {', '.join(_SUFFIXES)} file in a folder that exists, got {str(self.plot)!r}"
            )
        if self.plot and importlib.util.find_spec("matplotlib") is None:
            raise ValueError("plot needs matplotlib, which the extra qkit-modules[plots] installs")

    @functools.cached_property
    def folders(self) -> dict[str, Path]:
        names = [*self.models, *filter(None, [self.reference])]
        return {name: model_folder(name, self.trust_remote_code) for name in names}

    @property
    def sizes(self) -> dict[str, int]:
        return {name: sum(path.stat().st_size for path in weight_files(self.folders[name])) for name in self.models}

    def _check_tokenizers(self, tokenizer: Any) -> None:
        for name, folder in list(self.folders.items())[1:]:
            has_its_own = not self.has_other_tokenizer or read_files(folder, TOKENIZER_FILES)
            if has_its_own and read_tokenizer(folder, self.trust_remote_code).get_vocab() != tokenizer.get_vocab():
                role = "reference" if name == self.reference else "each model"
                raise ValueError(f"{role} must have the same tokenizer as the model, but {name!r} has another")

    def scores(self, tokenizer: Any, progress: Callable[[str, int, int], None]) -> dict[str, Scores]:
        """One model is in memory at a time, beside the reference."""
        if self.plot:
            check_apart(self.plot, [self.text, *self.folders.values()])
        configs = {folder: read_config(folder, self.trust_remote_code) for folder in self.folders.values()}
        for folder, config in configs.items():
            check_causal(folder, config, self.trust_remote_code, "eval")
        context = min(map(context_length, configs.values()))
        length, texts = min(self.window_length, context), dict[str, Any]()
        if self.text:
            tokens = first_tokens(self.text, tokenizer, 2, self.windows * length)
            texts[TEXT] = [part for part in tokens.split(length) if len(part) > 1], None
        self._check_tokenizers(tokenizer)
        length = min(samples.LENGTH, context)
        chats = self.reference is not None and self.chat is not False and samples.can_chat(tokenizer, length)
        if self.chat and not chats:
            raise ValueError("--chat needs a tokenizer whose chat template takes a lone question, and this has none")
        if not (texts or chats or (self.tasks and not self.plot)):
            raise ValueError("give a text to score with --text, or a --reference that has a chat template")
        tasks = Tasks(self.tasks, self.limit) if self.tasks else None
        loaded = functools.partial(
            load_adapted, device=self.device, dtype=torch.float32, trust_remote_code=self.trust_remote_code
        )
        reference = None if self.reference is None else loaded(self.folders[self.reference], None)
        if chats:
            step = functools.partial(progress, "Sampling answers")
            texts[CHAT] = samples.sample(
                reference, tokenizer, samples.held_out_chats(tokenizer, _CHATS), length, 0, step
            )

        if tasks and reference is not None:
            self.metrics[None] = tasks.scores(reference, tokenizer)

        def scored(name: str) -> Scores:
            model = loaded(self.folders[name], self.adapter)
            if tasks:
                self.metrics[name] = tasks.scores(model, tokenizer)
            found = {
                kind: evaluate(model, reference, parts, progress, own, self.cache_bits)
                for kind, (parts, own) in texts.items()
            }
            if not all(math.isfinite(value or 0) for each in found.values() for value in asdict(each).values()):
                raise ValueError(f"{name!r} or its reference gives logits that are not finite on {self.text or 'chat'}")
            return found

        return {name: scored(name) for name in dict.fromkeys(self.models)}

    def draw(self, results: Mapping[str, Scores]) -> None:
        if self.plot:
            from ..evaluation.plot import plot_divergences

            labels = {name: one_line(Path(name).name or name) for name in results}
            labels = labels if len(set(labels.values())) == len(labels) else {name: one_line(name) for name in results}
            kinds = next(iter(results.values()))
            panels = {kind: {labels[name]: each[kind].kl or 0 for name, each in results.items()} for kind in kinds}
            plot_divergences(self.plot, {labels[name]: size for name, size in self.sizes.items()}, panels)

    def as_json(self, results: Mapping[str, Scores]) -> str:
        def entry(name: str) -> dict[str, Any]:
            scores, keys = results[name], {"tasks": name, "reference_tasks": None}
            tasks = {key: self.metrics[each] for key, each in keys.items() if each in self.metrics}
            found = {kind: {k: v for k, v in asdict(each).items() if v is not None} for kind, each in scores.items()}
            return found.get(TEXT, {}) | ({"chat": found[CHAT]} if CHAT in found else {}) | tasks

        if len(self.models) == 1:
            return json.dumps(entry(self.models[0]))
        return json.dumps({name: {"bytes": self.sizes[name]} | entry(name) for name in results})

    def as_text(self, results: Mapping[str, Scores]) -> str:
        lines = []
        for name, scores in results.items():
            lines += [f"{one_line(name)} ({size_text(self.sizes[name])})"] if len(self.models) > 1 else []
            if text := scores.get(TEXT):
                lines.append(f"Perplexity {text.perplexity:.3f} on {text.tokens:,} tokens")
            if text and self.reference is not None:
                lines.append(f"Reference  {text.reference_perplexity:.3f}; KL divergence from it {text.divergence}")
            if chat := scores.get(CHAT):
                lines.append(f"Chat       KL divergence {chat.divergence}, on {chat.tokens:,} tokens of its answers")
            lines += self._task_lines(name)
        return "\n".join(lines)

    def _task_lines(self, name: str) -> Iterator[str]:
        def figure(metrics: Mapping[str, float], key: str) -> str:
            metric, comma, filter = key.partition(",")
            error = metrics.get(f"{metric}_stderr{comma}{filter}")
            return f"{metrics[key]:.4f}" + ("" if error is None else f" ± {error:.4f}")

        for task, metrics in self.metrics.get(name, {}).items():
            for key in (key for key in metrics if "_stderr" not in key):
                beside = f"; the reference has {figure(self.metrics[None][task], key)}" if self.reference else ""
                yield one_line(f"{task}: {key} {figure(metrics, key)}{beside}")
