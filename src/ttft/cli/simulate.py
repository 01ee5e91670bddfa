import contextlib
import secrets
import time
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.load_flags import LoadFlags
from ttft.cli.machine_flags import MachineFlags, SetupFlags
from ttft.cli.output import default_path, open_records, refuse_to_overwrite, say
from ttft.cli.report import show_summary
from ttft.errors import InputError


def simulate(
    machine_flags: MachineFlags,
    load_flags: LoadFlags,
    setup_flags: SetupFlags,
    *,
    slo_text: options.SloText = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The records. Default: under ttft-runs/.")
    ] = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Predict a load's waits, with the real scheduler and router."""
    from ttft.predict import simulation
    from ttft.predict.setup import KINDS, describe
    from ttft.record.run import LoadStep, RunInfo, ServerFacts, ServerKind
    from ttft.record.slo import Slo

    slo, load = Slo.parse(slo_text) if slo_text is not None else None, load_flags.load()
    machine = machine_flags.machine(load)
    setup = setup_flags.setup(machine)
    simulation.check_size(load)
    out = out or default_path("simulate", ".jsonl")
    read = [*filter(None, (load_flags.trace, load_flags.prompts)), *machine_flags.files()]
    for target in (out, html):
        refuse_to_overwrite([path for path in read if not path.is_dir()], target)
    if html and html.resolve() == out.resolve():
        raise InputError("--html and --out name the same file.")
    say(f"Simulating {describe(machine, setup)}.")
    kind = KINDS.get(machine.engine) or ServerKind.UNKNOWN
    info = RunInfo(
        id=secrets.token_hex(4),
        started_at=time.time(),
        url=f"{machine.hardware}, simulated",
        model=machine.model,
        server=ServerFacts(kind, slots=setup.slots),
        workload=load_flags.description(load),
        steps=[LoadStep("load")],
        slo=slo.text if slo else None,
        warnings=machine.assumptions,
    )
    with open_records(out) as writer:
        writer.write(info)
        with contextlib.suppress(KeyboardInterrupt):  # The file tells that it did not finish.
            simulation.simulate(load, machine, setup, writer.write, info.started_at)
            info.is_complete = True
        writer.write(info)
    show_summary([out], None, None, html, as_json)
