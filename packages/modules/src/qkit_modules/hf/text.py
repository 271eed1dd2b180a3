"""Reads the text files that users bring."""

import codecs
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def well_formed(name: str, text: str) -> str:
    """Refuses half a surrogate pair, which JSON escapes and command lines can hold and tokenizers cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode, got {text[error.start]!a} at {error.start}") from error
    return text


def _json_lines(path: Path, text: str) -> str:
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                documents.append(json.loads(line)["text"] + "\n\n")
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f'line {number} of {path} must be a JSON object with a "text" string') from error
            well_formed(f"the text in line {number} of {path}", documents[-1])
    return "".join(documents)


def read_text(path: Path) -> str:
    """UTF-8, or Unicode with a byte order mark, with any line ends. A .jsonl file gives its `text` fields."""
    try:
        data = path.read_bytes()
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read the text file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} must be text in UTF-8 or UTF-16, but byte {error.start} is not: save it as UTF-8"
        ) from error
    if "\0" in text:
        raise ValueError(
            f"{path} holds zero bytes, so it is binary, or UTF-16 with no byte order mark: save it as UTF-8"
        )
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _json_lines(path, text) if path.suffix.lower() in (".jsonl", ".ndjson") else text
    if not text.strip():
        raise ValueError(f"{path} must hold some text, but is empty")
    return text


def read_tokens(path: Path, tokenizer: Any, least: int) -> Tensor:
    """The whole file tokenized at once, with no special tokens."""
    tokens = tokenizer(read_text(path), add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < least:
        raise ValueError(f"{path} is too short: it must have at least {least} tokens, and has {len(tokens)}")
    return torch.tensor(tokens)
