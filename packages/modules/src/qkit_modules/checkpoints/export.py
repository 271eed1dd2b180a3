"""Writes a model in a form that transformers opens without qkit, a layer at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..hf.experts import is_experts, parameter_name
from ..hf.folder import (
    TOKENIZER_FILES,
    adapter_folder,
    is_quantized,
    model_folder,
    read_config,
    read_files,
    read_tokenizer,
    refuse_adapter,
    tokenizer_folder,
    usable_path,
    weight_files,
)
from ..hf.opened import Opened
from ..hf.structure import is_linear
from ..hf.swap import packed_formats, packed_parts
from ..hf.tensor_files import TensorFiles, size_on_disk, write_weights
from . import destination, writing
from .card import with_card, without_qkit
from .decoded import decoded_count, own_tensors
from .loading import open_dense, open_model, with_adapter
from .names import SourceNames, source_keys


class _StillPacked:
    """The layers for which transformers has a packed form, and the others decoded, under the model's own names."""

    def __init__(self, packed: Opened, dense: Any) -> None:
        self.packed, self.model, self.parts = packed, dense, packed_parts(packed.model)
        self.formats: dict[str, Any] = packed_formats(packed.model)
        self.kept = {
            name: {key: tensor.to("meta") for key, tensor in tensors.items()}
            for name in self.parts
            if (tensors := self._exported(name)) is not None
        }
        self.dense = own_tensors(dense, packed, dense.dtype)
        gone = {parameter_name(name) if self.parts[name][1] else f"{name}.weight" for name in self.kept}
        self.others = [name for name in self.dense if name not in gone]
        self.shapes = {name: self.dense.shapes[name] for name in self.others}
        self.shapes |= {key: tensor for tensors in self.kept.values() for key, tensor in tensors.items()}

    def _exported(self, name: str) -> dict[str, Tensor] | None:
        format, part = self.formats[name], self.parts[name][1]
        if format.export_config(self.model.config.model_type, []) is None:
            return None
        return format.export(
            name, self.packed.part(name.rpartition(".")[0] if part else name, part), stacked=bool(part)
        )

    def batches(self) -> Iterator[Mapping[str, Tensor]]:
        for batch in self.dense.batches(self.others):
            for name, tensor in batch.items():
                self.packed.check(name, tensor)
            yield batch
        yield from (self._exported(name) or {} for name in self.kept)

    def quantization_config(self) -> dict[str, Any]:
        kept, kind = self.kept, self.model.config.model_type
        others = [name for name, module in self.model.named_modules() if is_linear(module) and name not in kept]
        configs = [self.formats[name].export_config(kind, others) for name in kept]
        halves = [name for name, (_, part) in self.parts.items() if part and name not in kept]
        if any(self.parts[name][1] for name in kept):  # transformers packs all of a model's experts or none
            halves += [name for name, module in self.packed.model.named_modules() if is_experts(module)]
            configs += [None] if halves else []
        if not configs or configs[0] is None or any(config != configs[0] for config in configs):
            formats = " and ".join(dict.fromkeys(format.name for format in self.formats.values())) or "its format"
            raise ValueError(f"transformers has no packed form for this model in {formats}: export it with --dense")
        # Left out, it would be float32, which is slow and rounds otherwise than the model's own dtype.
        dtype = {"bnb_4bit_compute_dtype": str(self.model.dtype).removeprefix("torch.")}
        return (dtype if configs[0].get("load_in_4bit") else {}) | configs[0]


def export_model(
    path_or_id: str,
    output: Path,
    dense: bool,
    overwrite: bool,
    trust_remote_code: bool,
    tokenizer: str | None = None,
    adapter: str | None = None,
) -> tuple[int, int]:
    """Returns how many layers stayed packed, and how many were decoded. An adapter is merged, into dense layers."""
    output, folder = usable_path("output", output, resolve=True), model_folder(path_or_id, trust_remote_code)
    merged = None if adapter is None else adapter_folder(adapter)
    words = tokenizer_folder(folder, merged, tokenizer, trust_remote_code)
    destination.check_apart(output, [folder, words, merged, *weight_files(folder)])
    destination.check_destination(output, overwrite)
    refuse_adapter(folder, "export", merged)
    if not is_quantized(config := read_config(folder, trust_remote_code)) and not merged:
        raise ValueError(f"model {str(folder)!r} must be quantized to be exported, and is dense")
    (stored := TensorFiles(weight_files(folder))).identity()
    opened = open_dense(folder, config, None, trust_remote_code, stored)
    kept, quantization = 0, None
    coded = decoded_count(opened.stored)
    if dense or merged:
        keys = source_keys(folder, config, opened)
        opened = with_adapter(folder, opened, merged, trust_remote_code) if merged else opened
        tensors: Any = SourceNames(opened, keys)
    else:
        tensors = _StillPacked(open_model(folder, config, None, trust_remote_code, stored), opened.model)
        kept, coded, quantization = len(tensors.kept), len(tensors.parts), tensors.quantization_config()
    reader = read_tokenizer(words, trust_remote_code) if tokenizer or read_files(words, TOKENIZER_FILES) else None
    files = writing.other_files(folder) | writing.tokenizer_files(words, reader, trust_remote_code)
    options = " --dense" * dense + (f" --adapter {Path(adapter).name}" if adapter else "")
    facts = {
        "Source": f"{Path(path_or_id).name}, whose weights have the digest {stored.identity()}",
        "Command": f"qkit export SOURCE -o OUTPUT{options}",
        "Size of the weights": f"{size_on_disk(tensors.shapes):,} bytes",
    }
    files = with_card(files, facts, without_qkit(opened.model))

    def write(draft: Path) -> None:
        writing.write_settings(draft, opened.model, files, quantization)
        write_weights(draft, tensors.shapes, tensors.batches())
        stored.check_unchanged()

    with destination.working_beside(output) as hidden:
        destination.save(output, hidden, write, {}, overwrite)
    return kept, coded - kept
