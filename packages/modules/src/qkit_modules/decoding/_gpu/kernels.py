"""The functions of `reference`, on a GPU."""

from torch import Tensor

from ..parts import Attention, Cache
from .cuda import step
from .triton import attention as dense
from .triton import packed
from .triton.delta_rule import delta_rule
from .triton.latent import attend_latent
from .triton.logits import logits
from .triton.norm import add_norm


def attend(qkv: Tensor, attention: Attention, states: Tensor, cache: Cache) -> Tensor:
    if step.takes(qkv, attention, states):
        return step.attend(qkv, attention, states, cache)
    return (dense if attention.bits == 16 else packed).attend(qkv, attention, states, cache)
