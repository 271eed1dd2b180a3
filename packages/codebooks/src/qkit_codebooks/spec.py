"""How one weight matrix is stored."""

import functools
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ._checks import check_int, check_same_device, check_shape, check_tensor
from ._runtime.checks import check_choice
from .code import EXL3_MODES, Code
from .factors import transform_name

LAYOUTS = ("plain", "kernel", "blocks")
BLOCKS = (128, 64)
_GROUPS = {"kernel": (32, 32), "blocks": (16, 64)}


def fits_kernel_layout(code: Code, td_x: int, td_y: int) -> bool:
    """A lane of the kernel layout holds 8 weights of a 16 x 16 tile."""
    return (td_x, td_y) == (16, 16) and 8 % code.V == 0


def usual_layout(code: Code, td_x: int, td_y: int, rcp: int) -> str:
    if not fits_kernel_layout(code, td_x, td_y):
        return "plain"
    return "blocks" if code.decode_mode == "bytesum" and rcp == 0 else "kernel"


def _absent(data: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a stored spec leaves out, since only one mode or layout has them."""
    frame = {} if data.get("decode_mode") == "bytesum" else {"frame": ()}
    return frame if data.get("layout") == "blocks" else {**frame, "blocks": (0, 0)}


@dataclass(frozen=True)
class MatrixSpec:
    """The code, shape, layout and sharding of a packed matrix: all that is needed to read its tensors.

    Attributes:
        layout: "kernel" (tensor-core order, 16 x 16 tiles in 2 x 2 groups), "plain" (row-major tiles), or "blocks"
            (EXL3's order within a tile, 1 x 4 groups, and a transform for each block of features).
        td_x: Rows of a tile.
        td_y: Columns of a tile.
        rcp: 0 for whole transforms, 1 if the inputs are transformed in shards, 2 if the outputs are.
        tp_rank: The number of shards (the name is QTIP's); ignored when `rcp` is 0.
        blocks: In the layout of that name, how many outputs and how many inputs one transform takes: 128 or 64.
            A 0 picks 128 for its side unless 64 needs less padding. The outputs may also have 1, which is no transform,
            so that `trellis_rows` can read them one by one.
    """

    code: Code
    out_features: int
    in_features: int
    layout: str = "kernel"
    td_x: int = 16
    td_y: int = 16
    rcp: int = 0
    tp_rank: int = 8
    blocks: tuple[int, int] = (0, 0)
    # The spec as one string, which is how it passes through torch's dispatcher.
    key: str = field(init=False, repr=False, compare=False)
    _padded: "MatrixSpec | None" = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("out_features", "in_features", "td_x", "td_y"):
            check_int(name, getattr(self, name), 1)
        check_int("rcp", self.rcp, 0, 2)
        check_int("tp_rank", self.tp_rank, 1 if self.rcp else 0)
        check_choice("layout", self.layout, LAYOUTS)
        if self.td_y % self.code.V:
            raise ValueError(f"td_y must be a multiple of V={self.code.V}, got {self.td_y}")
        self.code.check_length("td_x * td_y", self.tile_size)
        if self.layout != "plain" and not fits_kernel_layout(self.code, self.td_x, self.td_y):
            raise ValueError(f"layout {self.layout!r} needs td_x = td_y = 16, got {self.td_x} and {self.td_y}")
        if self.code.has_half and self.layout != "blocks":
            raise ValueError(f"K must be whole unless layout is 'blocks', got {self.code.K} in {self.layout!r}")
        self._settle_blocks()
        for name, shards in (("in_features", self.in_shards), ("out_features", self.out_shards)):
            if self.rcp and getattr(self, name) % shards:
                raise ValueError(
                    f"{name} must be a multiple of tp_rank={shards} when rcp={self.rcp}, got {getattr(self, name)}"
                )
        object.__setattr__(self, "key", json.dumps(self.to_dict()))
        rows, columns = self.padded_shape  # made now, since torch.compile cannot trace a new spec
        padded = replace(self, out_features=rows, in_features=columns) if self.transforms_padding else None
        object.__setattr__(self, "_padded", padded)

    def _settle_blocks(self) -> None:
        blocks = tuple(self.blocks)
        if self.layout == "blocks":
            check_int("L in layout 'blocks'", self.code.L, 2, 16)
            check_int("rcp in layout 'blocks', which can be cut as it is,", self.rcp, 0, 0)
            if (
                [type(block) for block in blocks] != [int, int]
                or blocks[0] not in (0, 1, *BLOCKS)
                or blocks[1] not in (0, *BLOCKS)
            ):
                raise ValueError(f"blocks must be a pair, 128, 64 or 1 and then 128 or 64, got {self.blocks!r}")
            usual = (min(BLOCKS, key=lambda block: -size % block) for size in self.shape)
            blocks = tuple(given or chosen for given, chosen in zip(blocks, usual, strict=True))
        elif blocks != (0, 0):
            raise ValueError(f"blocks must be (0, 0) unless layout is 'blocks', got {self.blocks!r}")
        object.__setattr__(self, "blocks", blocks)

    @classmethod
    def for_qtip(
        cls, code: Code, out_features: int, in_features: int, td_x: int, td_y: int, rcp: int = 0, tp_rank: int = 8
    ) -> Self:
        """The spec of a matrix written by QTIP, whose files do not name their layout and are never padded."""
        published = (code.decode_mode, code.L, code.V, code.tlut_bits, td_x, td_y) == ("quantlut_sym", 16, 2, 9, 16, 16)
        layout = "kernel" if published and code.K in (2, 3, 4) else "plain"
        spec = cls(code, out_features, in_features, layout, td_x, td_y, rcp, tp_rank)
        if spec.padded_shape != spec.shape:
            raise ValueError(
                f"out_features and in_features of a QTIP matrix in the {layout} layout must be multiples of "
                f"{spec.group[0]} and {spec.group[1]}, got {out_features} and {in_features}"
            )
        return spec

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def tile_size(self) -> int:
        return self.td_x * self.td_y

    @property
    def group(self) -> tuple[int, int]:
        """The smallest block of weights that is stored in one piece."""
        return _GROUPS.get(self.layout, (self.td_x, self.td_y))

    @property
    def padded_shape(self) -> tuple[int, int]:
        """The stored matrix; the weight is its top left corner."""
        rows, columns = (max(self.blocks[0], min(BLOCKS)), self.blocks[1]) if self.layout == "blocks" else self.group
        return self.out_features + -self.out_features % rows, self.in_features + -self.in_features % columns

    @property
    def transforms_padding(self) -> bool:
        """Whether the last block of a side has padding, which its transform mixes with the features."""
        return self.layout == "blocks" and self.padded_shape != self.shape

    @property
    def mixes_rows(self) -> bool:
        """Whether its outputs have a transform."""
        return self.blocks[0] != 1

    @property
    def is_tuned_bytesum(self) -> bool:
        """Whether the kernels that are written for byte-sum codes, and for EXL3's, can read it."""
        return (
            self.layout == "blocks" and self.code.decode_mode in ("bytesum", *EXL3_MODES) and self.code.step_bits <= 8
        )

    def padded(self) -> "MatrixSpec":
        """The same stored matrix, with the padding that its transforms take in counted as features."""
        return self._padded or self

    @property
    def trellis_shape(self) -> tuple[int, int]:
        rows, columns = self.padded_shape
        return rows * columns // self.tile_size, self.code.words(self.tile_size)

    @property
    def in_shards(self) -> int:
        """How many transforms the inputs take side by side."""
        return self.padded_shape[1] // self.blocks[1] if self.blocks[1] else self.tp_rank if self.rcp == 1 else 1

    @property
    def out_shards(self) -> int:
        return self.padded_shape[0] // self.blocks[0] if self.blocks[0] else self.tp_rank if self.rcp == 2 else 1

    def check(self, trellis: Tensor, tlut: Tensor | None) -> None:
        """Raise unless the tensors fit this spec. Kernels rely on it for their bounds."""
        if check_tensor("trellis", trellis).dtype != torch.int16:
            raise TypeError(f"trellis must be int16, got {trellis.dtype}")
        check_shape("trellis", trellis, self.trellis_shape)
        self.code.check_table(tlut)
        check_same_device("trellis", trellis, tlut=tlut)

    def _derived(self) -> dict[str, Any]:
        return {
            "padded_shape": list(self.padded_shape),
            "in_transform": transform_name(self.blocks[1] or self.in_features // self.in_shards),
            "out_transform": transform_name(self.blocks[0] or self.out_features // self.out_shards),
        }

    def to_dict(self) -> dict[str, Any]:
        """A JSON object, which also records the padded shape and the two transforms."""
        sizes = {f.name: getattr(self, f.name) for f in fields(self)[1:] if f.init}
        lists = {"multipliers": list(self.code.multipliers), "frame": [*map(list, self.code.frame)]}
        data = asdict(self.code) | lists | sizes | {"blocks": list(self.blocks)} | self._derived()
        return {name: value for name, value in data.items() if name not in _absent(data)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. Refuses entries that are missing, unknown or inconsistent."""
        code_names = [f.name for f in fields(Code)]
        own_names = [f.name for f in fields(cls)[1:] if f.init]
        known = {*code_names, *own_names, "padded_shape", "in_transform", "out_transform"}
        if odd := set(data) ^ (known - _absent(data).keys()):
            raise ValueError(f"a matrix spec has missing or unknown entries: {', '.join(sorted(odd))}")
        data = {**data, **_absent(data)}
        spec = cls(Code(*(data[name] for name in code_names)), *(data[name] for name in own_names))
        for name, value in spec._derived().items():
            if data[name] != value:
                raise ValueError(f"{name} must be {value!r} for a matrix of {list(spec.shape)}, got {data[name]!r}")
        return spec


class TrellisLayer(NamedTuple):
    """The arguments of `trellis_linear` that follow x."""

    trellis: Tensor
    tlut: Tensor | None
    SU: Tensor
    SV: Tensor
    bias: Tensor | None
    spec: MatrixSpec


@functools.cache
def spec_of(key: str) -> MatrixSpec:
    return MatrixSpec.from_dict(json.loads(key))
