from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ttft.cli import options
from ttft.cli.output import emit, refuse_to_overwrite, say
from ttft.runs.files import write_page

if TYPE_CHECKING:
    from ttft.diagnose.summary import Summary
    from ttft.render.blocks import Report


def report(
    files: options.RequestFiles,
    column_names: options.ColumnNames = None,
    html: options.HtmlFile = None,
    slo_text: options.SloText = None,
    as_json: options.AsJson = False,
) -> None:
    """Report on saved requests, without the server."""
    from ttft.diagnose.summary import summarise

    refuse_to_overwrite(files, html)
    slo = options.parse_slo(slo_text)
    summary = summarise(options.load_files(files, column_names), slo)
    if summary.info and summary.info.examination and slo is None:
        show_examination(files[0], summary.figures.to_json(), html, as_json)
    else:
        show_summary(summary, files, html, as_json)


def show_summary(
    summary: "Summary",
    paths: list[Path],
    html: Path | None,
    as_json: bool,
    own_report: "Report | None" = None,
    own_json: dict[str, object] | None = None,
) -> None:
    """A command may have its own report, and more keys."""
    from ttft.render.bench import bench_report

    json = {**summary.to_json(), **(own_json or {}), "records": str(paths[0])}
    has_answers = summary.figures.failed < summary.figures.requests
    if not has_answers:
        json["error"] = " ".join(summary.warnings) or "The run holds no request."
        say(f"Error: {json['error']}")
    if has_answers or as_json:
        files = {"Records": paths[0]} if len(paths) == 1 else {}
        emit(own_report or bench_report(summary), json, as_json=as_json, html=html, files=files)
    elif html:
        write_page(html, bench_report(summary))
    if not summary.has_passed:
        raise typer.Exit(1)


def show_examination(
    path: Path, figures: dict[str, object], html: Path | None, as_json: bool
) -> None:
    from ttft.diagnose.verdicts.doctor import diagnose_probes
    from ttft.inputs.records import read_run
    from ttft.render.doctor import doctor_report
    from ttft.runs.follow_up import after_doctor

    diagnosis = diagnose_probes(read_run(path))
    fix = after_doctor(diagnosis)
    json = {**figures, **diagnosis.to_json(), **fix.to_json()}
    emit(doctor_report(diagnosis, fix), json, as_json=as_json, html=html)
    if diagnosis.has_failures:
        raise typer.Exit(1)
