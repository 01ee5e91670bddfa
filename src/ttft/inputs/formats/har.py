"""A browser's HAR file. Its POSTs to a model's API, or that got a stream, are the requests."""

import base64
from collections.abc import Iterator
from urllib.parse import urlsplit

from ttft.apis.api import Api
from ttft.apis.known import api_of_path, model_of_path
from ttft.apis.reading import Reading
from ttft.apis.stream import StreamParser
from ttft.inputs.documents import json_values
from ttft.inputs.formats.exports import object_in, timed_calls
from ttft.inputs.formats.file import Guess, InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.inputs.text import read_text
from ttft.inputs.times import iso_time_s
from ttft.record.table import Columns

_STREAMS = ("event-stream", "ndjson")
_CANCELLED = ("net::ERR_ABORTED", "NS_BINDING_ABORTED")
_FIRST_BAD_STATUS = 400
_REDIRECTS = (307, 308)  # The browser sends the POST again, which is another entry.
_HINT = (
    "Only a POST whose answer is streamed has one. Record it again with streaming on, or send the "
    "calls through `ttft proxy URL --out traffic.jsonl`."
)


def recognises(file: InputFile) -> bool:
    return file.has_key("log") and file.has_key("startedDateTime", "creator")


def read(file: InputFile) -> Columns:
    by_first_byte = 0

    def calls() -> Iterator[Json]:
        nonlocal by_first_byte
        for entry in _entries(file):
            if call := _call(entry):
                by_first_byte += call.pop("is_first_byte")
                yield call

    columns = timed_calls(file, "a HAR file", calls(), _HINT)
    if by_first_byte:
        text = (
            f"For {by_first_byte:,} of {len(columns.ids):,} requests the HAR file times only the "
            "start of the answer, which is taken for the first token. The token may come much "
            "later: `ttft proxy` times it."
        )
        file.guesses.append(Guess(text, "a HAR file times the first byte, not the first token"))
    return columns


def _entries(file: InputFile) -> Iterator[Json]:
    archive: Json
    for _, archive in json_values(read_text(file.path), file.path):  # type: ignore[assignment]
        yield from archive["log"]["entries"]


def _call(entry: Json) -> Json | None:
    request, response = entry["request"], entry["response"]
    url, status = urlsplit(request["url"]), response["status"]
    api, body = api_of_path(url.path), object_in(request, "postData", "text")
    is_stream = any(
        kind in str(object_in(response, "content").get("mimeType")) for kind in _STREAMS
    )
    is_call = api is not None or is_stream or "messages" in body
    if request["method"].upper() != "POST" or status in _REDIRECTS or not is_call:
        return None

    # A phase that did not happen has -1, and `connect` includes `ssl`.
    phases = ("blocked", "dns", "connect", "ssl", "send", "wait")
    ms = {name: max(entry["timings"].get(name) or 0, 0) for name in phases}
    lag_ms = ms["blocked"] + ms["dns"] + ms["connect"]
    due_at = iso_time_s(entry["startedDateTime"])
    events = entry.get("_eventSourceMessages") or []  # Chrome's, each with its Unix time.
    reading = _reading(api, events, object_in(response, "content"))
    token_s = reading.token_times_ns[0] / 1e9 if events and reading.token_times_ns else None
    first_s = token_s or (events[0]["time"] if events else None)
    ttft_ms = 1000 * (first_s - due_at) if first_s else lag_ms + ms["send"] + ms["wait"]

    error = response.get("_error") or response.get("_failureText")
    is_cancelled = error in _CANCELLED
    is_broken = not is_cancelled and (error or status <= 0)
    has_failed = status >= _FIRST_BAD_STATUS or is_broken or reading.error
    is_streamed = is_stream or bool(events) or body.get("stream") is True or "alt=sse" in url.query
    is_timed = is_streamed and status > 0 and not has_failed
    return {
        "due_at": due_at,
        "model": body.get("model") or model_of_path(url.path),
        "host": url.netloc.rpartition("@")[2],
        "failure": failure(has_failed, status if status >= _FIRST_BAD_STATUS else None),
        "hung_up": is_cancelled,
        "waited_ms": entry["time"] if is_cancelled and status <= 0 else None,
        "send_lag_ms": lag_ms,
        "dns_ms": ms["dns"] or None,
        "connect_ms": max(ms["connect"] - ms["ssl"], 0) or None,
        "tls_ms": ms["ssl"] or None,
        "send_ms": ms["send"],
        "ttft_ms": ttft_ms if is_timed else None,
        "is_first_byte": is_timed and token_s is None,
        "e2e_ms": None if is_cancelled else entry["time"],
        "server": reading.server,
        "input_tokens": reading.input_tokens,
        "cached_tokens": reading.cached_tokens,
        "output_tokens": reading.output_tokens,
        "reasoning_tokens": reading.reasoning_tokens,
        "reasoning_events": reading.reasoning_events,
    }


def _reading(api: Api | None, events: list[Json], content: Json) -> Reading:
    if api is None:
        return Reading()
    parser = StreamParser(api)
    for event in events:
        data = f"data: {event.get('data', '')}\n\n".encode(errors="replace")
        parser.feed(data, round(event["time"] * 1e9))
    if not events:
        data = (content.get("text") or "").encode(errors="replace")
        parser.feed(base64.b64decode(data) if content.get("encoding") == "base64" else data, 0)
    return parser.reading
