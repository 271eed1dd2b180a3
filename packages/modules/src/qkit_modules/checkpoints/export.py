"""Writes a quantized model in a form that transformers opens without qkit, a layer at a time."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from ..hf.experts import is_experts
from ..hf.folder import (
    TOKENIZER_FILES,
    is_quantized,
    model_folder,
    read_config,
    read_files,
    read_tokenizer,
    refuse_adapter,
    settings_folder,
    usable_path,
    weight_files,
)
from ..hf.structure import is_linear
from ..hf.swap import packed_formats, packed_parts, set_tied
from ..hf.tensor_files import TensorFiles, size_on_disk, write_weights
from ..layers import has_tied_head
from . import destination, writing
from .card import WITHOUT_QKIT, with_card
from .loading import open_model


class _Export:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        if not is_quantized(config := read_config(folder, trust_remote_code)):
            raise ValueError(f"model {str(folder)!r} must be quantized to be exported, and is dense")
        self.files = TensorFiles(weight_files(folder))
        self.files.identity()
        self.opened = open_model(folder, config, None, trust_remote_code, self.files)
        self.parts, self.dtype = packed_parts(self.opened.model), self.opened.model.dtype
        self.formats: dict[str, Any] = packed_formats(self.opened.model)
        if has_tied_head(self.opened.model):
            set_tied(self.opened.model, True)
        with torch.device("meta"):
            config = copy.deepcopy(self.opened.model.config)
            self.dense_model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)

    def _owner(self, name: str) -> str:
        return name.rpartition(".")[0] if self.parts[name][1] else name

    def _tensors(self, name: str) -> dict[str, Tensor]:
        module, part = self.parts[name]
        keys = {key: f"{self._owner(name)}.{held}" for key, held in module.parts[part].attributes.items()}
        stored = dict(self.opened.read(keys.values(), torch.device("cpu")))
        return {key: stored[full] for key, full in keys.items()}

    def packed(self, name: str) -> dict[str, Tensor] | None:
        format = self.formats[name]
        if format.export_config(self.dense_model.config.model_type, []) is None:
            return None
        return format.export(name, self._tensors(name), stacked=bool(self.parts[name][1]))

    def dense_key(self, name: str) -> str:
        return name if self.parts[name][1] else f"{name}.weight"

    def decoded(self, name: str) -> dict[str, Tensor]:
        dense: Any = self.dense_model.get_submodule(self._owner(name))
        weight = self.formats[name].dequantize(self._tensors(name)).to(self.dtype)
        transposed = dense.is_transposed if is_experts(dense) else isinstance(dense, Conv1D)
        return {self.dense_key(name): weight.mT if transposed else weight}

    def quantization_config(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        others = [name for name, module in self.dense_model.named_modules() if is_linear(module) and name not in kept]
        configs = [self.formats[name].export_config(self.dense_model.config.model_type, others) for name in kept]
        halves = [name for name, (_, part) in self.parts.items() if part and name not in kept]
        if any(self.parts[name][1] for name in kept):  # transformers packs all of a model's experts or none
            halves += [name for name, module in self.opened.model.named_modules() if is_experts(module)]
            configs += [None] if halves else []
        if not configs or configs[0] is None or any(config != configs[0] for config in configs):
            formats = " and ".join(dict.fromkeys(format.name for format in self.formats.values()))
            raise ValueError(f"transformers has no packed form for this model in {formats}: export it with --dense")
        # Left out, it would be float32, which is slow and rounds otherwise than the model's own dtype.
        is_4bit = configs[0].get("load_in_4bit")
        return ({"bnb_4bit_compute_dtype": str(self.dtype).removeprefix("torch.")} if is_4bit else {}) | configs[0]


def export_model(
    path_or_id: str, output: Path, dense: bool, overwrite: bool, trust_remote_code: bool, tokenizer: str | None = None
) -> tuple[int, int]:
    """Returns how many layers stayed packed, and how many were decoded."""
    output, folder = usable_path("output", output, resolve=True), model_folder(path_or_id, trust_remote_code)
    tokenizer_folder = folder if tokenizer is None else settings_folder(tokenizer, trust_remote_code)
    destination.check_apart(output, [folder, tokenizer_folder, *weight_files(folder)])
    destination.check_destination(output, overwrite)
    refuse_adapter(folder, "export")
    job = _Export(folder, trust_remote_code)
    opened, dense_state = job.opened, job.dense_model.state_dict()
    kept = {
        name: {key: tensor.to("meta") for key, tensor in tensors.items()}
        for name in job.parts
        if not dense and (tensors := job.packed(name)) is not None
    }
    quantization = None if dense else job.quantization_config(kept)
    decoded = [name for name in job.parts if name not in kept]
    others = [
        name for name in dict.fromkeys(opened.sources.values()) if name in dense_state and name not in opened.packed
    ]
    shapes = {name: opened.stored.shapes[name] for name in others}
    shapes |= {key: dense_state[key].to(job.dtype) for key in map(job.dense_key, decoded)}
    shapes |= {key: tensor for tensors in kept.values() for key, tensor in tensors.items()}
    reader = (
        read_tokenizer(tokenizer_folder, trust_remote_code)
        if tokenizer or read_files(tokenizer_folder, TOKENIZER_FILES)
        else None
    )
    files = writing.other_files(folder) | writing.tokenizer_files(tokenizer_folder, reader, trust_remote_code)
    facts = {
        "Source": f"{Path(path_or_id).name}, whose weights have the digest {job.files.identity()}",
        "Command": f"qkit export SOURCE -o OUTPUT{' --dense' * dense}",
        "Size of the weights": f"{size_on_disk(shapes):,} bytes",
    }
    files = with_card(files, facts, WITHOUT_QKIT)

    def batches() -> Iterator[Mapping[str, Tensor]]:
        for batch in opened.stored.batches(others):
            for name, tensor in batch.items():
                opened.check(name, tensor)
            yield batch
        yield from (job.packed(name) or {} for name in kept)
        yield from map(job.decoded, decoded)

    def write(draft: Path) -> None:
        writing.write_settings(draft, opened.model, files, quantization)
        write_weights(draft, shapes, batches())
        job.files.check_unchanged()

    with destination.working_beside(output) as hidden:
        destination.save(output, hidden, write, {}, overwrite)
    return len(kept), len(decoded)
