"""Finds the layers on which a mixture of experts' attention sink depends.

Attention rests on a huge activation that one expert gives the first token. If rounding makes the router miss that
expert, the whole text is lost, and no gradient shows that risk. A model whose texts all start alike runs it only once.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ...hf.experts import is_experts
from .packer import Packer

_HUGE = 10  # times the size that the stream has at other tokens


@contextlib.contextmanager
def layers_before_sink(packer: Packer, windows: Tensor) -> Iterator[set[str]]:
    """Watches the blocks run on those windows. Afterwards the set has the layers, if there is such a sink."""
    plan, found, huge = packer.plan, set[str](), set[nn.Module]()

    def watch(block: nn.Module, _: Any, output: Any) -> None:
        stream = output[0] if isinstance(output, tuple | list) else output
        if isinstance(stream, Tensor) and stream.dim() == 3 and stream.shape[1] == windows.shape[1]:
            sizes = stream.float().norm(dim=-1)
            if sizes[:, 0].median() > _HUGE * sizes.median():
                huge.add(block)

    with contextlib.ExitStack() as hooks:
        for block in plan.blocks if (windows[:, 0] != windows[0, 0]).any() else ():
            hooks.enter_context(block.register_forward_hook(watch))
        yield found
    if (first := next((block for block in plan.blocks if block in huge), None)) is None:
        return
    if (experts := next(filter(is_experts, first.modules()), None)) is None:
        return
    earlier = [layer for block in plan.blocks[: plan.blocks.index(first) + 1] for layer in packer.layers(block)]
    earlier = earlier[: earlier.index(experts)] if experts in earlier else earlier
    found.update(plan.tables, filter(None, [plan.tied]), *(packer.names[layer] for layer in earlier))
