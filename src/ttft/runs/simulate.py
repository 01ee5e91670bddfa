"""A simulated run, written to the same file as a measured one."""

import contextlib
import secrets
import time
from pathlib import Path

from ttft.diagnose.summary import Summary, summarise
from ttft.inputs import sources
from ttft.predict import simulation
from ttft.predict.machine import Machine
from ttft.predict.setup import describe
from ttft.record.run import LoadStep, RunInfo, ServerFacts
from ttft.record.slo import Slo
from ttft.runs.bench.sending import LoadPlan
from ttft.runs.files import open_records
from ttft.runs.observer import UNOBSERVED, Observer
from ttft.servers.runtime import Setup


def simulate(
    machine: Machine,
    setup: Setup,
    plan: LoadPlan,
    out: Path,
    observer: Observer = UNOBSERVED,
    *,
    slo: Slo | None = None,
) -> Summary:
    simulation.check_size(plan.load)
    observer.on_notice(f"Simulating {describe(machine, setup)}.")
    info = RunInfo(
        id=secrets.token_hex(4),
        started_at=time.time(),
        url=f"{machine.hardware}, simulated",
        model=machine.model,
        server=ServerFacts(machine.server_name, slots=setup.slots),
        workload=plan.description,
        steps=[LoadStep("load")],
        slo=slo.text if slo else None,
        warnings=machine.assumptions,
    )
    with open_records(out, observer.on_notice) as writer:
        writer.write(info)
        with contextlib.suppress(KeyboardInterrupt):  # The file tells that it did not finish.
            simulation.simulate(plan.load, machine, setup, writer.write, info.started_at)
            info.is_complete = True
        writer.write(info)
    return summarise(sources.load([out]))
