"""Telling from another tool's own words and codes which requests failed."""

import numpy as np

from ttft.record.record import Failure, FailureKind
from ttft.record.table import Columns, Labels

_NO = ("false", "0", "no", "n", "f", "0.0")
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
