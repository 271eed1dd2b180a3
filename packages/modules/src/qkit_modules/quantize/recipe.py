"""Which format each layer gets."""

import functools
import math
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..checkpoints.foreign.base import Container, container_for
from ..formats import WeightFormat, format_named
from ..hf.text import read_text

DEFAULT_FORMAT = "trellis"
# That of the embeddings and the head whatever the layers' is, since no other has the widths that they need.
END_FORMAT = format_named(DEFAULT_FORMAT)
AUTO, DENSE = "auto", 16  # what `embedding_bits` and `head_bits` may be, beside a width
_LONGEST = 1 << 22  # characters


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern is a glob for one or more whole parts of the dotted name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, Sequence) or not all(isinstance(each, str) and each for each in values):
        raise ValueError(f"{key} must be a pattern or a list of patterns, got {value!r}")
    return tuple(values)


def _checked(kind: type, data: Any, what: str) -> dict[str, Any]:
    known = [field.name for field in fields(kind)]
    if not isinstance(data, Mapping):
        raise ValueError(f"{what} must be a table, got {data!r}")
    if unknown := sorted(data.keys() - known):
        raise ValueError(f"{what} may have {', '.join(known)}, got {unknown[0]!r}")
    if isinstance(bits := data.get("bits"), bool) or not isinstance(bits, int | float | None):
        raise ValueError(f"bits must be a number, got {bits!r}")
    if not isinstance(data.get("effort"), str | None) or not isinstance(data.get("skip", False), bool):
        raise ValueError(f"in {what}, effort must be a string and skip true or false, got {dict(data)}")
    return {key: value for key, value in data.items() if value is not None}


def _codes(kind: type[WeightFormat]) -> Sequence[str]:
    """They are not inherited, since a subclass may have a `plan` of its own."""
    return vars(kind).get("codes", ())


