"""Requests that ask no model for an answer, but keep one busy or make a server load it."""

import re
from urllib.parse import unquote

import msgspec

from ttft.proxy.asked import storable
from ttft.proxy.messages import Incoming

_KINDS = {
    "embeddings": re.compile(r"(?i)embed(dings?|contents?)?$"),
    "rerank": re.compile(r"/(rerank(ing)?|score)$"),
    "tokenize": re.compile(r"(?i)(tokenize|count_?tokens|input_tokens|apply-template)$"),
    "classify": re.compile(r"/(moderations|classify|pooling)$"),
    "audio": re.compile(r"/audio/\w+$"),
    "images": re.compile(r"/images/\w+$"),
}
# These name a model too, but only handle its files.
_HOUSEKEEPING = re.compile(r"/api/(show|pull|push|create|copy|delete)$")
_MODEL_IN_PATH = re.compile(r"/(?:models|deployments)/([^/:]+)[/:]")


class _Naming(msgspec.Struct):
    model: str | None = None


def is_known_side_path(path: str) -> bool:
    """Whether a request to it is sure to ask for no answer."""
    path = unquote(path).rstrip("/")
    return any(pattern.search(path) for pattern in (_HOUSEKEEPING, *_KINDS.values()))


def side_call_of(request: Incoming) -> tuple[str, str | None] | None:
    """Its kind and its model, if it is such a call."""
    path = unquote(request.path).rstrip("/")
    if request.method != b"POST" or _HOUSEKEEPING.search(path):
        return None
    kind = next((kind for kind, pattern in _KINDS.items() if pattern.search(path)), None)
    try:
        model = msgspec.json.decode(b"".join(request.parts), type=_Naming).model
    except (ValueError, RecursionError):  # A form, or a body too large to have been kept.
        model = None
    if not model and (match := _MODEL_IN_PATH.search(path)):
        model = match[1]
    return (kind or "other", storable(model) if model else None) if kind or model else None
