"""What a model's matrices are stored as."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ..hf.folder import read_config, weight_files
from ..hf.swap import packed_parts
from ..hf.tensor_files import TensorFiles
from ..layers import TiedHead
from .loading import open_model
from .report import contents, read_report, verify_files


@dataclass(frozen=True)
class Layer:
    """`bits` includes scales and tables. `error` and `note` are known if `qkit quantize` wrote the folder."""

    shape: list[int]
    format: str
    bits: float
    error: float | None
    note: str | None


def inspect_model(folder: Path, trust_remote_code: bool) -> dict[str, Layer]:
    """Reads no weights."""
    opened = open_model(folder, read_config(folder, trust_remote_code), None, trust_remote_code)
    try:
        report = read_report(folder)
        results, reasons = dict(report["layers"]), dict(report["dense"])
    except (ValueError, KeyError, TypeError):
        results, reasons = {}, {}
    parts, shapes, layers = packed_parts(opened.model), opened.stored.shapes, {}
    for key, source in opened.sources.items():
        name, tensor = key.removesuffix(".weight"), shapes[source]
        if name in parts:
            (module, part), result = parts[name], results.get(name, {})
            format, attributes = module.parts[part]
            shape = [len(tensor), *format.shape] if part else list(format.shape)
            size = sum(shapes[f"{key.rpartition('.')[0]}.{each}"].nbytes for each in attributes.values())
            layers[name] = Layer(
                shape, format.name, 8 * size / math.prod(shape), result.get("error"), result.get("note")
            )
        elif key not in opened.packed and sum(size > 1 for size in tensor.shape) > 1 and not key.endswith("bias"):
            kind, note = str(tensor.dtype).removeprefix("torch."), None if key == source else f"tied to {source}"
            layers[name] = Layer(list(tensor.shape), kind, 8.0 * tensor.itemsize, None, note or reasons.get(name))
    for name, module in opened.model.named_modules():
        if isinstance(module, TiedHead):
            table = next(key for key, (owner, _) in parts.items() if owner is module.table)
            layers[name] = replace(layers[table], note=f"tied to {table}")
    return layers


def verify_model(folder: Path, trust_remote_code: bool) -> str:
    """Reads everything, and raises ValueError at any damage. Returns what could be checked."""
    names, files = verify_files(folder), TensorFiles(weight_files(folder))
    open_model(folder, read_config(folder, trust_remote_code), None, trust_remote_code, files).check_all()
    files.identity()
    if names:
        others = sorted(name for name in contents(folder) - set(names) if (folder / name).is_file())
        rest = f"; {others[0]} and {len(others) - 1} more were added since, and have none" if others else ""
        return f"every byte of {len(names)} files matches its checksum{rest}"
    if files.has_checksums:
        return f"all {len(files)} tensors match their checksums; the other files have none"
    return f"it has no checksums, so all that is known is that its {len(files)} tensors fit the model and are finite"
