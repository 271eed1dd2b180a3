"""What the optimizers share: groups, the step over many tensors, and the state dict."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .. import _step
from .._checks import check_int
from .._rules import RULES, Batch, Settings, Slots
from .._runtime._compat import without_dynamo
from .._runtime.checks import check_choice
from . import _plan, _state
from ._overrides import GlobalOptimManager

# Version 1 is bitsandbytes' layout, so a group without `format_version` is of that version too.
FORMAT_VERSION = 1
Group = dict[str, Any]


class _Work(NamedTuple):
    """Parameters that one call of the kernels can step, their states, and the arguments of `_step.run`."""

    parameters: list[Tensor]
    states: list[dict[str, Any]]
    arguments: tuple[Batch, bool, float, Callable[[Tensor], None] | None]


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

    def _checked(self, group: Group, running: bool = False) -> Group:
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
        _step.check_lr(group["lr"], running)
        self._settings(group | {"t_alpha": None, "t_beta3": None}, 1).check(self._name)
        return group

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if any(name in param_group for name in self._beta_names):
                betas = zip(self._beta_names, param_group.get("betas", self.defaults["betas"]), strict=True)
                param_group["betas"] = tuple(param_group.pop(name, beta) for name, beta in betas)
            self._checked(self.defaults | param_group)
        super().add_param_group(param_group)

    def _arguments(
        self, config: Group, step: int, first: Tensor, part: _plan.Part, slots: Slots, places: list[int]
    ) -> Any:
        """Those of `_step.run`. `places` counts the parameters among all of the optimizer's."""
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("step() cannot be captured in a CUDA graph, since it counts steps on the host")
        if config["stochastic_rounding"] and first.dtype == torch.bfloat16:
            slots = slots._replace(seeds=[_step.seed_of(step, places[i]) for i in part.members])
        settings = self._settings(self._checked(config, running=True), step)
        numbers = settings.coefficients(self._name, step), self._lr(config, step)
        batch = Batch(RULES[self._name], *numbers, bool(config["skip_zeros"]), slots, part.table)
        combine = functools.partial(_add_over_shards, first) if _state.is_sharded(first) else None
        return batch, part.contiguous, settings.max_unorm, combine

    @functools.cached_property
    def _tables(self) -> _state.Tables:
        return {}

    def _fresh_state(self, p: Tensor, config: Group) -> dict[str, Any]:
        coded = config["optim_bits"] == 8 and p.numel() >= config["min_8bit_size"]
        start = config.get("initial_accumulator_value", 0)
        return _state.fresh(p, RULES[self._name], coded, config["max_unorm"] > 0, self._tables, start)

    def _works(self) -> Iterator[_Work]:
        """The checked work of a step. It changes no tensor and no state."""
        overrides, start = GlobalOptimManager.get_instance()._by_id(), 0
        last_plans = vars(self).setdefault("_last_plans", {})  # an unpickled optimizer has none
        for index, group in enumerate(self.param_groups):
            grads = [p.grad for p in group["params"]]
            places = [start + i for i, g in enumerate(grads) if g is not None]
            ps, gs = [group["params"][place - start] for place in places], [g for g in grads if g is not None]
            start += len(grads)
            extras = [overrides.get(id(p), {}) for p in ps] if overrides else [{}] * len(ps)
            states = [
                self.state.get(p) or self._fresh_state(p, group | extra) for p, extra in zip(ps, extras, strict=True)
            ]
            last_extras, parts = last_plans.get(index, (None, []))
            plan = _plan.repeat(parts, ps, gs, states) if extras == last_extras else None
            plan = plan or _plan.make(RULES[self._name], ps, gs, states, extras)
            last_plans[index] = extras, [part for part, _ in plan]
            for part, slots in plan:
                i = part.members[0]
                arguments = self._arguments(group | extras[i], states[i]["step"] + 1, ps[i], part, slots, places)
                yield _Work([ps[i] for i in part.members], [states[i] for i in part.members], arguments)

    @without_dynamo  # nothing is left to fuse, and tracing would start again whenever a rate or a count changed
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One step. If any tensor or setting is refused, nothing has changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for parameters, states, arguments in list(self._works()):
                _step.run(*arguments)
                for state in states:
                    state["step"] += 1
                if states[0]["step"] == 1:
                    self.state.update(zip(parameters, states, strict=True))
                torch.autograd.graph.increment_version(parameters)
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
                group = {key: ours[key] for key in self.defaults if key in ours} | theirs
                check_choice("format_version", group.pop("format_version", 1), (FORMAT_VERSION,))
                groups.append(self._checked(group, running=True))
                for p, index in zip(ours["params"], theirs["params"], strict=True):
                    if index in saved["state"]:
                        own, label = saved["state"][index], f"state[{index!r}]"
                        states[p] = _state.restored(own, p, RULES[self._name], self._tables, label)
            return saved | {"state": {}, "param_groups": groups}

        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