class Choice(NamedTuple):
    """The widths that a layer may get, once their effect has been measured.

    Attributes:
        format: From a shape and a width.
        mean: The fractional bits that it shares with other layers; None if a size decides.
    """

    widths: Sequence[int]
    format: Callable[[tuple[int, int], int], WeightFormat]
    mean: float | None

    @property
    def tried(self) -> int:
        return self.widths[(len(self.widths) - 1) // 2]


@dataclass(frozen=True)
class Rule:
    match: tuple[str, ...]
    format: str | None = None
    bits: float | None = None
    effort: str | None = None
    skip: bool = False
    code: str | None = None


@dataclass(frozen=True)
class Recipe:
    """The settings for all layers, and rules for some. The last rule that matches decides; `exclude` beats them all."""

    format: str = DEFAULT_FORMAT
    bits: float | None = None
    effort: str = "fast"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    layers: tuple[Rule, ...] = ()
    code: str | None = None
    embedding_bits: int | str | None = None
    head_bits: int | str | None = None

    def __post_init__(self) -> None:
        for key, bits in ("embedding_bits", self.embedding_bits), ("head_bits", self.head_bits):
            if bits not in (None, AUTO) and (type(bits) is not int or bits not in (*END_FORMAT.widths, DENSE)):
                raise ValueError(f"{key} must be a whole number from 1 to 8, 16 for dense, or {AUTO!r}, got {bits!r}")
        rules = Rule(()), *self.layers
        if self.container and (others := {rule.format for rule in self.layers} - {None, self.format}):
            raise ValueError(
                f"with format {self.format!r}, every rule must have that format, got {min(map(str, others))!r}"
            )
        if self.container and self.embedding_bits not in (None, AUTO, DENSE):
            raise ValueError(f"embedding_bits must be 16 for format {self.format!r}, got {self.embedding_bits!r}")
        for rule in rules:
            self._plan(rule, (1, 1))
        for code, users in (self.code, rules), *((rule.code, [rule]) for rule in self.layers):
            if code is not None and not any(_codes(self._choice(rule)[0]) for rule in users):
                name = self._choice(users[0])[0].name
                raise ValueError(f"code is only for a format that has codes, such as trellis, got {code!r} for {name}")

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        settings, rules = _checked(cls, data, "a recipe"), []
        if not isinstance(entries := settings.pop("layers", ()), list | tuple):
            raise ValueError(f"layers must be a list of tables, each under [[layers]], got {entries!r}")
        for entry in entries:
            entry = _checked(Rule, entry, "an entry of layers")
            rules.append(Rule(_patterns("match", entry.pop("match", None)), **entry))
        settings |= {key: _patterns(key, settings.get(key, ())) for key in ("include", "exclude")}
        return cls(**settings, layers=tuple(rules))

    @property
    def container(self) -> Container | None:
        """That of another tool, if the result must fit its files: dense embeddings, and all else in this format."""
        return container if (container := container_for(format_named(self.format))).is_the_output else None

    def _choice(self, rule: Rule) -> tuple[type[WeightFormat], float]:
        kind = format_named(self.format if rule.format is None else rule.format)
        inherited = self.bits if kind.name == self.format else None
        bits = next(each for each in (rule.bits, inherited, kind.usual_bits) if each is not None)
        if kind.widths and not min(kind.widths) <= bits <= max(kind.widths):
            raise ValueError(f"bits must be from {min(kind.widths)} to {max(kind.widths)}, got {bits:g}")
        return kind, bits

    def _plan(self, rule: Rule, shape: tuple[int, int], width: int | None = None) -> WeightFormat:
        kind, bits = self._choice(rule)
        bits, effort = (
            (width or int(bits)) if kind.widths else bits,
            self.effort if rule.effort is None else rule.effort,
        )
        codes = [code for code in (rule.code, self.code, *_codes(kind)) if code is not None and _codes(kind)]
        return kind.plan(shape, bits, effort, *codes[:1])

    def _rule(self, name: str) -> Rule | None:
        return next((rule for rule in reversed(self.layers) if _matches(name, rule.match)), None)

    def names(self, name: str) -> bool:
        """Whether it asks for this layer in particular."""
        return self._rule(name) is not None or _matches(name, self.include)

    def singles_out(self, name: str, others: Iterable[str]) -> bool:
        """Whether a pattern matches it and none of the `others`."""
        patterns = *self.include, *(pattern for rule in self.layers for pattern in rule.match)
        return any(_matches(name, [each]) and not any(_matches(other, [each]) for other in others) for each in patterns)

    def leaves_out(self, name: str) -> bool:
        return (self._rule(name) or Rule(())).skip or _matches(name, self.exclude)

    def format_for(self, name: str, shape: tuple[int, int]) -> WeightFormat | None:
        if self.leaves_out(name) or (self.include and not self.names(name)):
            return None
        return self._plan(self._rule(name) or Rule(()), shape)

    def bits_for(self, name: str) -> float:
        return self._choice(self._rule(name) or Rule(()))[1]

    def end_format(self, name: str, is_table: bool, shape: tuple[int, int], width: int) -> WeightFormat:
        rule = replace(
            self._rule(name) or Rule(()), format=self.format if self.container else END_FORMAT.name, bits=width
        )
        return END_FORMAT.plan_table(shape, width, rule.effort or self.effort) if is_table else self._plan(rule, shape)

    def choice_for(self, name: str, sized: bool) -> Choice | None:
        """None if its width is settled. With a size to fill, only a rule's own bits settle it.

        Fractional bits allow one bit less or more than the two widths round them. They go below 2 only if the fraction
        does, since 1-bit codes are far worse and no faster.
        """
        kind, bits = self._choice(rule := self._rule(name) or Rule(()))
        at_width = functools.partial(self._plan, rule)
        if kind.widths and bits % 1:
            least, most = math.floor(bits) - (bits >= 3), math.ceil(bits) + 1
            return Choice([width for width in kind.widths if least <= width <= most], at_width, bits)
        return Choice(kind.widths, at_width, None) if sized and kind.widths and rule.bits is None else None

    def fruitless(self, packed: Iterable[str], refused: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each pattern that asks for layers and gets none, with one of those `refused` that it matches."""
        for pattern in (*self.include, *(pattern for rule in self.layers if not rule.skip for pattern in rule.match)):
            if not any(_matches(name, [pattern]) for name in packed):
                yield from [(pattern, name) for name in refused if _matches(name, [pattern])][:1]

    def check_names(self, names: Sequence[str]) -> None:
        """A pattern that matches nothing is a typing error, which would cost a whole run."""
        for pattern in (*self.include, *self.exclude, *(pattern for rule in self.layers for pattern in rule.match)):
            if not any(_matches(name, [pattern]) for name in names):
                example = names[len(names) // 2]
                raise ValueError(f"each pattern must match a layer, such as {example!r}, but {pattern!r} matches none")


def read_recipe(path: Path) -> dict[str, Any]:
    if len(text := read_text(path, _LONGEST + 1)) > _LONGEST:
        raise ValueError(f"recipe {path} must have at most {_LONGEST:,} characters, and has more")
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"recipe {path} must be TOML: {error}") from error
    return _checked(Recipe, data, f"recipe {path}")
