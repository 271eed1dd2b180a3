"""FSDP2 over packed weights.

FSDP2 shards only parameters, and before torch 2.13 only float ones. So each packed buffer becomes a frozen parameter
of float32 words that are its bytes. Many such words are NaNs, and any arithmetic would spoil them, as would a cast;
FSDP2 and its checkpoints only copy float32. A 16-bit view would not do: CUDA's `_foreach_copy_` widens it on the way.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..layers import PackedModule, QuantizedEmbedding
from .split import SplitModule

_TABLE_BYTES = 1024  # a buffer of no more than this stays whole on every rank


class _Words(PackedModule):
    """Goes in front of a packed module's own class."""

    _views: dict[str, tuple[torch.dtype, torch.Size]]  # what each parameter of words stands for

    def tensors(self, part: str = "") -> dict[str, Tensor]:
        tensors = super().tensors(part)
        for key, name in self.parts[part].attributes.items():
            if isinstance(tensors[key], DTensor):
                raise RuntimeError(f"{name} is sharded: call the module given to fully_shard, or its unshard(), first")
            if name in self._views:  # a view, so that what autograd saves is freed and filled again with the words
                dtype, shape = self._views[name]
                tensors[key] = tensors[key].detach().view(-1).view(dtype)[: shape.numel()].view(shape)
        return tensors

    def _rearranged(self, stored: bool) -> dict[str, Tensor]:
        return {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (dtype := fn(torch.empty(0, dtype=torch.float32)).dtype) != torch.float32:
            raise ValueError(f"dtype must be set before fully_shard, since a cast to {dtype} would ruin packed weights")
        return super()._apply(fn, recurse)

    # Past the layer's own class, which may translate its state to another library's.

    def _save_to_state_dict(self, *arguments: Any) -> None:
        PackedModule._save_to_state_dict(self, *arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        PackedModule._load_from_state_dict(self, *arguments)


@functools.cache
def _with_words(kind: type) -> type:
    return type(kind.__name__, (_Words, kind), {})


def _make_words(module: Any, device: torch.device) -> None:
    if any(buffer.is_meta for buffer in module.buffers()):
        raise ValueError("module must hold its packed weights, but they are on the meta device: load it on the CPU")
    module.to(device)  # first, since the device decides how they are arranged
    views, arranged = {}, set(module._rearranged(stored=True))
    for name in [name for part in module.parts.values() for name in part.attributes.values()]:
        if (buffer := module._buffers.get(name)) is not None and buffer.nbytes > _TABLE_BYTES:
            views[name] = buffer.dtype, buffer.shape
            words = F.pad(buffer.reshape(-1).view(torch.uint8), (0, -buffer.nbytes % 4)).view(torch.float32)
            # Another shape, or a checkpoint of bytes in one device's order would load on another in silence.
            setattr(module, name, nn.Parameter(words[:, None] if name in arranged else words, requires_grad=False))
    kind: type = type(module)
    module.__class__, module._views = _with_words(kind), views


def _no_view(module: nn.Module, _: Any, y: Tensor) -> Tensor:
    """Changing a view in place would drop the hook by which FSDP2 gathers the weights for the backward pass."""
    return y.clone() if y.requires_grad and y._is_view() else y


def _device_of(mesh: DeviceMesh | None) -> torch.device:
    """Where FSDP2 will put the shards."""
    if mesh is not None:
        return torch.device(mesh.device_type)
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def fully_shard(module: Any, *, mesh: DeviceMesh | None = None, **options: Any) -> Any:
    """`torch.distributed.fsdp.fully_shard`, with its arguments, that shards packed weights too.

    Call it on each block and then on the model, after adapters are added and before the optimizer is made. Experts
    that `ExpertParallel` has split over the same ranks are left as they are.
    """
    roots = module if isinstance(module, Sequence) else [module]
    packed = dict.fromkeys(each for root in roots for each in root.modules() if isinstance(each, PackedModule))
    ignored = set(options.pop("ignored_params", None) or ())
    ranks = range(torch.distributed.get_world_size()) if mesh is None else mesh.mesh.flatten().tolist()
    for each in packed:
        if isinstance(each, SplitModule) and set(each.mesh.mesh.tolist()) == set(ranks):
            ignored.update(each.parameters())
    fresh = [each for each in packed if not isinstance(each, _Words | SplitModule | fsdp.FSDPModule) and each.parts]
    if any(getattr(each, "mode", None) == "train-fixW" for each in fresh):
        raise ValueError("mode must be 'eval' or 'train-recons', got 'train-fixW', which keeps a whole dense matrix")

    options |= {"mesh": mesh, "ignored_params": ignored}
    policy = options.get("mp_policy") or fsdp.MixedPrecisionPolicy()
    for each in fresh:
        _make_words(each, _device_of(mesh))
        if policy.param_dtype is not None:  # it would cast the words, so they get an all-gather of their own
            each.register_forward_hook(_no_view)
            uncast = fsdp.MixedPrecisionPolicy(reduce_dtype=policy.reduce_dtype)
            settings: dict[str, Any] = options | {"mp_policy": uncast}
            if isinstance(each, QuantizedEmbedding):  # a tied head reads it at the other end of the model
                settings |= {
                    "mp_policy": replace(uncast, output_dtype=policy.param_dtype),
                    "reshard_after_forward": False,
                }
            fsdp.fully_shard(each, **settings)
    return fsdp.fully_shard(module, **options)
