"""A parameter's state: how it starts, how it is sharded, and how it is stored."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._checks import check_int, check_tensor
from .._rules import ADAM, ADEMAMIX, BLOCK, Slots
from .._step import check_table
from .._tables import builtin

WRAPPER = "__bnb_optimizer_quant_state__"
TABLES = {"qmap1": "signed", "qmap2": "unsigned"}
Tables = dict[tuple[str, torch.device], Tensor]  # the copies that one optimizer's states share


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor. Their module takes long to import, and without it there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def sharding(p: Any) -> Any:
    return is_sharded(p) and (p.device_mesh, p.placements)


def _local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def _as_shard(local: Tensor, p: Any, shape: tuple[int, ...], placements: list[Any]) -> Tensor:
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return type(p).from_local(local, p.device_mesh, placements, shape=torch.Size(shape), stride=strides)


def _zero_values(p: Any, lead: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    local = _local(p).new_zeros((*lead, *_local(p).shape), dtype=dtype)
    if not is_sharded(p):
        return local
    placements = list(p.placements)
    for i, placement in enumerate(placements):
        if lead and hasattr(placement, "dim"):
            strided = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
            placements[i] = type(placement)(placement.dim + 1, **strided)
    return _as_shard(local, p, (*lead, *p.shape), placements)


def _zero_scales(p: Any, lead: tuple[int, ...]) -> Tensor:
    """Each shard has blocks of its own. Its scales are a DTensor too, or a checkpoint would keep only one rank's.

    Where shards hold whole blocks of whole rows, these are the blocks of the whole tensor, and a checkpoint can be
    resharded. Otherwise each shard has a row of scales, so that loading on another number of ranks fails on the shape.
    """
    if not is_sharded(p):
        return p.new_zeros(*lead, -(-p.numel() // BLOCK), dtype=torch.float32)
    from torch.distributed.tensor import Replicate, Shard

    largest, shards = list(p.shape), 1
    for placement, ranks in zip(p.placements, p.device_mesh.shape, strict=True):
        if hasattr(placement, "dim"):
            largest[placement.dim], shards = -(-largest[placement.dim] // ranks), shards * ranks
    blocks = -(-max(math.prod(largest), _local(p).numel()) // BLOCK)
    whole = blocks * BLOCK * shards == p.numel() and all(at in (Shard(0), Replicate()) for at in p.placements)
    shape, mine = ((shards * blocks,), (blocks,)) if whole else ((shards, blocks), (1, blocks))
    placements = [Shard(len(lead)) if hasattr(at, "dim") else Replicate() for at in p.placements]
    return _as_shard(_local(p).new_zeros(*lead, *mine, dtype=torch.float32), p, (*lead, *shape), placements)


def fresh(p: Tensor, rule: int, coded: bool, clipped: bool, tables: Tables, start: float = 0.0) -> dict[str, Any]:
    """The state before the first step. Every value of `state1` is `start`."""
    state: dict[str, Any] = {"step": 0}
    for i, lead in enumerate([(2,), ()] if rule == ADEMAMIX else [(), ()] if rule == ADAM else [()], 1):
        state[f"state{i}"] = _zero_values(p, lead, torch.uint8 if coded else torch.float32)
        if coded:
            state[f"absmax{i}"] = _zero_scales(p, lead)
            if (key := (TABLES[f"qmap{i}"], p.device)) not in tables:
                tables[key] = builtin(*key).clone()
            state[f"qmap{i}"] = tables[key]
    if start:  # code 255 is 1
        _local(state["absmax1" if coded else "state1"]).fill_(start)
    if start and coded:
        _local(state["state1"]).fill_(255)
    if clipped:  # bitsandbytes needs it to load this state
        state["unorm_vec"] = _local(p).new_zeros(1, dtype=torch.float32)
    return state


def local_slots(slots: Slots) -> Slots:
    """This rank's part of DTensor parameters with the same placements."""
    placements = getattr(slots.p[0], "placements", ())
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"a DTensor parameter must be sharded or replicated, got placements {placements}")
    grads: list[Any] = slots.g
    slots = slots._replace(
        g=[g if g.placements == placements else g.redistribute(placements=placements) for g in grads]
    )
    slots = slots.mapped(_local)

    def used(column: list[Tensor] | None) -> list[Tensor] | None:  # a short shard leaves its last scales unused
        return column and [scales[..., : -(-p.numel() // BLOCK)] for p, scales in zip(slots.p, column, strict=True)]

    return slots._replace(absmax1=used(slots.absmax1), absmax2=used(slots.absmax2))


def stored(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state with its tensors under one key, out of reach of code that casts state to the parameter's dtype."""
    inner = {
        key: value for key, value in state.items() if key[:-1] in ("state", "absmax", "qmap") or key == "unorm_vec"
    }
    inner |= {key: inner[key].clone() for key in TABLES if key in inner}  # safetensors refuses shared tensors
    return {key: value for key, value in state.items() if key not in inner} | ({WRAPPER: inner} if inner else {})


def restored(saved: Mapping[str, Any], p: Tensor, rule: int, tables: Tables, label: str) -> dict[str, Any]:
    """A checked copy of a stored state, on p's device. Its bit width is the one it was stored with."""
    saved = {**{key: value for key, value in saved.items() if key != WRAPPER}, **saved.get(WRAPPER, {})}
    if not saved:
        return {}
    state = fresh(p, rule, getattr(saved.get("state1"), "dtype", None) == torch.uint8, "unorm_vec" in saved, tables)
    if "state2" in saved and "state2" not in state:
        raise ValueError(f"{label} must have one state for this optimizer, got state2 as well")
    for key, target in state.items():
        name, value = f"{label}[{key!r}]", saved.get(key)
        if key == "step":
            state[key] = int(value) if isinstance(value, Tensor | float) else value
            check_int(name, state[key], 0)
        elif key in TABLES:
            check_table(name, value, TABLES[key])
        else:
            check_tensor(name, value, (target.dtype,), shape=target.shape)
            _copy(target, value, name)
    return saved | state


def _copy(target: Any, value: Any, name: str) -> None:
    if is_sharded(value) and not is_sharded(target):
        raise TypeError(f"{name} must be a plain tensor, like its parameter, got a DTensor")
    if is_sharded(target) and not is_sharded(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    if is_sharded(target) and value.placements != target.placements:
        raise ValueError(f"{name} must have placements {target.placements}, got {value.placements}")
    _local(target).copy_(_local(value))
