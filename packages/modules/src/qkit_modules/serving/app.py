"""The routes of `qkit serve`."""

import asyncio
import contextlib
import dataclasses
import functools
import hmac
import json
import logging
import reprlib
import socket
import threading
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import prometheus_client as prometheus
import pydantic
import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._memory import lack_of_memory
from .answers import Choice
from .prompts import Reader
from .requests import ChatRequest, CompletionRequest, RefusedError
from .scheduler import Answer, BusyError, ClosedError, Scheduler, Update

MOST_BYTES = 16 << 20
_GRACE = 5  # seconds that running answers get to finish, once the server is told to stop
_STATUSES = {BusyError: 429, ClosedError: 503, ClientDisconnect: 499}


def _failure(error: Exception) -> tuple[int, dict[str, Any]]:
    """A status, and a body in OpenAI's shape."""
    status, message = _STATUSES.get(type(error), 400 if isinstance(error, ValueError) else 500), str(error)
    if isinstance(error, RefusedError):
        status = error.status
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif status == 500:
        logging.getLogger(__name__).error("a request failed", exc_info=error)
        message = "the server ran out of memory" if lack_of_memory(error) else "the server failed; its log says why"
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    details = {name: getattr(error, name, None) for name in ("param", "code")}
    return status, {"error": {"message": message, "type": kind, **details}}


def _parsed(kind: Any, body: bytes) -> Any:
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        worst = max(error.errors(), key=lambda each: len(each["loc"]))  # the union's member that got furthest
        place = ".".join(str(part)[:80] for part in worst["loc"] if "[" not in str(part)) or "the body"
        rule = "is not supported" if worst["type"] == "extra_forbidden" else f"is not valid ({worst['msg']})"
        got = "" if worst["type"] == "missing" else f", got {reprlib.repr(worst['input'])}"
        raise RefusedError(place.partition(".")[0] if worst["loc"] else None, f"{place} {rule}{got}") from error


async def _body(http: Request) -> bytes:
    body, stated = bytearray(), int(http.headers.get("content-length", 0))
    if stated <= MOST_BYTES:
        async for piece in http.stream():
            body += piece
            if len(body) > MOST_BYTES:
                break
    if (size := max(stated, len(body))) > MOST_BYTES:
        raise RefusedError(None, f"the body must have at most {MOST_BYTES} bytes, got {size}", 413)
    return bytes(body)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = prometheus.CollectorRegistry()
        own: Any = {"namespace": "qkit", "registry": self.registry}
        prometheus.ProcessCollector(registry=self.registry)
        prometheus.Gauge("running", "Answers in the batch", **own).set_function(lambda: len(scheduler.running))
        prometheus.Gauge("waiting", "Answers in the queue", **own).set_function(lambda: len(scheduler.waiting))
        self.requests = prometheus.Counter("requests", "Requests that have ended", ["status"], **own)
        self.tokens = prometheus.Counter("tokens", "Tokens of finished requests", ["kind"], **own)
        self.first = prometheus.Histogram("first_token_seconds", "Time to a request's first token", **own)


class Exchange:
    """One request, with an answer for each of its choices."""

    def __init__(self, reader: Reader, request: ChatRequest | CompletionRequest, loop: Any) -> None:
        self.request, self.began, self.is_chat = request, time.monotonic(), isinstance(request, ChatRequest)
        self.updates: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()
        prompts = [reader.chat(request)] if isinstance(request, ChatRequest) else reader.completions(request)
        sampling, grammar = reader.sampling(request), reader.grammar(request)
        self.answers, self.choices = list[Answer](), list[Choice]()
        for index in range(len(prompts) * request.n):
            prompt, seed = prompts[index // request.n], request.seed
            own = dataclasses.replace(sampling, seed=None if seed is None else seed + index % request.n)
            send = functools.partial(self._send, loop, self.updates, index)
            limit, matcher = reader.limit(request, prompt), grammar and grammar.deep_copy()
            self.answers.append(Answer(prompt.tokens, limit, own, send, prompt.media, matcher))
            self.choices.append(Choice(reader, index, prompt, request.stop, self.is_chat))

    @staticmethod
    def _send(loop: Any, updates: Any, index: int, update: Update) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(updates.put_nowait, (index, update))

    async def watch(self, http: Request) -> None:
        """Ends when the client hangs up, or the response is complete."""
        while (await http.receive())["type"] != "http.disconnect":
            pass
        for answer in self.answers:
            answer.is_cancelled = True
        self.updates.put_nowait((0, Update([], [], ClientDisconnect())))

    async def pieces(self, metrics: Metrics) -> AsyncIterator[dict[str, Any]]:
        while not all(choice.finish for choice in self.choices):
            index, update = await self.updates.get()
            if isinstance(update.end, Exception):
                raise update.end
            if not any(choice.tokens for choice in self.choices):
                metrics.first.observe(time.monotonic() - self.began)
            if not (choice := self.choices[index]).finish:
                piece = choice.add(update)
                self.answers[index].is_cancelled |= choice.finish is not None
                yield piece
        usage = self.usage()
        metrics.requests.labels(200).inc()
        metrics.tokens.labels("prompt").inc(usage["prompt_tokens"])
        metrics.tokens.labels("cached").inc(usage["prompt_tokens_details"]["cached_tokens"])
        metrics.tokens.labels("completion").inc(usage["completion_tokens"])

    def usage(self) -> dict[str, Any]:
        firsts = self.answers[:: self.request.n]
        read, written = sum(len(each.prompt) for each in firsts), sum(each.tokens for each in self.choices)
        details = {"prompt_tokens_details": {"cached_tokens": sum(each.reused for each in firsts)}}
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written, **details}


