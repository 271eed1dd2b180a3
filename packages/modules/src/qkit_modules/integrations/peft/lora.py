"""PEFT's LoRA layer over a packed one."""

import dataclasses
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from ...layers import QuantizedLinear
from ...layers.packed import autocast

_STARTS = (True, False, "gaussian", "eva")  # the others read or change the dense weight


def check_settings(config: Any) -> None:
    """PEFT would take the packed bytes for a weight."""
    if config.init_lora_weights not in _STARTS:
        rule = f"one of {', '.join(map(repr, _STARTS))} for quantized layers"
        raise ValueError(f"init_lora_weights must be {rule}, got {config.init_lora_weights!r}")
    for field in dataclasses.fields(config):
        if field.metadata.get("is_lora_variant") and (value := getattr(config, field.name)):
            raise ValueError(f"{field.name} must be left out, since quantized layers take plain LoRA, got {value!r}")


def _is_bare(module: nn.Module) -> bool:
    """Whether nothing, such as FSDP or offloading, has hooked into the module's call."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return not hooks and "forward" not in vars(module)


def _may_multiply(x: Tensor, weight: Tensor) -> bool:
    """Whether an adapter may run in the dtype of x. float16 has too little range, and a CPU is slow in bfloat16."""
    if type(weight) is not nn.Parameter or x.is_meta:
        return False
    if torch.is_autocast_enabled(device := x.device.type):
        return x.dtype == torch.get_autocast_dtype(device)
    return x.dtype == weight.dtype or (x.dtype == torch.bfloat16 and device != "cpu")


class LoraLinear(lora.Linear):
    """Merging makes the layer dense, since rounding the sum to the format again would lose most of the adapter.

    Args:
        dtype: That of the model's dense layers.
    """

    def __init__(self, base_layer: nn.Module, adapter_name: str, *, dtype: torch.dtype, **options: Any) -> None:
        self.dense_dtype = dtype
        super().__init__(base_layer, adapter_name, **options)
        self.fan_in_fan_out = False  # a packed weight is [out, in] even where the dense one was not
        self._packed: list[QuantizedLinear] = []  # while merged; in a list, so that it is no submodule

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.dense_dtype = fn(torch.empty(0, dtype=self.dense_dtype)).dtype
        return super()._apply(fn, recurse)

    def _get_in_out_features(self, module: Any) -> tuple[int, int]:
        return module.in_features, module.out_features

    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[torch.device, torch.dtype]:
        return base_layer.weight.device, self.dense_dtype

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: Any, **options: Any) -> None:
        check_settings(config)
        super().update_layer(adapter_name, r, lora_alpha, config, **options)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """For one adapter, a single `addmm` scales and adds, where PEFT makes several passes over the output."""
        parts: Any = self._modules
        names = self.active_adapters
        if args or kwargs or len(names) != 1 or self.merged or self.disable_adapters or torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        # By their dicts: `getattr` finds a submodule only after two misses.
        (name,), base, downs = names, parts["base_layer"], parts["lora_A"]._modules
        if name not in downs or self.lora_bias[name] or x.dim() < 2:
            return super().forward(x)
        down, up, dropout = downs[name], parts["lora_B"]._modules[name], parts["lora_dropout"]._modules[name]
        x, weight = autocast(x), down.weight
        if not (_is_bare(base) and _is_bare(down) and _is_bare(up) and _may_multiply(x, weight)):
            return super().forward(x)
        rows = x.flatten(0, -2)
        y, low = base(rows), F.linear(dropout(rows), weight.to(x.dtype))
        add = y.addmm if y._is_view() else y.addmm_  # autograd would pay for changing a view with copies
        return add(low, up.weight.to(x.dtype).T, alpha=self.scaling[name]).view(*x.shape[:-1], self.out_features)

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if not (names := [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]):
            return
        names = [*self.merged_adapters, *dict.fromkeys(names)]
        packed = self._packed_layer()
        weight, bias = packed.dequantize().clone(), packed.bias
        for name in names:  # in float32, so that the sum is rounded once
            down, up = self.lora_A[name], self.lora_B[name]
            weight.addmm_(up.weight.float(), down.weight.float(), alpha=self.scaling[name])
            if up.bias is not None:
                if bias is None:
                    raise ValueError(f"adapter {name!r} has lora_bias=True, so the layer must have a bias to merge it")
                bias = nn.Parameter((bias + up.bias * self.scaling[name]).to(bias.dtype), bias.requires_grad)
        dense = nn.Linear(packed.in_features, packed.out_features, False, "meta").train(self.training)
        dense.weight, dense.bias = nn.Parameter(weight.to(self.dense_dtype).contiguous(), False), bias
        if safe_merge and not all(tensor.isfinite().all() for tensor in dense.parameters()):
            raise ValueError(f"merged weights must be finite, but are not with {', '.join(map(repr, names))}")
        self.base_layer, self._packed, self.merged_adapters = dense, [packed], names

    def unmerge(self) -> None:
        """Exact: the packed layer comes back."""
        if not self.merged:
            warnings.warn("no adapter is merged, so there is nothing to unmerge", stacklevel=2)
            return
        self.base_layer, self._packed, self.merged_adapters = self._packed_layer(), [], []

    def _packed_layer(self) -> Any:
        if not self._packed:
            return self.base_layer
        return self._packed[0].to(next(self.base_layer.parameters()).device).train(self.training)
