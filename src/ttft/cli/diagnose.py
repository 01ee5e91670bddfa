from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.output import emit, refuse_to_overwrite
from ttft.errors import InputError

_NAMED_FILES = 5
_PERCENTILES = ("p50", "p95", "p99")


def _percentile(text: str) -> str:
    if (name := "p" + text.lower().removeprefix("p")) not in _PERCENTILES:
        raise typer.BadParameter(f"must be one of {', '.join(_PERCENTILES)}")
    return name


def diagnose(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help=options.FILES_HELP)
    ] = None,
    *,
    target: Annotated[
        float, options.milliseconds_option("A median first visible token this soon is healthy.")
    ] = 300,
    percentile: Annotated[
        str | None,
        typer.Option(
            metavar="P",
            parser=_percentile,
            help=(
                "Rank by the gain at p50, p95 or p99. Default: p50, "
                "unless the fault is in the tail."
            ),
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Diagnose each region, model, request_type, tool or tag."
        ),
    ] = None,
    turns: Annotated[
        bool,
        typer.Option("--turns", help="List every request, with its tokens and why it waited."),
    ] = False,
    profile: options.ProfileFile = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Others use the server too, so infer no queue.")
    ] = False,
    column_names: options.ColumnNames = None,
    server_metrics: Annotated[
        bool,
        typer.Option(
            "--server-metrics", help="Watch these URLs, running replicas' Prometheus pages."
        ),
    ] = False,
    duration: Annotated[float, options.number_option("SECONDS", "How long to watch.")] = 30,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Say what to fix first in recorded traffic."""
    if not files:
        raise InputError("Give files of requests, or --server-metrics and the replicas' URLs.")
    if server_metrics and turns:
        raise InputError("--turns needs files of requests: a server's metrics don't list them.")
    if server_metrics:
        return _watch(files, duration, target, html, as_json)
    if any("://" in name for name in files):
        raise InputError("For a URL, add --server-metrics, or run `ttft doctor` on it.")

    from ttft.cli.report import show_examination
    from ttft.diagnose.traffic.keeping import Assumptions
    from ttft.diagnose.verdicts.traffic import diagnose_traffic
    from ttft.diagnose.verdicts.turns import diagnose_turns
    from ttft.inputs.profile import read_profile
    from ttft.render.traffic import traffic_report
    from ttft.render.turns import turns_report
    from ttft.runs.follow_up import after_traffic

    paths = list(map(Path, files))
    refuse_to_overwrite([*paths, profile] if profile else paths, html)
    assumptions = Assumptions(target, read_profile(profile) if profile else None, shared)
    loaded = options.load_files(paths, column_names, is_unbroken=turns)
    source = ", ".join(path.name for path in paths[:_NAMED_FILES])
    replayable = [] if column_names else paths  # `ttft fix` has no --column.
    if turns:
        explained = diagnose_turns(loaded, assumptions, percentile, by)
        fix = after_traffic(explained.traffic, replayable, loaded.info)
        report, json = turns_report(explained, source, fix), explained.to_json()
    elif loaded.info and loaded.info.examination:  # Experiments are no traffic.
        return show_examination(paths[0], {}, html, as_json)
    else:
        result = diagnose_traffic(loaded, assumptions, percentile, by)
        fix = after_traffic(result, replayable, loaded.info)
        report, json = traffic_report(result, source, fix), result.to_json()
    if html:
        from ttft.runs.saved_conversations import saved_conversations

        report.blocks[1:1] = saved_conversations(paths, loaded, assumptions)
    emit(report, json | fix.to_json(), as_json=as_json, html=html)


def _watch(
    urls: list[str], seconds: float, target_ms: float, html: Path | None, as_json: bool
) -> None:
    from ttft.cli.progress import Notices
    from ttft.render.fleet import fleet_report
    from ttft.runs.replicas import watch_replicas

    result = watch_replicas(urls, seconds, target_ms, Notices())
    emit(fleet_report(result), result, as_json=as_json, html=html)
