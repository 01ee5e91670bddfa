"""Knowing which trace and stage the running code belongs to.

A context variable follows tasks, but a generator has no context of its own: a `with` block in one
would leak to its consumer at each yield, and be lost where a framework resumes it in a fresh
context. So such blocks are also noted by their frame.
"""

import inspect
import sys
import threading
import time
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ttft.sdk.request import Request

_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Scope:
    """A stage, or with no name a whole trace."""

    __slots__ = ("children", "end_ns", "name", "outer", "request", "runner", "start_ns")

    def __init__(self, request: "Request", name: str | None, outer: "Scope | None") -> None:
        self.request = request
        self.name = name
        self.outer = outer  # Whatever was current when it began.
        self.children: list[Scope] = []
        self.start_ns = time.monotonic_ns()
        self.end_ns: int | None = None
        self.runner: object = None  # The task or thread of the generator whose block this is.


innermost: ContextVar[Scope | None] = ContextVar("ttft_scope", default=None)
_by_frame: dict[int, list[Scope]] = {}


def current() -> Scope | None:
    scope, own = innermost.get(), None
    if _by_frame:
        frame: FrameType | None = sys._getframe(1)
        while frame and not (blocks := _by_frame.get(id(frame))):
            frame = frame.f_back
        own = blocks[-1] if frame and blocks else None
    while (
        scope
        and scope is not own
        and (scope.end_ns or (scope.runner and scope.runner == _runner()))
    ):
        scope = scope.outer
    ancestor = scope
    while own and ancestor and ancestor is not own and not ancestor.runner:
        ancestor = ancestor.outer
    return scope if own is None or ancestor is own else own


def enter(scope: Scope, frame: FrameType | None) -> int | None:
    """`frame` holds the `with` block. Returns the key to give to `leave`."""
    innermost.set(scope)
    while frame and frame.f_code.co_flags & _GENERATOR_FLAGS and _is_contextlib(frame.f_back):
        # A context manager stays in force while suspended, so its block is really its user's.
        frame = frame.f_back
        while frame and _is_contextlib(frame):
            frame = frame.f_back
    if frame is None or not frame.f_code.co_flags & _GENERATOR_FLAGS:
        return None
    scope.runner = _runner()
    _by_frame.setdefault(id(frame), []).append(scope)
    return id(frame)


def leave(scope: Scope, key: int | None) -> None:
    scope.end_ns = time.monotonic_ns()
    if innermost.get() is scope:
        innermost.set(scope.outer)
    if key is not None:
        _by_frame[key].remove(scope)
        if not _by_frame[key]:
            del _by_frame[key]


def _is_contextlib(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == "contextlib"


def _runner() -> object:
    asyncio = sys.modules.get("asyncio")
    task = asyncio and asyncio._get_running_loop() and asyncio.current_task()
    return threading.get_ident(), id(task) if task else None
