"""One thread that owns the model. Answers join and leave its batch between steps."""

import collections
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..generation.decoder import Decoder, fused_engine
from ..generation.sampling import with_settings
from ..generation.static import context_length, steady_length
from .sampling import Sampler, Sampling, choose, log_probabilities
from .slots import Slots

USUAL_CONTEXT = 8192
_SENDING_INTERVAL = 0.025  # seconds. A message for each token would take Python longer than a GPU's step


class BusyError(Exception):
    """The queue is full."""


class ClosedError(Exception):
    """The scheduler has stopped."""


class Update(NamedTuple):
    """New tokens of an answer.

    Attributes:
        logprobs: If asked for, at each token its own pair of id and logarithm, and then those of the likeliest.
        end: In the last update "stop" (its last token then ends the text), "length", or what went wrong.
    """

    tokens: list[int]
    logprobs: list[list[tuple[int, float]]]
    end: str | Exception | None


@dataclass(eq=False)
class Answer:
    """`send` is called from the scheduler's thread, until the last update or until its owner sets `is_cancelled`."""

    prompt: Sequence[int]
    limit: int
    sampling: Sampling
    send: Callable[[Update], object]
    media: Mapping[str, Tensor] = field(default_factory=dict)
    grammar: Any = None
    is_cancelled: bool = False
    reused: int = 0


class _Row:
    """A running answer."""

    def __init__(self, answer: Answer) -> None:
        self.answer, self.tokens, self.slot = answer, list(answer.prompt), -1
        self.unsent, self.sent_at, self.has_ended = Update([], [], None), 0.0, False
        self.sampler: Any = None

    @property
    def is_over(self) -> bool:
        return self.has_ended or self.answer.is_cancelled

    def send(self, end: str | Exception | None) -> None:
        if not self.is_over:
            self.answer.send(self.unsent._replace(end=end))
        self.unsent, self.sent_at = Update([], [], None), time.monotonic()
        self.has_ended |= end is not None

    def add(self, token: int, logprobs: list[tuple[int, float]], ends: set[int]) -> None:
        answer = self.answer
        self.tokens.append(token)
        self.unsent.tokens.append(token)
        if answer.sampling.logprobs is not None:
            self.unsent.logprobs.append(logprobs[: 1 + answer.sampling.logprobs])
        if answer.grammar is not None and not answer.grammar.consume_token(token):
            self.send(ValueError(f"response_format cannot be followed: {answer.grammar.get_error().splitlines()[0]}"))
        elif token in ends or len(self.tokens) - len(answer.prompt) >= answer.limit:
            self.send("stop" if token in ends else "length")
        elif time.monotonic() - self.sent_at >= _SENDING_INTERVAL:
            self.send(None)


