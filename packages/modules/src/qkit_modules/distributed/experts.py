"""Expert parallelism: each rank holds a run of the experts."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from qkit_routing import GatherIndx, RoutingData, ScatterIndx, combine, dispatch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ParallelStyle

from ..formats import Rows
from ..layers import Experts, MoE
from ..layers.packed import autocast
from .split import SplitModule, check_mesh, splits_of, with_summed_gradient


class SplitExperts(SplitModule, Experts):
    """`num_experts` counts those of all ranks, and `dequantize` gives this rank's."""

    same_tokens: bool

    def _bias(self, part: str) -> Tensor | None:
        return self._local(super()._bias(part))

    def routed(self, x: Tensor, data: RoutingData, gather: GatherIndx, scatter: ScatterIndx) -> Tensor:
        assert data.expt_hist is not None
        counts = data.expt_hist.view(self.mesh.size(), -1)
        if self.same_tokens:
            return self._summed(autocast(x), counts, data, gather, scatter)
        return combine(self._exchanged(dispatch(autocast(x), data, gather), counts), data, scatter)

    def _all_to_all(self, x: Tensor, received: Sequence[int], sent: Sequence[int]) -> Tensor:
        pending = collectives.all_to_all_single(x.contiguous(), list(received), list(sent), self.mesh)
        return collectives.wait_tensor(pending)

    def _exchanged(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Sends rows, sorted by expert, to their experts' ranks, and returns the results. `counts` is by rank."""
        ranks, per_rank = counts.shape
        ours = F.pad(counts, (0, 1), value=int(rows.requires_grad))
        theirs = self._all_to_all(ours, [1] * ranks, [1] * ranks)
        on_host = torch.stack([ours, theirs]).cpu()  # the one wait for the device: all-to-all takes its sizes as a list
        sent, received = on_host[..., :per_rank].sum(2).tolist()
        if on_host[1, :, per_rank].any() and not rows.requires_grad:  # or the others would wait for its backward pass
            rows = rows.detach().requires_grad_()
        x, arrived = self._all_to_all(rows[: sum(sent)], received, sent), theirs[:, :per_rank]

        experts = torch.arange(per_rank, device=x.device).repeat(ranks)
        order = experts.repeat_interleave(arrived.flatten(), output_size=len(x)).argsort(stable=True)
        sources = order.int()
        if not len(x):  # a row of no expert gives the parameters gradients of zero, so that all ranks step alike
            x, sources = F.pad(x, (0, 0, 0, 1)), F.pad(sources, (0, 1), value=-1)
        y = self._products(x, Rows(arrived.sum(0, dtype=counts.dtype), sources)).index_select(0, order.argsort())

        y = self._all_to_all(y, sent, received)
        return y if len(y) == len(rows) else F.pad(y, (0, 0, 0, len(rows) - len(y)))  # for dropped gates

    def _summed(self, x: Tensor, counts: Tensor, data: RoutingData, gather: GatherIndx, scatter: ScatterIndx) -> Tensor:
        """Every rank has every token, so none is sent. The rows are rotated, to bring this rank's to the front."""
        rank, gates = self.mesh.get_local_rank(), gather.src_indx
        first, places, size = counts[:rank].sum(), torch.arange(len(gates), device=x.device), max(len(gates), 1)
        sources = gates[(places + first) % size].where(places < counts[rank].sum(), -1)
        y = self._products(with_summed_gradient(x, self.mesh), Rows(counts[rank].clone(), sources, data.n_expts_act))
        if data.gate_scal is not None:
            data = dataclasses.replace(data, gate_scal=with_summed_gradient(data.gate_scal, self.mesh))
        share = combine(y.index_select(0, (places - first) % size), data, scatter)
        return DTensor.from_local(share, self.mesh, [Partial()]).full_tensor()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, over {self.mesh.size()} ranks"


class ExpertParallel(ParallelStyle):
    """For `parallelize_module`: gives each rank an equal run of the experts of an `Experts`, or of a `MoE`.

    Every rank must make every call, forward and backward, even with no tokens. An expert's gradient is the sum over
    all tokens that reached it.

    Args:
        same_tokens: By default each rank brings tokens of its own, which go to their experts and back by all-to-all.
            Set this if all ranks have the same, as under tensor parallelism: their experts' results are then summed.
    """

    def __init__(self, *, same_tokens: bool = False) -> None:
        super().__init__()
        self.same_tokens = same_tokens

    def _check(self, module: nn.Module, ranks: int) -> None:
        """Raises what `_apply` would, and changes nothing."""
        if not isinstance(module, Experts):
            kind = type(module).__name__
            raise TypeError(f"module must be qkit's Experts or MoE, got {kind}: quantize the model's experts first")
        if module.num_experts % ranks:
            raise ValueError(f"num_experts must be a multiple of the {ranks} ranks, got {module.num_experts}")
        splits_of(module, "experts", ranks)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        check_mesh(device_mesh)
        experts, ranks = module.experts if isinstance(module, MoE) else module, device_mesh.size()
        self._check(experts, ranks)
        assert isinstance(experts, Experts)
        splits, per_rank = splits_of(experts, "experts", ranks), experts.num_experts // ranks
        SplitExperts._take_over(experts, "experts", splits, device_mesh, self.src_data_rank, per_rank)
        vars(experts)["same_tokens"] = self.same_tokens
        return module
