"""What a load run showed, as a function of its file."""

from dataclasses import dataclass

import numpy as np

from ttft.diagnose.calls import as_calls
from ttft.diagnose.cold import mark_cold
from ttft.diagnose.doubts import client_limit, doubts
from ttft.diagnose.figures import Figures, figures_of, finite, warm
from ttft.diagnose.gate import Gate, judge
from ttft.diagnose.ledger import Phase, recorded_ledger
from ttft.diagnose.reading import caveats, unproven
from ttft.diagnose.regions import Region, regions_of
from ttft.diagnose.sweep import SweptStep, describe_sweep, find_rise
from ttft.inputs.formats.file import Guess
from ttft.inputs.sources import Loaded
from ttft.record.run import SEARCHED, LoadStep, RunInfo
from ttft.record.slo import Slo
from ttft.record.table import Table


@dataclass(frozen=True, slots=True)
class StepSummary:
    step: LoadStep
    figures: Figures
    gate: Gate | None
    is_client_limited: bool


@dataclass(frozen=True, slots=True)
class Summary:
    info: RunInfo | None
    table: Table  # Without the warm-up.
    figures: Figures
    cold_ttfts_ms: list[float]
    waterfall: list[Phase]
    steps: list[StepSummary]
    regions: list[Region]
    slo: Slo | None
    gate: Gate | None
    warnings: list[str]
    skipped: dict[str, int]
    guesses: list[Guess]
    caveats: list[str]  # Of reading the file. They belong in the verdict.

    @property
    def is_search(self) -> bool:
        return self.info is not None and self.info.swept == SEARCHED

    @property
    def swept_steps(self) -> list[SweptStep]:
        return [
            SweptStep(each.step.value or 0.0, each.figures, each.is_client_limited)
            for each in self.steps
        ]

    @property
    def sweep_verdict(self) -> str | None:
        if self.is_search or not (self.info and self.info.swept):
            return None
        return describe_sweep(self.info.swept, self.swept_steps)

    @property
    def highest_passing(self) -> StepSummary | None:
        passing = [each for each in self.steps if each.gate and each.gate.met]
        return max(passing, key=lambda each: each.step.value or 0.0, default=None)

    @property
    def has_passed(self) -> bool:
        return self.figures.failed < self.figures.requests and (self.gate is None or self.gate.met)

    def to_json(self) -> dict[str, object]:
        info, best = self.info, self.highest_passing
        sweep = {}
        if verdict := self.sweep_verdict:
            rise = find_rise(self.swept_steps)
            sweep = {"verdict": verdict, "rises_at": rise.step.value if rise else None}
        return {
            **self.figures.to_json(),
            "skipped": self.skipped,
            "simulated": bool(self.table.flag("simulated").any()),
            "cold": {
                "requests": len(self.cold_ttfts_ms),
                "max_ttft_ms": max(self.cold_ttfts_ms, default=None),
            },
            "waterfall": self.waterfall,
            "regions": [region.to_json() for region in self.regions],
            "slo": self.gate,
            **({"max_rate": best and best.step.value} if self.is_search else {}),
            **sweep,
            "steps": [
                {
                    "label": each.step.label,
                    "value": each.step.value,
                    **each.figures.to_json(),
                    "slo": each.gate,
                    "client": each.step.client,
                    "replicas": each.step.replicas,
                    "workers": each.step.workers,
                }
                for each in self.steps
            ],
            **{name: getattr(info, name, None) for name in ("url", "api", "model", "workload")},
            "warnings": self.warnings,
        }


def summarise(loaded: Loaded, slo: Slo | None = None) -> Summary:
    """Judged by the SLO that the run was made with, unless another is given."""
    as_calls(loaded)
    everything, info = loaded.table, loaded.info
    mark_cold(loaded)
    table = everything.where(~everything.flag("warmup"))
    slo = slo or (Slo.parse(info.slo) if info and info.slo else None)
    figures = figures_of(table)
    load_steps = info.steps if info else []
    steps = [
        _step(table, step, slo, figures if len(load_steps) == 1 else None) for step in load_steps
    ]
    warnings = [*loaded.warnings, *(info.warnings if info else [])]
    if info and not info.is_complete and not info.warnings:
        warnings.append("The run did not finish. Requests in flight at its end are missing.")
    warnings += doubts(table, figures, [step.client for step in load_steps if step.client])
    cold_ms = everything["ttft_ms"][everything.flag("cold")]
    return Summary(
        info=info,
        table=table,
        figures=figures,
        cold_ttfts_ms=[ms for ms in map(finite, cold_ms) if ms is not None],
        waterfall=_typical_waterfall(warm(table)),
        steps=steps,
        regions=regions_of(table) if any(step.workers for step in load_steps) else [],
        slo=slo,
        gate=_gate(loaded, table, steps, slo) if slo else None,
        warnings=warnings,
        skipped=loaded.skipped,
        guesses=loaded.guesses,
        caveats=caveats(loaded),
    )


def _step(table: Table, step: LoadStep, slo: Slo | None, figures: Figures | None) -> StepSummary:
    table = table.in_step(step.label)
    is_client_limited = client_limit(table.where(table.ok), [step.client] if step.client else [])
    gate = judge(table, slo) if slo else None
    return StepSummary(step, figures or figures_of(table), gate, is_client_limited is not None)


def _gate(loaded: Loaded, table: Table, steps: list[StepSummary], slo: Slo) -> Gate:
    """A search passes if any rate did, a sweep if every step did, and a cut run never."""
    info = loaded.info
    gate = judge(table, slo)
    violations = gate.violations
    if len(steps) > 1:
        violations = [
            f"{s.step.label}: {text}" for s in steps if s.gate for text in s.gate.violations
        ]
    passing = [(s.step.value or 0.0, s.gate) for s in steps if s.gate and s.gate.met]
    if info and info.swept == SEARCHED and passing:
        violations, gate = [], max(passing, key=lambda pair: pair[0])[1]
    if info and not info.is_complete:
        violations = [*violations, "the run did not finish"]
    violations = [*violations, *unproven(loaded, table, slo, could_pass=not violations)]
    return Gate(not violations, violations, gate.goodput_per_s, gate.good_share)


def _typical_waterfall(table: Table) -> list[Phase]:
    """Of the middle half by TTFT."""
    table = table.where(table.ok & ~np.isnan(table["ttft_ms"]))
    if len(table) >= 4:
        low_ms, high_ms = np.quantile(table["ttft_ms"], [0.25, 0.75])
        table = table.where((table["ttft_ms"] >= low_ms) & (table["ttft_ms"] <= high_ms))
    return recorded_ledger(table).waterfall() if len(table) else []
