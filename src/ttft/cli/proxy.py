import gc
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option, milliseconds_option
from ttft.cli.output import default_path, say, warn
from ttft.errors import InputError
from ttft.proxy.settings import Settings
from ttft.schedule.policy import Routing

if TYPE_CHECKING:
    from ttft.net.endpoint import Endpoint

_DEFAULT = Settings()


@dataclass(frozen=True)
class CuttingFlags:
    routing: Annotated[
        Routing, typer.Option(metavar="NAME", help=f"Among replicas: {', '.join(Routing)}.")
    ] = _DEFAULT.routing
    max_in_flight: Annotated[
        int | None, count_option("For each replica. Other requests wait here, shortest first.")
    ] = None
    max_queue: Annotated[int, count_option("Waiting requests; more get a 429.", 0, 10_000)] = (
        _DEFAULT.max_queue
    )
    first_token_deadline: Annotated[
        float | None, milliseconds_option("With no token by then, try another upstream.")
    ] = None
    hedge: Annotated[
        float | None,
        options.share_option("At the deadline race a second try, for at most this share, e.g. 5%."),
    ] = None
    fallback: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The last resort. It never gets a client's credentials."),
    ] = None
    fallback_key_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Holds the fallback's own key.")
    ] = None
    fallback_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask of the fallback.")
    ] = None
    keep_warm: Annotated[
        bool, typer.Option("--keep-warm", help="Keep connections open. Any flag above does too.")
    ] = False
    keep_loaded: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Ping this model whenever it is idle.")
    ] = None

    def check(self, replicas: int) -> None:
        if (self.fallback_key_env or self.fallback_model) and not self.fallback:
            raise InputError("--fallback-key-env and --fallback-model need --fallback.")
        if self.fallback_key_env and not os.environ.get(self.fallback_key_env):
            raise InputError("--fallback-key-env takes the name of a variable that is set.")
        if self.hedge and not self.first_token_deadline:
            raise InputError("--hedge needs --first-token-deadline.")
        if self.first_token_deadline and not (replicas > 1 or self.fallback or self.hedge):
            raise InputError(
                "--first-token-deadline needs a second upstream, --fallback or --hedge."
            )


def proxy(
    urls: Annotated[
        list[str], typer.Argument(metavar="UPSTREAM", help="The server, or its replicas.")
    ],
    *,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8100,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The records. Default: under ttft-runs/.")
    ] = None,
    rotate_at: Annotated[
        float, options.number_option("MB", "At this size FILE becomes FILE.1, then FILE.2.")
    ] = 100,
    keep_files: Annotated[
        int | None, count_option("Delete all but the newest N of those. Default: keep all.")
    ] = None,
    keep_prompts: Annotated[
        bool, typer.Option("--keep-prompts", help="Record request bodies, for lint and replay.")
    ] = False,
    page_key: Annotated[
        str | None, options.key_option("TTFT_PAGE_KEY", "Demand this key for /_ttft/.")
    ] = None,
    ca_file: options.CaFile = None,
    cutting: CuttingFlags,
) -> None:
    """Record and route real traffic, with no change to the client."""
    from ttft.net.address import is_loopback
    from ttft.net.endpoint import Endpoint, EndpointOptions
    from ttft.net.listener import listen, url_of
    from ttft.net.loop import run
    from ttft.net.open_files import raise_open_file_limit
    from ttft.proxy.dispatch import Dispatch
    from ttft.proxy.server import Proxy
    from ttft.proxy.upstream import Upstream
    from ttft.record.outbox import Rotation, appending
    from ttft.units import counted

    def upstream(url: str, is_fallback: bool = False) -> Upstream:
        key_env = cutting.fallback_key_env if is_fallback else None
        given = EndpointOptions(url, api_key_env=key_env, ca_file=ca_file)
        return Upstream(Endpoint(given, sends_key=key_env is not None), is_fallback, say)

    cutting.check(len(urls))
    settings = Settings(
        *(cutting.routing, cutting.max_in_flight, cutting.max_queue, cutting.first_token_deadline),
        *(cutting.hedge or 0.0, cutting.fallback_model, cutting.keep_warm, cutting.keep_loaded),
        *(keep_prompts, page_key),
    )
    fallback = upstream(cutting.fallback, is_fallback=True) if cutting.fallback else None
    dispatch = Dispatch(list(map(upstream, urls)), fallback, settings)
    _check_replicas([each.endpoint for each in dispatch.replicas])
    addresses = [each.endpoint.address for each in dispatch.upstreams]
    if any(
        each.port == port and (each.host == host or is_loopback(each.host)) for each in addresses
    ):
        raise InputError("An upstream is the proxy's own address. Choose another --port.")
    out = out or default_path("proxy", ".jsonl")
    raise_open_file_limit()
    with (
        listen(host, port) as listener,
        appending(out, warn, Rotation(round(rotate_at * 2**20), keep_files)) as write,
    ):
        url, server = url_of(listener.getsockname()), Proxy(dispatch, listener, write)
        if not is_loopback(listener.getsockname()[0]):
            warn(f"Anyone who can reach {url} can reach the upstreams.")
            if not page_key:
                warn("The page and the metrics are off until there is a --page-key.")

        def on_ready() -> None:
            gc.freeze()  # Or each full collection would walk all modules, and stall every stream.
            say(f"Records go to {out}. The live page is {url}/_ttft/")
            say(f"Proxying {', '.join(each.public_url for each in addresses)} at {url}")

        run(server.serve(on_ready, warn))
    done = server.recorder
    say(f"{counted(done.requests, 'request')}, {done.failed:,} failed.")
    if done.second_tries:
        twice = f"{done.duplicated_tokens:,} prompt tokens paid twice"
        say(f"{done.second_tries:,} sent more than once, for {twice}.")
    if done.requests:
        say(f"Next: ttft diagnose {out}*")


def _check_replicas(endpoints: list["Endpoint"]) -> None:
    if len({endpoint.address for endpoint in endpoints}) < len(endpoints):
        raise InputError("An upstream is given twice.")
    if len({endpoint.provider for endpoint in endpoints}) > 1:
        raise InputError(
            "Replicas all get the client's credentials, and these are not one provider's. "
            "Give the other with --fallback."
        )
