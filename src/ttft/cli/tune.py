from dataclasses import replace
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.load_flags import LoadFlags
from ttft.cli.machine_flags import MachineFlags, SetupFlags
from ttft.cli.options import count_option
from ttft.cli.output import print_json, refuse_to_overwrite, say, write_file
from ttft.cli.pool_flags import MAX_WORKERS
from ttft.errors import InputError

_LEAST_DEFAULT_REQUESTS = 400
_DEFAULT_DURATION_S = 60  # A shorter run would hide a queue that keeps growing.
_MAX_REQUESTS = 20_000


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
    from ttft.render.tuning import print_tuning, tuning_page

    slo = Slo.parse(slo_text)
    tuning.targets_of(slo)
    if not (load_flags.requests or load_flags.duration or load_flags.trace):
        requests = min(round((load_flags.rate or 0) * _DEFAULT_DURATION_S), _MAX_REQUESTS)
        least = max(_LEAST_DEFAULT_REQUESTS, min(4 * (load_flags.concurrency or 0), _MAX_REQUESTS))
        load_flags = replace(load_flags, requests=max(requests, least))
    load = load_flags.load()
    if (load.estimate()[0] or 0) > _MAX_REQUESTS:
        raise InputError(
            f"A search runs the load many times, so keep --requests to {_MAX_REQUESTS:,}."
        )
    machine = machine_flags.machine(load)
    start = setup_flags.setup(machine)
    refuse_to_overwrite([*filter(None, (load_flags.trace, load_flags.prompts))], html)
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
    if html:
        write_file(html, tuning_page(result))
    if as_json:
        print_json(advice.to_json(result))
    else:
        print_tuning(result, html)
    if not advice.chosen(result).meets:
        raise typer.Exit(1)
