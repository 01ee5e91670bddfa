from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option
from ttft.cli.output import default_path, emit
from ttft.errors import InputError


def doctor(
    url: Annotated[
        str | None,
        typer.Argument(
            metavar="URL", help=f"{options.URL_HELP} Default: the embedded engine, on --model."
        ),
    ] = None,
    *,
    budget: Annotated[float, options.number_option("SECONDS", "Size the probes to this.")] = 60,
    target: Annotated[
        float, options.milliseconds_option("A first visible token this soon is healthy.")
    ] = 300,
    concurrency: Annotated[
        int, count_option("Reference: requests that arrive together.", 1, 1024)
    ] = 1,
    input_tokens: Annotated[
        int | None, count_option("Reference: prompt length. Default: 2000.")
    ] = None,
    shared_tokens: Annotated[
        int | None,
        count_option("Reference: shared prefix. Default: three quarters of the prompt.", 0),
    ] = None,
    output_tokens: Annotated[
        int | None, count_option("Reference: answer length. Default: 200.")
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Send your own requests (bodies, records or text), and price each trait.",
        ),
    ] = None,
    behind: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Probe the next hop too, to see what this one adds."),
    ] = None,
    behind_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model's name there, if it differs.")
    ] = None,
    behind_api_key_env: Annotated[
        str | None,
        typer.Option(metavar="VARIABLE", help="Its key. It is never sent this endpoint's."),
    ] = None,
    hardware: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The server's GPU, or cpu, to price other models and GPUs."
        ),
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="For that, a hub id, config.json or GGUF of the model."),
    ] = None,
    max_in_flight: options.InFlightCap = None,
    max_total_tokens: options.TotalTokensCap = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="For the page, records and profile. Default: under ttft-runs/."
        ),
    ] = None,
    as_json: options.AsJson = False,
    endpoint_flags: options.EndpointFlags,
) -> None:
    """Find where the wait for a first token goes, and what to change."""
    from ttft.cli.progress import DoctorProgress
    from ttft.inputs.reference import choose_reference, read_own_requests
    from ttft.render.doctor import doctor_report
    from ttft.runs.doctor import checkup

    if url == checkup.EMBEDDED:  # Such as an unset shell variable.
        raise InputError("That is not a URL. Give one such as http://localhost:8080/v1.")
    own_requests = read_own_requests(like) if like else None
    reference = choose_reference(
        own_requests,
        input_tokens=input_tokens,
        shared_tokens=shared_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        target_ms=target,
    )
    settings = checkup.DoctorSettings(
        reference,
        budget_s=budget,
        max_in_flight=max_in_flight,
        max_total_tokens=max_total_tokens,
        hardware=hardware,
        weights=weights,
        like=own_requests,
        like_file=like if (input_tokens, shared_tokens, output_tokens) == (None,) * 3 else None,
        behind=behind,
        behind_model=behind_model,
        behind_api_key_env=behind_api_key_env,
    )
    patient = endpoint_flags.options(url or checkup.EMBEDDED)
    with DoctorProgress(budget) as progress:
        result = checkup.doctor(patient, settings, out or default_path("doctor"), progress)
    report = doctor_report(result.diagnosis, result.fix)
    emit(report, result.to_json(), as_json=as_json, files={"Page": result.page})
    if result.diagnosis.has_failures:
        raise typer.Exit(1)
