"""What a checkpoint's config says of its packed layers. docs/checkpoints.md describes the format."""

from collections.abc import Mapping
from typing import Any

from ..formats import WeightFormat, format_named

METHOD, VERSION = "qkit", 3


def describe(formats: Mapping[str, WeightFormat], tied_head: bool = False) -> dict[str, Any]:
    """The `quantization_config` of a model with these quantized layers, whose head may be its packed embeddings."""
    groups: dict[WeightFormat, list[str]] = {}
    for name, format in formats.items():
        groups.setdefault(format, []).append(name)
    listed = [
        {"format": format.name, "settings": format.to_dict(), "layers": names} for format, names in groups.items()
    ]
    return {"quant_method": METHOD, "format_version": VERSION, "groups": listed} | (
        {"tied_head": True} if tied_head else {}
    )


def ties_head(description: Mapping[str, Any]) -> bool:
    if not isinstance(tied := description.get("tied_head", False), bool):
        raise ValueError(f"tied_head must be true or false, got {tied!r}")
    return tied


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
