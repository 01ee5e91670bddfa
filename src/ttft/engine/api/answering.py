"""Sending one answer over HTTP, and keeping its connection alive through a long wait."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ttft.apis.serving import ApiError
from ttft.engine.api.service import Accepted, Arrival, Service

STREAM_SILENCE_S = 5.0
# An answer that is not streamed can only be kept alive with spaces, after its status. That is
# put off for nearly as long as gateways wait, as a later error then has no status of its own.
WHOLE_SILENCE_S = 50.0
_JSON = "application/json"


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, _JSON)


class _Body:
    """Of an answer with the status 200, which goes out with its first bytes."""

    def __init__(self, send: Send, content_type: str) -> None:
        self.has_begun = False
        self._send, self._content_type = send, content_type
        self._sent_s = time.monotonic()

    async def write(self, data: bytes, is_last: bool = False) -> None:
        self._sent_s = time.monotonic()
        if not self.has_begun:
            self.has_begun = True
            headers = [
                (b"content-type", self._content_type.encode()),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # Tells nginx not to hold the stream back.
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if data or is_last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    async def keep_alive(self, silence_s: float, filler: Callable[[], bytes]) -> None:
        while True:
            await asyncio.sleep(self._sent_s + silence_s - time.monotonic())
            if time.monotonic() - self._sent_s >= silence_s:
                await self.write(filler())


class AnswerResponse(Response):
    """Generates while it sends, and stops as soon as the client hangs up, streamed or not."""

    def __init__(self, service: Service, arrival: Arrival) -> None:
        super().__init__()
        self._service, self._arrival = service, arrival
        self._tasks: list[asyncio.Task[None]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with self._service.accept(self._arrival) as job:
                if job.prepared and job.serving.is_stream:
                    await self._stream(job, send)
                elif response := await self._whole(job, send):
                    await response(scope, receive, send)

        async def until_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        self._tasks += [asyncio.create_task(job) for job in (answer(), until_disconnect())]
        try:
            done, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _stream(self, job: Accepted, send: Send) -> None:
        serving, body = job.serving, _Body(send, job.serving.content_type)
        await body.write(b"")
        keeping = asyncio.create_task(body.keep_alive(STREAM_SILENCE_S, serving.keep_alive))
        self._tasks.append(keeping)
        async with aclosing(self._service.chunks(job)) as chunks:
            async for chunk in chunks:
                await body.write(serving.framed(chunk))
        keeping.cancel()
        await body.write(serving.last_bytes, is_last=True)

    async def _whole(self, job: Accepted, send: Send) -> Response | None:
        """None if it has been sent."""
        body = _Body(send, _JSON)
        keeping = asyncio.create_task(body.keep_alive(WHOLE_SILENCE_S, lambda: b" "))
        self._tasks.append(keeping)
        try:
            whole = await self._service.whole(job)
        except ApiError as error:
            if not body.has_begun:
                raise
            whole = job.serving.error_body(error)
            job.note_failure(error)
        keeping.cancel()
        if not body.has_begun:
            return json_response(whole)
        await body.write(msgspec.json.encode(whole), is_last=True)
        return None
