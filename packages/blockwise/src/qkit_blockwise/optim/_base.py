"""What the optimizers share: groups, the step over many tensors, and the state dict."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _step
from .._checks import check_choice, check_int
from .._rules import RULES, Batch, Settings, Slot
from . import _state
from ._overrides import GlobalOptimManager

# Version 1 is bitsandbytes' layout, so a group without `format_version` is of that version too.
FORMAT_VERSION = 1
Group = dict[str, Any]


@dataclass
class _Work:
    """Parameters that one call of the kernels can step."""

    batch: Batch
    max_unorm: float
    combine: Callable[[Tensor], None] | None
    slots: list[Slot] = field(default_factory=list)
    contiguous: bool = True


def _add_over_shards(p: Any, sums: Tensor) -> None:
    for axis, placement in enumerate(p.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(sums, group=p.device_mesh.get_group(axis))


class LowBitOptimizer(torch.optim.Optimizer):
    """An optimizer on the fused steps. A subclass names its rule and its arguments."""

    _name: ClassVar[str]
    _fixed_bits: ClassVar[int | None] = None  # the width in the class's name
    _beta_names: ClassVar[tuple[str, ...]] = ()  # what a group may call the entries of `betas`
    _beta_count: ClassVar[int] = 2

    def __init__(
        self,
        params: ParamsT,
        own: Group,
        *,
        optim_bits: int | None = None,
        args: None = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        stochastic_rounding: bool = False,
    ) -> None:
        if args is not None:
            raise ValueError(f"args must be None: give its settings by keyword or in a group, got {args!r}")
        if self._fixed_bits and optim_bits not in (None, self._fixed_bits):
            raise ValueError(f"optim_bits must be {self._fixed_bits} for {type(self).__name__}, got {optim_bits!r}")
        shared = {
            "optim_bits": (self._fixed_bits or 32) if optim_bits is None else optim_bits,
            "min_8bit_size": min_8bit_size,
            "max_unorm": max_unorm,
            "skip_zeros": skip_zeros,
            "stochastic_rounding": stochastic_rounding,
        }
        super().__init__(params, self._checked(own | shared))

    def _settings(self, group: Mapping[str, Any], step: int) -> Settings:
        """A group's hyperparameters at a step."""
        beta1, beta2 = group["betas"][:2]
        flags = {key: group[key] for key in Settings._field_defaults if key in group}
        return Settings(beta1, beta2, 0.0, 0.0, group["eps"], group["weight_decay"], 1.0, group["max_unorm"], **flags)

    def _lr(self, group: Mapping[str, Any], step: int) -> float | Tensor:
        return group["lr"]

    def _checked(self, group: Group) -> Group:
        for key in ("amsgrad", "centered", "maximize", "capturable", "differentiable"):
            if group.get(key):
                raise ValueError(f"{key} must be False, since it is not implemented, got {group[key]!r}")
        if len(group["betas"]) != self._beta_count:
            raise ValueError(f"betas must have {self._beta_count} values, got {group['betas']!r}")
        for key in ("lr_decay", "initial_accumulator_value", "t_alpha", "t_beta3"):
            if not (group.get(key) or 0) >= 0:
                raise ValueError(f"{key} must be at least 0, got {group[key]!r}")
        check_choice("optim_bits", group["optim_bits"], (8, 32))
        check_int("min_8bit_size", group["min_8bit_size"], 0)
        _step.check_lr(group["lr"])
        self._settings(group | {"t_alpha": None, "t_beta3": None}, 1).check(self._name)
        return group

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if any(name in param_group for name in self._beta_names):
                betas = zip(self._beta_names, param_group.get("betas", self.defaults["betas"]), strict=True)
                param_group["betas"] = tuple(param_group.pop(name, beta) for name, beta in betas)
            self._checked(self.defaults | param_group)
        super().add_param_group(param_group)

    def _work(self, config: Group, step: int, p: Tensor) -> _Work:
        settings = self._settings(self._checked(config), step)
        stochastic = bool(config["stochastic_rounding"]) and p.dtype == torch.bfloat16
        coefficients = settings.coefficients(self._name, step)
        batch = Batch(
            RULES[self._name], coefficients, self._lr(config, step), bool(config["skip_zeros"]), stochastic, ()
        )
        if p.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("step() cannot be captured in a CUDA graph, since it counts steps on the host")
        return _Work(
            batch, settings.max_unorm, functools.partial(_add_over_shards, p) if _state.is_sharded(p) else None
        )

    def _plan(self) -> tuple[list[_Work], list[tuple[Tensor, dict[str, Any], bool]]]:
        """The checked work of a step, and each parameter that it moves with its state and whether that is new."""
        rule, overrides = RULES[self._name], GlobalOptimManager.get_instance()._by_id()
        works: dict[tuple[Any, ...], _Work] = {}
        moved, index = [], -1
        for group in self.param_groups:
            for p in group["params"]:
                index += 1
                if (g := p.grad) is None:
                    continue
                override = overrides.get(id(p))
                config = group if override is None else group | override
                state = self.state.get(p)
                if new := not state:
                    coded = config["optim_bits"] == 8 and p.numel() >= config["min_8bit_size"]
                    start = config.get("initial_accumulator_value", 0)
                    state = _state.fresh(p, rule, coded, config["max_unorm"] > 0, start)
                assert state is not None
                step, get = state["step"] + 1, state.get
                seed = _step.seed_of(step, index) if config["stochastic_rounding"] else 0
                slot = Slot(p, g, state["state1"], get("state2"), get("absmax1"), get("absmax2"), seed)
                sharding = None
                if type(p) is not torch.nn.Parameter and _state.is_sharded(p):
                    slot, sharding = _state.local_slot(slot), (p.device_mesh, p.placements)
                contiguous = _step.check_slot(rule, slot)
                settings = id(group), override and repr(override), step
                ragged = p.numel() % 16 > 0  # such a tensor would keep its whole launch from using wide loads
                key = settings, p.device, p.dtype, g.dtype, slot.absmax1 is None, ragged, sharding
                if (work := works.get(key)) is None:
                    work = works[key] = self._work(config, step, p)
                work.contiguous &= contiguous
                work.slots.append(slot)
                moved.append((p, state, new))
        return list(works.values()), moved

    @torch._disable_dynamo  # nothing is left to fuse, and tracing would start again whenever a rate or a count changed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step. If any tensor or setting is refused, nothing has changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            works, moved = self._plan()
            for work in works:
                _step.run(work.batch._replace(slots=work.slots), work.contiguous, work.max_unorm, work.combine)
        for p, state, new in moved:
            state["step"] += 1
            if new:
                self.state[p] = state
        torch.autograd.graph.increment_version([p for p, _, _ in moved])
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state in bitsandbytes' layout."""

        def wrap(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = {index: _state.stored(state) for index, state in saved["state"].items()}
            for group in saved["param_groups"]:
                group["format_version"] = FORMAT_VERSION

        with self.register_state_dict_post_hook(wrap, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of our state or of bitsandbytes'. Settings that were not saved keep their present values."""
        states: dict[Tensor, dict[str, Any]] = {}

        def take_states(_: Any, saved: dict[str, Any]) -> dict[str, Any]:  # torch would cast them to p's dtype
            sizes = [[len(group["params"]) for group in side] for side in (self.param_groups, saved["param_groups"])]
            if sizes[0] != sizes[1]:
                raise ValueError(f"state_dict must have groups of {sizes[0]} parameters, got {sizes[1]}")
            groups = []
            for ours, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                group = {key: ours[key] for key in self.defaults} | theirs
                check_choice("format_version", group.pop("format_version", 1), (FORMAT_VERSION,))
                groups.append(self._checked(group))
                for p, index in zip(ours["params"], theirs["params"], strict=True):
                    if index in saved["state"]:
                        states[p] = _state.restored(saved["state"][index], p, RULES[self._name], f"state[{index!r}]")
            return saved | {"state": {}, "param_groups": groups}

        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
