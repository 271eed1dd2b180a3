"""Text from tokens as they come."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Detokenizer:
    """Gives only whole characters. It decodes each token beside those before it, which may decide on a space.

    Args:
        before: Tokens whose text the first ones continue.
        special: Spell out special tokens.
    """

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), special: bool = False) -> None:
        self.tokenizer, self.special, self.shown, self.held = tokenizer, special, list(before), list[int]()

    def _text(self, tokens: list[int]) -> str:
        options = {"skip_special_tokens": not self.special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    def __call__(self, tokens: Sequence[int], last: bool = False) -> str:
        self.held += tokens
        new = self._text(self.shown + self.held)[len(self._text(self.shown)) :]
        if not new or (new.endswith("\N{REPLACEMENT CHARACTER}") and not last):
            return ""
        self.shown, self.held = self.held, []
        return new


class Streamer:
    """For `generate`, which hands it the prompt first."""

    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        self.text, self.show, self.has_prompt = Detokenizer(tokenizer), show, False

    def put(self, tokens: Tensor) -> None:
        if self.has_prompt:
            self.show(self.text(tokens.flatten().tolist()))
        self.has_prompt = True

    def end(self) -> None:
        self.show(self.text([], last=True))


class StopStrings:
    """Lets text through until one of the strings comes, and holds back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self.held, self.found = strings, "", False

    def __call__(self, new: str, last: bool = False) -> str:
        text = "" if self.found else self.held + new
        if matches := [(at + len(each), at) for each in self.strings if (at := text.find(each)) >= 0]:
            self.found = True
            return text[: min(matches)[1]]
        starts = () if last else range(max(len(text) - max(map(len, self.strings), default=0), 0), len(text))
        cut = next((at for at in starts if any(each.startswith(text[at:]) for each in self.strings)), len(text))
        self.held = text[cut:]
        return text[:cut]
