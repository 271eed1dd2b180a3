"""The model that a job reads, known by its contents."""

from pathlib import Path
from typing import Any

import torch
import xxhash

from ..checkpoints import writing
from ..checkpoints.description import METHOD
from ..checkpoints.loading import open_dense, with_adapter
from ..checkpoints.names import source_keys
from ..hf.adapters import adapter_files
from ..hf.classes import check_causal
from ..hf.folder import (
    ADAPTER,
    adapter_folder,
    model_folder,
    quant_method,
    read_config,
    read_tokenizer,
    refuse_adapter,
    tokenizer_folder,
    weight_files,
)
from ..hf.opened import Opened
from ..hf.tensor_files import DamagedError, TensorFiles


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def check_source(model: str, folder: Path, config: Any, trust_remote_code: bool, merges: bool) -> None:
    check_causal(folder, config, trust_remote_code, "quantize")
    if quant_method(config) == METHOD and not merges:
        raise ValueError(f"model {model!r} is already quantized: start from the original")


class Source:
    """Its small files are read at once, and each read of a tensor is held to the first.

    Attributes:
        hub_name: None if it is a local folder.
        kept: The files that a checkpoint takes over as they are.
    """

    def __init__(self, model: str, tokenizer: str | None, trust_remote_code: bool, adapter: str | None = None) -> None:
        self.folder = model_folder(model, trust_remote_code)
        self.hub_name = None if Path(model).expanduser().exists() else model
        self._settings = (self.folder / "config.json").read_bytes()
        self.config = read_config(self.folder, trust_remote_code)
        check_source(model, self.folder, self.config, trust_remote_code, adapter is not None)
        self.trust_remote_code, self.adapter = trust_remote_code, None if adapter is None else adapter_folder(adapter)
        refuse_adapter(self.folder, "quantize", self.adapter)
        self._adapter_digest = self._adapter_identity()
        self.tokenizer_folder = tokenizer_folder(self.folder, self.adapter, tokenizer, trust_remote_code)
        self.tokenizer = read_tokenizer(self.tokenizer_folder, trust_remote_code)
        self._tokenizer_files = writing.tokenizer_files(self.tokenizer_folder, self.tokenizer, trust_remote_code)
        self.kept = writing.other_files(self.folder) | self._tokenizer_files
        self.weights = TensorFiles(weight_files(self.folder))
        self.size = sum(path.stat().st_size for path in self.weights.paths)

    def opened(self, dtype: torch.dtype | None) -> tuple[Opened, list[str] | None]:
        """As a dense model, with the adapter merged in; and the keys that its files would have if they were dense."""
        opened = open_dense(self.folder, self.config, dtype, self.trust_remote_code, self.weights)
        keys = source_keys(self.folder, self.config, opened)
        return with_adapter(self.folder, opened, self.adapter, self.trust_remote_code) if self.adapter else opened, keys

    def _adapter_identity(self) -> str | None:
        if self.adapter is None:
            return None
        return digest((self.adapter / ADAPTER).read_bytes(), adapter_files(self.adapter).identity())

    @property
    def paths(self) -> list[Path]:
        return [self.folder, self.tokenizer_folder, *self.weights.paths, *filter(None, [self.adapter])]

    @property
    def origin(self) -> str:
        """Its name and revision, with no path of this machine."""
        if self.hub_name:
            return f"{self.hub_name}, revision {self.folder.name}"
        return f"{self.folder.resolve().name}, whose weights have the digest {self.weights.identity()}"

    def identity(self) -> dict[str, str]:
        tokenizer = [(name, xxhash.xxh3_64_hexdigest(data)) for name, data in self._tokenizer_files.items()]
        found = {"the model": digest(self._settings, self.weights.identity()), "the tokenizer": digest(tokenizer)}
        return found | ({"the adapter": self._adapter_digest} if self._adapter_digest else {})

    def check_unchanged(self) -> None:
        if (self.folder / "config.json").read_bytes() != self._settings or weight_files(
            self.folder
        ) != self.weights.paths:
            raise DamagedError(f"{self.folder} changed while qkit was using it")
        if self._adapter_identity() != self._adapter_digest:
            raise DamagedError(f"{self.adapter} changed while qkit was using it")
        self.weights.check_unchanged()
