"""PEFT's LoRA on a parameter, over a packed stack of experts. Its tensors are those that a dense stack would have."""

from typing import Any, cast

import torch
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from ...layers.moe import LowRank
from .lora import check_settings


def _dense_shape(experts: Any, part: str) -> tuple[int, ...]:
    return experts.num_experts, *experts.parts[part].format.shape[:: -1 if experts.was_transposed else 1]


class ParamWrapper(layer.ParamWrapper):  # PEFT knows it by this name
    """The two thin products run beside the packed one. Merging leaves them so, until the adapter is unloaded.

    Args:
        dtype: That of the model's dense layers.
    """

    def __init__(self, base_layer: nn.Module, adapter_name: str, *, dtype: torch.dtype, **options: Any) -> None:
        self.dense_dtype = dtype
        super().__init__(base_layer, adapter_name, **options)

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **options: Any) -> None:
        check_settings(config)
        super().update_layer(adapter_name, r, lora_alpha, config, **options)

    def get_param(self) -> Tensor:
        """It has the dense stack's shape, dtype and device, and no memory."""
        experts: Any = self.get_base_layer()
        like = experts.tensors(self.parameter_name)["weight"].new_zeros((), dtype=self.dense_dtype)
        return like.expand(_dense_shape(experts, self.parameter_name))

    def _terms(self, names: list[str]) -> list[LowRank]:
        terms, experts = [], self.get_base_layer()
        downs, ups = cast(tuple[Any, Any], (self.lora_A, self.lora_B))
        for name in filter(self.lora_A.__contains__, names):
            down = downs[name].weight.unflatten(0, (self.num_experts, -1))
            up = ups[name].weight.unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)
            if experts.was_transposed != experts.is_transposed:  # PEFT has taken its inputs for its outputs
                down, up = up.mT, down.mT
            terms.append(LowRank(self.parameter_name, down, up * self.scaling[name]))
        return terms

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        if self.disable_adapters:
            self.unmerge()
        experts: Any = self.get_base_layer()
        with experts.adding(self._terms([] if self.disable_adapters else self.merged_adapters or self.active_adapters)):
            return self.base_layer(x, *args, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if safe_merge and not all(tensor.isfinite().all() for term in self._terms(names) for tensor in term[1:]):
            raise ValueError(f"merged weights must be finite, but are not with {', '.join(map(repr, names))}")
        self.merged_adapters += names

    def unmerge(self) -> None:
        self.merged_adapters = []

    @torch.no_grad()
    def unload_and_optionally_merge_module(self, merge: bool, safe_merge: bool, adapter_names: Any) -> nn.Module:
        """The experts keep the terms that were merged, and `settle` then makes them dense."""
        if merge:
            self.merge(safe_merge, adapter_names)
        experts: Any = self.get_base_layer()
        experts.added = (*experts.added, *self._terms(self.merged_adapters))
        if isinstance(self.base_layer, ParamWrapper):
            self.base_layer.unload_and_optionally_merge_module(merge, safe_merge, adapter_names)
        return experts
