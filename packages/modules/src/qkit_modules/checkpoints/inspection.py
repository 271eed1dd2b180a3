"""What a model's matrices are stored as."""

import json
import math
from dataclasses import dataclass

from ..hf.folder import model_folder, read_config
from ..hf.swap import packed_parts
from .loading import open_model
from .writing import REPORT


@dataclass(frozen=True)
class Layer:
    """`bits` includes scales and tables. `error` and `note` are known if `qkit quantize` wrote the folder."""

    shape: list[int]
    format: str
    bits: float
    error: float | None
    note: str | None


def inspect_model(path_or_id: str, trust_remote_code: bool) -> dict[str, Layer]:
    """Reads no weights."""
    folder = model_folder(path_or_id, trust_remote_code)
    opened = open_model(folder, read_config(folder, trust_remote_code), None, trust_remote_code)
    try:
        report = json.loads((folder / REPORT).read_bytes())
        results, reasons = dict(report["layers"]), dict(report["dense"])
    except (OSError, ValueError, KeyError, TypeError):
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
    return layers
