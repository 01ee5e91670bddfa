"""Telling from another tool's own words and codes which requests failed, and which were cached."""

import math
import re
import shlex

import numpy as np

from ttft.inputs import cells
from ttft.inputs.names import Meaning, meaning_of, plain_name
from ttft.record.record import Failure, FailureKind
from ttft.record.table import STAGE, TAG, Columns, Labels, Mask
from ttft.units import counted

_NO = ("false", "0", "no", "n", "f", "0.0")
_HIT_WORDS = {"true", "yes", "y", "t", "hit", "warm", "hot", "cached", "on", "enabled"}
_MISS_WORDS = {*_NO, "miss", "cold", "uncached", "nocache", "not", "off", "disabled", "bypass"}
_BAD_WORDS = re.compile(
    r"err|fail|time.?out|timed|cancel|abort|abandon|reject|refus|reset|exce[pe]|limit|throttl|"
    r"overload|unavail|unauth|forbid|denied|invalid|disconn|incomplete|unsucc|too.many|bad|not.found"
    r"|exhaust|internal|unimplemented|data.loss|out.of.range"  # Of gRPC.
)
_GOOD_WORDS = re.compile(
    r"(?<![a-z])(ok|succe|complete|done|finish|pass|stop|length|tool|end.turn|unset|good|true|yes|"
    r"cached|hit|miss)"
)
_NO_ERROR = (*_NO, "ok", "success", "{}", "no error", "\\n")  # \N is a database's null.
# Alone, or as in "HTTP/1.1 503 Service Unavailable".
_HTTP_STATUS = re.compile(r"(?<![\d.])[1-5]\d\d(?![\d.]| ?ms)")
_FIRST_BAD_STATUS = 400
_OUTCOMES = ("ok", "status", "status_code", "error_message", "failure")
_NAMED_WORDS = 3
_BY_STATUS = {"429": FailureKind.RATE_LIMIT, "503": FailureKind.OVERLOADED}

# Besides its columns of outcomes, a table may have others that show a failure and never a success.
SIGN = "sign:"
_WORD_HEADING = re.compile(
    r"(finish|stop|done|end|exit|termination|close|completion)reasons?|(log)?level(name)?"
    r"|severity(text)?|(request|run|final|response)?(state|result)"
    r"|(run|span|call|final|completion|finish|stream|upstream|grpc|otel)status(code)?"
)
_FLAG_HEADING = re.compile(
    r"(is|was|has|had|did|client|request)?"
    r"(timed?out|cancell?ed|aborted|abandoned|disconnected|errored|failed|failure|error|rejected"
    r"|throttled|ratelimited)"
)
_ERROR_HEADING = re.compile(
    r"err|errors|(err|error|exception|failure|fail)(type|class|kind|name|code|reason|message|msg|str)"
)
# Narrower than for a status: a stop reason of "refusal" or "token_limit" is still an answer.
_FAILURE_WORDS = re.compile(
    r"(?<!no.)error|\berr\b|fail|time.?out|timed.?out|cancel|abort|abandon|disconnect|fatal|critical"
    r"|crash|exception|overload|rate.?limit|throttl|reject|interrupt|unavailable|deadline"
)
_MAX_SIGN_WORDS = 3  # A longer `result` is the model's answer.
# Where LiteLLM's spend log has its status. A CSV holds that object as text.
_METADATA = "metadata"
_FAILED_METADATA = re.compile(r"""["']status\\?["']: ?\\?["']failure""")


def failure(error: object, status: object = None) -> Failure | None:
    """A tool's message may quote a prompt or a key, so only its kind is kept."""
    if not error:
        return None
    code = status if isinstance(status, int) else None
    message = f"The file records an error{f' with code {code}' if code else ''}."
    return Failure(_BY_STATUS.get(str(code), FailureKind.ERROR), message, code)


def tells_of_failure(text: str) -> bool:
    """For a cell that should hold a time."""
    return bool(_BAD_WORDS.search(text.lower())) or text.lower() in ("inf", "infinity")


def _plain(text: str) -> str:
    try:
        return f"{float(text):g}"  # A spreadsheet may write 500 as 5.00E+02.
    except ValueError:
        return text.lower()


def _has_failed(column: str, text: str) -> bool | None:
    """None if the text does not tell."""
    status = _HTTP_STATUS.search(text)
    if column in ("failure", "error_message"):
        return text not in _NO_ERROR and not (status and status[0] == text and text < "400")
    if column == "ok" and text in (*_NO, "1", "y", "t"):
        return text in _NO
    if status and int(status[0]) >= _FIRST_BAD_STATUS:
        return True
    if _BAD_WORDS.search(text) and text not in _NO_ERROR:
        return True
    return False if status or _GOOD_WORDS.search(text) else None


def _kind(text: str) -> FailureKind:
    status = _HTTP_STATUS.search(text)
    by_status = _BY_STATUS.get(status[0] if status else "", FailureKind.ERROR)
    return next((kind for kind in FailureKind if kind == text), by_status)


