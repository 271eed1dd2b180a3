"""The model that a job reads, known by its contents."""

from pathlib import Path

import xxhash

from ..checkpoints import writing
from ..hf.folder import (
    is_quantized,
    model_folder,
    read_config,
    read_tokenizer,
    refuse_adapter,
    settings_folder,
    weight_files,
)
from ..hf.tensor_files import DamagedError, TensorFiles


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


class Source:
    """Its small files are read at once, and each read of a tensor is held to the first.

    Attributes:
        hub_name: None if it is a local folder.
        kept: The files that a checkpoint takes over as they are.
    """

    def __init__(self, model: str, tokenizer: str | None, trust_remote_code: bool) -> None:
        self.folder = model_folder(model, trust_remote_code)
        self.hub_name = None if Path(model).expanduser().exists() else model
        self._settings = (self.folder / "config.json").read_bytes()
        self.config = read_config(self.folder, trust_remote_code)
        if is_quantized(self.config):
            raise ValueError(f"model {model!r} is already quantized: start from the original")
        refuse_adapter(self.folder, "quantize")
        self.tokenizer_folder = self.folder if tokenizer is None else settings_folder(tokenizer, trust_remote_code)
        self.tokenizer = read_tokenizer(self.tokenizer_folder, trust_remote_code)
        self._tokenizer_files = writing.tokenizer_files(self.tokenizer_folder, self.tokenizer, trust_remote_code)
        self.kept = writing.other_files(self.folder) | self._tokenizer_files
        self.weights = TensorFiles(weight_files(self.folder))
        self.size = sum(path.stat().st_size for path in self.weights.paths)

    @property
    def paths(self) -> list[Path]:
        return [self.folder, self.tokenizer_folder, *self.weights.paths]

    @property
    def origin(self) -> str:
        """Its name and revision, with no path of this machine."""
        if self.hub_name:
            return f"{self.hub_name}, revision {self.folder.name}"
        return f"{self.folder.resolve().name}, whose weights have the digest {self.weights.identity()}"

    def identity(self) -> dict[str, str]:
        tokenizer = [(name, xxhash.xxh3_64_hexdigest(data)) for name, data in self._tokenizer_files.items()]
        return {"the model": digest(self._settings, self.weights.identity()), "the tokenizer": digest(tokenizer)}

    def check_unchanged(self) -> None:
        if (self.folder / "config.json").read_bytes() != self._settings or weight_files(
            self.folder
        ) != self.weights.paths:
            raise DamagedError(f"{self.folder} changed while qkit was using it")
        self.weights.check_unchanged()
