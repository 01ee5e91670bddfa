"""Watching model calls pass through httpx. Bytes and errors are untouched."""

import contextlib
import functools
import importlib
import inspect
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self, TypeVar, cast

from ttft.apis.known import api_of_path
from ttft.sdk import scopes
from ttft.sdk.recording import to_record
from ttft.sdk.trace import ModelCall, Trace

Client = TypeVar("Client")

_RETRY_HEADER = "x-stainless-retry-count"  # How the openai and anthropic SDKs number attempts.
_RETRIED_STATUSES = (0, 408, 409, 429)  # And those from 500. 0 is no answer.
_WATCHED = "ttft.watched"  # Among a request's extensions, while it awaits its answer.


def instrument(client: Client) -> Client:
    """Trace the model calls of an `openai`, `anthropic`, `ollama` or httpx client, and return it.

    Given an httpx transport, it returns one that does so. A call outside any trace gets its own.
    """
    if hasattr(client, "handle_request") or hasattr(client, "handle_async_request"):
        return client if isinstance(client, _Transport) else cast(Client, _Transport(client))
    # These SDKs have no public name for their httpx client.
    http: Any = client if hasattr(client, "event_hooks") else getattr(client, "_client", None)
    if not hasattr(http, "event_hooks"):
        raise TypeError(
            "ttft.instrument takes an openai, anthropic, ollama or httpx client. If this is one, "
            "instrument an httpx client or transport, and build it with that."
        )
    if not hasattr(http.send, "ttft_watches"):
        http.send = _watched_send(http, getattr(client, "max_retries", None))
    return client


