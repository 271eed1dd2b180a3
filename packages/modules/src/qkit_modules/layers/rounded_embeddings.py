"""bitsandbytes' embeddings, with their arguments."""

from typing import Any

import torch
import torch.nn.functional as F
from qkit_blockwise.optim import GlobalOptimManager
from torch import Tensor, nn

from ..formats import WeightFormat
from ..formats.four_bit import FourBitFormat
from ..formats.int8 import Int8Format
from .rounded import Device, Rounding, four_bit_kind


class _RoundedEmbedding(Rounding):
    """It is quantized from the start. A lookup decodes only its own rows."""

    def __init__(self, format: WeightFormat, dtype: torch.dtype | None, device: Device) -> None:
        super().__init__()
        self.format, self.dtype = format, dtype or torch.get_default_dtype()
        self.num_embeddings, self.embedding_dim = format.shape
        dense = torch.randn(format.shape, device=device)
        self._hold("", format, format.stored() if dense.is_meta else format.quantize(dense, None).tensors, None)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"


class Embedding4bit(_RoundedEmbedding):
    """Embeddings in NF4 or FP4. Rows come in `dtype`, and `quant_storage` changes nothing."""

    format: FourBitFormat

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_type: str = "fp4",
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(four_bit_kind(quant_type)(num_embeddings, embedding_dim), dtype, device)

    def forward(self, input: Tensor) -> Tensor:
        tensors, width = self.tensors(), self.embedding_dim
        rows = F.embedding(input, torch.arange(self.num_embeddings, device=input.device)[:, None])  # it checks them
        places = rows * width + torch.arange(width, device=input.device)
        codes = tensors["weight"].view(-1)[places // 2] >> 4 * (1 - places % 2) & 15
        return (tensors["quant_map"][codes] * tensors["absmax"][places // self.format.blocksize]).to(self.dtype)


class EmbeddingNF4(Embedding4bit):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, "nf4", quant_storage, device)


class EmbeddingFP4(Embedding4bit):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        dtype: torch.dtype | None = None,
        quant_storage: torch.dtype = torch.uint8,
        device: Device = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, dtype, "fp4", quant_storage, device)


class Embedding8bit(_RoundedEmbedding):
    """Embeddings in int8, with a scale for each row. Rows come in `dtype`."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(Int8Format(num_embeddings, embedding_dim), dtype, device)

    def forward(self, input: Tensor) -> Tensor:
        codes, scales = (F.embedding(input, t.view(self.num_embeddings, -1)) for t in self.tensors().values())
        return (codes * (scales / 127)).to(self.dtype)


class StableEmbedding(nn.Embedding):
    """Dense embeddings for training with 8-bit optimizers, which keep 32-bit states for them.

    They start from Xavier's uniform distribution, and pass a layer norm. The arguments are those of `nn.Embedding`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        usual = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *usual, device=device, dtype=dtype)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device)
        GlobalOptimManager.get_instance().register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.padding_idx is not None:
            nn.init.zeros_(self.weight[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(super().forward(input).to(self.norm.weight.dtype)).to(self.weight.dtype)
