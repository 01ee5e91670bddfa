import contextlib
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.load_flags import LoadFlags, SendingFlags, flag
from ttft.cli.output import default_path, emit
from ttft.errors import InputError


def compare(
    before: Annotated[
        str, typer.Argument(metavar="BEFORE", help="A file or folder of requests, or a URL.")
    ],
    after: Annotated[str, typer.Argument(metavar="AFTER", help="The same kind of thing.")],
    *,
    fail_if_worse: Annotated[
        str | None,
        typer.Option(
            metavar="PERCENT", help="Exit 1 if TTFT is shown to be worse by more than this."
        ),
    ] = None,
    as_json: options.AsJson = False,
    column_names: options.ColumnNames = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the records of two URLs. Default: under ttft-runs/."),
    ] = None,
    load_flags: LoadFlags,
    sending: SendingFlags,
    endpoint_flags: options.EndpointFlags,
) -> None:
    """Tell whether a change helped. Two URLs are loaded in turn, with the options of `bench`."""
    tolerated_share = None if fail_if_worse is None else _share(fail_if_worse)
    if _is_url(before) != _is_url(after):
        raise InputError("Give two files of records, or two URLs.")
    from ttft.cli.progress import BenchProgress
    from ttft.render.compare import compare_report
    from ttft.runs.compare import compare_endpoints, compare_files

    if _is_url(before):
        folder = out or default_path("compare")
        paths = (folder / "before.jsonl", folder / "after.jsonl")
        endpoints = (endpoint_flags.endpoint(before), endpoint_flags.endpoint(after))
        with sending.applied_to(load_flags.plan()) as plan, BenchProgress() as progress:
            comparison = compare_endpoints(endpoints, plan, paths, progress)
    elif load_flags.given() or out:
        unused = next(iter(load_flags.given()), "out")
        raise InputError(f"{flag(unused)} is for comparing two URLs.")
    else:
        paths = (Path(before), Path(after))
        comparison = compare_files(*paths, options.parse_columns(column_names))
    violations = [] if tolerated_share is None else comparison.violations(tolerated_share)
    json = {**comparison.to_json(), "violations": violations, "records": list(map(str, paths))}
    emit(compare_report(comparison, violations, list(paths)), json, as_json=as_json)
    if violations or comparison.unanswered_sides:
        raise typer.Exit(1)


def _is_url(text: str) -> bool:
    has_port = re.match(r"[\w.\[\]:-]+:\d+(/|$)", text) is not None
    return "://" in text or (has_port and not Path(text).exists())


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.strip().removesuffix("%"))) < math.inf:
            return percent / 100
    raise InputError("--fail-if-worse takes a percentage, such as 10%.")
