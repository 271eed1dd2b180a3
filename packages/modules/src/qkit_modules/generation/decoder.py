"""`generate`, with transformers' settings, logits processors and stopping rules round a loop of our own."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria

from .. import _compat
from .._runtime.checks import check_choice, check_int
from .._runtime.warning import warn_slow_again
from ..decoding import Replayed, Transformer, natively, ops
from ..decoding.balance import CACHE_BITS, with_packed_cache
from ..decoding.mixers import attention_of
from ..decoding.native import PROMPT_ROWS, NativeTransformer
from .families.base import family_of, is_composite
from .handover import read_prompt
from .static import CACHE_NAMES, StaticModel, context_length, steady_length, takes_static_cache

# Tokens in one pass, which bounds the memory of a long prompt. Only the GPU's fused attention needs no mask for them.
_PREFILL_ROWS, _MASKED_ROWS = 4096, 1024
_CAPACITY_STEP = 256  # so that similar lengths share a cache and its graph
# Python takes longer to launch a prompt of this many rows than a GPU to run it. So it is padded to a multiple of that
# many tokens, and a length that comes again gets a graph.
SHORT_ROWS, SHORT_STEP = 512, 32
_LONG_CACHES = 512, 2304  # a step's attention has other kernels for caches of these sizes than for a short one
_LONGEST_REACH = 16384  # positions, over which a packed cache takes the keys' mean
_IMPLIED = "position_ids", *CACHE_NAMES  # what transformers makes for a loop, unless given. Ours makes its own
_OWN_LOOP = "assistant_model", "custom_generate", "synced_gpus", "token_healing", *_IMPLIED


class _Kept(NamedTuple):
    """A cache, with the graphs that work on it."""

    batch: int
    capacity: int
    cache: Any
    step: Replayed
    prompts: dict[int, Replayed]  # by their padded length


class _DeclinedError(Exception):
    """Why the call must go to `model.generate`."""


def _unwrapped(model: Any) -> Any:
    """PEFT's wrapper adds nothing to plain LoRA, which lives in the layers."""
    if isinstance(model, GenerationMixin):
        return model
    configs = model.peft_config.values()
    if any(each.peft_type != "LORA" or getattr(each, "alora_invocation_tokens", None) for each in configs):
        raise _DeclinedError("its adapter is not plain LoRA")
    return model.get_base_model()


def _fingerprint(model: nn.Module) -> list[Any]:
    """Changes when a module or a tensor is replaced, moved or written."""
    found: list[Any] = []
    for module in (modules := [model]):
        modules += filter(lambda child: child is not None, module._modules.values())  # type: ignore[arg-type]
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        # Trainers wrap the whole model's `forward`, for their loss and for autocast.
        is_wrapped = "forward" in vars(module) and (module is not model or hasattr(model, "_hf_hook"))
        if is_wrapped or any(getattr(hook, "__name__", None) not in _compat.HARMLESS_HOOKS for hook in hooks):
            raise _DeclinedError("it has hooks, which a graph would skip")
        tensors = itertools.chain(module._parameters.values(), module._buffers.values())
        found += id(module), *[(t.data_ptr(), t.is_inference() or t._version) for t in tensors if t is not None]
    return found


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """A trainer leaves its model in training mode."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _padding(mask: Tensor | None, tokens: Tensor) -> Tensor:
    """How many masked tokens each row starts with."""
    if mask is None:
        return tokens.new_zeros(len(tokens))
    mask = mask.to(tokens.device) != 0
    if mask.shape != tokens.shape or not (mask[:, -1].all() & (mask[:, 1:] >= mask[:, :-1]).all()):
        raise _DeclinedError("attention_mask is not padding on the left")
    return (~mask).sum(1)


def check_cache_bits(bits: int) -> None:
    check_choice("cache_bits", check_int("cache_bits", bits, 0), CACHE_BITS)


@torch.no_grad()
def _engine_of(model: Any, exact: bool, bits: int) -> Transformer | StaticModel:
    name, engine = type(model).__name__, family.transformer() if (family := family_of(model)) else None
    if bits < 16 and not (engine and any(attention_of(block.attention) for block in engine.blocks)):
        lack = "keeps no keys and values" if engine else "has no fused blocks to read them"
        raise ValueError(f"cache_bits must be 16 for {name}, which {lack}, got {bits}")
    if engine is None:
        if not (model.device.type == "cuda" and takes_static_cache(model)):
            raise _DeclinedError(f"{name} has no static cache")
        return StaticModel(model)
    engine = natively(engine) if isinstance(engine, Transformer) and not exact else engine
    if bits == 16:
        return engine
    known, opening = model.get_input_embeddings().weight.shape[0], model.generation_config.bos_token_id
    reach = int(min(context_length(model.config) // 2, steady_length(model.config), _LONGEST_REACH))
    return with_packed_cache(engine, bits, known, opening if opening is not None and opening < known else None, reach)


def likeliest(scores: Tensor) -> Tensor:
    """Each row's. On a CPU torch would wake its threads for this, and wait for any that has lost its core."""
    return torch.from_numpy(scores.float().numpy().argmax(1)) if scores.is_cpu else scores.argmax(1)


