"""What a request asks of a model, as far as routing and recording need to know."""

import re
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

import msgspec

from ttft.apis.api import Api
from ttft.apis.known import model_of_path
from ttft.apis.request import Body
from ttft.apis.segments import Segment
from ttft.apis.stream import decode_json
from ttft.apis.tokens import BYTES_PER_TOKEN, size_bytes
from ttft.errors import InputError
from ttft.proxy.messages import PRIORITY_HEADER, Incoming
from ttft.schedule.replica import Outline
from ttft.servers.describing import readable_segments

_BLOCK_CHARS = 256
_BLOCK_GROWTH = 64
_NAMED_PRIORITIES = {b"": 0, b"interactive": -1, b"batch": 1}


@dataclass(frozen=True, slots=True)
class Asked:
    body: Body
    model: str | None
    is_stream: bool
    segments: list[Segment]
    outline: Outline

    @classmethod
    def of(cls, request: Incoming, api: Api) -> "Asked":
        """A body that makes no sense is the upstream's to refuse."""
        body = decode_json(b"".join(request.parts)) if request.is_kept else None
        body = body if isinstance(body, dict) else {}
        path = unquote(request.path)
        segments = readable_segments(body)
        model = body.get("model") or model_of_path(path)
        model = storable(model) if isinstance(model, str) else None
        salt = body.get("cache_salt")
        outline = _outline(f"{model} {isinstance(salt, str) and salt}", segments)
        return cls(body, model, api.asks_for_stream(path, body.get("stream")), segments, outline)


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
    return _with_body(request, {**body, "model": model}) or request


def with_usage_asked(request: Incoming, body: Body) -> Incoming | None:
    """The answer is asked for uncompressed, so that the added event can be taken out again."""
    headers = [pair for pair in request.headers if pair[0].lower() != b"accept-encoding"]
    headers.append((b"accept-encoding", b"identity"))
    return _with_body(replace(request, headers=headers), body)


def _with_body(request: Incoming, body: Body) -> Incoming | None:
    try:
        data = msgspec.json.encode(body)
    except (ValueError, RecursionError, OverflowError):
        return None
    return replace(request, parts=[data], size_bytes=len(data))


def _outline(scope: str, segments: list[Segment]) -> Outline:
    outline = Outline([hash(scope)], [0.0])
    for segment in segments:
        text, before = segment.text, outline.ends[-1]
        per_char = size_bytes(text) / max(len(text), 1) / BYTES_PER_TOKEN
        start = 0
        while start < len(text):  # Blocks grow along a long text, so that it has few.
            end = min(start + max(_BLOCK_CHARS, start // _BLOCK_GROWTH), len(text))
            outline.blocks.append(hash(text[start:end]))
            outline.ends.append(before + end * per_char)
            start = end
    return outline
