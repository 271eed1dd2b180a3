"""From a request to what the scheduler runs. Nothing that a request names is fetched or opened."""

import base64
import functools
import io
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import llguidance.hf
from jinja2 import TemplateError
from llguidance import LLMatcher
from torch import Tensor

from .. import _compat
from ..generation.pictures import read_picture
from ..hf.folder import first_line
from ..hf.text import has_chat_template
from .requests import MOST_CHOICES, ChatRequest, CompletionRequest, Message, RefusedError, Request
from .sampling import Sampling, model_sampling
from .scheduler import Scheduler

MOST_PICTURES, MOST_PIXELS = 16, 1 << 25
_PICTURE_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_COMPLETION_TOKENS = 16  # OpenAI's default


class Prompt(NamedTuple):
    """`parser` makes transformers' parser for a reply to it, where replies are parsed."""

    tokens: list[int]
    media: Mapping[str, Tensor] = {}
    parser: Any = None


class Reader:
    """`processor` is None for a model that takes no pictures."""

    def __init__(self, scheduler: Scheduler, tokenizer: Any, processor: Any = None) -> None:
        model = scheduler.model
        self.tokenizer, self.processor = tokenizer, processor
        self.context, self.ends = scheduler.context, scheduler.ends
        self.known, self.defaults = model.get_output_embeddings().out_features, model_sampling(model)
        self.template = _compat.response_template(tokenizer, model.config)
        self.longest_text = self.context * max(map(len, tokenizer.get_vocab()))

    @functools.cached_property
    def vocabulary(self) -> Any:
        """llguidance's, which also has each token's bytes."""
        return llguidance.hf.from_tokenizer(
            self.tokenizer, max(self.known, len(self.tokenizer)), sorted(self.ends) or None
        )

    def _too_long(self, param: str, got: str) -> RefusedError:
        message = f"{param} must leave room in the context of {self.context} tokens, got {got}"
        return RefusedError(param, message, code="context_length_exceeded")

    def _encoded(self, param: str, text: str, special: bool) -> list[int]:
        if len(text) > self.longest_text:
            raise self._too_long(param, f"{len(text)} characters")
        return list(self.tokenizer(text, add_special_tokens=special)["input_ids"])

    def _checked(self, param: str, prompt: Prompt) -> Prompt:
        if not prompt.tokens:
            raise RefusedError(param, f"{param} must have at least one token, got none")
        if len(prompt.tokens) >= self.context:
            raise self._too_long(param, f"{len(prompt.tokens)} tokens")
        if not prompt.media and (outside := [token for token in prompt.tokens if not 0 <= token < self.known]):
            raise RefusedError(param, f"{param} must have tokens from 0 to {self.known - 1}, got {outside[0]}")
        return prompt

    def completions(self, request: CompletionRequest) -> list[Prompt]:
        given: Any = request.prompt
        given = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(given) * request.n > MOST_CHOICES:
            raise RefusedError(
                "prompt", f"prompts times n must be at most {MOST_CHOICES}, got {len(given) * request.n}"
            )
        encoded = (self._encoded("prompt", each, True) if isinstance(each, str) else each for each in given)
        return [self._checked("prompt", Prompt(tokens)) for tokens in encoded]

    def _pictures(self, request: ChatRequest) -> list[Any]:
        parts = (part for each in request.messages if isinstance(each.content, list) for part in each.content)
        urls, pictures, room = [part.image_url.url for part in parts if part.type == "image_url"], [], MOST_PIXELS
        if len(urls) > (most := MOST_PICTURES if self.processor else 0):
            raise RefusedError("messages", f"this model takes {most} of image_url at most, got {len(urls)}")
        for url in urls:
            head, _, data = url.partition(",")
            try:
                if not (head.startswith("data:") and head.endswith(";base64")):
                    raise ValueError("it is no data URL in base64")
                pictures.append(read_picture(io.BytesIO(base64.b64decode(data)), _PICTURE_FORMATS, room))
            except ValueError as error:
                rule = f"image_url must be a data URL of {', '.join(_PICTURE_FORMATS)}"
                raise RefusedError("messages", f"{rule}, got {url[:40]!r}: {error}") from error
            room -= pictures[-1].width * pictures[-1].height
        return pictures

    def _message(self, message: Message, in_parts: bool) -> dict[str, Any]:
        """As chat templates take it."""
        given, content = message.model_dump(exclude_defaults=True), message.content
        pieces = [content] if isinstance(content, str) else [p.text if p.type == "text" else None for p in content]
        parts = [{"type": "image"} if text is None else {"type": "text", "text": text} for text in pieces]
        given["content"] = parts if in_parts else "\n".join(filter(None, pieces))
        given["role"] = "system" if message.role == "developer" else message.role
        for call, own in zip(message.tool_calls, given.get("tool_calls", ()), strict=True):
            own["type"], own["function"]["arguments"] = call.type, json.loads(call.function.arguments or "{}")
        return given

    def _tools(self, request: ChatRequest) -> list[Any] | None:
        if not request.tools or request.tool_choice == "none":
            return None
        if "tool_calls" not in (self.template or {}).get("fields", ()):
            raise RefusedError("tools", "tools need a model whose calls transformers can parse, and this is none")
        if not request.parallel_tool_calls:
            raise RefusedError("parallel_tool_calls", "parallel_tool_calls must be true, got false")
        if request.response_format.type != "text":
            raise RefusedError("response_format", "response_format must be text where tools may be called")
        return [tool.model_dump(exclude_unset=True) for tool in request.tools]

    def chat(self, request: ChatRequest) -> Prompt:
        pictures, tools = self._pictures(request), self._tools(request)
        in_parts = bool(getattr(self.processor, "chat_template", None))
        owner = self.processor if in_parts else self.tokenizer
        if not in_parts and (pictures or not has_chat_template(owner)):
            raise RefusedError("messages", "this model has no chat template for these messages: use /v1/completions")
        options = request.chat_template_kwargs.model_dump(exclude_unset=True)
        if request.reasoning_effort:
            if "reasoning_effort" not in str(owner.chat_template):
                raise RefusedError("reasoning_effort", "reasoning_effort means nothing to this model's chat template")
            options["reasoning_effort"] = request.reasoning_effort
        try:
            messages = [self._message(each, in_parts) for each in request.messages]
            text = owner.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True, tokenize=False, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RefusedError("messages", f"messages must suit the chat template: {first_line(error)}") from error
        prompt = self._checked("messages", Prompt(self._encoded("messages", text, False)))
        if pictures:
            special = not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
            media = dict(self.processor(text=text, images=pictures, add_special_tokens=special, return_tensors="pt"))
            media.pop("attention_mask", None)
            prompt = self._checked("messages", Prompt(media.pop("input_ids")[0].tolist(), media))
        if self.template is None or request.response_format.type != "text":
            return prompt
        return prompt._replace(
            parser=lambda: self.tokenizer.get_response_parser(self.template, prefix=text, tools=tools)
        )

    def limit(self, request: Request, prompt: Prompt) -> int:
        """The most tokens of an answer."""
        name = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        room, given = self.context - len(prompt.tokens), getattr(request, name)
        if request.max_tokens not in (None, given):
            raise RefusedError(name, f"max_tokens and {name} must agree, got {request.max_tokens} and {given}")
        if given and given > room:
            raise self._too_long(name, f"{given} after a prompt of {len(prompt.tokens)}")
        return given or (room if isinstance(request, ChatRequest) else min(room, _COMPLETION_TOKENS))

    def sampling(self, request: ChatRequest | CompletionRequest) -> Sampling:
        given = self.defaults | request.model_dump(include={each.name for each in fields(Sampling)}, exclude_unset=True)
        given["top_k"], given["logit_bias"] = (
            max(given.get("top_k", 0), 0),
            {int(token): bias for token, bias in request.logit_bias.items()},
        )
        if (highest := max(given["logit_bias"], default=0)) >= self.known:
            raise RefusedError("logit_bias", f"logit_bias must name tokens below {self.known}, got {highest}")
        if isinstance(request, ChatRequest):
            if request.top_logprobs and not request.logprobs:
                raise RefusedError(
                    "top_logprobs", f"top_logprobs needs logprobs, got {request.top_logprobs} without it"
                )
            given["logprobs"] = request.top_logprobs if request.logprobs else None
        if given.get("logprobs") is not None:
            _ = self.vocabulary  # it takes a second, which the event loop must not spend
        return Sampling(**given)

    def grammar(self, request: Request) -> Any:
        """An llguidance matcher, or None."""
        if (wanted := request.response_format).type == "text":
            return None
        try:
            if (wanted.json_schema is None) != (wanted.type == "json_object"):
                raise ValueError("json_schema goes with the type of that name, and only with it")
            schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
            # With free whitespace, a small model may write nothing else.
            spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            matcher = LLMatcher(
                self.vocabulary, LLMatcher.grammar_from_json_schema(schema, overrides=spacing), log_level=0
            )
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            raise RefusedError("response_format", f"response_format cannot be followed: {first_line(error)}") from error
        return matcher
