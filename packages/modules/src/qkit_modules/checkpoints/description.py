"""What a checkpoint's config says of its packed layers. docs/checkpoints.md describes the format."""

from collections.abc import Mapping
from typing import Any

from ..formats import WeightFormat, format_named

METHOD, VERSION = "qkit", 3


def describe(formats: Mapping[str, WeightFormat]) -> dict[str, Any]:
    """The `quantization_config` of a model with these quantized layers."""
    groups: dict[WeightFormat, list[str]] = {}
    for name, format in formats.items():
        groups.setdefault(format, []).append(name)
    listed = [
        {"format": format.name, "settings": format.to_dict(), "layers": names} for format, names in groups.items()
    ]
    return {"quant_method": METHOD, "format_version": VERSION, "groups": listed}


def formats_in(description: Mapping[str, Any]) -> dict[str, WeightFormat]:
    """Each quantized layer's format, from a `quantization_config`."""
    if (version := description.get("format_version")) not in range(1, VERSION + 1):
        raise ValueError(f"format_version must be from 1 to {VERSION}, got {version!r}: a newer qkit may read it")
    formats: dict[str, WeightFormat] = {}
    try:
        for group in description["groups"]:
            formats |= dict.fromkeys(group["layers"], format_named(group["format"]).from_dict(group["settings"]))
    except (KeyError, TypeError) as error:
        raise ValueError(f"its quantization_config is malformed ({type(error).__name__}: {error})") from error
    return formats
