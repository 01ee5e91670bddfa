from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.output import default_path, say, say_if_room, warn
from ttft.cli.proxy_flags import ProxyFlags


def proxy(
    urls: Annotated[
        list[str], typer.Argument(metavar="UPSTREAM", help="The server, or its replicas.")
    ],
    *,
    port: options.Port = 8100,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no line for each request.")] = False,
    flags: ProxyFlags,
) -> None:
    """Record and route real traffic, with no change to the client."""
    from ttft.net.loop import run
    from ttft.proxy.assembly import open_proxy
    from ttft.render.mend_words import closing_lines
    from ttft.units import counted

    settings = flags.settings(urls, port, usually_asks_usage=False)
    out = flags.out or default_path("proxy", ".jsonl")
    with open_proxy(settings, out, flags.rotation(), _notify, warn) as server:
        upstreams = [each.endpoint.address.public_url for each in server.dispatch.upstreams]

        def on_ready() -> None:
            say(f"Records go to {out}. The live page is {server.url}/_ttft/")
            say(f"Proxying {', '.join(upstreams)} at {server.url}")

        run(server.serve(on_ready, warn, print_line=None if quiet else say_if_room))
    done = server.recorder
    say(f"{counted(done.requests, 'request')}, {done.failed:,} failed.")
    if notice := done.unread.notice():
        warn(notice)
    if done.second_tries:
        twice = f"{done.duplicated_tokens:,} prompt tokens paid twice"
        say(f"{done.second_tries:,} sent more than once, for {twice}.")
    if settings.mends and done.requests:
        for line in closing_lines(done.mend_totals):
            say(line)
    if done.requests:
        say(f"Next: ttft diagnose {out}*")


def _notify(text: str) -> None:
    say_if_room(text)  # The lines for requests may have filled a pipe that nobody reads.
