"""Packed layers over several processes: tensor parallelism, expert parallelism and FSDP2."""

from .experts import ExpertParallel
from .fsdp import fully_shard
from .linear import ColwiseParallel, RowwiseParallel
from .plan import parallelize

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel", "fully_shard", "parallelize"]
