"""Knowing which trace and stage the running code belongs to.

A context variable follows tasks, but a generator has no context of its own: a `with` block in one
would leak to its consumer at each yield, and be lost where a framework resumes it in a fresh
context. So such blocks are also noted by their frame.
"""

import contextlib
import inspect
import sys
import threading
import time
from contextvars import ContextVar
from types import FrameType

from ttft.sdk.trace import Scope

_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


innermost: ContextVar[Scope | None] = ContextVar("ttft_scope", default=None)
_by_frame: dict[int, list[Scope]] = {}


def current() -> Scope | None:
    scope = innermost.get()
    own = _block_of_running_generator() if _by_frame else None
    # Past those that have ended, and those that a suspended generator leaked to its consumer.
    while scope and scope is not own:
        if not (scope.end_ns or (scope.runner and scope.runner == _runner())):
            break
        scope = scope.outer
    ancestor = scope
    while own and ancestor and ancestor is not own and not ancestor.runner:
        ancestor = ancestor.outer
    return scope if own is None or ancestor is own else own


def _block_of_running_generator() -> Scope | None:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if blocks := _by_frame.get(id(frame)):
            return blocks[-1]
        frame = frame.f_back
    return None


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
    task = None
    if asyncio := sys.modules.get("asyncio"):  # Or no task can be running.
        with contextlib.suppress(RuntimeError):
            task = asyncio.current_task()
    return threading.get_ident(), id(task) if task else None
