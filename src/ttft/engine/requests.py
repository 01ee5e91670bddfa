"""The bodies of OpenAI's chat and completions requests."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ttft.engine.sampling import Sampling

MAX_BODY_BYTES = 1 << 23

_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_TokenLimit = Annotated[int, Meta(ge=1)]


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(Struct):
    include_usage: bool | None = None


class Common(Struct, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: _TokenLimit | None = None
    max_completion_tokens: _TokenLimit | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] | None = None
    ignore_eos: bool | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def sampling(self) -> Sampling:
        given = {name: getattr(self, name) for name in Sampling.__dataclass_fields__}
        return Sampling(**{name: value for name, value in given.items() if value is not None})


class Part(Struct):
    type: Literal["text"]
    text: str


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        if isinstance(content, list):
            content = "\n".join(part.text for part in content)
        return {"role": self.role.replace("developer", "system"), "content": content}


class ChatRequest(Common, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionRequest(Common, kw_only=True):
    prompt: str | list[str | int]


Parsed = TypeVar("Parsed", bound=Common)


def parse(body: bytes, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request can't be read: {error}") from None
