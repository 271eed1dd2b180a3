"""Predicts the KL divergence that each layer would cause at each width, by rounding a few of its rows."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...formats import QuantizedWeight, WeightFormat
from ...hf.experts import dense_stack, stack_names
from ..calibration.hessians import ExpertHessians
from ..calibration.tokens import some_of
from ..ranks import Task
from .packer import Packer
from .rounding import quantize_blocks, quantize_tables
from .sinks import layers_before_sink
from .state import Run

_TOKENS, _ROWS, _EXPERTS = 8192, 128, 4
_GAUSSIAN_SHAPE = 128, 256
_CAUTION = 4  # on the costs of the layers before an attention sink, which gives them about one more bit


def _spread(count: int, wanted: int) -> list[int]:
    return [(2 * i + 1) * count // (2 * min(wanted, count)) for i in range(min(wanted, count))]


@functools.lru_cache(64)
def _harm(format: WeightFormat, device: torch.device) -> float:
    """In proportion to what an error costs. The divisor is for the lowest widths, whose error is no longer small."""
    weight = torch.randn(format.shape, generator=torch.Generator().manual_seed(0)).to(device)
    error = format.quantize(weight, None).error
    return error / max(1 - error, 0.1) ** 3


def _row_sizes(weight: Tensor, hessian: Tensor | None) -> Tensor:
    scales = weight.new_ones(weight.shape[1], dtype=torch.float32) if hessian is None else hessian.diagonal()
    return torch.cat([part.float().square() @ scales for part in weight.split(4096)])


class _Trial(Packer):
    """Its results hold no tensors, and their `error` is the KL divergence at the width that `Choice` tries."""

    def __init__(self, run: Run, tokens: int) -> None:
        super().__init__(run.model, run.plan, run.seed, run.ranks, run.costs)
        self.tokens = tokens

    def _noise(self, name: str, weight: Tensor, hessian: Tensor | None, seed: int) -> float:
        """The squared error of the outputs, for each unit of `_row_sizes`."""
        choice, rows = self.plan.choices[name], weight[_spread(len(weight), _ROWS)].float()
        format = choice.format((len(rows), rows.shape[1]), choice.tried)
        errors = format.dequantize(format.quantize(rows, hessian, seed).tensors) - rows
        total = (errors * (errors if hessian is None else errors @ hessian)).sum()
        return (total / _row_sizes(rows, hessian).sum()).nan_to_num(0).item()

    def _divergence(
        self, name: str, weights: Tensor, hessians: Sequence[Tensor | None], seed: int, scale: float = 1
    ) -> QuantizedWeight:
        format, tried = self.plan.formats[name], _spread(len(weights), _EXPERTS)
        noise = sum(self._noise(name, weights[i], hessians[i], seed) for i in tried) / len(tried)
        if not self.costs:  # they could not be measured, so all layers count alike
            return QuantizedWeight(format, {}, noise)
        rows = torch.stack(list(map(_row_sizes, weights, hessians))) * self.row_costs(name)
        # Noise that is shared out as well as it can be costs the square of the mean root.
        total = rows.sqrt().mean(-1).square().sum() * rows.shape[1] if format.weighs_outputs else rows.sum()
        return QuantizedWeight(format, {}, scale * noise * total.item() / 2)

    def row_costs(self, name: str) -> Tensor:
        if not self.plan.formats[name].looks_up:
            return super().row_costs(name)
        # A table's Hessian holds the whole cost, and each row has its token's share of that.
        shares = super().row_costs(name) if name in self.costs else torch.ones(1, device=self.model.device)
        return shares / shares.mean().clamp(min=1e-30) / self.plan.formats[name].shape[0]

    def matrix(self, name: str, weight: Tensor, hessian: Tensor | None, sensitivity: Tensor | None) -> dict[str, Task]:
        if name not in self.plan.choices:
            return {}
        measure = functools.partial(self._divergence, name, weight[None], [hessian])
        return {name: self._task(name, weight, measure, None)}

    def experts(self, module: nn.Module, statistics: ExpertHessians | None) -> dict[str, Task]:
        hessians, tasks = (statistics or ExpertHessians(module)).take()[0], {}
        for name, stack, sums in zip(self.names[module], stack_names(module), hessians, strict=True):
            if name in self.plan.choices:
                weights = dense_stack(module, stack).detach()
                measure = functools.partial(self._divergence, name, weights, sums, scale=1 / self.tokens)
                tasks[name] = self._task(name, weights, measure, None)
        return tasks


def predicted_divergences(run: Run) -> dict[str, dict[int, float]]:
    """For each of `plan.choices`, by width. It needs one block at a time."""
    windows, found = some_of(run.windows, _TOKENS), {}
    trial = _Trial(run, windows.numel())
    blocks = itertools.chain(quantize_tables(trial, (), run.load), quantize_blocks(trial, windows, (), run.load))
    for done, (_, block) in enumerate(blocks, 1):
        for name, result in block.items():
            choice, cost = run.plan.choices[name], result.error if math.isfinite(result.error) else 0
            harms = {w: _harm(choice.format(_GAUSSIAN_SHAPE, w), run.model.device) for w in choice.widths}
            tried = _harm(choice.format(_GAUSSIAN_SHAPE, choice.tried), run.model.device)
            found[name] = {width: cost * harm / tried for width, harm in harms.items()}
        run.progress("Trying each layer", done, len(run.places))
    for name in layers_before_sink(trial, windows) & found.keys():
        found[name] = {width: _CAUTION * cost for width, cost in found[name].items()}
    return found
