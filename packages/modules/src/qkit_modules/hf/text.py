"""Reads the text files that users bring, no further than they are used."""

import codecs
import datetime
import io
import itertools
import json
from pathlib import Path
from typing import Any, TextIO

import torch
from jinja2 import TemplateError
from torch import Tensor

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_LONGEST_LINE = 1 << 26  # of JSON Lines, in characters: a line must be parsed whole
# Calibration draws on this many characters from the start of a file, or on more for a budget that needs them.
_REACH = 1 << 24
# Of those it tokenizes at least so many, in so many even pieces. A tokenizer takes about 160 bytes for each character.
_SAMPLE, _PIECES = 1 << 20, 64
_CHARACTERS_PER_TOKEN, _MARGIN_TOKENS = 6, 256  # a cut in the text changes only the tokens near it
# Some templates print the date, and a job must give the same bytes tomorrow. A template is given only plain data, so
# this macro hides transformers' function. Jinja drops the newline after it.
_ON_ONE_DAY = "".join(f"|replace('%{c}', '{datetime.datetime(2025, 6, 1):%{c}}')" for c in "aAbBdFHIjmMpSTyY")
_FIXED_DATE = f"{{% macro strftime_now(format) %}}{{{{ format{_ON_ONE_DAY} }}}}{{% endmacro %}}\n"
_MISTRALS = "MistralCommonBackend"  # a tokenizer that has its chat format in code


def has_chat_template(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == _MISTRALS or bool(tokenizer.chat_template)


def in_template(tokenizer: Any, messages: Any, **options: Any) -> Any:
    fixed = (
        {} if type(tokenizer).__name__ == _MISTRALS else {"chat_template": _FIXED_DATE + tokenizer.get_chat_template()}
    )
    return tokenizer.apply_chat_template(messages, **options, **fixed)


def well_formed(name: str, text: str) -> str:
    """Refuses half a surrogate pair, which JSON escapes and command lines can hold and tokenizers cannot take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} must be valid Unicode, got {text[error.start]!a} at {error.start}") from error
    return text


def _document(line: str) -> str | list[dict[str, Any]] | None:
    """Its text, or its messages."""
    try:
        entry = json.loads(line)
        if isinstance(text := entry.get("text"), str):
            return text
        return messages if (messages := entry["messages"]) and all(each["role"] for each in messages) else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def _as_text(place: str, document: str | list[dict[str, Any]], tokenizer: Any) -> str:
    if isinstance(document, str):
        return document + "\n\n"
    if tokenizer is None or not has_chat_template(tokenizer):
        raise ValueError(f'{place} has messages, so the tokenizer must have a chat template: save them as "text"')
    try:
        return str(in_template(tokenizer, document, tokenize=False))
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(f"the chat template refuses the messages in {place}: {error}") from error


def _json_lines(path: Path, start: str, file: TextIO, most: int, tokenizer: Any) -> str:
    """`start` is the whole lines that have been read already."""
    documents, count, rest = [], 0, iter(lambda: file.readline(_LONGEST_LINE), "")
    for number, line in enumerate(itertools.chain(io.StringIO(start), rest), 1):
        if not line.strip():
            continue
        place = f"line {number} of {path}"
        if (document := _document(line)) is None:
            rule = (
                f'a JSON object with a "text" string or "messages" with roles, in at most {_LONGEST_LINE:,} characters'
            )
            raise ValueError(f"{place} must be {rule}: save one such object a line, or plain text")
        documents.append(well_formed(f"the text in {place}", _as_text(place, document, tokenizer)))
        if (count := count + len(documents[-1])) >= most:
            break
    return "".join(documents)[:most]


def _decoded(path: Path, raw: io.BufferedReader, most: int, tokenizer: Any) -> str:
    start = raw.peek(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    file = io.TextIOWrapper(raw, encoding)
    try:
        text = file.read(1 << 12)
        if "\0" in text:
            return text
        if text.lstrip().startswith("{") and "\n" not in text.lstrip():
            text += file.readline(_LONGEST_LINE)
        if path.suffix.lower() in _JSON_SUFFIXES or _document(text.lstrip().partition("\n")[0]) is not None:
            return _json_lines(path, text + file.readline(_LONGEST_LINE), file, most, tokenizer)
        pieces, count = [text], len(text)
        while count < most and (piece := file.read(min(most - count, _SAMPLE))):  # `read` allocates all it is asked for
            pieces.append(piece)
            count += len(piece)
        return "".join(pieces)[:most]
    except UnicodeDecodeError as error:
        around = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"{path} must be text in UTF-8 or UTF-16, but holds {around!r}: save it as UTF-8") from error


def read_text(path: Path, most: int, tokenizer: Any = None) -> str:
    """The first characters of UTF-8, or of Unicode with a byte order mark, with any line ends.

    JSON Lines, known by its suffix or its first line, gives its `text` fields, and its `messages` in the tokenizer's
    chat template.
    """
    try:
        with path.open("rb") as raw:
            text = _decoded(path, raw, most, tokenizer)
    except OSError as error:
        raise ValueError(f"cannot read the text file {path}: {error.strerror}") from error
    if "\0" in text:
        raise ValueError(
            f"{path} holds zero bytes, so it is binary, or UTF-16 with no byte order mark: save it as UTF-8"
        )
    if not text.strip() and len(text) < most:
        raise ValueError(f"{path} must hold some text, but is empty")
    return text


def _tokenized(path: Path, text: str, tokenizer: Any, least: int) -> Tensor:
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    if len(tokens) < least:
        raise ValueError(f"{path} is too short: it must have at least {least} tokens, and has {len(tokens)}")
    return torch.tensor(tokens)


def first_tokens(path: Path, tokenizer: Any, least: int, most: int) -> Tensor:
    """As if the whole file were tokenized at once, with no special tokens."""
    length = _CHARACTERS_PER_TOKEN * (most + _MARGIN_TOKENS)
    text = read_text(path, 16 * length, tokenizer)  # it is read once, since it may be a pipe
    while length < len(text) and len(tokens := _tokenized(path, text[:length], tokenizer, 0)) < most + _MARGIN_TOKENS:
        length *= 2
    return (tokens if length < len(text) else _tokenized(path, text, tokenizer, least))[:most]


def spread_tokens(path: Path, tokenizer: Any, least: int, wanted: int) -> Tensor:
    """All of a short file's tokens. A long one gives `wanted` or more, from even pieces that keep their order."""
    length = max(_SAMPLE, _CHARACTERS_PER_TOKEN * wanted)
    text = read_text(path, max(_REACH, 16 * length), tokenizer)
    while length < len(text):
        starts = (i * len(text) // _PIECES for i in range(_PIECES))
        tokens = torch.cat([_tokenized(path, text[at : at + length // _PIECES], tokenizer, 0) for at in starts]).long()
        if len(tokens) >= wanted:
            return tokens
        length *= 2
    return _tokenized(path, text, tokenizer, least)
