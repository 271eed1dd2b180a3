"""Makes an offloaded layer's packed weights leave the GPU with its parameters. It is imported after accelerate."""

from typing import Any

from torch import nn

from .. import _compat
from ..layers import PackedModule


@_compat.patches(_compat.ACCELERATE_HOOK)
def _start(start: Any, hook: Any, module: nn.Module) -> Any:
    # accelerate finds a tensor again by its key in the state dict, and bitsandbytes' keys name no buffer.
    if hook.offload and isinstance(module, PackedModule) and not getattr(module, "bnb_keys", False):
        hook.offload_buffers = True
        module.restore_stored_order()
    return start(hook, module)