def make_app(scheduler: Scheduler, reader: Reader, names: Sequence[str], api_key: str | None = None) -> FastAPI:
    """Requests may call the model by any of `names`, and the first is listed."""
    app, metrics, watchers = FastAPI(openapi_url=None), Metrics(scheduler), set[Any]()
    card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "qkit"}
    card["max_model_len"] = scheduler.context

    def failed(error: Exception) -> tuple[int, dict[str, Any]]:
        status, body = _failure(error)
        metrics.requests.labels(status).inc()
        return status, body

    async def refuse(_: Request, error: Exception) -> Response:
        status, body = failed(error)
        return JSONResponse(body, status)

    async def authorized(http: Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        if api_key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), api_key.encode())):
            raise RefusedError(None, "Authorization must be Bearer and the server's key", 401, "invalid_api_key")

    def check_name(name: str | None) -> None:
        if name and name not in names:
            raise RefusedError("model", f"model must be {names[0]!r}, got {reprlib.repr(name)}", 404, "model_not_found")

    def prepared(kind: Any, body: bytes, loop: Any) -> Exchange:
        check_name((request := _parsed(kind, body)).model)
        return Exchange(reader, request, loop)

    async def events(exchange: Exchange, head: dict[str, Any]) -> AsyncIterator[str]:
        try:
            async for piece in exchange.pieces(metrics):
                yield f"data: {json.dumps(head | {'choices': [piece]}, allow_nan=False)}\n\n"
            if exchange.request.stream_options.include_usage:
                yield f"data: {json.dumps(head | {'choices': [], 'usage': exchange.usage()})}\n\n"
        except Exception as error:
            yield f"data: {json.dumps(failed(error)[1])}\n\n"
        yield "data: [DONE]\n\n"

    async def respond(http: Request, kind: Any, prefix: str, whole: str, chunk: str) -> Response:
        try:
            exchange = await run_in_threadpool(prepared, kind, await _body(http), asyncio.get_running_loop())
            scheduler.submit(exchange.answers)
            watchers.add(watcher := asyncio.create_task(exchange.watch(http)))
            watcher.add_done_callback(watchers.discard)
            head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": names[0]}
            if exchange.request.stream:
                return StreamingResponse(events(exchange, head | {"object": chunk}), media_type="text/event-stream")
            async for _ in exchange.pieces(metrics):
                pass
            choices = [choice.whole() for choice in exchange.choices]
            return JSONResponse(head | {"object": whole, "choices": choices, "usage": exchange.usage()})
        except Exception as error:
            return await refuse(http, error)

    for kind in (RefusedError, HTTPException):
        app.add_exception_handler(kind, refuse)
    guarded = [Depends(authorized)]

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", dependencies=guarded)
    async def report() -> Response:
        return Response(prometheus.generate_latest(metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def model(name: str) -> Response:
        check_name(name)
        return JSONResponse(card)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(http: Request) -> Response:
        return await respond(http, ChatRequest, "chatcmpl", "chat.completion", "chat.completion.chunk")

    @app.post("/v1/completions", dependencies=guarded)
    async def completions(http: Request) -> Response:
        return await respond(http, CompletionRequest, "cmpl", "text_completion", "text_completion")

    return app


class Server(uvicorn.Server):
    """A signal gives running answers a moment to finish, and is then no failure."""

    def __init__(self, app: FastAPI, scheduler: Scheduler) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE + 2))
        self.scheduler = scheduler

    def handle_exit(self, sig: int, frame: Any) -> None:
        timer = threading.Timer(0 if self.should_exit else _GRACE, self.scheduler.close)
        timer.daemon = self.should_exit = True
        timer.start()

    def serve_on(self, listener: socket.socket) -> None:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        with contextlib.closing(self.scheduler):
            self.run([listener])
