"""Turning a response that isn't a stream into one plain message."""

import html
import re
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime

from ttft.apis.events import describe_error
from ttft.apis.stream import decode_json
from ttft.record.record import Failure, FailureKind

_TOO_LONG = re.compile(
    r"(?i)context (length|size|window|limit)|maximum (context|model|prompt|input)|too (long|large)"
    r"|too many (input )?tokens|exceeds? the (max|available|model)|input token count|max_model_len"
)
_NO_SUCH_MODEL = re.compile(
    r"(?i)\bmodels?\b.*(not found|not exist|not available|is not supported for)"
    r"|(unknown|invalid|no such) model|model_not_found|^model:"
)
_DEEPEST_FIELD = 6
_ADVICE = {
    FailureKind.AUTH: ("refused the key", "Name the variable that holds one with --api-key-env."),
    FailureKind.MODEL: ("has no such model", "Check --model."),
    FailureKind.PATH: ("has nothing at this path", "Check the URL, or name the API with --api."),
    FailureKind.RATE_LIMIT: ("is rate-limiting this client", "Wait, or send less at once."),
    FailureKind.OVERLOADED: ("is overloaded or still loading", "Wait, or send less at once."),
    FailureKind.TOO_LONG: ("finds the prompt too long", "Lower --input-tokens."),
    FailureKind.REJECTED: ("rejected the request", ""),
    FailureKind.SERVER_ERROR: ("failed", ""),
}


def status_failure(status: int, headers: Mapping[str, str], body: bytes, path: str) -> Failure:
    """Explain a status other than 200."""
    if 300 <= status < 400:
        location = headers.get("location", "another address").partition("?")[0]
        message = f"The server redirects to {location} (HTTP {status}). Use that URL instead."
        return Failure(FailureKind.PATH, message, status)
    detail = _detail(body)
    kind = kind_of_status(status, detail)
    problem, advice = _ADVICE[kind]
    problem = problem.replace("this path", path)
    retry_after_s = _retry_after_s(headers)
    if retry_after_s is not None:
        advice += f" It asks for a pause of {retry_after_s:g} s."
    reason = f"HTTP {status}: {detail}" if detail else f"HTTP {status}"
    return Failure(
        kind, f"The server {problem} ({reason}). {advice}".strip(), status, retry_after_s
    )


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,9}(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) / per_second
    try:  # A date, which only the server's own clock can turn into a duration.
        until, now = (parsedate_to_datetime(headers[name]) for name in ("retry-after", "date"))
        return max((until - now).total_seconds(), 0.0)
    except (KeyError, TypeError, ValueError):
        return None


def stream_failure(message: str, status: int | None) -> Failure:
    """Explain an error inside a stream whose status was 200."""
    kind = kind_of_status(status or 500, message)
    if kind not in (FailureKind.RATE_LIMIT, FailureKind.OVERLOADED, FailureKind.TOO_LONG):
        kind = FailureKind.STREAM_ERROR
    return Failure(kind, f"The stream ended in an error: {_one_line(message)}", status)


def not_a_stream(body: bytes) -> Failure:
    """Explain a status of 200 whose body held no event."""
    if _is_html(body):
        message = (
            f"The server answered with {_detail(body)}, not with a stream. "
            "The URL may be that of a web interface or a login page rather than the API."
        )
        return Failure(FailureKind.NOT_STREAMING, message, 200)
    if not body.strip():
        return Failure(FailureKind.CUT, "The response ended with an empty body.", 200)
    message = (
        "The endpoint does not stream: it answered in one piece, so it has no first token to "
        "time. Turn streaming on in the server or its gateway, or check --api."
    )
    return Failure(FailureKind.NOT_STREAMING, message, 200)


def kind_of_status(status: int, detail: str) -> FailureKind:
    if status == 429:
        return FailureKind.RATE_LIMIT
    if status in (503, 529):
        return FailureKind.OVERLOADED
    if status in (401, 403) or (status == 400 and re.search(r"(?i)api.key", detail)):
        return FailureKind.AUTH
    if status == 413 or (status in (400, 422, 500) and _TOO_LONG.search(detail)):
        return FailureKind.TOO_LONG
    if status in (400, 404, 422) and _NO_SUCH_MODEL.search(detail):
        return FailureKind.MODEL
    if status in (404, 405, 501):
        return FailureKind.PATH
    return FailureKind.REJECTED if status < 500 else FailureKind.SERVER_ERROR


def _is_html(body: bytes) -> bool:
    return body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")


def _detail(body: bytes) -> str:
    text = body.decode(errors="replace")
    if _is_html(body):
        title = re.search(r"(?i)<(?:title|h1)[^<>]{0,200}>([^<]{1,200})", text)
        return "an HTML page" + (f' titled "{_one_line(html.unescape(title[1]))}"' if title else "")
    error = decode_json(body)
    if error is None:
        return _one_line(text).rstrip(".")
    detail = _one_line(describe_error(error)[0]).rstrip(".")
    fields = [name for name in dict.fromkeys(_fields_at_fault(error)) if name not in detail]
    return f"{detail}, at {_one_line(', '.join(fields))}" if fields else detail


def _fields_at_fault(error: object, depth: int = 0) -> Iterator[str]:
    """Those that an error names beside its message: OpenAI's `param`, or pydantic's `loc`."""
    if depth > _DEEPEST_FIELD:
        return
    if isinstance(error, dict):
        if isinstance(param := error.get("param"), str) and param:
            yield param
        if isinstance(place := error.get("loc"), list):
            yield ".".join(str(part) for part in place if part != "body")
        error = [error.get(name) for name in ("error", "errors", "message", "detail", "details")]
    for inner in error if isinstance(error, list) else ():
        yield from _fields_at_fault(inner, depth + 1)


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    # Cut between words, so that no key is left in part, where redaction would miss it.
    return text if len(text) <= 300 else text[:300].rpartition(" ")[0] + " ..."
