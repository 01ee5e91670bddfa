"""What a request asks of a model, as far as routing and recording need to know."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from urllib.parse import quote, unquote

import msgspec

from ttft.apis.api import Api
from ttft.apis.known import model_of_path
from ttft.apis.outline import outline_of
from ttft.apis.request import Body
from ttft.apis.segments import Segment
from ttft.apis.stream import decode_json
from ttft.apis.tokens import estimate_tokens
from ttft.errors import InputError
from ttft.proxy.messages import PRIORITY_HEADER, Incoming
from ttft.schedule.replica import Outline
from ttft.servers.describing import readable_segments

_NAMED_PRIORITIES = {b"": 0, b"interactive": -1, b"batch": 1}


@dataclass(frozen=True)
class Asked:
    body: Body
    model: str | None
    is_stream: bool
    is_exact: bool  # Its JSON needed no forgiving, so that it can be written out again.

    @classmethod
    def of(cls, request: Incoming, api: Api) -> "Asked":
        """A body that makes no sense is the upstream's to refuse."""
        data = b"".join(request.parts) if request.is_kept else b""
        try:
            body, is_exact = msgspec.json.decode(data), True
        except (ValueError, RecursionError):
            body, is_exact = decode_json(data), False
        body = body if isinstance(body, dict) else {}
        path = unquote(request.path)
        model = body.get("model") or model_of_path(path)
        model = storable(model) if isinstance(model, str) else None
        return cls(body, model, api.asks_for_stream(path, body.get("stream")), is_exact)

    @cached_property
    def segments(self) -> list[Segment]:
        return readable_segments(self.body)

    @property
    def estimated_tokens(self) -> int:
        return estimate_tokens("".join([each.text for each in self.segments]))

    @cached_property
    def outline(self) -> Outline:
        salt = self.body.get("cache_salt")
        return outline_of(f"{self.model} {isinstance(salt, str) and salt}", self.segments)


def storable(text: str) -> str:
    return text[:200].encode(errors="replace").decode()


def priority_of(request: Incoming) -> int:
    text = request.named.get(PRIORITY_HEADER, b"").strip().lower()
    if re.fullmatch(rb"[-+]?\d{1,9}", text):
        return int(text)
    if text not in _NAMED_PRIORITIES:
        raise InputError("X-Ttft-Priority takes interactive, batch or a whole number.")
    return _NAMED_PRIORITIES[text]


def with_model(request: Incoming, body: Body, model: str) -> Incoming:
    path = unquote(request.path)
    match = request.api.find_path(path) if request.api else None
    if match and "model" in match.groupdict():
        path = quote(path[: match.start("model")] + model + path[match.end("model") :], safe="/:")
        return replace(request, target=path.encode() + request.target[len(request.path) :])
    return with_body(request, {**body, "model": model}) or request


def with_usage_asked(request: Incoming, body: Body) -> Incoming | None:
    """The answer is asked for uncompressed, so that the added event can be taken out again."""
    headers = [pair for pair in request.headers if pair[0].lower() != b"accept-encoding"]
    headers.append((b"accept-encoding", b"identity"))
    return with_body(replace(request, headers=headers), body)


def with_body(request: Incoming, body: Body) -> Incoming | None:
    try:
        data = msgspec.json.encode(body)
    except (ValueError, RecursionError, OverflowError):
        return None
    return replace(request, parts=[data], size_bytes=len(data))
