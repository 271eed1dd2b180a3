"""Protects the attention sink of a mixture of experts.

Attention rests on a huge activation that one expert gives the first token. If rounding sends that token to other
experts on its way there, the whole text is lost, and no gradient shows that risk. A model whose texts all start alike
runs it only once.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ...hf.experts import is_experts
from ..calibration.lockstep import Feed, batches_of, blocks_in_turn
from ..calibration.tokens import some_of
from .packer import Packer

_HUGE = 10  # times the size that the stream has at other tokens
_PROBE_LENGTH, _PROBE_TOKENS = 16, 256
# A recurrent layer has a state for each text, so thousands of texts at once would fill the memory.
_STATELESS = {"full_attention", "sliding_attention", "chunked_attention"}


def _experts(block: nn.Module) -> nn.Module | None:
    return next(filter(is_experts, block.modules()), None)


def sink_block(packer: Packer, windows: Tensor) -> nn.Module | None:
    """The block whose experts give the first token its huge activation, unless all the windows start alike."""
    model, blocks, huge = packer.model, packer.plan.blocks, set[nn.Module]()
    if not any(map(_experts, blocks)) or (windows[:, 0] == windows[0, 0]).all():
        return None
    probe = some_of(windows[:, :_PROBE_LENGTH], _PROBE_TOKENS).to(model.device)

    def watch(block: nn.Module, _: Any, output: Any) -> None:
        stream = output[0] if isinstance(output, tuple | list) else output
        if isinstance(stream, Tensor) and stream.shape[:-1] == probe.shape:
            sizes = stream.float().norm(dim=-1)
            if sizes[:, 0].median() > _HUGE * sizes.median():
                huge.add(block)

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(watch))
        turns = blocks_in_turn(model, blocks, [Feed(probe)], head=model.get_output_embeddings())
        first = next((block for block in hooks.enter_context(contextlib.closing(turns)) if block in huge), None)
    return first if first is not None and _experts(first) is not None else None


def layers_before_sink(packer: Packer, windows: Tensor) -> set[str]:
    """The names of those that the first token passes before it comes to the sink's experts."""
    if (sink := sink_block(packer, windows)) is None:
        return set()
    plan, experts = packer.plan, _experts(sink)
    earlier = [layer for block in plan.blocks[: plan.blocks.index(sink) + 1] for layer in packer.layers(block)]
    earlier = earlier[: earlier.index(experts)] if experts in earlier else earlier
    return {*plan.tables, *filter(None, [plan.tied]), *(name for layer in earlier for name in packer.names[layer])}


def first_tokens(packer: Packer, windows: Tensor) -> list[Feed]:
    """Texts of one token, half as many as the windows have tokens, for the blocks up to the sink to calibrate on.

    The windows have only a few first tokens between them, and those look like no other token to a layer.
    """
    model = packer.model
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if not kinds <= _STATELESS or (sink := sink_block(packer, windows)) is None:
        return []
    vocabulary = model.get_input_embeddings().weight.shape[0]
    others = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(packer.seed), device="cpu")
    tokens = torch.cat([windows.unique(), others.to(windows)])[: windows.numel() // 2]
    return batches_of(tokens[:, None], model.device, last=sink)
