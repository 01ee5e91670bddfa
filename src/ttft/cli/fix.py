import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option
from ttft.cli.output import default_path, emit, refuse_to_overwrite, say
from ttft.errors import InputError
from ttft.workload.script_limits import LEAST_INPUT_TOKENS, MOST_AT_ONCE, MOST_INPUT_TOKENS

if TYPE_CHECKING:
    from ttft.record.run import Reference
    from ttft.workload.script import Script

_USUAL_INPUT_TOKENS = 1000
_INTERRUPTED_STATUS = 130


def fix(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[URL] [-- SERVER COMMAND]",
            help="With a command, it starts copies of that server. With a URL, it changes only "
            "requests. With neither, it fixes a sample conversation on the embedded engine.",
        ),
    ] = None,
    *,
    like: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Replay your own requests: bodies, records or text."),
    ] = None,
    concurrency: Annotated[
        int | None,
        count_option("Requests that arrive together. Default: as in the file.", 1, MOST_AT_ONCE),
    ] = None,
    target: Annotated[
        float | None, options.milliseconds_option("Stop once the wait is this short.")
    ] = None,
    budget: Annotated[float, options.number_option("SECONDS", "End within this.")] = 600,
    slo: Annotated[
        str | None,
        typer.Option(
            "--slo",
            metavar="LIMITS",
            help="What a change may cost, e.g. 'itl.p95<80ms'. Exit 1 unless the result meets it.",
        ),
    ] = None,
    input_tokens: Annotated[
        int | None,
        count_option(
            "Without --like: prompt length. Default: 1000.", LEAST_INPUT_TOKENS, MOST_INPUT_TOKENS
        ),
    ] = None,
    shared_tokens: Annotated[
        int | None, count_option("Without --like: shared prefix. Default: three quarters.", 0)
    ] = None,
    output_tokens: Annotated[
        int | None, count_option("Without --like: answer length. Default: 200.")
    ] = None,
    max_in_flight: options.InFlightCap = None,
    max_total_tokens: options.TotalTokensCap = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the page and records. Default: under ttft-runs/."),
    ] = None,
    as_json: options.AsJson = False,
    endpoint_flags: options.EndpointFlags,
) -> None:
    """Try the remedies and the settings that matter, and keep those that are proved faster."""
    from ttft.cli.progress import FixProgress
    from ttft.inputs.reference import choose_reference
    from ttft.net.endpoint import Endpoint
    from ttft.render.fix import fix_report
    from ttft.runs.doctor.examine import choose_caps
    from ttft.runs.fix import fixing
    from ttft.servers.launch import LOOPBACK

    url, command = _url_and_command(words or [])
    has_lengths = (input_tokens, shared_tokens, output_tokens) != (None, None, None)
    if like and has_lengths:
        raise InputError("--like gives the lengths, so it goes with no other flag for them.")
    is_sample = not (url or command or like or has_lengths)
    target_options = endpoint_flags.options(url or f"http://{LOOPBACK}")
    endpoint = Endpoint(target_options)
    caps = choose_caps(endpoint, concurrency or 1, max_in_flight, max_total_tokens)
    if (concurrency or 1) > caps.in_flight:
        raise InputError("--concurrency is above --max-in-flight.")
    reference = choose_reference(
        input_tokens=input_tokens or max(_USUAL_INPUT_TOKENS, (shared_tokens or 0) * 4 // 3),
        shared_tokens=shared_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency or 1,
    )
    script = _script(like, is_sample, reference, concurrency, caps.in_flight)
    terms, folder = options.parse_slo(slo), out or default_path("fix")
    for name in fixing.FILE_NAMES.values():
        refuse_to_overwrite([like] if like else [], folder / name)
    if not (url or command):
        command = fixing.embedded_engine(target_options.model, say)
        target_options = replace(target_options, model=None)
    if not endpoint.is_loopback:
        own = " Your own prompts are sent, several times each." if script.is_own_text else ""
        say(f"Caps at {endpoint.address.host}: {caps}.{own}")
    settings = fixing.FixSettings(script, caps, command, budget, target, terms)
    with FixProgress() as progress:
        result = fixing.fix(target_options, settings, folder, progress)
    verdict, files = result.verdict, {"Page": result.files["page"]}
    emit(fix_report(verdict, explains=is_sample), result.to_json(), as_json=as_json, files=files)
    if verdict.was_interrupted:
        raise typer.Exit(_INTERRUPTED_STATUS)
    if verdict.gate and not verdict.gate.met:
        raise typer.Exit(1)


def _url_and_command(words: list[str]) -> tuple[str | None, list[str]]:
    """The parser does not keep the `--`, so its place is read from the command line."""
    after = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    urls, command = words[: len(words) - after], words[len(words) - after :]
    if "--" in sys.argv and not command:
        raise InputError("After --, give the command that starts your server.")
    if len(urls) > 1:
        raise InputError("Give one URL, or put -- before your server's command.")
    if urls and command:
        raise InputError("Give a URL or a server's command, not both.")
    if urls == [""]:  # Such as an unset shell variable.
        raise InputError("That is not a URL. Give one such as http://localhost:8080/v1.")
    return next(iter(urls), None), command


def _script(
    like: Path | None,
    is_sample: bool,
    reference: "Reference",
    concurrency: int | None,
    most_at_once: int,
) -> "Script":
    from ttft.inputs.scripts import read_script
    from ttft.workload.made_up import made_up_lines, shapes_of
    from ttft.workload.sample import SAMPLE, sample_lines
    from ttft.workload.script import Script

    if like:
        return read_script(like, concurrency, most_at_once)
    if is_sample:
        return Script.of(sample_lines(), SAMPLE, True, concurrency)
    lengths = f"prompts of {reference.input_tokens:,} tokens ({reference.shared_tokens:,} shared)"
    return Script.of(made_up_lines(shapes_of(reference)), lengths, False, concurrency)
