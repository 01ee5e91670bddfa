"""Telling from another tool's own words and codes which requests failed, and which were cached."""

import math
import re

import numpy as np

from ttft.record.record import Failure, FailureKind
from ttft.record.table import Columns, Labels

_NO = ("false", "0", "no", "n", "f", "0.0")
_HIT_WORDS = {"true", "yes", "y", "t", "hit", "warm", "hot", "cached", "on", "enabled"}
_MISS_WORDS = {*_NO, "miss", "cold", "uncached", "nocache", "not", "off", "disabled", "bypass"}
_BAD_WORDS = ("err", "fail", "time", "cancel", "abort", "reject")
_BY_STATUS = {"429": FailureKind.RATE_LIMIT, "503": FailureKind.OVERLOADED}


def failure(error: object, status: object = None) -> Failure | None:
    """A tool's message may quote a prompt or a key, so only its kind is kept."""
    if not error:
        return None
    code = status if isinstance(status, int) else None
    message = f"The file records an error{f' with code {code}' if code else ''}."
    return Failure(_BY_STATUS.get(str(code), FailureKind.ERROR), message, code)


def _kind(column: str, text: str) -> FailureKind | None:
    text = text.lower().removesuffix(".0")
    if column == "ok":
        has_failed = text in _NO
    elif column == "status":
        has_failed = text.startswith(_BAD_WORDS) or (len(text) == 3 and "400" <= text < "600")
    else:
        has_failed = text not in (*_NO, "ok", "success")
    if not has_failed:
        return None
    return next((k for k in FailureKind if k == text), _BY_STATUS.get(text, FailureKind.ERROR))


def add_failures(columns: Columns) -> None:
    """Replaces the columns `ok`, `status` and `failure` with a `failure` of our own kinds."""
    names: list[str | None] = [None, *(kind.value for kind in FailureKind)]
    codes = np.zeros(len(columns.ids), np.int32)
    for column in ("ok", "status", "failure"):
        if labels := columns.labels.pop(column, None):
            kinds = [names.index(_kind(column, text) if text else None) for text in labels.names]
            found = np.array(kinds, np.int32)[labels.codes]
            codes = np.where(found > 0, found, codes)
    if codes.any():
        columns.labels["failure"] = Labels(codes, names)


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
