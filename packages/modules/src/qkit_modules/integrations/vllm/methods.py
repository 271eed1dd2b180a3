"""vLLM's quantization methods for packed layers.

vLLM's models read a checkpoint under its source's names, and only they know which layer each name goes to. So they are
given that dense checkpoint, with an `Undecoded` for each packed matrix. A layer learns its format from what arrives.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype

from ... import _compat
from ..._runtime.warning import warn_slow
from ...checkpoints.description import METHOD, ties_head
from ...formats import QuantizedWeight, unpacked
from .checkpoint import Checkpoint, Undecoded, block_of
from .shares import Share, sealed_experts, sealed_lookup, sealed_product

_PLACES = {"q": 0, "k": 1, "v": 2}


@functools.lru_cache(1)
def _open(model: str, revision: str | None, cache: str | None, dtype: torch.dtype, trust: bool) -> Checkpoint:
    if not Path(model).is_dir():
        wanted = ["*.json", "*.safetensors", *["*.py"] * trust]
        model = huggingface_hub.snapshot_download(model, revision=revision, cache_dir=cache, allow_patterns=wanted)
    with torch.device("cpu"), set_default_torch_dtype(torch.float32), _compat.own_configs():
        return Checkpoint(Path(model), dtype, trust)


def _checkpoint(config: Any, loading: Any) -> Checkpoint:
    return _open(config.model, config.revision, loading.download_dir, config.dtype, config.trust_remote_code)


def _product(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    y = layer.qkit_product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], layer.qkit_product.width)
    return y if bias is None else y + bias


class LinearMethod(LinearMethodBase):
    """A layer to which only dense weights come is handed back to vLLM's own method."""

    def create_weights(self, layer: Any, *arguments: Any, **named: Any) -> None:
        self.arguments, self.named, self.device = arguments, named, torch.empty(0).device
        self.arrived: list[tuple[list[int], Tensor, tuple[Any, ...]]] = []
        layer.register_parameter("weight", nn.Parameter(torch.empty(0, dtype=layer.params_dtype), requires_grad=False))
        layer.weight.weight_loader = functools.partial(self._load, layer)

    def _load(self, layer: Any, _: Tensor, tensor: Tensor, shard: Any = None) -> None:
        given = shard if isinstance(shard, tuple) else [_PLACES.get(shard, shard)]
        places = range(len(layer.output_partition_sizes)) if shard is None else given
        self.arrived.append((list(places), tensor, () if shard is None else (shard,)))

    def _share(self, layer: Any, places: list[int], tensor: Tensor) -> Share:
        inputs, outputs, start = range(layer.input_size), [], 0
        rank, ranks = layer.tp_rank, layer.tp_size
        if (own := getattr(layer, "input_size_per_partition", layer.input_size)) < layer.input_size:
            inputs = range(rank * own, (rank + 1) * own)
        if sum(layer.output_partition_sizes) == layer.output_size:
            rank, ranks = 0, 1
        for place in places:
            size, copies = (
                layer.output_partition_sizes[place],
                getattr(layer, "num_kv_head_replicas", 1) if place else 1,
            )
            outputs.append(range(start + rank // copies * size, start + (rank // copies + 1) * size))
            start += ranks // copies * size
        if tensor.shape != (start, layer.input_size):
            raise ValueError(f"{layer.prefix} needs a weight of {[start, layer.input_size]}, got {list(tensor.shape)}")
        weight = tensor.read() if isinstance(tensor, Undecoded) else unpacked(tensor.to(layer.params_dtype))
        return Share(weight, outputs, inputs)

    def process_weights_after_loading(self, layer: Any) -> None:
        arrived, self.arrived = sorted(self.arrived, key=lambda each: each[0]), []
        if (places := [place for each in arrived for place in each[0]]) != [*range(len(layer.output_partition_sizes))]:
            raise ValueError(f"{layer.prefix} needs {len(layer.output_partition_sizes)} weights, got parts {places}")
        if any(isinstance(tensor, Undecoded) for _, tensor, _ in arrived):
            shares = [self._share(layer, places, tensor) for places, tensor, _ in arrived]
            layer.qkit_product = sealed_product(shares, layer.params_dtype, self.device)
            return
        layer.quant_method = UnquantizedLinearMethod()
        with self.device:
            layer.quant_method.create_weights(layer, *self.arguments, **self.named)
        for _, tensor, shard in arrived:
            layer.weight.weight_loader(layer.weight, tensor, *shard)
        layer.quant_method.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(layer, x, bias)


class TableMethod(QuantizeMethodBase):
    """For embeddings and heads. Most of vLLM's models give those no config, so they change method as they load."""

    def __init__(self, layer: Any, table: QuantizedWeight) -> None:
        dtype, device, first = layer.params_dtype, layer.weight.device, layer.shard_indices.padded_org_vocab_start_index
        if table.format.shape != (shape := (layer.num_embeddings, layer.embedding_dim)):
            raise ValueError(f"{layer.prefix} needs a weight of {list(shape)}, got {list(table.format.shape)}")
        share = Share(table, [range(first, first + layer.num_embeddings_per_partition)], range(shape[1]))
        layer.qkit_product, layer.use_fused_embedding = sealed_product([share], dtype, device), False
        if table.format.looks_up:
            layer.qkit_lookup = sealed_lookup(table, first, dtype, device)

    def create_weights(self, layer: Any, *arguments: Any, **named: Any) -> None:
        """The layer has them already."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(layer, x, bias)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return layer.qkit_lookup(ids.flatten()).view(*ids.shape, layer.embedding_dim)


def _load_table(layers: list[Any], dense_loader: Any, parameter: Tensor, tensor: Tensor) -> None:
    if not isinstance(tensor, Undecoded):
        dense_loader(parameter, tensor)
        return
    parameter.data, table = parameter.new_empty(0), tensor.read()
    table = table.to(parameter.device) if table.format.looks_up else table  # once, for a tied pair
    for layer in layers:
        layer.quant_method = TableMethod(layer, table)


class ExpertsMethod(FusedMoEMethodBase):
    """Ranks divide the experts, under tensor parallelism too: vLLM sums their results either way."""

    def __init__(self, moe: Any, checkpoint: Checkpoint, block: str | None) -> None:
        super().__init__(moe)
        self.checkpoint, self.block, self.device = checkpoint, block, torch.empty(0).device

    def create_weights(self, layer: Any, *arguments: Any, **named: Any) -> None:
        """They are read from the checkpoint afterwards, since vLLM's loader would cut the stacks apart."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        split, (like, stacks, biases) = self.moe.moe_parallel_config, self.checkpoint.read_experts(self.block)
        del self.checkpoint
        place = (split.ep_rank, split.ep_size) if split.use_ep else (split.tp_rank, split.tp_size)
        if (like.num_experts, like.hidden_size) != (shape := (layer.global_num_experts, layer.hidden_size)):
            raise ValueError(f"{layer.layer_name} needs {shape[0]} experts of width {shape[1]}, got {like}")
        layer.qkit_experts = sealed_experts(like, stacks, biases, place, layer.params_dtype, self.device)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.apply_router_weight_on_input:  # which vLLM allows only with one expert a token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return layer.qkit_experts(x, topk_ids, topk_weights)


class Config(QuantizationConfig):
    def __init__(self, description: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.is_tied = description["quant_method"], ties_head(description)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Config":
        return cls(config)

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 75

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        if self.is_tied:
            hf_config.tie_word_embeddings = hf_config.get_text_config().tie_word_embeddings = True

    def get_quant_method(self, layer: Any, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, RoutedExperts):
            engine = get_current_vllm_config()
            checkpoint, block = _checkpoint(engine.model_config, engine.load_config), block_of(prefix)
            return ExpertsMethod(layer.moe_config, checkpoint, block) if block in checkpoint.experts else None
        return LinearMethod() if isinstance(layer, LinearBase) else None


_NAMES = [name for name in (METHOD, "exl3") if name not in QUANTIZATION_METHODS]  # another plugin may have EXL3
_all_weights = DefaultModelLoader.get_all_weights


def _get_all_weights(loader: Any, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """A loader of our own would need a flag, since vLLM chooses one before it looks at the checkpoint."""
    if model_config.quantization not in _NAMES:
        yield from _all_weights(loader, model_config, model)
        return
    checkpoint, tables = _checkpoint(model_config, loader.load_config), dict[Any, list[Any]]()
    _open.cache_clear()
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding):
            tables.setdefault(layer.weight, []).append(layer)
    for parameter, layers in tables.items():
        parameter.weight_loader = functools.partial(_load_table, layers, parameter.weight_loader)
    are_packed = any(isinstance(getattr(layer, "quant_method", None), ExpertsMethod) for layer in model.modules())
    if checkpoint.experts and not are_packed:
        warn_slow("vLLM's model cannot keep the experts packed, so they are decoded as they load")
    yield from checkpoint.tensors(with_experts=not are_packed)


DefaultModelLoader.get_all_weights = _get_all_weights
for _name in _NAMES:
    register_quantization_config(_name)(Config)
