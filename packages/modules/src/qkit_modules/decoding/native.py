"""The decoder on a CPU: whole blocks in C++, so that a token takes one call where every layer has a native product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import native
from ..formats import Gate
from ..gating import GELU, SWIGLU
from ..layers import Experts, MoE, attribute
from .mixers import NormedAcross
from .parts import Attention, Cache
from .program import MOST_PRODUCTS, Pass, Program, Register
from .projection import Projection, native_operands
from .storage import SPARE
from .transformer import Block, GatedMLP, RoutedMLP, Transformer, WithShared, kept_token

STREAM, BRANCH, NORMED, WIDE, NARROW, LOGITS, SHARED, RESULT = Register
PROMPT_ROWS = SPARE  # in one pass. More would take memory, and decode no weight less often
_ROW_COUNTS = 8, 96, PROMPT_ROWS  # the formats' `native_rows`, and so the sizes that get a program of their own


class _Writer:
    """Makes the program for passes of up to `rows` rows."""

    def __init__(self, model: Transformer, rows: int) -> None:
        self.model, self.rows, self.width = model, rows, len(model.norm)
        self.program = Program(self.width)

    def _call(self, function: Callable[[Tensor], Tensor], source: int, target: int, width: int) -> None:
        self.program.python(lambda _, x: [function(x)], [source], {target: width})

    def _products(self, layers: Sequence[Any], rows: int) -> list[Any] | None:
        parts = [native_operands(layer) for layer in layers]
        found = [p and rows <= p.format.native_rows and p.format.cpu_product(p.tensors, p.bias) for p in parts]
        return found if all(found) and len(found) <= MOST_PRODUCTS else None

    def project(self, projection: Projection, source: int, target: int) -> None:
        if products := self._products(projection.layers, self.rows):
            self.program.project(source, target, products)
        else:
            self._call(projection, source, target, sum(layer.out_features for layer in projection.layers))

    def gated(self, mlp: GatedMLP, source: int, target: int) -> None:
        self.project(mlp.gate_up, source, WIDE)
        self.program.gate(WIDE, NARROW, GELU if mlp.gelu else SWIGLU)
        self.project(mlp.down, NARROW, target)

    def _mixture(self, moe: Any, source: int) -> bool:
        """Adds no step unless it is covered."""
        if type(moe) is not MoE or moe.shared or type(experts := moe.experts) is not Experts:
            return False
        stacks = [
            part.format.cpu_product(experts.tensors(name), getattr(experts, attribute(name, "bias")))
            for name, part in experts.parts.items()
        ]
        if not (type(experts.activation) is Gate and all(stacks) and (router := self._products([moe.router], 1))):
            return False
        self.program.project(source, LOGITS, router)
        self.program.experts(source, BRANCH, moe, *stacks)
        return True

    def routed(self, mlp: RoutedMLP, source: int) -> None:
        layer = mlp.layer
        if not self._mixture(layer.experts if isinstance(layer, WithShared) else layer, source):
            self._call(layer, source, BRANCH, self.width)
        elif isinstance(layer, WithShared):
            self.gated(layer.shared, source, SHARED)
            if layer.gate is not None:
                self.project(Projection(layer.gate), source, LOGITS)
            self.program.sum(SHARED, BRANCH, 1, -1 if layer.gate is None else LOGITS)

    def mix(self, number: int, block: Block) -> None:
        program, mixer = self.program, block.attention
        source = program.norm(STREAM, NORMED, block.attention_norm, self.model.eps)
        if block.qkv:
            self.project(block.qkv, source, WIDE)
            source = WIDE
        if isinstance(mixer, NormedAcross):
            queries, keys = len(mixer.q_norm), len(mixer.k_norm)
            program.norm(WIDE, WIDE, mixer.q_norm, mixer.eps, slice(queries))
            program.norm(WIDE, WIDE, mixer.k_norm, mixer.eps, slice(queries, queries + keys))
            program.attend(WIDE, NARROW, number, mixer.attention)
        elif isinstance(mixer, Attention):
            program.attend(source, NARROW, number, mixer)
        else:
            width = block.out.layers[0].in_features
            program.python(lambda now, x: [mixer(x, now.cache.states[number], now.cache)], [source], {NARROW: width})

    def keep_last(self, rows: int) -> None:
        self.rows = rows

        def kept(now: Pass, *tensors: Tensor) -> list[Tensor]:
            now.tokens, last, extras = 1, now.given["last"], now.given["extras"]
            now.given["extras"] = None if extras is None else kept_token(extras, last)
            return [kept_token(each, last).clone() for each in tensors]

        self.program.python(kept, [STREAM, NARROW], {each: self.program.widths[each] for each in (STREAM, NARROW)})

    def finish(self, number: int, block: Block) -> None:
        program, eps, alpha = self.program, self.model.eps, self.model.alpha
        self.project(block.out, NARROW, BRANCH)
        program.sum(program.norm(BRANCH, BRANCH, block.after_attention, eps), STREAM, alpha)
        source = program.norm(STREAM, NORMED, block.mlp_norm, eps)
        if isinstance(block.mlp, GatedMLP):
            self.gated(block.mlp, source, BRANCH)
        else:
            self.routed(block.mlp, source)
        program.norm(BRANCH, BRANCH, block.after_mlp, eps)
        if tail := block.tail:

            def step(now: Pass, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
                return tail(x, stream, None if (extras := now.given["extras"]) is None else extras[:, :, number])

            program.python(step, [BRANCH, STREAM], dict.fromkeys((BRANCH, STREAM), self.width))
        program.sum(BRANCH, STREAM, alpha)


class NativeTransformer(Transformer):
    """It computes what `Transformer` does. Layers with an adapter, latent attention and DeltaNet run in PyTorch."""

    @functools.cached_property
    def _programs(self) -> dict[tuple[int, int, bool], Program]:
        return {}

    def _written(self, rows: int, batch: int, is_prompt: bool) -> Program:
        writer = _Writer(self, rows)
        for number, block in enumerate(self.blocks):
            writer.mix(number, block)
            if is_prompt and number == len(self.blocks) - 1:  # from here on, nothing reads the earlier tokens
                writer.keep_last(batch)
            writer.finish(number, block)
        writer.project(self.head, writer.program.norm(STREAM, NORMED, self.norm, self.eps), RESULT)
        return writer.program

    def program(self, batch: int, tokens: int) -> Program:
        rows, few = (next((most for most in _ROW_COUNTS if n <= most), PROMPT_ROWS) for n in (batch * tokens, batch))
        if (key := (rows, few, tokens > 1)) not in self._programs:
            self._programs[key] = self._written(*key)
        return self._programs[key]

    def __call__(self, tokens: Tensor, cache: Cache, last: Tensor | None = None) -> Tensor:
        (batch, count), x = tokens.shape, self.embed(tokens)
        program, extras = self.program(batch, count), self.extras(tokens, x) if self.extras else None
        now = Pass(program.widest, batch, count, cache, last=last, extras=extras)
        now.view(STREAM, len(self.norm)).copy_(x)
        program.run(now)
        cache.filled.add_(count)
        return self.scaled(now.view(RESULT, program.widths[RESULT])[:, 0])


def natively(model: Transformer) -> Transformer:
    """The same model in C++, if that can run it."""
    is_covered = model.norm.is_cpu and model.dtype == torch.float32 and native.library() is not None
    return NativeTransformer(**vars(model)) if is_covered else model
