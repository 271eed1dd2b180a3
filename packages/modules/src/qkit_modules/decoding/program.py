"""Steps for the C++ in `_cpu`, with Python functions between them for what it does not cover."""

import enum
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.native import call
from ..gating import Activation
from ..layers import MoE
from . import storage
from .parts import WIDEST_HEAD, Attention, Cache

Register = enum.IntEnum("Register", "STREAM BRANCH NORMED WIDE NARROW LOGITS SHARED RESULT", start=0)
Kind = enum.IntEnum("Kind", "SUM NORM PROJECT GATE ATTEND EXPERTS", start=0)
MOST_PRODUCTS = 4  # in one step


def _fields(activation: Activation) -> tuple[int, float, float]:
    return activation.interleaved + 2 * activation.gelu, activation.alpha, activation.limit


class Pass:
    """One call's registers. `tokens` shrinks to 1 on the way, before the last register is written."""

    def __init__(self, widths: Sequence[int], batch: int, tokens: int, cache: Cache, **given: Any) -> None:
        self.batch, self.tokens, self.cache, self.given = batch, tokens, cache, given
        self.registers = [cache.angles.new_empty(batch * tokens * width) for width in widths[:-1]]
        self.registers.append(cache.angles.new_empty(batch * widths[-1]))

    def view(self, register: int, width: int) -> Tensor:
        return self.registers[register][: self.batch * self.tokens * width].view(self.batch, self.tokens, width)


