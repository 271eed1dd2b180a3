"""The model card, README.md: where a folder came from, how it was made, and how to load it."""

import contextlib
import re
import textwrap
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import yaml
from huggingface_hub import ModelCard

CARD = "README.md"
_LICENCE_KEYS = "license", "license_name", "license_link"
_INHERITED = *_LICENCE_KEYS, "language", "pipeline_tag"
WITH_QKIT = (
    "from qkit_modules import load",
    "",
    "model = load(folder)  # or transformers' from_pretrained, after that import",
)


def without_qkit(model: Any) -> tuple[str, ...]:
    kind = type(model).__name__ if type(model).__module__.startswith("transformers.") else "AutoModelForCausalLM"
    return f"from transformers import {kind}", "", f"model = {kind}.from_pretrained(folder)"


def _literal(value: object) -> str:
    """As a code span, in which no markup acts."""
    text = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value)).split()).encode(errors="replace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _parts(text: str) -> tuple[dict[str, Any], str]:
    """A card's metadata and its prose. Metadata that cannot be read is kept as prose."""
    with contextlib.suppress(ValueError, TypeError, yaml.YAMLError):
        card = ModelCard(text, ignore_metadata_errors=True) if text.lstrip().startswith("---") else None
        if card:
            return card.data.to_dict(), card.text
    return {}, text


def with_card(
    files: Mapping[str, bytes], facts: Mapping[str, object], loading: tuple[str, ...], base_model: str | None = None
) -> dict[str, bytes]:
    """The source's `files`, with our card above its own. `base_model` is its name on the Hub, if it came from there."""
    cards = [name for name in files if name.lower() == CARD.lower()]
    metadata, prose = _parts(files[cards[0]].decode("utf-8-sig", errors="replace")) if cards else ({}, "")
    licences = [name for name in files if re.search("licen[cs]e|copying", name.lower())]
    licence = [str(metadata[key]) for key in _LICENCE_KEYS if metadata.get(key)] + licences
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("qkit-modules", "qkit-codebooks", "torch", "transformers")
    )
    facts = {**facts, "Licence": ", ".join(licence) or "that of the source, which states none", "Versions": versions}
    header = {key: metadata[key] for key in _INHERITED if key in metadata} | {"tags": ["qkit"]}
    header |= {"base_model": base_model, "base_model_relation": "quantized"} if base_model else {}
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        "# A model compressed by qkit",
        "\n".join(f"- {label}: {_literal(value)}" for label, value in facts.items()),
        "To load it:",
        textwrap.indent("\n".join(loading), "    "),
        *(["---", "The source's own card follows.", prose.strip()] if prose.strip() else []),
    ]
    return {name: data for name, data in files.items() if name not in cards} | {
        CARD: "\n\n".join(sections).encode() + b"\n"
    }
