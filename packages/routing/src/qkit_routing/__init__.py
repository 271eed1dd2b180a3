"""Mixture-of-experts routing, with the names and results of triton_kernels.routing."""

from . import reference
from ._ops import describe_kernels
from ._runtime.warning import SlowPathWarning
from .align import moe_align_block_size
from .bitmatrix import Bitmatrix
from .data import ExptData, GatherIndx, RoutingData, ScatterIndx
from .losses import load_balancing_loss, z_loss
from .permute import combine, dispatch
from .prune import compaction, compaction_torch, prune_routing
from .route import routing, routing_torch
from .routers import select_experts
from .select import topk, topk_torch
from .sort import compute_expt_data, compute_expt_data_torch, routing_from_bitmatrix, routing_from_topk, sort_tokens

__all__ = [
    "Bitmatrix",
    "ExptData",
    "GatherIndx",
    "RoutingData",
    "ScatterIndx",
    "SlowPathWarning",
    "combine",
    "compaction",
    "compaction_torch",
    "compute_expt_data",
    "compute_expt_data_torch",
    "describe_kernels",
    "dispatch",
    "load_balancing_loss",
    "moe_align_block_size",
    "prune_routing",
    "reference",
    "routing",
    "routing_from_bitmatrix",
    "routing_from_topk",
    "routing_torch",
    "select_experts",
    "sort_tokens",
    "topk",
    "topk_torch",
    "z_loss",
]
