"""Tensor parallelism: torch's two styles, which here take packed layers too."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from ..formats.base import Axis
from ..layers import PackedModule, QuantizedLinear
from ..layers.packed import autocast
from .split import SplitModule, check_mesh, splits_of


class SplitLinear(SplitModule):
    """A packed linear layer whose outputs, or inputs, are divided among ranks. Its sizes are those of the whole."""

    in_features: int
    out_features: int
    bias: DTensor | None
    compute_dtype: torch.dtype | None = None
    axis: Axis
    layouts: tuple[Placement, Placement]  # of x as it comes, and of the result
    use_local_output: bool

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.parts[""].format.matmul(x.to(self.compute_dtype or x.dtype), self.tensors(), bias).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        x = autocast(x)
        whole = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh, self.layouts[:1])
        if whole.shape[-1:] != (self.in_features,):
            shapes = f"[..., in_features={self.in_features}] over all ranks, got {list(whole.shape)}"
            raise ValueError(f"x must have shape {shapes} as {whole.placements[0]!r}")
        features = Shard(whole.dim() - 1)
        if self.axis == "outputs":
            local = whole.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
            y = DTensor.from_local(self._product(local, self._local(self.bias)), self.mesh, [features])
        else:
            local = whole.redistribute(placements=[features]).to_local()
            y = DTensor.from_local(self._product(local, None), self.mesh, [Partial()])
        result: Any = y.redistribute(placements=self.layouts[1:])
        if self.axis == "inputs" and self.bias is not None:  # once, and not on every rank
            local = self.bias.to_local().to(y.dtype)  # the way back through `from_local` makes its gradient whole
            result = result + DTensor.from_local(local, self.mesh, [Replicate()])
            result = result.redistribute(placements=self.layouts[1:])
        return result.to_local() if self.use_local_output else result

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self.axis} over {self.mesh.size()} ranks"


class _Packed(parallel.ParallelStyle):
    axis: ClassVar[Axis]
    input_layouts: tuple[Placement]
    output_layouts: tuple[Placement]
    use_local_output: bool

    def _check(self, module: nn.Module, ranks: int) -> None:
        """Raises what `_apply` would, and changes nothing."""
        if isinstance(module, QuantizedLinear | SplitLinear):
            splits_of(module, self.axis, ranks)
        elif not isinstance(module, nn.Linear | nn.Embedding):
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise TypeError(f"module must be a packed layer, nn.Linear or nn.Embedding, with no adapter, got {kind}")

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        check_mesh(device_mesh)
        self._check(module, device_mesh.size())
        if not isinstance(module, PackedModule):
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        splits = splits_of(module, self.axis, device_mesh.size())
        SplitLinear._take_over(module, self.axis, splits, device_mesh, self.src_data_rank)
        layouts = *self.input_layouts, *self.output_layouts
        vars(module).update(axis=self.axis, layouts=layouts, use_local_output=self.use_local_output)
        vars(module).pop("_kept", None)  # a dense copy of the whole
        return module


class ColwiseParallel(_Packed, parallel.ColwiseParallel):
    """torch's style, with its arguments: each rank holds and computes a share of a layer's outputs.

    A trellis layer is cut between its blocks. With none, it needs `rcp` 2 and a `tp_rank` that the ranks divide.
    """

    axis = "outputs"


class RowwiseParallel(_Packed, parallel.RowwiseParallel):
    """torch's style, with its arguments: each rank holds a share of a layer's inputs, and the results are summed.

    A trellis layer is cut between its blocks. With none, it needs `rcp` 1 and a `tp_rank` that the ranks divide.
    """

    axis = "inputs"
