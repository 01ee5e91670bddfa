from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ttft.cli import options
from ttft.cli.load_flags import MAX_CONCURRENCY, MAX_RATE_PER_S, LoadFlags, SendingFlags, flag
from ttft.cli.output import check_outputs, default_path
from ttft.cli.report import show_summary
from ttft.errors import InputError
from ttft.runs.files import readable

if TYPE_CHECKING:
    from ttft.runs.bench.levels import Sweep
    from ttft.runs.bench.sending import LoadPlan

_SWEEPS = {"rate": MAX_RATE_PER_S, "concurrency": MAX_CONCURRENCY, "input-tokens": 2_000_000}
_SEARCH_TRIAL_S = 10.0
_SEARCH_FROM_PER_S = 4.0


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help=options.URL_HELP)],
    load_flags: LoadFlags,
    sending: SendingFlags,
    *,
    sweep_text: Annotated[
        str | None,
        typer.Option(
            "--sweep", metavar="NAME=A,B,...", help=f"One step a value of: {', '.join(_SWEEPS)}."
        ),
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
    out: options.RecordsFile = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
    endpoint_flags: options.EndpointFlags,
) -> None:
    """Load an endpoint and time every token."""
    from ttft.cli.progress import BenchProgress
    from ttft.runs.bench import levels

    slo, sweep = options.parse_slo(slo_text), None
    if search:
        sets_pace = sweep_text or load_flags.ramp_to or load_flags.concurrency or load_flags.trace
        if slo is None or sets_pace:
            raise InputError(
                "--search needs --slo, and sets the rate itself: no --sweep, --ramp-to, "
                "--concurrency or --trace."
            )
        load_flags = replace(load_flags, rate=load_flags.rate or _SEARCH_FROM_PER_S)
        if not (load_flags.duration or load_flags.requests):
            load_flags = replace(load_flags, duration=_SEARCH_TRIAL_S)
    if sweep_text is None:
        plan = load_flags.plan()
    else:
        plan, sweep = _parse_sweep(sweep_text, load_flags)
    plan = replace(plan, metrics_urls=server_metrics or ())
    endpoint = endpoint_flags.endpoint(url)
    out = out or default_path("bench", ".jsonl")
    check_outputs(load_flags.files(), out, html)
    with sending.applied_to(plan) as plan, readable(out) as path, BenchProgress() as progress:
        if search and slo:
            summary = levels.search_rate(endpoint, plan, path, progress, slo=slo)
        else:
            summary = levels.bench(endpoint, plan, path, progress, sweep=sweep, slo=slo)
    show_summary(summary, [out], html, as_json)


def _parse_sweep(text: str, flags: LoadFlags) -> tuple["LoadPlan", "Sweep"]:
    from ttft.runs.bench.levels import Sweep

    name, _, listed = "".join(text.split()).replace("_", "-").partition("=")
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
    # If the other flags go with the lowest value, they go with all.
    lowest: Any = str(min(values)) if field == "input_tokens" else min(values)
    plan = replace(flags, **{field: lowest}).plan()
    return replace(plan, description=plan.description | {field: listed}), Sweep(name, values)
