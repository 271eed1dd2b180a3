"""`qkit serve` and `qkit chat`."""

import contextlib
import ipaddress
import queue
import socket
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from .commands import (
    Adapter,
    CacheBits,
    Device,
    Model,
    Tokenizer,
    Trust,
    _adapter,
    _check_cache_bits,
    _check_range,
    _device,
    _quiet_libraries,
    _tokenizer_of,
    app,
)
from .terminal import escaping, note, one_line, read_line, show

Context = Annotated[
    int | None, typer.Option(help="The most tokens of a prompt and its answer together.", show_default="8192 at most")
]


def _opened(
    verb: str, model: str, tokenizer: str | None, adapter: str | None, device: str | None, trust: bool
) -> tuple[Path, Any, Any, set[int]]:
    """The model's folder, the model, its tokenizer, and the tokens that end an answer."""
    from ..hf.classes import check_causal
    from ..hf.folder import model_folder, read_config
    from ..integrations.transformers.api import load_adapted

    folder, added = model_folder(model, trust), _adapter(adapter)
    check_causal(folder, read_config(folder, trust), trust, verb)
    words = _tokenizer_of(model, tokenizer, trust, added)
    loaded = load_adapted(folder, added, _device(device), None, trust)
    stated = loaded.generation_config.eos_token_id
    return folder, loaded, words, {*(stated if isinstance(stated, list) else [stated]), words.eos_token_id} - {None}


def _listener(host: str, port: int) -> socket.socket:
    _check_range("port", port, 0, 65536)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"cannot listen on host {host!r} and port {port}: {error.strerror}") from error


@app.command()
@escaping()
def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="QKIT_API_KEY", help="The key that clients must send.")] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="MODEL")] = None,
    slots: Annotated[int, typer.Option(help="How many answers run at once. Each has a cache of its own.")] = 4,
    context: Context = None,
    queue: Annotated[int, typer.Option(help="How many more answers may wait.")] = 256,
    device: Device = None,
    trust_remote_code: Trust = False,
    tokenizer: Tokenizer = None,
    adapter: Adapter = None,
    cache_bits: CacheBits = 16,
) -> None:
    """Serve a model through OpenAI's API."""
    from ..generation.pictures import has_tower, read_processor
    from ..serving.scheduler import Scheduler

    try:
        from ..serving.app import Server, make_app
        from ..serving.prompts import Reader
    except ModuleNotFoundError as error:
        raise ValueError(f"serve needs {error.name}, which the extra qkit-modules[serve] installs") from error
    _quiet_libraries()
    _check_cache_bits(cache_bits)
    _check_range("slots", slots, 1, 1025)
    _check_range("queue", queue, 0)
    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""):
        raise ValueError("api-key must be printable ASCII, with no space at either end, and not empty")
    with _listener(host, port) as listener:  # first, since loading takes long
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            warnings.warn(f"anyone who can reach {address} can use the model: give --api-key", stacklevel=1)
        folder, loaded, words, ends = _opened("serve", model, tokenizer, adapter, device, trust_remote_code)
        processor = None
        try:
            processor = read_processor(folder, loaded.config, trust_remote_code) if has_tower(loaded.config) else None
        except ValueError as error:
            warnings.warn(f"serving text only: {error}", stacklevel=1)
        scheduler = Scheduler(loaded, ends, slots, context, queue, cache_bits)
        scheduler.warm_up()
        names = [name] if name else [model, Path(model).name]
        server = Server(make_app(scheduler, Reader(scheduler, words, processor), names, api_key), scheduler)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        note(f"Serving {one_line(names[0])} at {url}: {scheduler.width} at once, {scheduler.context} tokens each")
        sys.setswitchinterval(2e-4)  # by default, the thread that feeds the GPU would wait 5 ms for each turn
        server.serve_on(listener)


def _fitting(words: Any, messages: list[dict[str, str]], room: int) -> list[int]:
    """The conversation's tokens. Its oldest turns are dropped until it fits, and its last is never."""
    from jinja2 import TemplateError

    first = int(messages[0]["role"] == "system")
    for cut in range(first, len(messages), 2):
        try:
            tokens = words.apply_chat_template(messages[:first] + messages[cut:], add_generation_prompt=True)[
                "input_ids"
            ]
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses the conversation: {error}") from error
        if len(tokens) <= room or cut == len(messages) - 1:
            break
    return list(tokens)


def _answered(scheduler: Any, words: Any, prompt: list[int], limit: int, sampling: Any) -> str:
    """Prints an answer as it comes. Ctrl-C ends it early."""
    from ..generation.streaming import Detokenizer
    from ..serving.scheduler import Answer

    updates, text, said, end = queue.SimpleQueue[Any](), Detokenizer(words), "", None
    answer = Answer(prompt, limit, sampling, updates.put)
    with contextlib.suppress(KeyboardInterrupt):
        scheduler.submit([answer])
        while end is None:
            tokens, _, end = updates.get()
            if isinstance(end, Exception):
                raise end
            said += (new := text(tokens[:-1] if end == "stop" else tokens, end is not None))
            show(new)
    answer.is_cancelled = True
    print(flush=True)
    return said


@app.command()
@escaping()
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens of an answer.")] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 always takes the likeliest token.", show_default="the model's, or 0")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Decides every random choice.")] = None,
    context: Context = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    tokenizer: Tokenizer = None,
    adapter: Adapter = None,
    cache_bits: CacheBits = 16,
) -> None:
    """Talk to a model. Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D or /exit ends it."""
    from ..generation.sampling import check_tokens
    from ..hf.text import has_chat_template, well_formed
    from ..serving.sampling import Sampling, model_sampling
    from ..serving.scheduler import Scheduler

    _quiet_libraries()
    _check_cache_bits(cache_bits)
    _check_range("max-new-tokens", 1 if max_new_tokens is None else max_new_tokens, 1)
    _check_range("temperature", temperature or 0, 0)
    start = [] if system is None else [{"role": "system", "content": well_formed("system", system)}]
    _, loaded, words, ends = _opened("chat", model, tokenizer, adapter, device, trust_remote_code)
    if not has_chat_template(words):
        raise ValueError(f"chat needs a model with a chat template, and {model} has none: try qkit generate")
    settings: dict[str, Any] = {"temperature": float(bool(loaded.generation_config.do_sample))} | model_sampling(loaded)
    settings |= {} if temperature is None else {"temperature": temperature}
    sampling = Sampling(**settings, seed=seed)
    messages = start
    with contextlib.closing(Scheduler(loaded, ends, 1, context, cache_bits=cache_bits)) as scheduler:
        room = scheduler.context - min(max_new_tokens or scheduler.context, scheduler.context // 4 + 1)
        while (line := read_line()) not in (None, "/exit"):
            if line == "/clear":
                messages = start
            elif line:
                asked = [*messages, {"role": "user", "content": well_formed("a message", line)}]
                prompt = _fitting(words, asked, room)
                if (left := scheduler.context - len(prompt)) < 1:
                    note(f"That message needs {len(prompt)} tokens, and the context has {scheduler.context}.")
                    continue
                check_tokens(loaded, torch.tensor(prompt))
                said = _answered(scheduler, words, prompt, min(max_new_tokens or left, left), sampling)
                messages = [*asked, {"role": "assistant", "content": said}]
