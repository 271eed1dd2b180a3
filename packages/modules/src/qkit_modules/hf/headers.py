"""The shapes of a model's tensors, without fetching or reading their values."""

from pathlib import Path

import torch
from huggingface_hub import get_safetensors_metadata
from torch import Tensor

from .folder import first_line, weight_files
from .tensor_files import KINDS, TensorFiles


def _on_the_hub(name: str, revision: str) -> dict[str, Tensor]:
    dtypes = {kind: dtype for dtype, kind in KINDS.items()}
    try:
        files = get_safetensors_metadata(name, revision=revision).files_metadata.values()
        found = {key: info for file in files for key, info in file.tensors.items()}
        return {key: torch.empty(info.shape, dtype=dtypes[info.dtype], device="meta") for key, info in found.items()}
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well as its own
        raise ValueError(f"cannot read the headers of model {name!r} on the Hub: {first_line(error)}") from error


class Headers(TensorFiles):
    """Every tensor reads as zeros. `folder` has the model's settings, and need not have its weights."""

    def __init__(self, path_or_id: str, folder: Path) -> None:
        try:
            super().__init__(weight_files(folder))
        except ValueError:
            if Path(path_or_id).expanduser().exists():
                raise
            super().__init__([])
            self.shapes = _on_the_hub(path_or_id, folder.name)

    def __getitem__(self, name: str) -> Tensor:
        return torch.zeros((), dtype=self.shapes[name].dtype).expand(self.shapes[name].shape)
