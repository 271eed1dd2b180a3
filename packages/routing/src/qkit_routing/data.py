"""What routing returns. A gate is one (token t, slot j) pair, with the flat id t * k + j."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLOCK_SIZES = (16, 32, 64, 128)
_SCHEDULE = "token_offs_raw", "token_offs_pad", "block_pid_map"


def n_blocks(n_rows: int, n_experts: int, block: int) -> int:
    """The most blocks that n_rows rows can take, however they fall on the experts."""
    return n_rows if n_rows <= n_experts else (n_rows - n_experts + block) // block + n_experts - 1


@dataclass
class GatherIndx:
    """`src_indx` maps a sorted position to its gate, and `dst_indx` back; -1 where there is none."""

    src_indx: Tensor
    dst_indx: Tensor


@dataclass
class ScatterIndx:
    """`src_indx` maps a gate to its sorted position, and `dst_indx` back; -1 where there is none."""

    src_indx: Tensor
    dst_indx: Tensor


@dataclass
class ExptData:
    """The schedule of a grouped matmul. The dicts are keyed by its rows per block: 16, 32, 64 and 128.

    Attributes:
        hist: [E], the gates of each expert.
        token_offs_raw: [E + 1], each expert's first position.
        token_offs_pad: [E + 1] each, each expert's first block.
        block_pid_map: For each block, (its number within its expert << 16) + the expert; then -1.
    """

    hist: Tensor | None
    token_offs_raw: Tensor | None
    token_offs_pad: dict[int, Tensor] | None
    block_pid_map: dict[int, Tensor] | None

    def __getattr__(self, name: str) -> Any:
        """Cuts the schedule out of its tables on first use. That takes as long as a launch, and few callers need it."""
        if name in _SCHEDULE and "_uncut" in vars(self):
            fields = vars(expt_data_from(*vars(self).pop("_uncut"))) | vars(self)
            vars(self).update(fields)
            return fields[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


@dataclass
class RoutingData:
    """
    Attributes:
        gate_scal: [T * k], the weight at each sorted position; 0 after the last.
        expt_hist: [E], the gates of each expert.
        n_expts_tot: E.
        n_expts_act: k.
        expected_tokens_per_expt: A hint for tuning, which nothing here reads.
    """

    gate_scal: Tensor | None
    expt_hist: Tensor | None
    n_expts_tot: int
    n_expts_act: int
    expt_data: ExptData | None = None
    expected_tokens_per_expt: int | None = None

    def n_blocks(self, n_rows: int, block_m: int) -> int:
        """The most blocks of block_m rows that n_rows gates can take."""
        return n_blocks(n_rows, self.n_expts_tot, block_m)


Routing = tuple[RoutingData, GatherIndx, ScatterIndx]


def table_sizes(n_gates: int, n_experts: int) -> list[int]:
    """The parts of the one tensor in which the ops return an ExptData, in the order of its fields."""
    return [n_experts] + [n_experts + 1] * 5 + [n_blocks(n_gates, n_experts, BLOCK_SIZES[0])] * 4


def expt_data_from(tables: Tensor, n_gates: int, n_experts: int) -> ExptData:
    hist, raw, *parts = tables.split_with_sizes(table_sizes(n_gates, n_experts))
    padded, maps = dict(zip(BLOCK_SIZES, parts[:4], strict=True)), dict(zip(BLOCK_SIZES, parts[4:], strict=True))
    return ExptData(hist, raw, padded, maps)


def routing_from(
    gate_scal: Tensor, gates: Tensor, positions: Tensor, tables: Tensor, n_experts: int, k: int
) -> Routing:
    if torch.compiler.is_compiling():
        data = expt_data_from(tables, gates.shape[0], n_experts)
    else:
        data = object.__new__(ExptData)
        vars(data).update(hist=tables[:n_experts], _uncut=(tables, gates.shape[0], n_experts))
    return (
        RoutingData(gate_scal, data.hist, n_experts, k, data),
        GatherIndx(gates, positions),
        ScatterIndx(positions, gates),
    )


Sorted = tuple[Tensor, Tensor, Tensor, Tensor]  # gate_scal, each position's gate, each gate's position, the tables


def new_sorted(like: Tensor, n_gates: int, n_experts: int) -> Sorted:
    gates = like.new_empty(n_gates, dtype=torch.int32)
    return (
        like.new_empty(n_gates),
        gates,
        torch.empty_like(gates),
        gates.new_empty(sum(table_sizes(n_gates, n_experts))),
    )


def new_aligned(
    ids: Tensor, expert_map: Tensor | None, n_experts: int, block: int, length: int, map_first: bool
) -> Any:
    return tuple(ids.new_empty(size, dtype=torch.int32) for size in (length, (length + block - 1) // block, 1))
