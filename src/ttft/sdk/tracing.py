"""`trace` and `stage`, as context managers and as decorators."""

import functools
import inspect
import logging
import sys
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from types import FrameType
from typing import Any, ParamSpec, Self, TypeVar, cast

from ttft.record.record import MARKS
from ttft.sdk import scopes
from ttft.sdk.recording import FORWARDED, to_record
from ttft.sdk.trace import Scope, Trace

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_STAGES = 256  # In one stage or trace, so that a loop can't grow without bound.
_FURTHEST_MARK_S = 7 * 24 * 3600  # From the start of its trace. A job may queue for days.


class _Block:
    """Use a new one for each `with`. As a decorator it makes its own for each call."""

    __slots__ = ("_dimensions", "_key", "_name", "_scope")

    def __init__(self, name: str | None, dimensions: dict[str, Any]) -> None:
        self._name = name
        self._dimensions = dimensions
        self._scope: Scope | None = None
        self._key: int | None = None

    def _enter(self, frame: FrameType | None) -> Self:
        outer = scopes.current()
        if self._name is not None:
            if outer is None or len(outer.children) >= _MAX_STAGES:
                return self
            outer.trace.is_wanted = True
            outer.children.append(scope := Scope(outer.trace, self._name, outer))
        elif outer and outer.trace.is_served:  # The middleware began this request's trace.
            outer.trace.is_wanted = True
            outer.trace.dimensions |= self._dimensions
            return self
        else:
            scope = Trace(outer, dict(self._dimensions), to_record).root
        self._scope = scope
        self._key = scopes.enter(scope, frame)
        return self

    def __enter__(self) -> Self:
        return self._enter(sys._getframe(1))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if scope := self._scope:
            self._scope = None
            scopes.leave(scope, self._key)
            if scope.name is None:
                scope.trace.error = kind
                scope.trace.release(scope)

    async def __aenter__(self) -> Self:
        return self._enter(sys._getframe(1))

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)

    def __call__(self, function: Function) -> Function:
        block = functools.partial(_Block, self._name, self._dimensions)

        def call(*args: Any, **kwargs: Any) -> Any:
            with block():
                return function(*args, **kwargs)

        async def await_(*args: Any, **kwargs: Any) -> Any:
            with block():
                return await function(*args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Any:
            with block():
                return (yield from function(*args, **kwargs))

        async def iterate_async(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            with block():
                async with aclosing(function(*args, **kwargs)) as items:
                    step = items.asend(None)
                    while True:
                        try:
                            item = await step
                        except StopAsyncIteration:
                            return
                        try:
                            step = items.asend((yield item))
                        except Exception as error:
                            step = items.athrow(error)

        kinds = (
            (inspect.iscoroutinefunction, await_),
            (inspect.isgeneratorfunction, iterate),
            (inspect.isasyncgenfunction, iterate_async),
        )
        wrapper = next((each for is_kind, each in kinds if is_kind(function)), call)
        return cast(Function, functools.wraps(function)(wrapper))


def trace(
    *,
    id: str | None = None,
    model: str | None = None,
    region: str | None = None,
    request_type: str | None = None,
    tools: Sequence[str] | None = None,
    **others: object,
) -> _Block:
    """Record one request, from now to its first token. Takes what `annotate` does.

    Under `TraceMiddleware`, which has begun the trace already, it adds to that one.
    """
    named = {"id": id, "model": model, "region": region, "request_type": request_type}
    dimensions = {**others, **named, "tools": tools}
    return _Block(None, {name: value for name, value in dimensions.items() if value is not None})


def stage(name: str) -> _Block:
    """Time a part of the current request. Outside a trace it does nothing."""
    if not isinstance(name, str):
        raise TypeError("ttft.stage takes a name, as in @ttft.stage('retrieval').")
    return _Block(name, {})


def annotate(**dimensions: object) -> None:
    """Describe the current request.

    Known names are `id`, `model`, `region`, `request_type`, `tools`, `queue_depth`, and
    `input_`, `output_`, `cached_` and `retrieved_tokens`. Any other is a tag.
    """
    if scope := scopes.current():
        scope.trace.dimensions |= dimensions


def mark(name: str, at: float | None = None) -> None:
    """Note a moment that ttft can't see for itself: now, or `at` in Unix seconds.

    The first mark of a name holds, so one may stand in a loop over tokens.
    """
    if name not in MARKS and name != FORWARDED:
        raise ValueError(f"ttft.mark takes one of: {', '.join(MARKS)}, {FORWARDED}.")
    if scope := scopes.current():
        request = scope.trace
        request.is_wanted = True
        at_ns = time.monotonic_ns()
        if at is not None:
            if (offset_s := _offset_s(at, request.received_at)) is None:
                _warn_of_bad_time(name)
                return
            at_ns = request.root.start_ns + round(offset_s * 1e9)
        request.marks_ns.setdefault(name, at_ns)


def _offset_s(at: Any, received_at: float) -> float | None:
    """None for what is no Unix time near this request, such as milliseconds or a monotonic time."""
    try:
        offset_s = float(at) - received_at
    except Exception:  # A value from a header or a queue may be anything.
        return None
    return offset_s if abs(offset_s) < _FURTHEST_MARK_S else None


@functools.cache  # Once for each mark.
def _warn_of_bad_time(name: str) -> None:
    logging.getLogger("ttft").warning(
        "ttft.mark(%r) is ignored where `at` is not a recent time in Unix seconds.", name
    )


def carry(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep a function in the current trace when another thread runs it."""
    scope = scopes.current()

    @functools.wraps(function)
    def carried(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        token = scopes.innermost.set(scope)
        try:
            return function(*args, **kwargs)
        finally:
            scopes.innermost.reset(token)

    return carried