class _Retrying:
    """Keeps a lone call's trace open until the SDK's next attempt, or until none can come."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        trace.hold(token := object())
        self.release = weakref.finalize(self, trace.release, token)


_retrying: ContextVar[_Retrying | None] = ContextVar("ttft_retrying", default=None)


class _Watch:
    """Follows requests, one at a time, until each has its answer. Leaving ends one that has not."""

    def __init__(self, is_async: bool, max_retries: int | None = None) -> None:
        self._is_async = is_async
        self._max_retries = max_retries
        self._call: ModelCall | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if call := self._call:
            self._finish(call)
            call.close(error)

    def on_request(self, request: Any) -> None:
        if _WATCHED in request.extensions or (call := _begin(request)) is None:
            return
        self._call = call
        self._request = request
        # httpcore tells each step of a connection to the callback of this name.
        self._their_callback = request.extensions.get("trace")
        request.extensions["trace"] = self._on_step_async if self._is_async else self._on_step
        request.extensions[_WATCHED] = True

    def on_response(self, response: Any) -> None:
        if (call := self._call) is None:
            return
        call.on_headers(response.status_code, response.headers, time.monotonic_ns())
        self._finish(call)
        if response.is_closed:  # A mock's, whose body is there already.
            call.on_bytes(response.content)
            call.is_complete = True
            call.close()
        else:
            response.stream = _stream_type(type(response).__module__)(response.stream, call)

    def _on_step(self, name: str, details: object) -> Any:
        if self._call:
            self._call.instants_ns[name] = time.monotonic_ns()
        if self._their_callback:
            return self._their_callback(name, details)
        if name.endswith("send_request_headers.started"):  # Later steps would only cost time.
            self._request.extensions.pop("trace", None)
        return None

    async def _on_step_async(self, name: str, details: object) -> None:
        if theirs := self._on_step(name, details):
            await theirs

    def _finish(self, call: ModelCall) -> None:
        self._call = None
        extensions = self._request.extensions
        extensions.pop(_WATCHED, None)
        extensions.pop("trace", None)
        if self._their_callback:
            extensions["trace"] = self._their_callback
        is_lone = call.scope.end_ns is not None
        if is_lone and (call.status in _RETRIED_STATUSES or call.status >= 500):
            attempt = self._request.headers.get(_RETRY_HEADER)
            if attempt is not None and attempt != str(self._max_retries):
                _retrying.set(_Retrying(call.scope.trace))


class _Transport:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> Any:
        self._inner.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._inner.__exit__(*error)

    async def __aenter__(self) -> Any:
        await self._inner.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._inner.__aexit__(*error)

    def handle_request(self, request: Any) -> Any:
        with _Watch(is_async=False) as watch:
            watch.on_request(request)
            watch.on_response(response := self._inner.handle_request(request))
        return response

    async def handle_async_request(self, request: Any) -> Any:
        with _Watch(is_async=True) as watch:
            watch.on_request(request)
            watch.on_response(response := await self._inner.handle_async_request(request))
        return response


_sending: ContextVar[_Watch | None] = ContextVar("ttft_sending", default=None)


def _watched_send(http: Any, max_retries: int | None) -> Any:
    """Event hooks see each request and response, redirects too, but only `send` sees an error."""
    send = http.send
    is_async = inspect.iscoroutinefunction(http.request)

    def hook_of(method: Callable[[_Watch, Any], None]) -> Callable[[Any], object]:
        def hook(message: Any) -> None:
            if watch := _sending.get():
                method(watch, message)

        async def async_hook(message: Any) -> None:
            hook(message)

        return async_hook if is_async else hook

    on_request = hook_of(_Watch.on_request)
    on_response = hook_of(_Watch.on_response)

    @contextlib.contextmanager
    def watching() -> Iterator[None]:
        # Ours go nearest the wire, and each time, as the application may set its own at any time.
        hooks = http.event_hooks
        hooks["request"] = [h for h in hooks["request"] if h is not on_request] + [on_request]
        hooks["response"] = [on_response] + [h for h in hooks["response"] if h is not on_response]
        with _Watch(is_async, max_retries) as watch:
            token = _sending.set(watch)
            try:
                yield
            finally:
                # A coroutine that was abandoned is closed in whichever context collects it.
                with contextlib.suppress(ValueError):
                    _sending.reset(token)

    def send_sync(*args: Any, **kwargs: Any) -> Any:
        with watching():
            return send(*args, **kwargs)

    async def send_async(*args: Any, **kwargs: Any) -> Any:
        with watching():
            return await send(*args, **kwargs)

    watched: Any = send_async if is_async else send_sync
    watched.ttft_watches = True
    return watched


def _begin(request: Any) -> ModelCall | None:
    url = request.url
    if request.method != "POST" or (api := api_of_path(path := url.path)) is None:
        return None
    try:
        body = request.content
    except RuntimeError:  # Each fork's RequestNotRead: the body is a stream, and not ours to read.
        body = b""
    host = url.netloc.decode()
    if scope := scopes.current():
        return ModelCall(scope, api, host, path, body, request.headers)
    earlier = _retrying.get()
    is_retry = request.headers.get(_RETRY_HEADER, "0") != "0"
    trace = earlier.trace if earlier and is_retry else Trace(None, {}, to_record)
    call = ModelCall(trace.root, api, host, path, body, request.headers)
    trace.root.end_ns = call.started_ns
    trace.release(trace.root)
    if earlier:
        _retrying.set(None)
        earlier.release()
    return call


class _WatchedStream:
    def __init__(self, inner: Any, call: ModelCall) -> None:
        self._inner = inner
        self._call = call

    def __iter__(self) -> Iterator[bytes]:
        call = self._call
        try:
            for data in self._inner:
                call.on_bytes(data)
                yield data
        except Exception as error:
            call.close(error)
            raise
        call.is_complete = True

    async def __aiter__(self) -> AsyncIterator[bytes]:
        call = self._call
        try:
            async for data in self._inner:
                call.on_bytes(data)
                yield data
        except Exception as error:
            call.close(error)
            raise
        call.is_complete = True

    def close(self) -> None:
        self._call.close()
        self._inner.close()

    async def aclose(self) -> None:
        self._call.close()
        await self._inner.aclose()

    def __del__(self) -> None:
        self._call.close()


@functools.cache
def _stream_type(response_module: str) -> type[_WatchedStream]:
    """httpx checks a stream's class, and the SDKs use several forks of it."""
    httpx = importlib.import_module(response_module.partition(".")[0])
    return type("TracedStream", (_WatchedStream, httpx.SyncByteStream, httpx.AsyncByteStream), {})
