"""Watching model calls through an httpx transport. Bytes and errors pass through untouched."""

import functools
import importlib
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from ttft.apis.api import api_of_path
from ttft.sdk import scopes
from ttft.sdk.call import Call
from ttft.sdk.request import Request

Client = TypeVar("Client")

_RETRY_HEADER = "x-stainless-retry-count"  # How the openai and anthropic SDKs number attempts.
_RETRIED_STATUSES = (0, 408, 409, 429)


def instrument(client: Client) -> Client:
    """Trace the model calls of an `openai`, `anthropic`, `ollama` or httpx client, and return it.

    Given an httpx transport, it returns one that does so. A call outside any trace gets its own.
    """
    if hasattr(client, "handle_request") or hasattr(client, "handle_async_request"):
        return _wrap(client, None)  # type: ignore[no-any-return]
    http: Any = client if hasattr(client, "_mounts") else getattr(client, "_client", None)
    if not hasattr(http, "_mounts"):
        raise TypeError("ttft.instrument takes an openai, anthropic, ollama or httpx client.")
    retries = getattr(client, "max_retries", None)
    http._transport = _wrap(http._transport, retries)
    http._mounts = {url: inner and _wrap(inner, retries) for url, inner in http._mounts.items()}
    return client


def _wrap(transport: Any, max_retries: int | None) -> Any:
    return transport if isinstance(transport, _Transport) else _Transport(transport, max_retries)


class _Retrying:
    """Keeps a lone call's trace open until the SDK's next attempt, or until none can come."""

    def __init__(self, request: Request) -> None:
        self.request = request
        request.hold(token := object())
        self.release = weakref.finalize(self, request.release, token)


_retrying: ContextVar[_Retrying | None] = ContextVar("ttft_retrying", default=None)


class _Transport:
    def __init__(self, inner: Any, max_retries: int | None) -> None:
        self._inner = inner
        self._max_retries = max_retries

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
        if (call := _begin(request)) is None:
            return self._inner.handle_request(request)
        theirs = request.extensions.get("trace")

        def on_step(name: str, details: object) -> None:
            call.on_step(name, request.extensions)
            if theirs:
                theirs(name, details)

        _hook(request, on_step, theirs)
        try:
            response = self._inner.handle_request(request)
        except BaseException as error:
            self._on_answer(call, request, theirs, None)
            call.close(error)
            raise
        return self._on_answer(call, request, theirs, response)

    async def handle_async_request(self, request: Any) -> Any:
        if (call := _begin(request)) is None:
            return await self._inner.handle_async_request(request)
        theirs = request.extensions.get("trace")

        async def on_step(name: str, details: object) -> None:
            call.on_step(name, request.extensions)
            if theirs:
                await theirs(name, details)

        _hook(request, on_step, theirs)
        try:
            response = await self._inner.handle_async_request(request)
        except BaseException as error:
            self._on_answer(call, request, theirs, None)
            call.close(error)
            raise
        return self._on_answer(call, request, theirs, response)

    def _on_answer(self, call: Call, request: Any, their_hook: object, response: Any) -> Any:
        request.extensions.pop("ttft.own_hook", None)
        request.extensions.pop("trace", None)
        if their_hook:
            request.extensions["trace"] = their_hook
        if response is not None:
            call.on_headers(response.status_code, response.headers, time.monotonic_ns())
        is_lone = call.scope.end_ns is not None
        if is_lone and (call.status in _RETRIED_STATUSES or call.status >= 500):
            attempt = request.headers.get(_RETRY_HEADER)
            if attempt is not None and attempt != str(self._max_retries):
                _retrying.set(_Retrying(call.scope.request))
        if response is not None:
            if response.is_closed:  # A mock's, whose body is there already.
                call.on_bytes(response.content)
                call.is_complete = True
                call.close()
            else:
                response.stream = _stream_type(type(response).__module__)(response.stream, call)
        return response


def _hook(request: Any, on_step: object, theirs: object) -> None:
    request.extensions["trace"] = on_step
    if not theirs:
        request.extensions["ttft.own_hook"] = True


def _begin(request: Any) -> Call | None:
    url = request.url
    if request.method != "POST" or (api := api_of_path(path := url.path)) is None:
        return None
    body, host = getattr(request, "_content", b""), url.netloc.decode()
    if scope := scopes.current():
        return Call(scope, api, host, path, body)
    earlier = _retrying.get()
    is_retry = earlier is not None and request.headers.get(_RETRY_HEADER, "0") != "0"
    root = earlier.request.root if earlier and is_retry else Request(None, {}).root
    call = Call(root, api, host, path, body)
    root.end_ns = call.started_ns
    root.request.release(root)
    if earlier:
        _retrying.set(None)
        earlier.release()
    return call


class _Stream:
    def __init__(self, inner: Any, call: Call) -> None:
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
def _stream_type(response_module: str) -> type[_Stream]:
    """httpx checks a stream's class, and the SDKs use several forks of it."""
    httpx = importlib.import_module(response_module.partition(".")[0])
    return type("TracedStream", (_Stream, httpx.SyncByteStream, httpx.AsyncByteStream), {})
