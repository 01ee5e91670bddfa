from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.output import print_json, refuse_to_overwrite, say, write_file
from ttft.errors import InputError


class Percentile(StrEnum):
    P50 = "p50"
    P95 = "p95"
    P99 = "p99"


def _percentile(text: str) -> Percentile:
    try:
        return Percentile("p" + text.lower().removeprefix("p"))
    except ValueError:
        raise typer.BadParameter(f"must be one of {', '.join(Percentile)}") from None


def diagnose(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help=options.FILES_HELP)
    ] = None,
    *,
    target: Annotated[
        float, options.milliseconds_option("A median first visible token this soon is healthy.")
    ] = 300,
    percentile: Annotated[
        Percentile | None,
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
    if server_metrics:
        return _watch(files, duration, target, html, as_json)
    if any("://" in name for name in files):
        raise InputError("For a URL, add --server-metrics, or run `ttft doctor` on it.")

    from ttft.cli.report import show_examination
    from ttft.diagnose.traffic import diagnosis
    from ttft.diagnose.traffic.ledger import Assumptions
    from ttft.record.profile import read_profile

    paths = list(map(Path, files))
    refuse_to_overwrite([*paths, *filter(None, [profile])], html)
    assumptions = Assumptions(target, read_profile(profile) if profile else None, shared)
    loaded = options.load_files(paths, column_names)
    if loaded.info and loaded.info.examination:  # Experiments are no traffic.
        return show_examination(paths[0], {}, html, as_json)
    result = diagnosis.diagnose(loaded, assumptions, percentile and percentile.value, by)
    if html:
        from ttft.render.traffic_page import traffic_page

        write_file(html, traffic_page(result, ", ".join(path.name for path in paths[:5])))
    if as_json:
        print_json(result.to_json())
    else:
        from ttft.render.traffic_terminal import print_traffic

        print_traffic(result, html)


def _watch(
    urls: list[str], seconds: float, target_ms: float, html: Path | None, as_json: bool
) -> None:
    from ttft.diagnose.traffic.replicas import diagnose_fleet
    from ttft.net.loop import run
    from ttft.render.fleet import fleet_page, print_fleet
    from ttft.runs.replicas import Replica, watch

    replicas = [Replica(url, options.EndpointFlags().endpoint(url)) for url in dict.fromkeys(urls)]
    say(f"Watching for {seconds:g} s, and sending no load. Ctrl-C reports sooner.")
    result = diagnose_fleet(run(watch(replicas, seconds)), target_ms)
    if html:
        write_file(html, fleet_page(result))
    if as_json:
        print_json(result)
    else:
        print_fleet(result, html)
