"""The requests of OpenAI's API, as far as they are honoured. Any other field is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES, MOST_LOGPROBS = 128, 20


class RefusedError(ValueError):
    """A request that cannot be served, with the parameter to blame."""

    def __init__(self, param: str | None, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """Clients send null for what they leave out, and repeat a reply's empty lists."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None and (k in cls.model_fields or v not in ([], {}))}


class StreamOptions(_Part):
    include_usage: bool = False
    include_obfuscation: bool = False


class JsonSchema(_Part):
    name: str = ""
    description: str = ""
    schema_: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = True


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Request(_Part):
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int = Field(default=1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: list[Annotated[str, Field(max_length=256)]] = Field(default=[], max_length=16)
    seed: int | None = None
    temperature: float = Field(default=1, ge=0, le=100)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These cannot change an answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None

    @model_validator(mode="before")
    @classmethod
    def _stop_as_list(cls, given: Any) -> Any:
        return (
            given | {"stop": [given["stop"]]} if isinstance(given, dict) and type(given.get("stop")) is str else given
        )


class CompletionRequest(Request):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = Field(default=None, ge=0, le=MOST_LOGPROBS)
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class ImageUrl(_Part):
    url: str
    detail: Literal["auto"] = "auto"


class Content(_Part):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl = ImageUrl(url="")


class Function(_Part):
    name: str
    arguments: str = "{}"


class ToolCall(_Part):
    id: str = ""
    index: int = 0
    type: Literal["function"] = "function"
    function: Function


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Content] | str = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""


class ToolFunction(_Part):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: Literal[False] = False


class Tool(_Part):
    type: Literal["function"]
    function: ToolFunction


class TemplateOptions(_Part):
    enable_thinking: bool = True
    thinking: bool = True


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
