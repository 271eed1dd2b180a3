"""From an answer's tokens to a choice of OpenAI's API, in pieces or whole."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from ..generation.streaming import Detokenizer, StopStrings
from .prompts import Prompt, Reader
from .scheduler import Update

_FIELDS = {"content": "content", "thinking": "reasoning_content", "reasoning_content": "reasoning_content"}


def _extend(whole: dict[str, Any], piece: dict[str, Any]) -> None:
    for key, value in piece.items():
        whole[key] = whole.get(key, type(value)())
        whole[key] += value


class Parsed:
    """Sorts a reply's text into content, reasoning and tool calls. What cannot be parsed is content."""

    def __init__(self, parser: Any) -> None:
        self.parser, self.calls, self.pending, self.begun = parser, 0, "", set[str]()

    def _call(self, call: Any) -> dict[str, Any]:
        name, arguments = call["function"]["name"], call["function"].get("arguments", {})
        function = {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        self.calls += 1
        return {"index": self.calls - 1, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}

    def _take(self, events: Sequence[Any], delta: dict[str, Any]) -> None:
        for event in events:
            if event["type"] == "region_chunk" and (key := _FIELDS.get(event["field"])):
                self.pending = ""
                if text := event["text"] if key in self.begun else event["text"].lstrip():
                    self.begun.add(key)
                    _extend(delta, {key: text})
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                _extend(delta, {"tool_calls": [self._call(call) for call in calls]})
                self.pending = ""

    def __call__(self, text: str, last: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for at, character in enumerate(text if self.parser else ""):  # so that a failure loses nothing before it
            self.pending += character
            if not self._tried(lambda new=character: self.parser.feed(new), delta):
                self.pending += text[at + 1 :]
                break
        if last and self.parser:
            self._tried(lambda: self.parser.finalize()[1], delta)
        if self.parser is None:
            rest, self.pending = self.pending or text, ""
            _extend(delta, {"content": rest} if rest else {})
        return delta

    def _tried(self, events: Any, delta: dict[str, Any]) -> bool:
        try:
            self._take(events(), delta)
        except (ValueError, KeyError, TypeError):
            self.parser = None
        return self.parser is not None


class Choice:
    def __init__(self, reader: Reader, index: int, prompt: Prompt, stop: Sequence[str], is_chat: bool) -> None:
        self.reader, self.index, self.is_chat = reader, index, is_chat
        self.text = Detokenizer(reader.tokenizer, () if is_chat else prompt.tokens, special=prompt.parser is not None)
        self.stop, self.parsed = StopStrings([*filter(None, stop)]), Parsed(prompt.parser and prompt.parser())
        self.tokens, self.characters = 0, 0
        self.finish: str | None = None
        self.message, self.logprobs = dict[str, Any](), dict[str, Any]()

    def _logprobs(self, pairs: list[tuple[int, float]]) -> dict[str, Any]:
        spelled = [(self.reader.vocabulary.decode_bytes([token]), logprob) for token, logprob in pairs]
        own, *top = ({"token": b.decode(errors="replace"), "logprob": p, "bytes": list(b)} for b, p in spelled)
        if self.is_chat:
            return {"content": [own | {"top_logprobs": top}]}
        names = [b.decode(errors="backslashreplace") for b, _ in spelled]  # they are keys, so they must differ
        likeliest = dict(zip(names[1:], (logprob for _, logprob in pairs[1:]), strict=True))
        entry = {"tokens": names[0], "token_logprobs": pairs[0][1], "top_logprobs": likeliest}
        return {key: [value] for key, value in (entry | {"text_offset": self.characters}).items()}

    def add(self, update: Update) -> dict[str, Any]:
        """The choice as a stream's next chunk has it."""
        text, logprobs, is_first = "", dict[str, Any](), not self.tokens
        shown = len(update.tokens) - (update.end == "stop")
        stride = 1 if self.stop.strings or update.logprobs else len(update.tokens)
        for at in range(0, len(update.tokens), stride):
            if update.logprobs and at < shown:
                _extend(logprobs, self._logprobs(update.logprobs[at]))
            last = update.end is not None and at + stride == len(update.tokens)
            new = self.text(update.tokens[at : min(at + stride, shown)], last)
            self.tokens, self.characters = self.tokens + stride, self.characters + len(new)
            text += self.stop(new, last)
            if self.stop.found:
                break
        self.finish = "stop" if self.stop.found else str(update.end) if update.end else None
        delta = self.parsed(text, self.finish is not None)
        if self.finish == "stop" and self.parsed.calls:
            self.finish = "tool_calls"
        _extend(self.message, delta)
        _extend(self.logprobs, logprobs)
        body = {"delta": {"role": "assistant", **delta} if is_first else delta} if self.is_chat else {"text": text}
        return {"index": self.index, **body, "logprobs": logprobs or None, "finish_reason": self.finish}

    def whole(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": None if self.parsed.calls else ""} | self.message
        body = {"message": message} if self.is_chat else {"text": message["content"]}
        return {"index": self.index, **body, "logprobs": self.logprobs or None, "finish_reason": self.finish}
