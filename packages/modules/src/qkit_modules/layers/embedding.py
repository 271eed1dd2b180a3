"""A table of embeddings that stays packed, and an output head that shares it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import WeightFormat
from .linear import QuantizedLinear
from .packed import PackedModule, autocast


class QuantizedEmbedding(PackedModule):
    """`multiplier` times rows of a packed table. A lookup decodes only the tiles that hold its rows.

    Args:
        format: How the table is stored. It must be able to look rows up.
        tensors: The tensors that `format.stored()` describes.
        multiplier: One number, [1], in the dtype that the rows are to have. By default it is 1 in float32.
        padding_idx: It is kept for models that ask; that row is stored like any other.
    """

    weight: Tensor

    def __init__(
        self,
        format: WeightFormat,
        tensors: Mapping[str, Tensor],
        multiplier: Tensor | None = None,
        padding_idx: int | None = None,
    ) -> None:
        if not format.looks_up:
            raise ValueError(f"format must be able to look rows up, got {format}")
        if multiplier is not None and (multiplier.shape != (1,) or not multiplier.is_floating_point()):
            raise ValueError(f"multiplier must be a float tensor [1], got {multiplier.dtype} {list(multiplier.shape)}")
        super().__init__()
        self.format, self.padding_idx = format, padding_idx
        self.num_embeddings, self.embedding_dim = format.shape
        # It comes first, since transformers takes a model's dtype from its first parameter.
        self.multiplier = nn.Parameter(torch.ones(1) if multiplier is None else multiplier, requires_grad=False)
        self._hold("", format, tensors, None)
        if not self.weight.is_meta:
            self.multiplier.data = self.multiplier.to(self.weight.device)

    def forward(self, input: Tensor, *, as_head: bool = False, bias: Tensor | None = None) -> Tensor:
        """With `as_head`, `input` holds hidden states, and the result is their product with every row, plus `bias`."""
        if as_head:
            return self.format.matmul(input, self.tensors(), bias)
        return self.format.rows(input, self.tensors()).to(self.multiplier.dtype) * self.multiplier

    def dequantize(self) -> Tensor:
        """The dense float32 table, without the multiplier."""
        return self.format.dequantize(self.tensors())

    def extra_repr(self) -> str:
        bits = 8 * self.format.nbytes / (self.num_embeddings * self.embedding_dim)
        return f"{self.num_embeddings}, {self.embedding_dim}, {bits=:.2f}"


class TiedHead(QuantizedLinear):
    """It holds only its bias. Tensors that two modules shared would be copied twice by every move of the model."""

    table: QuantizedEmbedding

    def __init__(self, table: QuantizedEmbedding, bias: Tensor | None = None) -> None:
        PackedModule.__init__(self)
        vars(self)["table"] = table  # as no submodule
        self.format, (self.out_features, self.in_features) = table.format, table.format.shape
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().clone()))

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self.table.weight

    def tensors(self, part: str = "") -> dict[str, Tensor]:
        return self.table.tensors()

    def forward(self, x: Tensor) -> Tensor:
        # Offloading replaces `forward`, and must run. The table's hooks, which may add noise to embeddings, must not.
        return self.table.forward(autocast(x), as_head=True, bias=self.bias)


def has_tied_head(model: nn.Module) -> bool:
    return any(isinstance(module, TiedHead) for module in model.modules())
