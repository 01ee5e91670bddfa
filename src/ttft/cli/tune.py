from dataclasses import replace
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.load_flags import LoadFlags
from ttft.cli.machine_flags import MachineFlags, SetupFlags
from ttft.cli.options import count_option
from ttft.cli.output import emit, refuse_to_overwrite, say
from ttft.cli.pool_flags import MAX_WORKERS


def tune(
    machine_flags: MachineFlags,
    load_flags: LoadFlags,
    setup_flags: SetupFlags,
    *,
    slo_text: Annotated[
        str,
        typer.Option(
            "--slo", metavar="LIMITS", help="Both targets: 'ttft.p95<500ms,itl.p95<50ms'."
        ),
    ],
    max_workers: Annotated[int, count_option("The largest fleet to try.", 1, MAX_WORKERS)] = 16,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Search simulated set-ups for the cheapest that meets targets. Flags give the starting one."""
    from ttft.predict import advice, tuning
    from ttft.predict.setup import describe
    from ttft.record.slo import Slo
    from ttft.render.terminal import new_console
    from ttft.render.tuning import tuning_report
    from ttft.runs.follow_up import after_prediction

    slo = Slo.parse(slo_text)
    tuning.targets_of(slo)
    if not (load_flags.requests or load_flags.duration or load_flags.trace):
        requests = tuning.enough_requests(load_flags.rate, load_flags.concurrency)
        load_flags = replace(load_flags, requests=requests)
    load = load_flags.load()
    tuning.check_size(load)
    machine = machine_flags.machine(load)
    start = setup_flags.setup(machine)
    refuse_to_overwrite(load_flags.files(), html)
    say(f"Starting from {describe(machine, start)}.")
    with new_console(stderr=True).status("Simulating") as status:
        result = tuning.tune(
            load,
            machine,
            start,
            slo,
            max_workers,
            lambda n: status.update(f"{n} set-ups simulated"),
        )
    best = advice.chosen(result)
    fix = after_prediction(machine, best.setup, load, best.in_flight, slo.text)
    json = advice.to_json(result) | fix.to_json()
    emit(tuning_report(result, fix), json, as_json=as_json, html=html)
    if not best.meets:
        raise typer.Exit(1)
