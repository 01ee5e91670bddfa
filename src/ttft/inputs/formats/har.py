"""A browser's HAR file. Its POSTs to a model's API, or that got a stream, are the requests."""

import base64
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from ttft.apis.api import Api
from ttft.apis.known import APIS, api_of_path, model_of_path
from ttft.apis.reading import Reading
from ttft.apis.stream import StreamParser
from ttft.inputs.documents import json_values
from ttft.inputs.formats.exports import moment_s, object_in, timed_calls
from ttft.inputs.formats.file import Guess, InputFile, Json
from ttft.inputs.outcomes import failure
from ttft.inputs.text import read_text
from ttft.inputs.times import iso_time_s
from ttft.record.table import Columns

_Chunks = list[tuple[bytes, int]]  # Each with its Unix time in nanoseconds.

_ID_IN_PATH = re.compile(r"/(?:\d+|(?=[\w-]*\d)[\w-]{16,})(?=/|$)")  # Such as a conversation's.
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
        for entry in _model_calls(file):
            call = _call(entry)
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


def _model_calls(file: InputFile) -> Iterator[Json]:
    posts = [
        entry
        for entry in _entries(file)
        if entry["request"]["method"].strip().upper() == "POST"
        and entry["response"]["status"] not in _REDIRECTS
    ]
    # A call that failed got no stream, so at an application's own route only the others show it.
    routes = {_route(entry) for entry in posts if _shows_a_call(entry)}
    return (entry for entry in posts if _route(entry) in routes)


def _route(entry: Json) -> tuple[str, str]:
    url = urlsplit(entry["request"]["url"])
    return url.netloc, _ID_IN_PATH.sub("/id", url.path)


def _shows_a_call(entry: Json) -> bool:
    request = entry["request"]
    headers = request.get("headers") or ()
    accepted = (header["value"] for header in headers if header["name"].lower() == "accept")
    return (
        api_of_path(urlsplit(request["url"]).path) is not None
        or any(_is_stream(kind) for kind in (_answer_type(entry), *accepted))
        or "messages" in object_in(request, "postData", "text")
    )


def _answer_type(entry: Json) -> str:
    return str(object_in(entry, "response", "content").get("mimeType"))


def _is_stream(media_type: str) -> bool:
    return any(kind in media_type for kind in _STREAMS)


def _is_streamed(entry: Json, body: Json) -> bool:
    is_asked = body.get("stream") is True or "alt=sse" in entry["request"]["url"]
    is_chat = "messages" in body and '"role"' in str(entry["request"]["postData"]["text"])
    is_bare_text = is_chat and "text/plain" in _answer_type(entry)  # As Vercel's AI SDK streams.
    has_events = bool(entry.get("_eventSourceMessages"))
    return is_asked or is_bare_text or has_events or _is_stream(_answer_type(entry))


def _call(entry: Json) -> Json:
    request, response = entry["request"], entry["response"]
    url, status = urlsplit(request["url"]), response["status"]
    api, body = api_of_path(url.path), object_in(request, "postData", "text")

    # A phase that did not happen has -1, and `connect` includes `ssl`.
    phases = ("blocked", "dns", "connect", "ssl", "send", "wait")
    ms = {name: max(entry["timings"].get(name) or 0, 0) for name in phases}
    lag_ms = ms["blocked"] + ms["dns"] + ms["connect"]
    due_at = iso_time_s(entry["startedDateTime"])
    events = entry.get("_eventSourceMessages") or []  # Chrome's, each with its Unix time.
    timed_chunks = _timed_chunks(events)
    chunks = timed_chunks or _whole_answer(object_in(response, "content"))
    reading = _reading(api, chunks)
    token_s = reading.token_times_ns[0] / 1e9 if timed_chunks and reading.token_times_ns else None
    first_s = token_s or (moment_s(events[0]["time"]) if events else None)
    ttft_ms = 1000 * (first_s - due_at) if first_s else lag_ms + ms["send"] + ms["wait"]
    ttfv_ms = None
    if reading.first_visible_ns is not None:
        ttfv_ms = ttft_ms + (reading.first_visible_ns - reading.token_times_ns[0]) / 1e6

    error = response.get("_error") or response.get("_failureText")
    is_cancelled = error in _CANCELLED
    is_broken = not is_cancelled and (error or status <= 0)
    has_failed = status >= _FIRST_BAD_STATUS or is_broken or reading.error
    # Pages also cancel a stream once they have all of it, so that alone shows nothing.
    shows_no_token = api is not None and bool(chunks) and not reading.token_times_ns
    gave_up = is_cancelled and (status <= 0 or shows_no_token)
    is_timed = _is_streamed(entry, body) and not gave_up and not has_failed
    return {
        "due_at": due_at,
        "model": body.get("model") or model_of_path(url.path),
        "host": url.netloc.rpartition("@")[2],
        "failure": failure(
            has_failed, status if status >= _FIRST_BAD_STATUS else reading.error_status
        ),
        "hung_up": is_cancelled,
        "waited_ms": entry["time"] if gave_up else None,
        "send_lag_ms": lag_ms,
        "dns_ms": ms["dns"] or None,
        "connect_ms": max(ms["connect"] - ms["ssl"], 0) or None,
        "tls_ms": ms["ssl"] or None,
        "send_ms": ms["send"],
        "ttft_ms": ttft_ms if is_timed else None,
        "ttfv_ms": ttfv_ms if is_timed else None,
        "is_first_byte": is_timed and token_s is None,
        "e2e_ms": None if is_cancelled else entry["time"],
        "server": reading.server,
        "input_tokens": reading.input_tokens,
        "cached_tokens": reading.cached_tokens,
        "output_tokens": reading.output_tokens,
        "reasoning_tokens": reading.reasoning_tokens,
        "reasoning_events": reading.reasoning_events,
    }


def _time_ns(event: Json) -> int:
    return round((moment_s(event["time"]) or 0) * 1e9)


def _timed_chunks(events: list[Json]) -> _Chunks:
    """A HAR file that was sanitised has the events' times without their data."""
    return [
        (f"data: {event['data']}\n\n".encode(errors="replace"), _time_ns(event))
        for event in events
        if event.get("data")
    ]


def _whole_answer(content: Json) -> _Chunks:
    if not (data := (content.get("text") or "").encode(errors="replace")):
        return []
    return [(base64.b64decode(data) if content.get("encoding") == "base64" else data, 0)]


def _reading(api: Api | None, chunks: _Chunks) -> Reading:
    """An application's own route often passes on a model's stream, so every API is tried."""
    for each in [api, *APIS] if api else APIS:
        parser = StreamParser(each)
        for data, at_ns in chunks:
            parser.feed(data, at_ns)
        reading = parser.reading
        if reading.token_times_ns or reading.error or (each is api and reading.input_tokens):
            return reading
    return Reading()
