"""A code with its table."""

from dataclasses import astuple

import torch
from torch import Tensor, nn

from . import reference
from ._checks import can_read_values, check_finite, check_indices, check_int, check_tensor
from .code import EXL3_MODES, Code
from .search import check_sequences, tail_biting_path
from .tables import default_table


class Codebook(nn.Module):
    """A bitshift trellis code with its table, which follows `.to()` and may be replaced or trained at any time.

    Args:
        L: Bits per state.
        K: Bits per weight.
        V: Weights per step.
        decode_mode: "lut", "1mad", "2mad", "3inst", "quantlut", "quantlut_sym" (HYB), "lattice", "bytesum", or
            EXL3's "mcg" or "mul1".
        tlut_bits: The table has 2^tlut_bits rows: L for "lut", and 0 for the computed modes.
        tlut: The table [2^tlut_bits, V], kept as given (a Parameter stays one). Default: the mode's, in float16.
        multipliers, frame: See `Code`.
    """

    tlut: Tensor | None

    def __init__(
        self,
        L: int,
        K: int,
        V: int,
        decode_mode: str,
        tlut_bits: int,
        tlut: Tensor | None = None,
        *,
        multipliers: tuple[int, ...] = (0, 0),
        frame: tuple[tuple[int, ...], ...] = (),
    ) -> None:
        super().__init__()
        check_int("K", K, 1)
        self.code = Code(L, K, V, decode_mode, tlut_bits, multipliers, frame)
        if tlut is None and (tlut := default_table(self.code)) is not None:
            tlut = tlut.half()
        self.code.check_table(tlut)
        if isinstance(tlut, nn.Parameter):
            self.tlut = tlut
        else:
            self.register_buffer("tlut", tlut)

    def extra_repr(self) -> str:
        return "L={}, K={}, V={}, decode_mode={!r}, tlut_bits={}".format(*astuple(self.code))

    def _table_on(self, device: torch.device) -> Tensor | None:
        self.code.check_table(self.tlut)
        return None if self.tlut is None else self.tlut.to(device)

    def decode(self, states: Tensor) -> Tensor:
        """The float32 values [..., V] of integer states, on their device. Differentiable in the table."""
        check_indices("states", states, self.code.L)
        return reference.decode(states, self._table_on(states.device), self.code)

    @torch.no_grad()
    def values(self, device: torch.device | str | None = None) -> Tensor:
        """The values [2^L, V] of every state, from the current table, in the narrowest dtype that holds them."""
        if device is None and self.tlut is not None:
            device = self.tlut.device
        states = torch.arange(1 << self.code.L, device=device)
        table = self._table_on(states.device)
        if table is not None:
            check_finite("tlut", table)
        values = reference.decode(states, table, self.code)
        is_half = self.code.decode_mode in ("bytesum", *EXL3_MODES) or (
            table is not None and table.dtype == torch.float16
        )
        return values.half() if is_half else values

    def quantize(self, x: Tensor, *, seam: int | None = None) -> tuple[Tensor, Tensor]:
        """Finds a tail-biting path for each row of x [rows, T].

        Args:
            x: Finite sequences, at about the scale of the codebook's values.
            seam: How many weights the first of the two passes sees; by default all T. 64 saves a third of the time
                for up to 1.5% more error.

        Returns:
            The decoded sequences, in the dtype of x, and their int32 states [rows, T / V].
        """
        check_sequences(x, self.code.V)
        self.code.check_length("T (the width of x)", x.shape[1])
        if seam is not None:
            check_int("seam", seam, 1)
        values = self.values(x.device)
        states = tail_biting_path(x.detach(), values, self.code.K, seam)
        return values[states].flatten(1).to(x.dtype), states

    def pack(self, states: Tensor) -> Tensor:
        """Tail-biting paths [..., T / V] as int16 words [..., ceil(T * K / 16)]. Refuses any other path."""
        code = self.code
        check_indices("states", states, code.L)
        code.check_length("T (V times the width of states)", states.shape[-1] * code.V if states.dim() else 0)
        states = states.int()
        broken = states % (1 << (code.L - code.step_bits)) != states.roll(-1, dims=-1) >> code.step_bits
        if can_read_values(states) and broken.any():
            where = broken.nonzero()[0].tolist()
            raise ValueError(f"states must be tail-biting paths, but the state at {where} does not lead to the next")
        return reference.pack(states, code)

    def unpack(self, packed: Tensor, T: int) -> Tensor:
        """The int32 paths [..., T / V] of packed sequences of T weights."""
        check_int("T", T, 1)
        self.code.check_length("T", T)
        if check_tensor("packed", packed).dtype not in (torch.int16, torch.uint16):
            raise TypeError(f"packed must be int16, got {packed.dtype}")
        if packed.shape[-1:] != (self.code.words(T),):
            raise ValueError(f"packed must have shape [..., {self.code.words(T)}] for T={T}, got {list(packed.shape)}")
        return reference.unpack(packed, self.code, T)
