"""Reading the fields of an event, which may hold anything."""

import math
from typing import Any

from ttft.apis.reading import Reading

Event = dict[str, Any]

_DEEPEST_ERROR = 6


def count_in(fields: Event | None, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < 1 << 40 else None


def ms_in(fields: Event, name: str, units_per_ms: float = 1) -> float | None:
    value = fields.get(name)
    if isinstance(value, int | float) and 0 <= value < math.inf:
        return round(value / units_per_ms, 3)
    return None


def read_error(error: object, reading: Reading) -> None:
    reading.error, reading.error_status = describe_error(error)


def describe_error(error: object) -> tuple[str, int | None]:
    """Dig the message and any HTTP status out of an error, however the server nested it."""
    status = None
    for _ in range(_DEEPEST_ERROR):
        if isinstance(error, list) and error:
            error = error[0]
        elif isinstance(error, dict):
            if error.get("type") == "overloaded_error":
                status = 529
            else:
                codes = (error.get("code"), error.get("status"))
                status = next((code for code in codes if isinstance(code, int)), status)
            names = ("error", "message", "detail", "msg", "type")
            error = next((error[name] for name in names if error.get(name)), None)
    return error if isinstance(error, str) else "no reason given", status
