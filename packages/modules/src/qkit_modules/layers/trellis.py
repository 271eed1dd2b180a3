"""The trellis layer: its three modes, and QTIP's tensors."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
import torch.nn.functional as F
from qkit_codebooks import Code, MatrixSpec, rotated_matrix
from torch import Tensor, nn

from ..formats import QuantizedWeight
from ..formats.trellis import TrellisFormat
from .linear import QuantizedLinear

MODES = ("eval", "train-fixW", "train-recons")
_HEADROOM = 32  # the kept matrix is divided by this, so that its product fits float16


class TrellisLinear(QuantizedLinear):
    """y = SV ⊙ (G_out D G_inᵀ (SU ⊙ x)) + bias, with D trellis-coded.

    Every `mode` computes that function, and trains SU, SV and the bias:

    - "eval" decodes the packed bits on each call.
    - "train-fixW" keeps a dense matrix, trading memory for speed.
    - "train-recons" is "eval" with a table that trains too, in float32. The bits never change.
    """

    serves = TrellisFormat
    format: TrellisFormat
    SU: nn.Parameter
    SV: nn.Parameter
    tlut: nn.Parameter | None

    def __init__(
        self, format: TrellisFormat, tensors: Mapping[str, Tensor], bias: Tensor | None = None, mode: str = "eval"
    ) -> None:
        super().__init__(format, tensors, bias)
        if not format.spec.code.has_table:
            self.register_parameter("tlut", None)
        self.mode = mode

    @property
    def mode(self) -> str:
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
        self._mode = mode
        self._kept: tuple[list[Any], list[Tensor], Tensor] | None = None
        if self.tlut is not None:
            if mode == "train-recons" and self.tlut.itemsize < 4:  # an optimizer's steps vanish in 16 bits
                self.tlut.data = self.tlut.data.float()
            self.tlut.requires_grad_(mode == "train-recons")

    def _dense(self, dtype: torch.dtype) -> Tensor:
        """The kept matrix, made again whenever the bits or the table have changed."""
        sources = [t.detach() for t in (self.weight, self.tlut) if t is not None]
        stamp = [dtype, *((t.data_ptr(), t.is_inference() or t._version) for t in sources)]
        if self._kept is None or self._kept[0] != stamp:
            with torch.inference_mode(False), torch.no_grad():
                dense = (rotated_matrix(self.weight, self.tlut, self.format.spec) / _HEADROOM).to(dtype)
            self._kept = stamp, sources, dense  # holding the sources keeps their addresses from being reused
        return self._kept[2]

    @property
    def is_plain(self) -> bool:
        return type(self) is TrellisLinear and self.mode != "train-fixW"

    def _product(self, x: Tensor) -> Tensor:
        # A compiled graph could not notice a stale matrix, so it decodes like the other modes.
        if self.mode == "train-fixW" and not torch.compiler.is_compiling():
            if x.shape[-1:] != (self.in_features,):
                raise ValueError(f"x must have shape [..., in_features={self.in_features}], got {list(x.shape)}")
            y = F.linear((x * self.SU).to(x.dtype), self._dense(x.dtype)) * (_HEADROOM * self.SV.float())
            return (y if self.bias is None else y + self.bias).to(x.dtype)
        tensors = self.tensors()
        if self.tlut is not None and self.tlut.requires_grad and self.mode != "train-recons":
            tensors["tlut"] = self.tlut.detach()
        return self.format.matmul(x, tensors, self.bias)

    @classmethod
    def from_qtip(
        cls,
        tensors: Mapping[str, Tensor],
        quip_params: Mapping[str, Any],
        *,
        name: str | None = None,
        mode: str = "eval",
    ) -> Self:
        """One layer of a QTIP checkpoint.

        Args:
            tensors: `trellis`, `SU`, `SV`, and where present `tlut`, `bias`, `rcp` and `tp_rank`, with no prefix.
            quip_params: That object of the checkpoint's config.json.
            name: The layer's name, such as "model.layers.3.mlp.down_proj". Needed only if `split_for_tp` is set and
                `rcp` was not saved, since the layer's role then decides its sharding.
            mode: See the class.
        """
        packed = packed_from_qtip(tensors, quip_params, name)
        assert isinstance(packed.format, TrellisFormat)
        return cls(packed.format, packed.tensors, tensors.get("bias"), mode)


_QTIP_SHARDING = dict.fromkeys(("o", "down"), 1) | dict.fromkeys(("q", "k", "v", "gate", "up"), 2)


def packed_from_qtip(tensors: Mapping[str, Tensor], params: Mapping[str, Any], name: str | None) -> QuantizedWeight:
    spec = _qtip_spec(tensors, params, name)
    ours = {"weight": tensors["trellis"].clone(), "SU": tensors["SU"].float(), "SV": tensors["SV"].float()}
    if spec.code.has_table and "tlut" in tensors:
        ours["tlut"] = tensors["tlut"]
    spec.check(ours["weight"], ours.get("tlut"))
    return QuantizedWeight(TrellisFormat(spec), ours, math.nan)


def _qtip_spec(tensors: Mapping[str, Tensor], params: Mapping[str, Any], name: str | None) -> MatrixSpec:
    for what, given, needed in (
        ("tensors", tensors, ("trellis", "SU", "SV")),
        ("quip_params", params, ("L", "K", "V", "decode_mode", "tlut_bits", "td_x", "td_y")),
    ):
        if missing := [key for key in needed if key not in given]:
            raise ValueError(f"{what} must have {', '.join(needed)}, but lacks {', '.join(missing)}")
    kind = params.get("codebook", "bitshift"), params.get("codebook_version", 0)
    if kind != ("bitshift", 0):
        raise ValueError(f"quip_params must name codebook 'bitshift' at version 0, got {kind[0]!r} at {kind[1]!r}")

    K, tile = params["K"], (params["td_x"], params["td_y"])
    other = params.get("K_v_proj")
    if other and tensors["trellis"].shape[-1:] == ((tile[0] * tile[1] * other + 15) // 16,):
        K = other  # only a v_proj has rows of this length
    if "rcp" in tensors or not params.get("split_for_tp"):
        rcp = int(tensors.get("rcp", 0))
    elif (role := (name or "").rpartition(".")[2].removesuffix("_proj")) in _QTIP_SHARDING:
        rcp = _QTIP_SHARDING[role]
    else:
        roles = ", ".join(f"{role}_proj" for role in _QTIP_SHARDING)
        raise ValueError(f"name must end in one of {roles} when split_for_tp is set and rcp is missing, got {name!r}")
    code = Code(params["L"], K, params["V"], params["decode_mode"], params["tlut_bits"])
    shape = tensors["SV"].numel(), tensors["SU"].numel()
    return MatrixSpec.for_qtip(code, *shape, *tile, rcp, int(tensors.get("tp_rank", 8)))
