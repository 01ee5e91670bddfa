"""Making an arrangement real: its server running, and its mends in front of that."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from ttft.apis.api import Api
from ttft.apis.request import TextPrompt
from ttft.diagnose.change import Arrangement
from ttft.errors import EndpointError, TtftError
from ttft.net.client import Client
from ttft.net.detect import Detected, detect, read_settings
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.listener import listen
from ttft.proxy.assembly import dispatch_for
from ttft.proxy.server import Proxy
from ttft.proxy.settings import ProxySettings
from ttft.record.record import FailureKind
from ttft.runs.fix import host
from ttft.runs.fix.server_copy import ServerCopy
from ttft.servers.command import ServerCommand
from ttft.servers.launch import LOOPBACK, ServerLaunch

_SLOWER_START_FACTOR, _SLOWER_START_S = 4, 60.0


@dataclass(eq=False)
class Venue:
    """A server that is ready."""

    endpoint: Endpoint
    copy: ServerCopy | None = None


class Venues:
    def __init__(
        self, options: EndpointOptions, launch: ServerLaunch | None, start_within_s: float
    ) -> None:
        self.starts = 0
        self.start_s = 0.0  # That the slowest start took.
        self.fits_two = True
        self._options, self._launch, self._start_within_s = options, launch, start_within_s
        self._venues: dict[ServerCommand | None, Venue] = {}
        self._free_gpu_mb = host.free_gpu_mb() if launch else []
        self._last: Venue | None = None

    def is_running(self, arrangement: Arrangement) -> bool:
        return arrangement.command in self._venues

    async def venue(self, arrangement: Arrangement) -> Venue:
        command = arrangement.command
        if command not in self._venues:
            if not self.fits_two:
                await self.keep_only()
            await self._open(command)
        return self._venues[command]

    async def turn_to(self, venue: Venue) -> None:
        """Before each wave."""
        last, self._last = self._last, venue
        if last and last is not venue and last.copy:
            await last.copy.falls_quiet()

    async def measure_room(self, venue: Venue) -> None:
        """Once the first copy has loaded its model and done some work."""
        if copy := venue.copy:
            has_room = host.has_room_for_another(copy.memory_bytes(), self._free_gpu_mb)
            self.fits_two = has_room and await copy.falls_quiet()

    async def keep_only(self, *arrangements: Arrangement) -> None:
        wanted = {each.command for each in arrangements}
        unwanted = [(c, v.copy) for c, v in self._venues.items() if v.copy and c not in wanted]
        for _, copy in unwanted:
            copy.tell_to_stop()
        for command, copy in unwanted:
            await copy.stop()
            del self._venues[command]

    async def meet(self, venue: Venue, own_model: str | None) -> Detected:
        """The model that the user named, or else the traffic's, if this server has it."""
        options = venue.endpoint.options
        is_chosen_by_name = self._launch is None or self._launch.serves_many_models
        if own_model and is_chosen_by_name and not options.model:
            with contextlib.suppress(TtftError):
                return await _met(Endpoint(replace(options, model=own_model)), must_answer=True)
        return await _met(venue.endpoint, must_answer=False)

    @contextlib.asynccontextmanager
    async def client(self, arrangement: Arrangement, api: Api) -> AsyncIterator[Client]:
        """With a proxy of its own, which has learnt nothing from an earlier lap."""
        endpoint = (await self.venue(arrangement)).endpoint
        async with contextlib.AsyncExitStack() as stack:
            if arrangement.mends:
                url = await stack.enter_async_context(_mending(endpoint, arrangement))
                endpoint = _through(url, endpoint, api)
            yield await stack.enter_async_context(Client(endpoint))

    async def _open(self, command: ServerCommand | None) -> None:
        if not (command and self._launch):
            self._venues[command] = Venue(Endpoint(self._options))
            return
        began_s, copy = time.monotonic(), ServerCopy(self._launch, command)
        self.starts += 1
        endpoint = Endpoint(replace(self._options, url=copy.url), sends_key=False)
        self._venues[command] = Venue(endpoint, copy)
        within_s = _SLOWER_START_FACTOR * self.start_s + _SLOWER_START_S
        await copy.ready(within_s if self.start_s else self._start_within_s)
        self.start_s = max(self.start_s, time.monotonic() - began_s)


async def _met(endpoint: Endpoint, must_answer: bool) -> Detected:
    async with Client(endpoint) as client:
        detected = await detect(client)
        if must_answer:
            body = detected.dialect.body(TextPrompt("Hi", max_tokens=16))
            failure = (await client.stream(detected.dialect, body)).failure
            if failure and failure.kind is FailureKind.MODEL:
                raise EndpointError(failure.message)
        await read_settings(client, detected)
    return detected


@contextlib.asynccontextmanager
async def _mending(endpoint: Endpoint, arrangement: Arrangement) -> AsyncIterator[str]:
    """It keeps no record."""
    options = endpoint.options
    settings = ProxySettings([options.url], ca_file=options.ca_file, mends=arrangement.mends)
    with listen(LOOPBACK, 0) as listener:
        proxy = Proxy(dispatch_for(settings, lambda text: None), listener, lambda line: None)
        is_ready = asyncio.Event()
        serving = asyncio.create_task(proxy.serve(is_ready.set, lambda text: None))
        try:
            await is_ready.wait()
            yield proxy.url
        finally:
            while not serving.done():  # The first time, it would wait for its answers.
                serving.cancel()
                await asyncio.sleep(0.01)


def _through(proxy_url: str, endpoint: Endpoint, api: Api) -> Endpoint:
    """The proxy passes the credentials on, but a key is only ever chosen for the real host."""
    headers = (
        f"{name}: {value}" for name, value in endpoint.headers(api).items() if name != "host"
    )
    options = replace(endpoint.options, url=proxy_url, headers=tuple(headers), api_key_env=None)
    return Endpoint(options, sends_key=False)
