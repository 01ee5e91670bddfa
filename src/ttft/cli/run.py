import glob
import os
import shlex
import sys
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.output import default_path, say, warn
from ttft.cli.proxy_flags import ProxyFlags
from ttft.errors import InputError

if TYPE_CHECKING:
    from ttft.runs.wrapped.session import WrappedRun
    from ttft.runs.wrapped.wiring import Wiring

_USERS_ENVIRONMENT = dict(os.environ)  # Taken before ttft sets variables for its own libraries.


def run_command(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="An agent, or any other client.")
    ],
    *,
    upstream: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="The server. Repeat it for replicas. Default: the one that the command would use.",
        ),
    ] = None,
    port: options.Port = 0,
    flags: ProxyFlags,
) -> None:
    """Run a command behind the proxy, and explain each of its turns."""
    if os.name != "posix":
        raise InputError("ttft run needs Linux or macOS. Use `ttft proxy` here.")

    from ttft.runs.wrapped.foreground import exit_as
    from ttft.runs.wrapped.messages import ProxyJob
    from ttft.runs.wrapped.records_file import hide_from_git, remove_if_empty, writable_place
    from ttft.runs.wrapped.session import run_behind_proxy
    from ttft.runs.wrapped.wiring import Wiring

    wiring = Wiring(command, _USERS_ENVIRONMENT, upstream or ())
    out = flags.out or default_path("run", ".jsonl")
    if not flags.out:
        hide_from_git(out.parent, "run-*")
    out = writable_place(out, warn)
    settings = flags.settings(wiring.urls, port, usually_asks_usage=True)

    def on_ready(proxy_url: str, warnings: list[str]) -> None:
        with suppress(OSError):
            for warning in warnings:
                warn(warning)
            upstreams = ", ".join(each.public_url for each in wiring.upstreams)
            say(f"Proxying {upstreams}. The live page is {proxy_url}/_ttft/")

    try:
        ended = run_behind_proxy(wiring, ProxyJob(settings, out, flags.rotation()), on_ready)
    finally:
        if not flags.out:
            remove_if_empty(out)
    with suppress(OSError):  # The terminal may be gone.
        try:
            _print_summary(ended, wiring, out, flags.ca_file)
        except Exception as error:  # Whatever it is, the command's status stands.
            warn(f"The summary failed with {type(error).__name__}. The records are in {out}.")
    exit_as(ended.status)


def _print_summary(ended: "WrappedRun", wiring: "Wiring", out: Path, ca_file: Path | None) -> None:
    from ttft.render.terminal import print_report

    for warning in ended.warnings:
        warn(warning)
    if ended.lines:
        from ttft.net.endpoint import EndpointOptions
        from ttft.render.run import run_report
        from ttft.runs.follow_up import after_traffic

        arguments = sys.argv[sys.argv.index("run") + 1 :]
        upstream = EndpointOptions(wiring.urls[0], ca_file=ca_file)
        fix_for = partial(after_traffic, paths=[out], given=upstream)
        report = run_report(ended.lines, ended.is_partial, arguments, fix_for)
    else:
        from ttft.render.unconnected import unconnected_report

        report = unconnected_report(wiring.client)
    with redirect_stdout(sys.stderr):  # Standard output is the command's.
        print_report(report)
    if ended.lines and out.is_file():
        is_rotated = any(out.parent.glob(f"{glob.escape(out.name)}.[0-9]*"))
        files = shlex.quote(str(out)) + ("*" if is_rotated else "")
        say("")
        say(f"Records: {out}")
        say(f"Next: ttft diagnose {files} --turns")
