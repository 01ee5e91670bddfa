from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option, milliseconds_option
from ttft.cli.output import default_path, say, warn
from ttft.proxy.settings import ProxySettings
from ttft.schedule.policy import Routing

_DEFAULT = ProxySettings(urls=())


def proxy(
    urls: Annotated[
        list[str], typer.Argument(metavar="UPSTREAM", help="The server, or its replicas.")
    ],
    *,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8100,
    out: options.RecordsFile = None,
    rotate_at: Annotated[
        float, options.number_option("MB", "At this size FILE becomes FILE.1, then FILE.2.")
    ] = 100,
    keep_files: Annotated[
        int | None, count_option("Delete all but the newest N of those. Default: keep all.")
    ] = None,
    keep_prompts: Annotated[
        bool, typer.Option("--keep-prompts", help="Record request bodies, for lint and replay.")
    ] = False,
    ask_usage: Annotated[
        bool, typer.Option("--ask-usage", help="Ask for token counts where a client does not.")
    ] = False,
    page_key: Annotated[
        str | None, options.key_option("TTFT_PAGE_KEY", "Demand this key for /_ttft/.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="On loopback, also answer to this Host. Repeatable."),
    ] = None,
    ca_file: options.CaFile = None,
    routing: Annotated[
        Routing, typer.Option(metavar="NAME", help=f"Among replicas: {', '.join(Routing)}.")
    ] = _DEFAULT.routing,
    max_in_flight: Annotated[
        int | None, count_option("For each replica. Other requests wait here, shortest first.")
    ] = None,
    max_queue: Annotated[
        int, count_option("Waiting requests; more get a 429.", 0, 10_000)
    ] = _DEFAULT.max_queue,
    first_token_deadline: Annotated[
        float | None, milliseconds_option("With no token by then, try another upstream.")
    ] = None,
    hedge: Annotated[
        float | None,
        options.share_option("At the deadline race a second try, for at most this share, e.g. 5%."),
    ] = None,
    fallback: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The last resort. It never gets a client's credentials."),
    ] = None,
    fallback_key_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="Holds the fallback's own key.")
    ] = None,
    fallback_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask of the fallback.")
    ] = None,
    keep_warm: Annotated[
        bool, typer.Option("--keep-warm", help="Keep connections open. Any flag above does too.")
    ] = False,
    keep_loaded: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Ping this model whenever it is idle.")
    ] = None,
) -> None:
    """Record and route real traffic, with no change to the client."""
    from ttft.net.loop import run
    from ttft.proxy.assembly import open_proxy
    from ttft.record.outbox import Rotation
    from ttft.units import counted

    settings = ProxySettings(
        urls,
        host=host,
        port=port,
        ca_file=ca_file,
        routing=routing,
        max_in_flight=max_in_flight,
        max_queue=max_queue,
        deadline_ms=first_token_deadline,
        hedge_share=hedge or 0.0,
        fallback_url=fallback,
        fallback_key_env=fallback_key_env,
        fallback_model=fallback_model,
        keeps_warm=keep_warm,
        loaded_model=keep_loaded,
        keeps_prompts=keep_prompts,
        asks_usage=ask_usage,
        page_key=page_key,
        allowed_hosts=allow_host or (),
    )
    out = out or default_path("proxy", ".jsonl")
    rotation = Rotation(round(rotate_at * 2**20), keep_files)
    with open_proxy(settings, out, rotation, say, warn) as server:
        upstreams = [each.endpoint.address.public_url for each in server.dispatch.upstreams]

        def on_ready() -> None:
            say(f"Records go to {out}. The live page is {server.url}/_ttft/")
            say(f"Proxying {', '.join(upstreams)} at {server.url}")

        run(server.serve(on_ready, warn))
    done = server.recorder
    say(f"{counted(done.requests, 'request')}, {done.failed:,} failed.")
    if notice := done.unread.notice():
        warn(notice)
    if done.second_tries:
        twice = f"{done.duplicated_tokens:,} prompt tokens paid twice"
        say(f"{done.second_tries:,} sent more than once, for {twice}.")
    if done.requests:
        say(f"Next: ttft diagnose {out}*")
