"""The requests that the server takes. A field is honored, or refused by name."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

# The value that asks for what the server does anyway. Clients send many of these unasked.
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "top_logprobs": 0,
    "echo": False,
    "background": False,
    "suffix": "",
    "text": {"format": {"type": "text"}},
    "modalities": ["text"],
    "include": [],
    "truncation": "disabled",
}
_NO_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


class ApiError(Exception):
    """Answered in OpenAI's shape."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
        error = {
            "message": message,
            "type": "server_error" if status >= 500 else kind,
            "param": param,
            "code": code,
        }
        self.body = {"error": error}


def refusal(param: str, why: str) -> ApiError:
    return ApiError(f"{param}: {why}", param)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], int) else _listed(value)


def _parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value or []


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Part):
    include_usage: bool | None = None


class JsonSchema(_Part):
    definition: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(_Part):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class Call(_Part):
    name: str
    arguments: str


class ToolCall(_Part):
    id: str | None = None
    function: Call


class ImageUrl(_Part):
    url: str


class Content(_Part):
    type: Literal["text", "input_text", "output_text", "image_url", "input_image"]
    text: str = ""
    image_url: Annotated[
        ImageUrl | None, BeforeValidator(lambda own: {"url": own} if isinstance(own, str) else own)
    ] = None


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Content], BeforeValidator(_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Request(_Part):
    """What both routes take. Without a sampling setting, the model's generation config decides."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1024)
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=1024)]], BeforeValidator(_listed)] = (
        Field([], max_length=16)
    )
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            name, is_extra = str(first["loc"][0]), first["type"] == "extra_forbidden"
            only = f"; only {json.dumps(_NEUTRAL[name])} is" if name in _NEUTRAL else ""
            why = f"it is not supported{only}" if is_extra else first["msg"]
            raise ApiError(f"{'.'.join(map(str, first['loc']))}: {why}", name) from None


class CompletionRequest(Request):
    prompt: Annotated[list[str | list[int]], BeforeValidator(_prompts)] = Field(min_length=1)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


def fields_of(body: bytes) -> dict[str, Any]:
    """Without those that ask for nothing."""
    try:
        fields = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError("the body must be a JSON object")
    return {
        name: value
        for name, value in fields.items()
        if name not in _NO_EFFECT and value is not None and value != _NEUTRAL.get(name)
    }
