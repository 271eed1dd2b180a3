"""Packed layers under torch's `DistributedDataParallel` and `DataParallel`."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _compat
from ..layers import PackedModule


def _packed_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if isinstance(module, PackedModule)
        for name, buffer in module.named_buffers(prefix, recurse=False)
    }


@_compat.patches(_compat.DDP_START)
def _start(start: Any, ddp: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    """DDP would send every buffer at every step, and has no int16. Packed weights never change, so they go once."""
    if not (buffers := _packed_buffers(module)):
        return start(ddp, module, *args, **kwargs)
    with _compat.hidden_from_ddp(module, buffers) as names:
        start(ddp, module, *args, **kwargs)
    if inspect.signature(start).bind(ddp, module, *args, **kwargs).arguments.get("init_sync", True):
        for name in names:
            whole = buffers[name].contiguous()
            dist.broadcast(whole.view(-1).view(torch.uint8), group=ddp.process_group, group_src=0)
            buffers[name].data.copy_(whole)
    return None


@_compat.patches(_compat.DATA_PARALLEL_COPY)
def _replicate(replicate: Any, parallel: Any, module: nn.Module, device_ids: Any) -> Any:
    if refused := [name for name, buffer in _packed_buffers(module).items() if buffer.dtype == torch.int16]:
        raise ValueError(
            f"DataParallel cannot copy {refused[0]} between GPUs, since NCCL has no int16: start one process for each "
            "GPU with torchrun, or name one GPU in CUDA_VISIBLE_DEVICES"
        )
    return replicate(parallel, module, device_ids)
