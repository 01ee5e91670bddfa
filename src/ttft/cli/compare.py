import contextlib
import math
import re
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.load_flags import LoadFlags, SendingFlags, flag
from ttft.cli.output import default_path, open_records, print_json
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
    if _is_url(before):
        paths = _load_both(
            before, after, out or default_path("compare"), load_flags, sending, endpoint_flags
        )
    elif unused := [*load_flags.given(), *(["out"] if out else [])]:
        raise InputError(f"{flag(unused[0])} is for comparing two URLs.")
    else:
        paths = [Path(before), Path(after)]

    from ttft.diagnose import compare as comparing
    from ttft.diagnose.summary import summarise
    from ttft.render.compare_terminal import print_comparison

    comparison = comparing.compare(
        *(summarise(options.load_files([path], column_names)) for path in paths)
    )
    violations = [] if tolerated_share is None else comparison.violations(tolerated_share)
    if as_json:
        print_json(
            {**comparison.to_json(), "violations": violations, "records": list(map(str, paths))}
        )
    else:
        print_comparison(comparison, violations, paths)
    sides = (comparison.before.figures, comparison.after.figures)
    if violations or any(side.failed == side.requests for side in sides):
        raise typer.Exit(1)


def _is_url(text: str) -> bool:
    return "://" in text or (
        bool(re.match(r"[\w.\[\]:-]+:\d+(/|$)", text)) and not Path(text).exists()
    )


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(text.strip().removesuffix("%"))) < math.inf:
            return percent / 100
    raise InputError("--fail-if-worse takes a percentage, such as 10%.")


def _load_both(
    before: str,
    after: str,
    folder: Path,
    load_flags: LoadFlags,
    sending: SendingFlags,
    endpoint_flags: options.EndpointFlags,
) -> list[Path]:
    from ttft.cli.progress import BenchProgress
    from ttft.net.loop import run
    from ttft.runs.bench.runs import interleave
    from ttft.runs.bench.session import RunStoppedError, Session

    if load_flags.trace or load_flags.ramp_to:
        raise InputError(
            "A trace or a ramp can't be cut into turns. Run `bench` on each, and compare the files."
        )
    load = load_flags.load()
    endpoints = [endpoint_flags.endpoint(url) for url in (before, after)]
    manner = sending.manner(endpoints, [load], load_flags.verbatim)
    paths = [folder / "before.jsonl", folder / "after.jsonl"]
    with contextlib.ExitStack() as stack:
        manner = stack.enter_context(sending.placed(manner))
        writers = [stack.enter_context(open_records(path)) for path in paths]
        progress = stack.enter_context(BenchProgress())
        first, second = (
            Session(endpoint, manner, writer, progress.on_record)
            for endpoint, writer in zip(endpoints, writers, strict=True)
        )
        first.info.workload = second.info.workload = load_flags.description(load)
        with contextlib.suppress(KeyboardInterrupt, RunStoppedError):
            run(interleave(first, second, load, progress.on_level))
    return paths
