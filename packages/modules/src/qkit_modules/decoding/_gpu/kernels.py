"""The functions of `reference`, on a GPU."""

from .triton.attention import attend
from .triton.delta_rule import delta_rule
from .triton.latent import attend_latent
from .triton.steps import add_norm, gate
