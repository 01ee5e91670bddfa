import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option
from ttft.cli.output import default_path, open_records, print_json, say, to_json, write_file
from ttft.engine.settings import DEMO_MODEL
from ttft.errors import InputError

if TYPE_CHECKING:
    from ttft.record.run import RunInfo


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
        typer.Option(metavar="FILE", help="Take the reference from these request bodies."),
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
    max_in_flight: Annotated[
        int | None, count_option("Cap on requests at once. Default: 4, or 16 on loopback.", 1, 1024)
    ] = None,
    max_total_tokens: Annotated[
        int | None,
        count_option("Cap on tokens in all. Default: 100000, or none on loopback.", 100, 10**9),
    ] = None,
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
    from ttft.diagnose.probes.diagnosis import diagnose
    from ttft.inputs.reference import choose_reference
    from ttft.net.loop import run
    from ttft.render.doctor_page import doctor_page
    from ttft.render.doctor_terminal import print_diagnosis
    from ttft.runs.doctor.examine import choose_caps, examine

    reference = choose_reference(
        like,
        input_tokens=input_tokens,
        shared_tokens=shared_tokens,
        output_tokens=output_tokens,
        concurrency=concurrency,
        target_ms=target,
    )
    if weights and not hardware:
        raise InputError("--weights needs --hardware.")
    if hardware and url is None:
        weights = weights or endpoint_flags.model or DEMO_MODEL
    price_alternatives = _pricer(hardware, weights) if hardware else None
    folder = out or default_path("doctor")
    with contextlib.ExitStack() as stack:
        if url is None:
            url = stack.enter_context(_embedded_engine(endpoint_flags.model))
            endpoint_flags = replace(endpoint_flags, model=None)
        endpoint = endpoint_flags.endpoint(url)
        caps = choose_caps(endpoint, concurrency, max_in_flight, max_total_tokens)
        token_cap = f", {caps.total_tokens:,} tokens in all" if caps.total_tokens else ""
        say(f"Caps: {caps.in_flight} requests in flight{token_cap}, about {budget:g} s.")
        writer = stack.enter_context(open_records(folder / "records.jsonl"))
        progress = stack.enter_context(DoctorProgress(budget))
        measured = run(examine(endpoint, reference, budget, caps, writer, progress))
        if price_alternatives and measured.info:
            price_alternatives(measured.info)
            writer.write(measured.info)

    diagnosis = diagnose(measured)
    files = {
        "page": folder / "report.html",
        "profile": folder / "profile.json",
        "records": writer.path,
    }
    write_file(files["profile"], to_json(diagnosis.evidence.profile()) + "\n")
    write_file(files["page"], doctor_page(diagnosis))
    if as_json:
        print_json(
            {**diagnosis.to_json(), "files": {name: str(path) for name, path in files.items()}}
        )
    else:
        print_diagnosis(diagnosis, files["page"])


def _pricer(hardware_name: str, weights: str | None) -> Callable[["RunInfo"], None]:
    """Checks the names before any probe is sent. What it returns adds to a finished run."""
    from ttft.predict.alternatives import alternatives
    from ttft.predict.engines import ENGINES
    from ttft.predict.hardware import find_hardware
    from ttft.predict.models import find_shape, known_shape

    hardware = None if hardware_name.lower() == "cpu" else find_hardware(hardware_name)
    given = find_shape(weights) if weights else None

    def price(info: "RunInfo") -> None:
        # The name is the server's, and so is looked up nowhere but in the catalogue.
        if (shape := given or known_shape(info.model or "")) is None:
            return info.warnings.append(f"To price alternatives to {info.model}, give --weights.")
        if seen := info.examination:
            engine, reference = ENGINES.get(info.server.kind.lower()), seen.reference
            seen.alternatives = alternatives(
                shape, hardware, engine, info.server.gpu_share, reference
            )

    return price


@contextlib.contextmanager
def _embedded_engine(model: str | None) -> Iterator[str]:
    from ttft.cli.extras import require_engine

    require_engine(instead="To examine a server of yours, give its URL. ")
    from ttft.engine import models
    from ttft.engine.process import engine_process

    model = model or DEMO_MODEL
    say(f"Starting the embedded engine on {model}.")
    models.pull(model)  # Here, where its progress can be seen.
    with engine_process(model) as url:
        yield url
