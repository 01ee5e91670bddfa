import contextlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.load_flags import MAX_CONCURRENCY, MAX_RATE_PER_S, LoadFlags, SendingFlags, flag
from ttft.cli.output import default_path, open_records, refuse_to_overwrite
from ttft.cli.report import show_summary
from ttft.errors import EndpointError, InputError

if TYPE_CHECKING:
    from ttft.runs.bench.runs import Level

_SWEEPS = {"rate": MAX_RATE_PER_S, "concurrency": MAX_CONCURRENCY, "input-tokens": 2_000_000}
_SEARCH_TRIAL_S = 10.0


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help=options.URL_HELP)],
    load_flags: LoadFlags,
    sending: SendingFlags,
    *,
    sweep: Annotated[
        str | None,
        typer.Option(metavar="NAME=A,B,...", help=f"One step a value of: {', '.join(_SWEEPS)}."),
    ] = None,
    slo_text: options.SloText = None,
    search: Annotated[
        bool,
        typer.Option(
            "--search", help="Find the highest rate that meets --slo, starting from --rate."
        ),
    ] = False,
    server_metrics: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A replica's Prometheus page. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The records. Default: under ttft-runs/.")
    ] = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
    endpoint_flags: options.EndpointFlags,
) -> None:
    """Load an endpoint and time every token."""
    from ttft.cli.progress import BenchProgress
    from ttft.net.loop import run
    from ttft.record.run import SEARCHED
    from ttft.record.slo import Slo
    from ttft.runs.bench import runs
    from ttft.runs.bench.session import RunStoppedError, Session

    slo = Slo.parse(slo_text) if slo_text is not None else None
    if search:
        if slo is None or sweep or load_flags.ramp_to or load_flags.concurrency or load_flags.trace:
            raise InputError(
                "--search needs --slo, and sets the rate itself: no --sweep, --ramp-to, "
                "--concurrency or --trace."
            )
        duration_s = load_flags.duration or (None if load_flags.requests else _SEARCH_TRIAL_S)
        load_flags = replace(load_flags, rate=load_flags.rate or 4.0, duration=duration_s)
    swept, levels, workload = _levels(load_flags, sweep)
    endpoint = endpoint_flags.endpoint(url)
    out = out or default_path("bench", ".jsonl")
    refuse_to_overwrite(filter(None, (load_flags.trace, load_flags.prompts)), out)
    if html and html.resolve() == out.resolve():
        raise InputError("--html and --out name the same file.")
    manner = sending.manner(
        [endpoint], [level.load for level in levels], load_flags.verbatim, search
    )
    manner = replace(manner, metrics_urls=server_metrics or ())

    with sending.placed(manner) as manner, open_records(out) as writer, BenchProgress() as progress:
        session = Session(endpoint, manner, writer, progress.on_record)
        session.info.workload, session.info.slo = workload, slo.text if slo else None
        session.info.swept = SEARCHED if search else swept
        # The file tells of each of these, and so will its summary.
        with contextlib.suppress(KeyboardInterrupt, RunStoppedError, EndpointError):
            if search and slo:
                run(runs.search_rate(session, levels[0].load, slo, out, progress.on_level))
            else:
                run(runs.run_levels(session, levels, progress.on_level))
    show_summary([out], None, None, html, as_json)


def _levels(
    flags: LoadFlags, sweep: str | None
) -> tuple[str | None, list["Level"], dict[str, str]]:
    """What is swept, each step, and a description of the whole."""
    from ttft.runs.bench.runs import Level

    if sweep is None:
        load = flags.load()
        return None, [Level(load, "load")], flags.description(load)
    name, _, listed = "".join(sweep.split()).replace("_", "-").partition("=")
    field = name.replace("-", "_")
    try:
        values = list(dict.fromkeys(map(float if name == "rate" else int, listed.split(","))))
        if not all(0 < value <= _SWEEPS[name] for value in values):
            raise ValueError(listed)
    except (KeyError, ValueError):
        raise InputError(
            f"--sweep takes one of {', '.join(_SWEEPS)} and values above 0, like rate=1,2,4."
        ) from None
    if field in flags.given():
        raise InputError(f"--sweep sets {flag(field)}, so leave that out.")
    levels = []
    for value in values:
        step_flags = replace(flags, **{field: str(value) if field == "input_tokens" else value})  # type: ignore[arg-type]
        levels.append(Level(step_flags.load(), f"{name}={value:g}", value))
    return name, levels, step_flags.description(levels[-1].load) | {field: listed}
