"""A packed module of which each rank holds one part."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ..formats.base import Axis, Cut, Split
from ..layers.packed import PackedModule, Part, attribute


def with_summed_gradient(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """x, which all ranks hold alike, for a use in which each rank finds only its share of the gradient."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    return DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, as mesh['tp'] has, got shape {list(mesh.shape)}")


def splits_of(module: PackedModule, axis: Axis, ranks: int) -> dict[str, Split]:
    """How each of its weights splits. Raises ValueError, having changed nothing, if one cannot."""
    if isinstance(module, SplitModule) or any(isinstance(p, DTensor) for p in module.parameters()):
        raise ValueError("module must be whole, but is already split over ranks")
    if not module.parts:
        raise ValueError("module must hold a packed weight, but keeps a float one: set has_fp16_weights=False")
    splits = {name: part.format.split(axis, ranks) for name, part in module.parts.items()}
    for name, split in splits.items():
        now, needed = module.parts[name].format.to_dict(), split.whole.to_dict()
        if keys := [key for key in needed if now.get(key) != needed[key]]:
            has, needs = (", ".join(f"{key}={each.get(key)}" for key in keys) for each in (now, needed))
            raise ValueError(
                f"module must have been quantized to split its {axis} in {ranks}, as with {needs}, got {has}: "
                f"quantize the original with format.split({axis!r}, {ranks}).whole"
            )
    return splits


def _own_slice(whole: Tensor, cut: Cut | None, mesh: DeviceMesh, source: int | None) -> Tensor:
    """A copy, so that the whole can be freed. It travels as bytes, since neither NCCL nor gloo has int16."""
    shaped = whole.detach().reshape(cut.shape if cut and cut.shape else whole.shape).contiguous()
    placement = Shard(cut.dim) if cut else Replicate()
    local = distribute_tensor(shaped.view(torch.uint8), mesh, [placement], src_data_rank=source).to_local()
    return local.clone(memory_format=torch.contiguous_format).view(whole.dtype)


class SplitModule(PackedModule):
    """Its `parts` describe this rank's share.

    Parameters are DTensors. Buffers are plain, so that they can be arranged for the device, and are DTensors only in
    the state dict. There they have the whole's values, and so a checkpoint does not depend on the number of ranks.
    """

    mesh: DeviceMesh
    _whole_constants: dict[str, Tensor]
    _cut_buffers: dict[str, tuple[int, torch.Size, torch.Size]]  # the dim, the slice's shape, and the stored shape

    @classmethod
    def _take_over(
        cls, module: Any, axis: Axis, splits: dict[str, Split], mesh: DeviceMesh, source: int | None, *experts: int
    ) -> None:
        """Turns `module` into one of these, in place, since `parallelize_module` ignores what a style returns."""
        constants, cut_buffers, held = module.constants(), {}, dict[str, Tensor]()
        parts = {}
        for part, split in splits.items():
            stored = split.part.stored_stack(*experts) if experts else split.part.stored()
            tensors = dict(split.prepared(split.whole.as_stored(module.tensors(part))))
            cuts = {**split.cuts} if axis == "inputs" else {**split.cuts, "bias": Cut(0)}
            if (bias := getattr(module, attribute(part, "bias"))) is not None:
                tensors["bias"] = bias
            for key, whole in tensors.items():
                name, cut = attribute(part, key), cuts.get(key)
                local = _own_slice(whole, cut, mesh, source)
                if isinstance(whole, nn.Parameter):
                    shard = DTensor.from_local(local, mesh, [Shard(cut.dim) if cut else Replicate()])
                    held[name] = nn.Parameter(shard, whole.requires_grad)
                else:
                    held[name] = local.view(stored[key].shape)
                    if cut:
                        cut_buffers[name] = cut.dim, local.shape, stored[key].shape
            parts[part] = Part(split.part, {key: attribute(part, key) for key in stored})
        for old in module.parts.values():
            for name in old.attributes.values() - held.keys():
                delattr(module, name)
        device = next(iter(held.values())).device
        for name, tensor in (held | {name: constant.to(device) for name, constant in constants.items()}).items():
            setattr(module, name, tensor)
        module.__class__, module.mesh, module.parts = cls, mesh, parts
        module._whole_constants, module._cut_buffers = constants, cut_buffers
        module.arrange()

    def _local(self, tensor: Any) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        local = tensor.to_local()
        return with_summed_gradient(local, self.mesh) if tensor.placements[0].is_replicate() else local

    def tensors(self, part: str = "") -> dict[str, Tensor]:
        return {key: self._local(tensor) for key, tensor in super().tensors(part).items()}

    def constants(self) -> dict[str, Tensor]:
        return self._whole_constants

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, (dim, shape, _) in self._cut_buffers.items():
            local = destination[prefix + name].reshape(shape)
            destination[prefix + name] = DTensor.from_local(local, self.mesh, [Shard(dim)])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state = dict(state_dict)
        for name, (dim, shape, stored) in self._cut_buffers.items():
            if (found := state.get(prefix + name)) is None:
                continue
            if not isinstance(found, DTensor) or (found.placements, found.to_local().shape) != ((Shard(dim),), shape):
                rest[-1].append(
                    f"{prefix}{name} must be a DTensor cut along dim {dim} into shards of {list(shape)}, "
                    f"got a {type(found).__name__} of {list(found.shape)}: load whole weights before splitting them"
                )
                return
            state[prefix + name] = found.to_local().reshape(stored)
        super()._load_from_state_dict(state, prefix, *rest)
