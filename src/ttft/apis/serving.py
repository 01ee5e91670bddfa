"""Answering a request: what the serving side of every API shares.

Each API turns its request into one neutral body, which has the fields of OpenAI's chat or plain
completions. The answer comes back as pieces and an ending, which the API puts in its own terms.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from ttft.apis.api import Api
from ttft.apis.request import Body
from ttft.record.record import ServerTimings

Value = TypeVar("Value")
TOO_LONG = "context_length_exceeded"
_KIND_NAMES: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers


def unsupported(name: str, why: str = "") -> ApiError:
    return ApiError(
        f"{name} is not supported.{why and ' '}{why}", name, code="unsupported_parameter"
    )


def unsupported_content(kind: object, param: str) -> ApiError:
    return ApiError(f"Content of type {str(kind)[:40]!r} is not supported.", param)


def field_of(holder: Body, name: str, kind: type[Value]) -> Value:
    """One that is missing or null is empty."""
    value = holder.get(name)
    if value is not None and not isinstance(value, kind):
        raise ApiError(f"{name} must be {_KIND_NAMES[kind]}.", name)
    return kind() if value is None else value


def objects_of(holder: Body, name: str) -> list[Body]:
    values: list[Any] = field_of(holder, name, list)
    if not all(isinstance(each, dict) for each in values):
        raise ApiError(f"{name} must be a list of objects.", name)
    return values


def function_tool(name: object, description: object, parameters: object) -> Body:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def tool_call(call_id: object, name: object, arguments: object) -> Body:
    return {"id": call_id, "function": {"name": name, "arguments": arguments or {}}}


class PieceKind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


class AnswerPiece(NamedTuple):
    """A call's text is its arguments, in JSON. Only its first piece has its id and name."""

    kind: PieceKind
    text: str
    call_id: str = ""
    name: str = ""


@dataclass(slots=True)
class AnswerBlock:
    """The pieces of one thought, text or call."""

    kind: PieceKind
    call_id: str
    name: str
    texts: list[str]

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def arguments(self) -> Body:
        """None at all, if the answer was cut short within them."""
        try:
            return msgspec.json.decode(self.text, type=Body)
        except (ValueError, RecursionError):
            return {}


@dataclass(frozen=True, slots=True)
class Ending:
    reason: str  # "stop", "length" or "tool_calls"
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    timings: ServerTimings
    stop_text: str | None = None  # The one of the request's that ended it.


class Serving(ABC):
    """One request and its answer. The methods that return lists give the events of a stream."""

    api: ClassVar[Api]
    path: ClassVar[str]
    count_path: ClassVar[str] = ""  # Where it counts a request's tokens, if it does.
    content_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    last_bytes: ClassVar[bytes] = b""
    id_prefix: ClassVar[str] = ""
    own_names: ClassVar[dict[str, str]] = {}  # For the neutral body's fields, where they differ.

    def __init__(self, body: Body, model: str, unique: str, unix_s: float) -> None:
        self.body, self.model, self.id = body, model, self.id_prefix + unique
        self.unix_s = unix_s
        self.blocks: list[AnswerBlock] = []

    @property
    def is_stream(self) -> bool:
        return self.api.asks_for_stream(self.path, self.body.get("stream"))

    @property
    def is_chat(self) -> bool:
        return True

    @abstractmethod
    def neutral(self) -> Body:
        """Raises ApiError."""

    def ready_answer(self) -> Body | None:
        """For a request that needs no model."""
        return None

    def opening(self, prompt_tokens: int) -> list[Body]:
        return []

    def take(self, piece: AnswerPiece) -> list[Body]:
        events: list[Body] = []
        if piece.call_id or not self.blocks or self.blocks[-1].kind is not piece.kind:
            events += self._block_ends(self.blocks[-1]) if self.blocks else []
            self.blocks.append(AnswerBlock(piece.kind, piece.call_id, piece.name, []))
            events += self._block_begins(self.blocks[-1])
        self.blocks[-1].texts.append(piece.text)
        return events + self._piece_comes(piece)

    def closing(self, end: Ending) -> list[Body]:
        return (self._block_ends(self.blocks[-1]) if self.blocks else []) + self._ends(end)

    @abstractmethod
    def whole(self, end: Ending) -> Body:
        """In place of a stream, once it has taken every piece."""

    @staticmethod
    def error_body(error: ApiError) -> Body:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        detail = {"message": str(error), "type": kind, "param": error.param, "code": error.code}
        return {"error": detail}

    @staticmethod
    def count_body(tokens: int) -> Body:
        return {"input_tokens": tokens}

    @staticmethod
    def listing_fields(model: str) -> Body:
        """What its clients need in a list of models, beyond OpenAI's fields."""
        return {}

    @classmethod
    def in_own_terms(cls, error: ApiError) -> ApiError:
        if not (error.param and (own := cls.own_names.get(error.param))):
            return error
        message = re.sub(rf"(?:(?<=\$\.)|(?<=in )){error.param}\b", own, str(error))
        return ApiError(message, own, error.status, error.code, error.headers)

    def failure(self, error: ApiError) -> list[Body]:
        """In a stream that has begun."""
        return [self.error_body(error)]

    def keep_alive(self) -> bytes:
        """What no client takes for a token."""
        return b": keep-alive\n\n"

    def framed(self, event: Body) -> bytes:
        name = f"event: {event['type']}\n".encode() if "type" in event else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))

    def text_of(self, kind: PieceKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind is kind)

    @property
    def calls(self) -> list[AnswerBlock]:
        return [block for block in self.blocks if block.kind is PieceKind.CALL]

    def _block_begins(self, block: AnswerBlock) -> list[Body]:
        return []

    @abstractmethod
    def _piece_comes(self, piece: AnswerPiece) -> list[Body]: ...

    def _block_ends(self, block: AnswerBlock) -> list[Body]:
        return []

    @abstractmethod
    def _ends(self, end: Ending) -> list[Body]: ...
