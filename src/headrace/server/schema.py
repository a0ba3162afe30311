"""The requests. A field that is not here is refused, unless it cannot change the answer."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from headrace.server.errors import ApiError

_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "cache_prompt"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "keep_alive"}
_REASONS = {
    "strict": "Nothing holds the model to a schema. Send false, or leave it out",
    "tool_choice": 'A call cannot be forced. Send "auto" or "none"',
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Part(BaseModel):
    """Of a request. Clients send back whatever they were given, so fields that are not known are passed over."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(Part):
    model_config = ConfigDict(extra="allow")
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}
    """Parameters that are not supported, and the values with which they ask for nothing."""

    model: str = ""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            body = cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"]))
            reason = _REASONS.get(where.rpartition(".")[2], first["msg"])
            raise ApiError(400, f"{where or 'The body'}: {reason}.", where or None) from None
        for name, value in (body.model_extra or {}).items():
            if name not in _HARMLESS and value not in cls.NEUTRAL.get(name, ()):
                only = f", but for {json.dumps(cls.NEUTRAL[name][0])}" if name in cls.NEUTRAL else ""
                message = f"{name[:100]} is not supported{only}. Leave it out."
                raise ApiError(400, message, name[:100], "unsupported_parameter")
        return body


class StreamOptions(Part):
    include_usage: bool = False


class TextBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed), Field(max_length=64)] = []
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}


class CompletionBody(TextBody):
    NEUTRAL = {"n": [1], "best_of": [1], "echo": [False], "suffix": [""]}

    prompt: str | list[str] | list[Annotated[int, Field(strict=True)]] | list[list[int]]


class ImageUrl(Part):
    url: str


class Content(Part):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl = ImageUrl(url="")


class Function(Part):
    name: str
    arguments: str = "{}"


class ToolCall(Part):
    id: str = ""
    function: Function


class Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Content],
        BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
    ] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None


class Definition(Part):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: Literal[False] = Field(False, exclude=True)


class Tool(Part):
    type: Literal["function"]
    function: Definition


class ChatBody(TextBody):
    NEUTRAL = {
        "n": [1],
        "logprobs": [False],
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "verbosity": ["medium"],
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[Tool], Field(max_length=512)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking"], bool] = {}


class ImageBody(Body):
    NEUTRAL = {
        "response_format": ["b64_json"],
        "output_format": ["png"],
        "quality": ["auto", "standard"],
        "background": ["auto", "opaque"],
        "moderation": ["auto", "low"],
        "stream": [False],
    }

    prompt: Annotated[str, Field(max_length=32_000)]
    n: Annotated[int, Field(ge=1, le=10)] = 1
    size: Annotated[str, Field(pattern=r"^(auto|[1-9][0-9]{0,4}x[1-9][0-9]{0,4})$")] = "auto"
    steps: Annotated[int, Field(ge=1, le=1000)] | None = None
    guidance: Annotated[float, Field(ge=0, le=100)] | None = None
    negative_prompt: Annotated[str, Field(max_length=32_000)] | None = None