def may_show_failure(heading: str, meaning: Meaning | None) -> bool:
    """For a column that is not read as an outcome. Only making it a tag silences it."""
    if meaning and (meaning.name in _OUTCOMES or meaning.name.startswith((TAG, STAGE))):
        return False
    name = _last_name(heading)
    patterns = (_WORD_HEADING, _FLAG_HEADING, _ERROR_HEADING)
    is_sign = name == _METADATA or any(pattern.fullmatch(name) for pattern in patterns)
    return is_sign or _outcome_named(heading) is not None


def failure_signs(heading: str, labels: Labels) -> Labels:
    """The kind of failure that each cell shows, or None."""
    name, outcome = _last_name(heading), _outcome_named(heading)
    texts = [_plain((text or "").strip(' "')) for text in labels.names]
    kinds = Labels.of(
        [_kind(text).value if _shows_failure(name, outcome, text) else None for text in texts]
    )
    return Labels(kinds.codes[labels.codes], kinds.names)


def _last_name(heading: str) -> str:
    """`error.type` is an error's type, and `choice.finish_reason` is a finish reason."""
    if _ERROR_HEADING.fullmatch(last_two := plain_name("".join(heading.split(".")[-2:]))):
        return last_two
    return plain_name(heading.rpartition(".")[2])


def _outcome_named(heading: str) -> str | None:
    meaning = meaning_of(heading)
    return meaning.name if meaning and meaning.name in _OUTCOMES else None


def _shows_failure(name: str, outcome: str | None, text: str) -> bool:
    if text in cells.EMPTY:
        return False
    if outcome:
        return bool(_has_failed(outcome, text))
    if name == _METADATA:
        return bool(_FAILED_METADATA.search(text))
    if _ERROR_HEADING.fullmatch(name):
        return bool(_has_failed("failure", text))
    if _FLAG_HEADING.fullmatch(name):
        # A `timeout` of 1 is a setting.
        return text in ("true", "yes", "y", "t") or (text == "1" and name != "timeout")
    if "status" in name and _HTTP_STATUS.fullmatch(text):
        return int(text) >= _FIRST_BAD_STATUS
    return len(text.split()) <= _MAX_SIGN_WORDS and bool(_FAILURE_WORDS.search(text))


def unknown_successes(columns: Columns) -> list[str]:
    """Outcomes that count as successes only because no row has a word for one."""
    found = []
    for labels, column in ((columns.labels.get(name), name) for name in _OUTCOMES):
        texts = [_plain(text) for text in labels.names if text] if labels else []
        failed = {text: _has_failed(column, text) for text in texts}
        if False not in failed.values():
            found += [text for text, has_failed in failed.items() if has_failed is None]
    return found


def quoted_outcomes(texts: list[str]) -> str:
    return ", ".join(repr(text[:24]) for text in texts[:_NAMED_WORDS])


def add_failures(columns: Columns, is_failed: Mask | None = None) -> list[str]:
    """Replaces the columns of outcomes with a `failure` of our own kinds. Returns warnings."""
    names: list[str | None] = [None, *(kind.value for kind in FailureKind)]
    codes = np.zeros(len(columns.ids), np.int32)
    if is_failed is not None:
        codes[is_failed] = names.index(FailureKind.ERROR)
    warnings = []
    for column in _OUTCOMES:
        if not (labels := columns.labels.pop(column, None)):
            continue
        texts = [_plain(text or "") for text in labels.names]
        failed = {text: _has_failed(column, text) for text in texts if text}
        unknown = [text for text, has_failed in failed.items() if has_failed is None]
        if unknown and False in failed.values():  # Beside a word for success, no other is one.
            failed |= dict.fromkeys(unknown, True)
            warnings.append(
                f"The outcome {quoted_outcomes(unknown)} is not known, and counts as a failure."
            )
        kinds = [names.index(_kind(text) if failed.get(text) else None) for text in texts]
        found = np.array(kinds, np.int32)[labels.codes]
        is_vaguer = (codes > 0) & (found == names.index(FailureKind.ERROR))
        codes = np.where((found > 0) & ~is_vaguer, found, codes)
    for column in [name for name in columns.labels if name.startswith(SIGN)]:
        labels, heading = columns.labels.pop(column), column.removeprefix(SIGN)
        found = np.array([names.index(kind) for kind in labels.names], np.int32)[labels.codes]
        if count := int(((found > 0) & (codes == 0)).sum()):
            flag = shlex.quote(f"{TAG}{heading}={heading}")
            warnings.append(
                f"The column {heading[:40]!r} shows that {counted(count, 'request')} failed. "
                f"If it means something else, add --column {flag}."
            )
        codes = np.where(codes == 0, found, codes)
    if codes.any():
        columns.labels["failure"] = Labels(codes, names)
    return warnings


def _cache_hit(text: str) -> float:
    if re.fullmatch(r"\d+(\.\d+)?", text):  # A flag, or a count of cached tokens.
        return float(float(text) > 0)
    words = set(re.findall("[a-z]+", text.lower()))
    if words & _MISS_WORDS:
        return 0.0
    return 1.0 if words & _HIT_WORDS else math.nan


def add_cache_hits(columns: Columns) -> None:
    """Replaces the words of the column `cache_hit` with 1, 0 or NaN."""
    if labels := columns.labels.pop("cache_hit", None):
        hits = np.array([_cache_hit(text or "") for text in labels.names])
        if not np.isnan(hits).all():
            columns.numbers["cache_hit"] = hits[labels.codes]
