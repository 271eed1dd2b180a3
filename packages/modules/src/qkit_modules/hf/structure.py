"""Finds a model's decoder blocks, its linear layers and its embeddings."""

import contextlib
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..layers import PackedModule


def is_linear(module: object) -> bool:
    """Whether it is a dense linear layer."""
    return isinstance(module, nn.Linear | Conv1D) and not isinstance(module, PackedModule)


def dense_weight(layer: Any) -> Tensor:
    """[out_features, in_features]; GPT-2's Conv1D stores the transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def multiplier_of(table: Any) -> Tensor:
    """What an embedding multiplies its rows by, as Gemma's does; float32 [1]."""
    scale = getattr(table, "scalar_embed_scale", getattr(table, "embed_scale", 1))
    return torch.as_tensor(scale, dtype=torch.float32, device=table.weight.device).reshape(1)


def reads_weight_in_code(model: Any, name: str) -> bool:
    """Whether a module round this layer names its weight, if only to ask its dtype. A tower cannot be run to see."""
    path = name.split(".")
    holders = {type(model.get_submodule(".".join(path[:depth]))) for depth in range(len(path))}
    methods = (f for kind in holders for key, f in vars(kind).items() if inspect.isfunction(f) and "init" not in key)
    return any(re.search(rf"\b{path[-1]}\]?\.weight", inspect.getsource(method)) for method in methods)


def is_causal(model: Any) -> bool:
    """Whether it continues a text, and is no classifier, embedder or encoder-decoder."""
    return model.can_generate() and not model.config.is_encoder_decoder


def run_briefly(model: Any) -> None:
    tokens = torch.arange(1, 5, device=model.device)[None]
    with torch.no_grad():
        model(tokens, use_cache=False, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def decoder_blocks(model: Any, runs: bool = True) -> list[nn.Module]:
    """Of the lists of modules that run on text, the one with the most weights. A vision tower may be larger.

    An encoder-decoder gives the blocks of both its halves. Unless the model `runs`, its decoder's lists count.
    """
    lists, ran = [module for module in model.modules() if isinstance(module, nn.ModuleList)], set()
    with contextlib.ExitStack() as hooks:
        for block in {block for blocks in lists for block in blocks if block is not None}:
            hooks.enter_context(block.register_forward_pre_hook(lambda block, _: ran.add(block)))
        if runs:
            run_briefly(model)
        else:
            ran.update(model.get_decoder().modules())
    inner = {module for blocks in lists for block in blocks.children() for module in block.modules()}
    if not (lists := [blocks for blocks in lists if ran.intersection(blocks)]):
        raise ValueError(f"model must have a list of decoder blocks, but {type(model).__name__} runs no nn.ModuleList")
    if model.config.is_encoder_decoder:
        return [block for blocks in lists if blocks not in inner for block in blocks.children()]
    return list(max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters())).children())
