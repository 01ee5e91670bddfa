"""What an answer's headers say of the gateway that it came through."""

import re
from collections.abc import Mapping

from ttft.record.record import Record, ServerTimings, Traits
from ttft.servers.known import gateway_named
from ttft.servers.kong import KONG
from ttft.servers.litellm import LITELLM
from ttft.servers.server import Server

# Each one's own time, without that of the hop behind it. Envoy reports only the hop's.
_OVERHEAD_HEADERS = {"x-litellm-overhead-duration-ms": LITELLM, "x-kong-proxy-latency": KONG}
_TELLTALE_HEADERS = {
    **_OVERHEAD_HEADERS,
    "x-litellm-call-id": LITELLM,
    "x-litellm-version": LITELLM,
}
_RETRY_HEADERS = ("x-litellm-attempted-retries", "x-litellm-attempted-fallbacks")
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]+)?")


def gateway_of_answer(headers: Mapping[str, str]) -> Server | None:
    """Header names are in lower case. Of several gateways, the one that says it took longest."""
    telling = [name for name in _TELLTALE_HEADERS if name in headers]
    if not telling:
        return gateway_named(headers.get("server"))
    return _TELLTALE_HEADERS[max(telling, key=lambda name: _number_in(headers, name) or 0)]


def read_headers(record: Record, headers: Mapping[str, str]) -> None:
    """Note the gateway, and the times that it and the server report."""
    if gateway := gateway_of_answer(headers):
        record.traits = record.traits or Traits()
        record.traits.gateway = gateway.name
        retries = sum(int(_number_in(headers, name) or 0) for name in _RETRY_HEADERS)
        record.traits.gateway_retries = retries or None
        told_ms = [
            ms for name in _OVERHEAD_HEADERS if (ms := _number_in(headers, name)) is not None
        ]
        record.gateway_ms = round(sum(told_ms), 3) if told_ms else None
    if (processing_ms := _number_in(headers, "openai-processing-ms")) is not None:
        record.server = record.server or ServerTimings()
        record.server.before_headers_ms = processing_ms


def _number_in(headers: Mapping[str, str], name: str) -> float | None:
    text = headers.get(name)
    return float(text) if text and _NUMBER.fullmatch(text) else None
