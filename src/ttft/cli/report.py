from pathlib import Path

import typer

from ttft.cli import options
from ttft.cli.output import print_json, refuse_to_overwrite, say, write_file


def report(
    files: options.RequestFiles,
    column_names: options.ColumnNames = None,
    html: options.HtmlFile = None,
    slo_text: options.SloText = None,
    as_json: options.AsJson = False,
) -> None:
    """Report on saved requests, without the server."""
    refuse_to_overwrite(files, html)
    show_summary(files, column_names, slo_text, html, as_json)


def show_summary(
    paths: list[Path],
    column_names: list[str] | None,
    slo_text: str | None,
    html: Path | None,
    as_json: bool,
) -> None:
    from ttft.diagnose.summary import summarise
    from ttft.record.slo import Slo

    slo, path = Slo.parse(slo_text) if slo_text is not None else None, paths[0]
    summary = summarise(options.load_files(paths, column_names), slo)
    if summary.info and summary.info.examination and slo_text is None:
        show_examination(path, summary.figures.to_json(), html, as_json)
        return
    if html:
        from ttft.render.bench_page import bench_page

        write_file(html, bench_page(summary))
    error = None
    if summary.figures.failed == summary.figures.requests:
        error = " ".join(summary.warnings) or "The run holds no request."
        say(f"Error: {error}")
    if as_json:
        print_json(
            {**summary.to_json(), "records": str(path), **({"error": error} if error else {})}
        )
    elif not error:
        from ttft.render.bench_terminal import print_summary

        print_summary(summary, {"Records": None if paths[1:] else path, "Page": html})
    if not summary.has_passed:
        raise typer.Exit(1)


def show_examination(
    path: Path, figures: dict[str, object], html: Path | None, as_json: bool
) -> None:
    from ttft.diagnose.probes.diagnosis import diagnose
    from ttft.record.file import read_run
    from ttft.render.doctor_page import doctor_page
    from ttft.render.doctor_terminal import print_diagnosis

    diagnosis = diagnose(read_run(path))
    if html:
        write_file(html, doctor_page(diagnosis))
    if as_json:
        print_json({**figures, **diagnosis.to_json()})
    else:
        print_diagnosis(diagnosis, html)
