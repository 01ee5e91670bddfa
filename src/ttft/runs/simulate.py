"""A simulated run, written to the same file as a measured one."""

import contextlib
import secrets
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ttft.diagnose.fix_commands import FixCommands
from ttft.diagnose.ranges import WaitRanges, ranges_of
from ttft.diagnose.summary import Summary, summarise
from ttft.inputs import sources
from ttft.predict import simulation, uncertainty
from ttft.predict.machine import Machine
from ttft.predict.setup import describe
from ttft.record.run import LoadStep, RunInfo, ServerFacts
from ttft.record.slo import Slo
from ttft.runs.bench.sending import LoadPlan
from ttft.runs.files import open_records
from ttft.runs.follow_up import after_prediction
from ttft.runs.observer import UNOBSERVED, Observer
from ttft.servers.runtime import Setup
from ttft.workload.load import Load


@dataclass(frozen=True, slots=True)
class Simulated:
    summary: Summary
    ranges: WaitRanges | None  # None if it was interrupted, or no request was answered.
    fix: FixCommands

    def to_json(self) -> dict[str, object]:
        """What a measured run's summary does not have."""
        return (self.ranges.to_json() if self.ranges else {}) | self.fix.to_json()


def simulate(
    machine: Machine,
    setup: Setup,
    plan: LoadPlan,
    out: Path,
    observer: Observer = UNOBSERVED,
    *,
    slo: Slo | None = None,
) -> Simulated:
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
    summary = _run(plan.load, machine, setup, info, out, observer)
    ranges = None
    if summary.info and summary.info.is_complete and summary.table.ok.any():
        sample = uncertainty.sample_of(plan.load)
        with tempfile.TemporaryDirectory() as folder:
            ends: list[Summary] = []
            for end in uncertainty.fast_and_slow(machine):
                path = Path(folder, f"{end.slowness}.jsonl")
                run = _run(sample, end, setup, info, path, observer)
                if not (run.info and run.info.is_complete):
                    break
                ends.append(run)
            else:
                slowness = uncertainty.slowness_range(machine)
                ranges = ranges_of(plan.load, slowness, [ends[0], summary, ends[1]])
    busy_s = float(np.nansum(summary.table["e2e_ms"])) / 1000
    in_flight = busy_s / (summary.figures.duration_s or 1)
    fix = after_prediction(machine, setup, plan.load, in_flight, slo.text if slo else None)
    return Simulated(summary, ranges, fix)


def _run(
    load: Load, machine: Machine, setup: Setup, info: RunInfo, out: Path, observer: Observer
) -> Summary:
    info.is_complete = False
    with open_records(out, observer.on_notice) as writer:
        writer.write(info)
        with contextlib.suppress(KeyboardInterrupt):  # The file tells that it did not finish.
            simulation.simulate(load, machine, setup, writer.write, info.started_at)
            info.is_complete = True
        writer.write(info)
    return summarise(sources.load([out]))
