"""Keeps a model's text and the names of files from acting on the user's terminal."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

# Controls other than tab and newline, the marks that reverse text, and what stands for bytes that are not UTF-8.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The escapes are JSON's, so that JSON stays valid."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: object) -> str:
    return printable(str(text)).replace("\n", "\\n")


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Escaping:
    """A text stream that prints what `printable` makes of its input."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def isatty(self) -> bool:
        return False  # so that nobody sends colours

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def escaping() -> Iterator[None]:
    """For results and warnings. Standard error stays as it is, for the progress bars."""
    before = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {one_line(message)}\n"
    try:
        with contextlib.redirect_stdout(Escaping(sys.stdout)):
            yield
    finally:
        warnings.formatwarning = before


def show(text: str) -> None:
    print(text, end="", flush=True)


def read_line() -> str | None:
    """None at the end of the input. Ctrl-C drops what has been typed."""
    try:
        if not sys.stdin.isatty():
            return input().strip()
        with contextlib.suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline  # noqa: F401
        with contextlib.redirect_stdout(sys.__stdout__):  # Python edits lines only on its own stream
            return input("> ").strip()
    except KeyboardInterrupt:
        print()
        return ""
    except EOFError:
        return None