def prefill(engine: Any, tokens: Tensor, cache: Any) -> Tensor:
    """Appends prompts to the cache, and returns the logits after them."""
    is_fused = isinstance(engine, Transformer) and ops.has_kernels(tokens.device)
    rows = _PREFILL_ROWS if is_fused else min(_PREFILL_ROWS, _MASKED_ROWS)
    rows = min(rows, PROMPT_ROWS) if isinstance(engine, NativeTransformer) else rows
    for chunk in tokens.split(max(rows // len(tokens), 1), 1):
        logits: Tensor = engine(chunk, cache)
    return logits


class Decoder:
    """Generates from a transformers model with a static cache, fused kernels and, on a GPU, a CUDA graph a step.

    It shares the model's tensors, and keeps the cache and the graph of its last call for the next.

    Args:
        model: A causal language model, packed or dense, or a PEFT model round one.
        exact: On a CPU, compute as the model's own forward pass does. That is several times slower than the blocks
            in C++, whose trellis layers round their operands.
        cache_bits: 8 or 4 packs the keys and values, in a model that has fused blocks. 16 keeps the model's dtype.
    """

    def __init__(self, model: Any, *, exact: bool = False, cache_bits: int = 16) -> None:
        if not isinstance(model, nn.Module) or not hasattr(model, "generate"):
            raise TypeError(f"model must be a transformers model that can generate, got {type(model).__name__}")
        check_cache_bits(cache_bits)
        self.model: Any = model
        self.exact, self._cache_bits = exact, cache_bits
        self._lock = threading.Lock()
        self._seen: list[Any] = []
        self._engine: Any = None
        self._kept: _Kept | None = None

    @contextlib.contextmanager
    def _running(self) -> Iterator[Any]:
        """The model itself, with an engine that is up to date."""
        model = _unwrapped(self.model)
        on_gpu = model.device.type == "cuda"
        with self._lock, torch.cuda.device(model.device if on_gpu else -1), _evaluating(model):
            if torch.is_autocast_enabled(model.device.type):
                raise _DeclinedError("autocast is on")
            # Which adapters are on is Python's state, and the engine and its graphs would keep it.
            if _fingerprint(model) != self._seen or hasattr(model, "peft_config"):
                self._seen, self._engine, self._kept = [], None, None
                if any(type(p) is not nn.Parameter or p.device != model.device for p in model.parameters()):
                    raise _DeclinedError("its weights are not plain tensors on one device")
                self._engine = _engine_of(model, self.exact, self._cache_bits)
                self._seen = _fingerprint(model)
            yield model

    def generate(self, inputs: Tensor | None = None, **options: Any) -> Any:
        """Takes and returns what `model.generate` does.

        Greedy search and sampling, with or without padding on the left, run here. Anything else, such as beams, goes
        to `model.generate`, with a warning on a GPU or if the cache was to be packed.
        """
        try:
            with self._running() as model:
                return self._generate(model, inputs, dict(options))
        except _DeclinedError as reason:
            if self.model.device.type == "cuda" or self._cache_bits < 16:
                cache = " and its unpacked cache" * (self._cache_bits < 16)
                warn_slow_again(f"generating with transformers' own loop{cache}, since {reason}", stacklevel=3)
        return self.model.generate(inputs, **options)

    def _generate(self, model: Any, inputs: Tensor | None, options: dict[str, Any]) -> Tensor:
        if given := [name for name in _OWN_LOOP if options.get(name) is not None and options[name] is not False]:
            raise _DeclinedError(f"{given[0]} is given")
        # transformers hands neither the streamer nor the tokenizer to a loop from outside.
        configured = (
            getattr(options.get("generation_config"), "stop_strings", None) or model.generation_config.stop_strings
        )
        if (strings := options.get("stop_strings", configured)) and options.get("tokenizer") is not None:
            rules = *(options.get("stopping_criteria") or ()), StopStringCriteria(options["tokenizer"], strings)
            options |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(rules)}
        loop = functools.partial(self._loop, options.pop("streamer", None))
        return model.generate(inputs, custom_generate=loop, **options)

    def _start(self, tokens: Tensor, padding: Tensor, capacity: int, reader: Any) -> tuple[Tensor, Replayed]:
        """The logits after the prompts, and the step that goes on from there. A `reader` fills the cache instead."""
        is_fused = isinstance(self._engine, Transformer) and ops.has_kernels(tokens.device)
        (batch, length), extra = tokens.shape, -tokens.shape[1] % SHORT_STEP
        if is_short := is_fused and tokens.is_cuda and not reader and batch * (length + extra) <= SHORT_ROWS:
            tokens, padding, capacity = F.pad(tokens, (extra, 0)), padding + extra, capacity + extra
        if not (self._kept and self._kept.batch == batch and self._kept.capacity >= capacity):
            self._kept, capacity = None, capacity + -capacity % _CAPACITY_STEP
            engine, cache = self._engine, self._engine.new_cache(batch, capacity)
            self._kept = _Kept(batch, capacity, cache, Replayed(lambda tokens: engine(tokens, cache)), {})
        cache, step, prompts = self._kept[2:]
        cache.reset(padding)
        if reader:
            return reader(cache), step
        if is_short:
            pool = next(iter(prompts.values())).pool if prompts else torch.cuda.graph_pool_handle()
            return prompts.setdefault(length + extra, Replayed(step.step, pool, plain_calls=1))(tokens), step
        return prefill(self._engine, tokens, cache), step

    @torch.inference_mode()
    def _tokens(
        self, tokens: Tensor, padding: Tensor, processors: Any, rules: Any, config: Any, streamer: Any, reader: Any
    ) -> Tensor:
        logits, step = self._start(tokens, padding, config.max_length - 1, reader)
        running = tokens.new_ones(len(tokens), dtype=torch.bool)
        pad = _compat.pad_token(config) if len(tokens) > 1 and any(hasattr(r, "eos_token_id") for r in rules) else None
        while True:
            scores = processors(tokens, logits.to(torch.float32, copy=logits.is_cuda))  # a graph reuses its result
            new = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else likeliest(scores)
            new = new if pad is None else new.where(running, pad)
            tokens = torch.cat([tokens, new[:, None]], 1)
            running &= ~rules(tokens, None)
            # A graph is queued before the host waits to see whether it is needed, so that the GPU never idles.
            ahead, room = step.captured is not None, tokens.shape[1] < config.max_length
            news = torch.stack([new, running]).to("cpu", non_blocking=ahead)
            if ahead:
                arrived = torch.cuda.current_stream().record_event()
                logits = step(new[:, None]) if room else logits
                arrived.synchronize()
            if streamer is not None:
                streamer.put(news[0].clone())
            if not (room and news[1].any()):
                return tokens
            if not ahead:
                logits = step(new[:, None])

    def _loop(
        self,
        streamer: Any,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        config, mask = generation_config, model_kwargs.pop("attention_mask", None)
        if (mode := config.get_generation_mode().value) not in ("greedy_search", "sample"):
            raise _DeclinedError(f"the mode is {mode}")
        ignored = *_IMPLIED, "use_cache", "logits_to_keep"
        others = [name for name in ("return_dict_in_generate", "cache_implementation") if getattr(config, name)]
        media = {name: value for name, value in model_kwargs.items() if name not in ignored and value is not None}
        if not (isinstance(self._engine, Transformer) and is_composite(model)) or "inputs_embeds" in media:
            others += media
        if others:
            raise _DeclinedError(f"{others[0]} is given")
        if config.max_length - 1 > (steady := steady_length(model.config)):
            raise _DeclinedError(f"its rotary table changes after {steady} tokens")
        tokens, known = input_ids.to(model.device, torch.long), model.get_input_embeddings().weight.shape[0]
        if not tokens.numel():
            raise ValueError(f"inputs must hold at least one token, got shape {list(tokens.shape)}")
        if (outside := (tokens < 0) | (tokens >= known)).any() and not media:  # a picture's places may lie outside
            raise ValueError(f"inputs must be token ids from 0 to {known - 1}, got {int(tokens[outside][0])}")
        padding = _padding(mask, tokens)
        if streamer is not None:
            streamer.put(input_ids.cpu())
        mask = (torch.arange(tokens.shape[1]).to(padding) >= padding[:, None]).long()
        inputs = media | {"attention_mask": mask, "position_ids": model_kwargs.get("position_ids")}
        reader = functools.partial(read_prompt, model, self._engine, tokens, inputs) if media else None
        tokens = self._tokens(tokens, padding, logits_processor, stopping_criteria, config, streamer, reader)
        if streamer is not None:
            streamer.end()
        return tokens.to(input_ids.device, copy=True)  # out of inference mode

    def warm_up(self) -> None:
        """Compiles the GPU kernels for every size now. Otherwise each range of sizes pays for its own on first use."""
        sizes = sorted({round(_PREFILL_ROWS ** (i / 64)) for i in range(65)})
        with contextlib.suppress(_DeclinedError), self._running() as model, torch.inference_mode():
            calls = [(rows, 1, 1) if rows <= 128 else (rows // 16, 16, 16) for rows in sizes]
            if isinstance(self._engine, Transformer):
                calls += [(1, 1, size) for size in _LONG_CACHES if size <= steady_length(model.config)]
            for batch, tokens, capacity in calls if model.device.type == "cuda" else ():
                zeros = torch.zeros(batch, tokens, dtype=torch.long, device=model.device)
                self._engine(zeros, self._blank(batch, capacity))

    def _blank(self, batch: int, capacity: int) -> Any:
        cache = self._engine.new_cache(batch, capacity, scratch=True)
        cache.reset(torch.zeros(batch, dtype=torch.long, device=self.model.device))
        return cache


def fused_engine(decoder: Decoder) -> Transformer | None:
    """Its fused blocks, if it has any, for a caller that runs them on a cache of its own."""
    try:
        with decoder._running():
            return decoder._engine if isinstance(decoder._engine, Transformer) else None
    except _DeclinedError as reason:
        if decoder._cache_bits < 16:
            raise ValueError(f"cache_bits must be 16 for this model, since {reason}") from None
        return None
