"""Watching servers' Prometheus pages for a while."""

import asyncio
import contextlib
import itertools
import statistics
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from ttft.diagnose.verdicts.fleet import FleetDiagnosis, diagnose_fleet
from ttft.errors import InputError
from ttft.net import loop
from ttft.net.address import Address
from ttft.net.client import Client
from ttft.net.dial import FailureError
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.net.transport import Transport
from ttft.record.run import UNRECOGNISED, ReplicaMetrics
from ttft.runs.observer import UNOBSERVED, Observer
from ttft.servers.prometheus import read_page, server_of

_SCRAPE_EVERY_S = 0.5


class MetricsPage:
    """One replica's Prometheus page."""

    def __init__(self, url: str, main: Endpoint) -> None:
        address, options = Address.parse(url), main.options
        # Keys and headers are meant for the endpoint's own host.
        if (address.scheme, address.host) == (main.address.scheme, main.address.host):
            self._endpoint = Endpoint(replace(options, url=url, transport=Transport.HTTP1))
        else:
            stranger = EndpointOptions(url, ca_file=options.ca_file, timeouts=options.timeouts)
            self._endpoint = Endpoint(stranger, sends_key=False)
        is_bare = not address.base_path or address.is_versioned
        self._path = address.root_path("/metrics" if is_bare else "")
        self.url = f"{address.scheme}://{address.authority}{self._path.partition('?')[0]}"
        self.server = UNRECOGNISED

    async def scrape(self) -> dict[str, float]:
        async with Client(self._endpoint) as client:
            page = await client.get(self._path)
        if self.server == UNRECOGNISED:
            self.server = server_of(page.body)
        return read_page(page.body) if page.status == 200 else {}

    async def check(self) -> None:
        try:
            if await self.scrape():
                return
        except FailureError as error:
            raise InputError(f"Can't read --server-metrics {self.url}. {error}") from None
        raise InputError(
            f"{self.url} shows no metrics of vLLM, SGLang or llama.cpp. SGLang needs "
            "--enable-metrics, and llama-server --metrics."
        )


@contextlib.asynccontextmanager
async def watching(
    replicas: Sequence[MetricsPage], results: list[ReplicaMetrics]
) -> AsyncIterator[None]:
    """Appends each replica's figures to `results` at the end."""
    scrapes: list[list[dict[str, float]]] = [[] for _ in replicas]

    async def scrape(index: int) -> None:
        with contextlib.suppress(FailureError):  # A busy or dying server misses a beat.
            scrapes[index].append(await replicas[index].scrape())

    async def keep_scraping(index: int) -> None:
        while True:
            await asyncio.sleep(_SCRAPE_EVERY_S)
            await scrape(index)

    await asyncio.gather(*map(scrape, range(len(replicas))))
    tasks = [asyncio.create_task(keep_scraping(index)) for index in range(len(replicas))]
    try:
        yield
        await asyncio.gather(*map(scrape, range(len(replicas))))
    finally:
        for task in tasks:
            task.cancel()
        results += (
            _figures(replica, seen) for replica, seen in zip(replicas, scrapes, strict=True)
        )


def _figures(replica: MetricsPage, scrapes: list[dict[str, float]]) -> ReplicaMetrics:
    def gauge(name: str) -> list[float]:
        # The first and last scrapes fall outside the load.
        return [scrape[name] for scrape in scrapes[1:-1] or scrapes if name in scrape]

    def increase(name: str) -> float | None:
        """A counter that fell was reset by a restart. One first seen midway had been 0."""
        if not any(name in scrape for scrape in scrapes):
            return None
        values = [scrape.get(name, 0.0) for scrape in scrapes if scrape]
        return sum(new - old if new >= old else new for old, new in itertools.pairwise(values))

    def ratio(part: str, whole: str, factor: float = 1.0) -> float | None:
        above, below = increase(part), increase(whole)
        return round(factor * above / below, 3) if above is not None and below else None

    # A cache that is off looks nothing up, and so serves none of the prompt tokens.
    looked_up = "looked_up_tokens" if increase("looked_up_tokens") else "prompt_tokens"
    waiting, running = gauge("waiting"), gauge("running")
    return ReplicaMetrics(
        replica.url,
        mean_waiting=round(statistics.fmean(waiting), 2) if waiting else None,
        max_waiting=max(waiting, default=None),
        mean_running=round(statistics.fmean(running), 2) if running else None,
        mean_queue_ms=ratio("queue_sum", "queue_count", 1000),
        cache_hit_share=ratio("cached_tokens", looked_up),
        requests=increase("ttft_count"),
        mean_ttft_ms=ratio("ttft_sum", "ttft_count", 1000),
        mean_prefill_ms=ratio("prefill_sum", "prefill_count", 1000),
        mean_prompt_tokens=ratio("prompt_tokens", "ttft_count") or ratio(looked_up, "ttft_count"),
        prefill_tokens_per_s=ratio("prefilled_tokens", "prefilling_s"),
        server=replica.server,
    )


def watch_replicas(
    urls: Sequence[str], duration_s: float, target_ms: float, observer: Observer = UNOBSERVED
) -> FleetDiagnosis:
    """Diagnose running replicas from their pages alone."""
    pages = [MetricsPage(url, Endpoint(EndpointOptions(url))) for url in dict.fromkeys(urls)]
    observer.on_notice(
        f"Watching for {duration_s:g} s, and sending no load. Ctrl-C reports sooner."
    )
    return diagnose_fleet(loop.run(_watch(pages, duration_s)), target_ms)


async def _watch(replicas: Sequence[MetricsPage], duration_s: float) -> list[ReplicaMetrics]:
    """If cancelled, returns what had been seen."""
    await asyncio.gather(*(replica.check() for replica in replicas))
    results: list[ReplicaMetrics] = []
    with contextlib.suppress(asyncio.CancelledError):
        async with watching(replicas, results):
            await asyncio.sleep(duration_s)
    return results