class Program:
    """Each method adds the step of that name in steps.h. The C++ checks nothing, so every size is checked here."""

    def __init__(self, width: int) -> None:
        self.parts: list[bytearray | Callable[[Pass], None]] = []
        self.widths, self.widest = [width] + [0] * (len(Register) - 1), [width] + [0] * (len(Register) - 1)
        self.scratch = 0  # bytes for each row
        self.attentions: dict[int, Attention] = {}
        self._kept: list[Any] = []
        self._turned = 0  # the columns of `Cache.angles` that are read

    def _written(self, register: int, width: int) -> None:
        self.widths[register], self.widest[register] = width, max(width, self.widest[register])

    def _expect(self, register: int, width: int) -> None:
        if self.widths[register] != width:
            raise ValueError(
                f"a layer that takes {width} features must not follow one that gives {self.widths[register]}"
            )

    def _floats(self, tensor: Tensor | None, count: int) -> int:
        if tensor is not None and (tensor.shape != (count,) or not tensor.is_cpu):
            raise ValueError(f"a norm, bias or sink must be {count} values on the CPU, got {list(tensor.shape)}")
        self._kept.append(kept := None if tensor is None else tensor.detach().float().contiguous())
        return 0 if kept is None else kept.data_ptr()

    def _add(self, kind: int, source: int, target: int, *fields: float) -> None:
        codes = "".join("d" if type(field) is float else "q" for field in fields)
        if not (self.parts and isinstance(part := self.parts[-1], bytearray)):
            self.parts.append(part := bytearray())
        part += struct.pack(f"4q{codes}", kind, 8 * (4 + len(fields)), source, target, *fields)

    def python(
        self, function: Callable[..., Sequence[Tensor]], sources: Sequence[int], targets: dict[int, int]
    ) -> None:
        """`function` takes the pass and the sources. `targets` has the width of each of its results."""
        given = [(register, self.widths[register]) for register in sources]

        def step(now: Pass) -> None:
            results = function(now, *(now.view(*each) for each in given))
            for target, result in zip(targets.items(), results, strict=True):
                (view := now.view(*target)).copy_(result.view_as(view))

        self.parts.append(step)
        for target in targets.items():
            self._written(*target)

    def sum(self, source: int, target: int, alpha: float, gate: int = -1) -> None:
        self._expect(source, self.widths[target])
        if gate >= 0:
            self._expect(gate, 1)
        self._add(Kind.SUM, source, target, self.widths[target], gate, float(alpha))

    def norm(self, source: int, target: int, weight: Tensor | None, eps: float, part: slice = slice(None)) -> int:
        """Returns the register that has the result. A `part` of the features is for a norm in place."""
        if weight is None:
            return source
        features = range(stride := self.widths[source])[part]
        self._add(
            Kind.NORM,
            source,
            target,
            stride,
            features.start,
            len(features),
            self._floats(weight, len(features)),
            float(eps),
        )
        self._written(target, stride)
        return target

    def project(self, source: int, target: int, products: Sequence[Any]) -> None:
        for product in products:
            self._expect(source, product.inputs)
        addresses = [product.address for product in products] + [0] * (MOST_PRODUCTS - len(products))
        self._add(Kind.PROJECT, source, target, len(products), *addresses)
        self._written(target, sum(product.outputs for product in products))
        self.scratch = max(self.scratch, sum(product.row_bytes for product in products))
        self._kept += products

    def gate(self, source: int, target: int, activation: Activation) -> None:
        self._expect(source, 2 * (width := self.widths[source] // 2))
        self._add(Kind.GATE, source, target, width, *_fields(activation))
        self._written(target, width)

    def attend(self, source: int, target: int, block: int, a: Attention) -> None:
        shares, rotated = a.shares is not None, a.turning
        if a.width > WIDEST_HEAD or rotated > a.width or a.heads % a.kv_heads:
            raise ValueError(f"heads must be whole groups, and at most {WIDEST_HEAD} wide, got {a[:3]}")
        self._turned = max(self._turned, a.table + rotated)
        self._expect(source, stride := a.width * (a.places[0] if shares else a.places[1] + a.kv_heads))
        sizes = block, stride, a.heads, a.kv_heads, a.width, a.window, rotated, a.table, *a.places
        tensors = self._floats(a.sinks, a.heads), self._floats(a.q_norm, a.width), self._floats(a.k_norm, a.width)
        flags = a.paired, a.gated, a.norms_values, shares, a.bits, storage.rotated_together(a.width)
        if (a.bits == 16) != (a.balance is None) or a.width * a.bits % 8:
            raise ValueError(f"a packed cache needs a balance and heads of whole bytes, got {a.width} by {a.bits} bits")
        balance = self._floats(None if a.balance is None else a.balance.flatten(), 3 * a.kv_heads * a.width)
        numbers = float(a.scale), float(a.eps), storage.MIDDLE.get(a.bits, 0.0), storage.STEP.get(a.bits, 0.0)
        self._add(Kind.ATTEND, source, target, *sizes, *flags, *tensors, balance, *numbers)
        self._written(target, a.heads * a.width)
        self.attentions[block] = a

    def experts(self, source: int, target: int, moe: MoE, up: Any, down: Any) -> None:
        self._expect(source, up.inputs)
        self._expect(Register.LOGITS, count := moe.experts.num_experts)
        gate: Any = moe.experts.activation
        choice = count, moe.top_k, moe.scoring == "sigmoid", moe.n_group, moe.topk_group, moe.renormalize
        operands = self._floats(moe.correction, count), up.address, down.address, float(moe.scale)
        self._add(Kind.EXPERTS, source, target, Register.LOGITS, *choice, *operands, *_fields(gate._activation))
        self._written(target, down.outputs)
        floats = moe.top_k * (max(up.outputs, down.outputs) + down.inputs + 4) + 4 * count
        self.scratch = max(self.scratch, moe.top_k * max(up.row_bytes, down.row_bytes) + 4 * floats)
        self._kept += up, down

    def _checked(self, now: Pass) -> int:
        """The cache's number of sequences."""
        cache, capacity = now.cache, len(now.cache.angles)
        used = [(cache.states[block], attention) for block, attention in self.attentions.items()]
        sequences, counters = used[0][0].shape[1] if used else 1 << 31, (cache.slots, cache.filled, cache.padding)
        if (
            any((t.shape, t.dtype) != storage.layout(a, sequences, t.shape[-2], torch.float32) for t, a in used)
            or any(t.shape[3] < min(a.window - 1 + now.tokens, capacity) for t, a in used)
            or cache.angles.shape[1] < self._turned
            or cache.angles.dtype is not torch.float32
            or not all(t.is_cpu and t.is_contiguous() for t in (cache.angles, *(t for t, _ in used)))
            or not all(t.dtype is torch.int32 and t.shape == (now.batch,) and t.is_contiguous() for t in counters)
        ):
            raise ValueError(f"cache must be one that this model has made for {now.batch} rows of {now.tokens} tokens")
        for slot, filled, padding in zip(*(each.tolist() for each in counters), strict=True):
            if not (0 <= slot < sequences and min(filled, padding) >= 0 and filled + now.tokens <= capacity):
                raise ValueError(
                    f"cache must have room for {now.tokens} tokens, but slot {slot} has {filled} of {capacity}"
                )
        return sequences

    def run(self, now: Pass) -> None:
        cache, sequences = now.cache, self._checked(now)
        scratch = torch.empty(now.batch * now.tokens * self.scratch, dtype=torch.uint8, device="cpu")
        columns = [t.data_ptr() for t in now.registers], [(t.data_ptr(), t.shape[-2]) for t in cache.states]
        tables = [scratch.new_tensor(each, dtype=torch.int64) for each in columns]
        pointers = [t.data_ptr() for t in (scratch, *tables, cache.angles, cache.slots, cache.filled, cache.padding)]
        for part in self.parts:
            if isinstance(part, bytearray):
                fields = [torch.get_num_threads(), now.batch, now.tokens, *pointers, cache.angles.shape[1], sequences]
                call("qkit_run", bytes(part), len(part), fields)
            else:
                part(now)
