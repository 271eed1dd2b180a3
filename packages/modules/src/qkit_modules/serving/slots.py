"""A cache with a slot for each running answer. A slot keeps its tokens afterwards, for a prompt that starts alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decoding import Replayed, Transformer, storage
from ..decoding.mixers import attention_of
from ..decoding.parts import Cache
from ..generation.decoder import SHORT_ROWS, SHORT_STEP, prefill
from ..generation.handover import read_prompt


def _own(states: Tensor, slot: int) -> Tensor:
    """A slot's part, in any of the layouts of `Cache.states`."""
    return states.narrow(int(states.dim() == 5), slot, 1)


def _first_places(states: Tensor, slot: int, length: int) -> list[Tensor]:
    own = _own(states, slot)
    return [own] if own.dim() == 2 else [plane[..., :length, :] for plane in storage.planes(own)]


def _shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Slots:
    """On a GPU a batch is padded to the size of a graph, and the added rows all work on one further slot."""

    def __init__(self, model: Any, engine: Transformer, count: int, capacity: int) -> None:
        self.model, self.engine, self.count, self.on_gpu = model, engine, count, model.device.type == "cuda"
        self.cache = engine.new_cache(count + (self.on_gpu and count > 3), capacity)
        self.is_recurrent = any(states.dim() == 2 for states in self.cache.states)  # such a state cannot be cut back
        self.free = list(range(count))  # from the one that has been idle longest
        self.filled, self.tokens = [0] * count, [list[int]() for _ in range(count)]
        self.reached = [0] * count  # the most places that each has written since it was empty
        mixers = [attention_of(block.attention) for block in engine.blocks]
        self.rings = {(a.window, own.shape[3]) for a, own in zip(mixers, self.cache.states, strict=True) if a}
        self.steps: dict[int, tuple[Cache, Replayed]] = {}
        self.following: tuple[list[int], list[int]] | None = None
        self.prompts: dict[int, Replayed] = {}  # by their padded length
        self.pool, self.prompt_pool = (torch.cuda.graph_pool_handle() if self.on_gpu else None for _ in range(2))
        self.capacity, self.reading = capacity, self._rows([0], [0])
        self.has_graphs = self.on_gpu and not self.is_recurrent  # for short prompts

    def _rows(self, slots: Sequence[int], filled: Sequence[int]) -> Cache:
        rows, places, padding = (self.cache.slots.new_tensor(each) for each in (slots, filled, [0] * len(slots)))
        arrivals = self.cache.arrivals[: len(self.cache.arrivals) // len(self.cache.slots) * len(slots)]
        return self.cache._replace(slots=rows, filled=places, padding=padding, arrivals=arrivals)

    def _reusable(self, slot: int, prompt: Sequence[int]) -> int:
        """The prompt's last token must run, for its logits. A sliding window may have moved past those before it."""
        shared = min(_shared_length(self.tokens[slot], prompt), self.filled[slot], len(prompt) - 1)
        is_gone = any(max(shared - window + 1, 0) < self.reached[slot] - places for window, places in self.rings)
        return 0 if is_gone or (self.is_recurrent and shared < self.filled[slot]) else shared

    def start(self, tokens: list[int], media: Mapping[str, Tensor]) -> tuple[int, int, Tensor]:
        """Reads a prompt into a slot. Returns the slot, how many tokens were there already, and the logits.

        The caller appends to `tokens` those that it gives to `step`.
        """
        found = [0 if media else self._reusable(slot, tokens) for slot in range(self.count)]
        source = max(range(self.count), key=lambda slot: (found[slot], slot in self.free))
        kept = found[source]
        # A prompt that shares only a little with another conversation takes a copy, so that the other can go on.
        slot = source if source in self.free and 2 * kept > self.filled[source] else self.free[0]
        self.tokens[slot], self.filled[slot] = [], 0
        self.reached[slot] = max(self.reached[source] if kept else 0, len(tokens))
        if kept and slot != source:
            for states in self.cache.states:
                for to, given in zip(*(_first_places(states, each, kept) for each in (slot, source)), strict=True):
                    to.copy_(given)
        new, cache = torch.tensor([tokens[kept:]], device=self.model.device), self._rows([slot], [kept])
        if media:
            own = cache._replace(states=[_own(states, slot) for states in cache.states])
            logits = read_prompt(self.model, self.engine, new, {**media, "attention_mask": torch.ones_like(new)}, own)
        elif self.has_graphs and len(new[0]) <= SHORT_ROWS and len(tokens) + SHORT_STEP <= self.capacity:
            logits = self._short(new, cache)
            self.reached[slot] = max(self.reached[slot], len(tokens) + SHORT_STEP - 1)
        else:
            logits = prefill(self.engine, new, cache)
        self.free.remove(slot)
        self.tokens[slot], self.filled[slot] = [] if media else tokens, len(tokens)  # tokens do not tell pictures apart
        return slot, kept, logits

    def _short(self, tokens: Tensor, cache: Cache) -> Tensor:
        """The padding lands past the slot's filled places. A graph's input ends with the number of the last token."""
        engine, own, length = self.engine, self.reading, tokens.shape[1]
        if (padded := length + -length % SHORT_STEP) not in self.prompts:
            self.prompts[padded] = Replayed(lambda given: engine(given[:, :-1], own, given[0, -1:]), self.prompt_pool)
        own.slots.copy_(cache.slots)
        own.filled.copy_(cache.filled)
        return self.prompts[padded](F.pad(F.pad(tokens, (0, padded - length)), (0, 1), value=length - 1)).clone()

    def _size(self, rows: int) -> int:
        unit = 1 << max(rows.bit_length() - 2, 0) if self.on_gpu else 1  # 1, 2, 3, 4, 6, 8, 12 and so on
        return min(rows + -rows % unit, self.count)

    def step(self, slots: Sequence[int], tokens: Tensor) -> Tensor:
        """Appends a token to each of those slots. The logits last until the next call."""
        extra = (size := self._size(len(slots))) - len(slots)
        if size not in self.steps:
            engine, blank = self.engine, self._rows([0] * size, [0] * size)
            self.steps[size] = blank, Replayed(lambda tokens: engine(tokens, blank), self.pool)
        cache, step = self.steps[size]
        rows, filled = [*slots, *[self.count] * extra], [*(self.filled[slot] for slot in slots), *[0] * extra]
        if (rows, filled) != self.following:  # or else the last step has left them there
            for place, values in ((cache.slots, rows), (cache.filled, filled)):
                place.copy_(torch.tensor(values, dtype=torch.int32), non_blocking=True)
        self.following = rows, [count + 1 for count in filled]
        for slot in slots:
            self.filled[slot] += 1
            self.reached[slot] = max(self.reached[slot], self.filled[slot])
        return step((F.pad(tokens, (0, extra)) if extra else tokens)[:, None])[: len(slots)]

    def release(self, slot: int, is_sound: bool = True) -> None:
        self.free.append(slot)
        self.following = None
        if not is_sound:
            self.tokens[slot], self.filled[slot] = [], 0

    def warm_up(self) -> None:
        """Captures every graph, so that no answer waits for one."""
        for size in sorted({self._size(rows + 1) for rows in range(self.count)}, reverse=True) * 2:
            self.step(range(size), torch.zeros(size, dtype=torch.long, device=self.model.device))
            self.filled = [0] * self.count
        for length in [*range(min(SHORT_ROWS, self.capacity - 1), 0, -SHORT_STEP)] * 2 * self.has_graphs:
            self.release(self.start([0] * length, {})[0], is_sound=False)
