"""Keeping what is learnt of the latest callers only, so that memory is bounded."""

from collections.abc import Callable
from typing import TypeVar

MOST_CALLERS = 256

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def recalled(known: dict[_Key, _Value], key: _Key, new: Callable[[], _Value]) -> _Value:
    """The key becomes the latest."""
    value = known[key] = known.pop(key) if key in known else new()
    if len(known) > MOST_CALLERS:
        del known[next(iter(known))]
    return value
