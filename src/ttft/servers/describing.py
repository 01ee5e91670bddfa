"""A request's traits and fingerprints, as the proxy, the SDK and bench all record them."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from ttft.apis.api import Api
from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.request import Body
from ttft.apis.segments import Segment, segments_of
from ttft.apis.traits import features_of
from ttft.record.record import Record, Traits
from ttft.servers.clients import client_of_request
from ttft.servers.known import SERVERS

# vLLM's, SGLang's, and OpenAI's. Prompts that differ in one of these are cached apart.
_SCOPE_FIELDS = ("cache_salt", "extra_key", "lora_path", "prompt_cache_key")
# The openai and anthropic SDKs count earlier tries. AWS's SDKs and Envoy count this one too.
_ATTEMPT_HEADERS = {
    "x-stainless-retry-count": (re.compile(r"([0-9]{1,4})$"), 0),
    "amz-sdk-request": (re.compile(r".*attempt=([0-9]{1,4})"), 1),
    "x-envoy-attempt-count": (re.compile(r"([0-9]{1,4})$"), 1),
}
_MAX_OPTION_CHARS = 12


def readable_segments(body: Body) -> list[Segment]:
    """A body that makes no sense is the server's to refuse."""
    with contextlib.suppress(RecursionError, ValueError, OverflowError):
        return segments_of(body)
    return []


def describe(
    record: Record,
    api: Api,
    body: Body,
    headers: Mapping[str, str],
    fingerprinter: Fingerprinter,
    segments: Sequence[Segment] | None = None,
) -> None:
    """Header names are in lower case. No text of the body or of a header is kept."""
    segments = readable_segments(body) if segments is None else segments
    record.fingerprints = fingerprinter.fingerprints(segments)
    add_traits(record, api, body, headers, fingerprinter, segments)


def add_traits(
    record: Record,
    api: Api,
    body: Body,
    headers: Mapping[str, str],
    fingerprinter: Fingerprinter,
    segments: Sequence[Segment],
) -> None:
    client = client_of_request(headers, segments)
    scope = {name: value for name in _SCOPE_FIELDS if isinstance(value := body.get(name), str)}
    record.traits = Traits(
        api=api.name,
        client=client.name if client else None,
        gateway=record.traits.gateway if record.traits else None,
        gateway_retries=record.traits.gateway_retries if record.traits else None,
        features=features_of(body),
        options=_reload_options(api, body),
        attempt=_attempt(headers),
        marks_cache=any(each.is_breakpoint for each in segments),
        cache_scope=fingerprinter.digest(ascii(scope).encode()) if scope else None,
        tool_digests=_tool_digests(segments, fingerprinter),
    )


def _tool_digests(segments: Sequence[Segment], fingerprinter: Fingerprinter) -> str | None:
    with contextlib.suppress(RecursionError, ValueError, OverflowError):
        return fingerprinter.tool_digests(segments)
    return None


def _reload_options(api: Api, body: Body) -> dict[str, str]:
    """Only numbers and truth values, as anything else could be the user's text."""
    options = body.get("options")
    if not isinstance(options, dict):
        return {}
    return {
        name: str(value).lower()[:_MAX_OPTION_CHARS]
        for server in SERVERS
        if server.own_api == api
        for name in server.reload_options
        if isinstance(value := options.get(name), int | float)
    }


def _attempt(headers: Mapping[str, str]) -> int | None:
    for name, (pattern, first) in _ATTEMPT_HEADERS.items():
        if match := pattern.match(headers.get(name, "")):
            return max(int(match[1]) - first, 0)
    return None