class Scheduler:
    """A model outside the fused families runs one answer at a time, through `Decoder.generate`.

    Args:
        ends: The tokens that end an answer.
        slots: How many answers may run at once.
        context: The most tokens that a prompt and its answer have together.
        queue: How many more answers may wait.
        cache_bits: As for `Decoder`.
    """

    def __init__(
        self, model: Any, ends: set[int], slots: int, context: int | None = None, queue: int = 0, cache_bits: int = 16
    ) -> None:
        self.model, self.ends, self.decoder, self.queue = model, ends, Decoder(model, cache_bits=cache_bits), queue
        most, steady = context_length(model.config), steady_length(model.config)
        if context is not None and not 2 <= context <= most:
            raise ValueError(f"context must be from 2 to the model's {most} tokens, got {context}")
        self.context = context or int(min(USUAL_CONTEXT, most, steady or most))
        if cache_bits < 16 and self.context > steady:
            raise ValueError(
                f"with a packed cache, context must be at most this model's {steady} tokens, got {context}"
            )
        engine = fused_engine(self.decoder) if self.context <= steady else None
        self.slots = Slots(model, engine, slots, self.context) if engine else None
        self.width = slots if engine else 1
        self.waiting, self.running = collections.deque[Answer](), list[_Row]()
        self._changed, self._is_closed = threading.Condition(), False
        self._logits = torch.empty(0)  # a row for each of `running`
        self._thread = threading.Thread(target=self._work, name="qkit-scheduler", daemon=True)
        self._thread.start()

    def warm_up(self) -> None:
        """Before the first answer: compiles a GPU's kernels and captures its graphs."""
        self.decoder.warm_up()
        if self.slots and self.slots.on_gpu:
            with torch.inference_mode(), torch.cuda.device(self.model.device):
                self.slots.warm_up()

    def submit(self, answers: Sequence[Answer]) -> None:
        """All of them, or none."""
        for answer in answers:
            if not 0 < len(answer.prompt) < len(answer.prompt) + answer.limit <= self.context:
                sizes = f"{len(answer.prompt)} and {answer.limit}"
                raise ValueError(f"a prompt and its answer must have tokens, {self.context} at most, got {sizes}")
        with self._changed:
            if self._is_closed:
                raise ClosedError("the server is stopping")
            self.waiting = collections.deque(answer for answer in self.waiting if not answer.is_cancelled)
            if (
                len(self.waiting) + sum(not row.is_over for row in self.running) + len(answers)
                > self.width + self.queue
            ):
                raise BusyError(f"the server is busy: {self.width} answers may run, and {self.queue} more wait")
            self.waiting += answers
            self._changed.notify()

    def close(self) -> None:
        """Ends every answer with `ClosedError`."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        with torch.inference_mode(), torch.cuda.device(self.model.device if self.model.device.type == "cuda" else -1):
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self.waiting or self.running or self._is_closed)
                    if self._is_closed:
                        break
                    if joins := bool(self.waiting) and len(self.running) < self.width:
                        self.running = [*self.running, _Row(self.waiting.popleft())]
                self._turn(joins)
        for row in (*self.running, *map(_Row, self.waiting)):
            row.send(ClosedError("the server is stopping"))

    def _turn(self, joins: bool) -> None:
        """A failure ends only the answers that took part in it."""
        rows = self.running[-1:] if joins else self.running
        try:
            if not joins:
                self._step()
            elif rows[0].is_over:
                self.running = self.running[:-1]
            else:
                (self._join if self.slots else self._alone)(rows[0])
        except Exception as error:
            self.running = [row for row in self.running if row not in rows]
            for row in rows:
                if self.slots and row.slot >= 0 and row.slot not in self.slots.free:
                    self.slots.release(row.slot, is_sound=False)
                row.send(error)

    def _next(self, rows: Sequence[_Row], logits: Tensor, meanwhile: Callable[[Tensor], None] | None = None) -> Tensor:
        """Gives each row its next token. `meanwhile` queues work for the GPU before the host waits for them."""
        for row in rows:
            row.sampler = row.sampler or Sampler(row.answer.sampling, row.answer.prompt, logits, row.answer.grammar)
        tokens = choose(logits, [row.sampler for row in rows])
        counts = [count for row in rows if (count := row.answer.sampling.logprobs) is not None]
        results = tokens, *(log_probabilities(logits, tokens, max(counts)) if counts else ())
        results = tuple(each.to("cpu", non_blocking=meanwhile is not None) for each in results)
        if meanwhile:
            arrived = torch.cuda.current_stream().record_event()
            meanwhile(tokens)
            arrived.synchronize()
        for row, token, *logprobs in zip(rows, *(each.tolist() for each in results), strict=True):
            row.add(token, list(zip(*logprobs, strict=True)), self.ends)
        return tokens

    def _media(self, row: _Row) -> dict[str, Tensor]:
        media = {name: value.to(self.model.device) for name, value in row.answer.media.items()}
        return {
            name: value.to(self.model.dtype) if value.is_floating_point() else value for name, value in media.items()
        }

    def _join(self, row: _Row) -> None:
        assert self.slots
        row.slot, row.answer.reused, logits = self.slots.start(row.tokens, self._media(row))
        row.sampler = Sampler(row.answer.sampling, row.answer.prompt, logits, row.answer.grammar)
        self._logits = torch.cat([self._logits, logits]) if len(self.running) > 1 else logits

    def _step(self) -> None:
        slots, rows = self.slots, self.running
        assert slots

        def advance(tokens: Tensor) -> None:
            self._logits = slots.step([row.slot for row in self.running], tokens)

        tokens = self._next(rows, self._logits, advance if slots.on_gpu else None)
        kept = [number for number, row in enumerate(rows) if not row.is_over]
        if len(kept) < len(rows):
            self.running, self._logits, tokens = [rows[number] for number in kept], self._logits[kept], tokens[kept]
            for row in set(rows) - set(self.running):
                slots.release(row.slot)
        if kept and not slots.on_gpu:
            advance(tokens)

    def _alone(self, row: _Row) -> None:
        def force(_: Tensor, logits: Tensor) -> Tensor:
            if row.is_over:  # transformers may take a step before it looks at the rule
                return logits
            return torch.full_like(logits, -torch.inf).scatter_(1, self._next([row], logits)[:, None], 0.0)

        def is_over(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            return tokens.new_full((1,), row.is_over or self._is_closed, dtype=torch.bool)

        prompt, rules = torch.tensor([row.tokens], device=self.model.device), {"stopping_criteria": [is_over]}
        with with_settings(self.model, GenerationConfig(max_new_tokens=row.answer.limit, do_sample=False)):
            inputs = {"attention_mask": torch.ones_like(prompt), **self._media(row)}
            self.decoder.generate(prompt, logits_processor=[force], **rules, **inputs)
        self.running = []
        row.send(ClosedError("the server is stopping"))  # unless it has ended
