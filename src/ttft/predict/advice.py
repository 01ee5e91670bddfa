"""What a search of set-ups comes to, in words."""

import math

from ttft.predict.knobs import commands_for, flags_for
from ttft.predict.tuning import Trial, Tuning
from ttft.predict.uncertainty import range_to_json, slowness_range
from ttft.record.stats import Interval
from ttft.units import counted, duration


def describe_slowness(slowness: Interval) -> str:
    return f"a step may take {slowness[0]:g} to {slowness[1]:g} times its predicted time"


def span(range_ms: Interval) -> str:
    """Short enough for a table."""
    low_ms, high_ms = range_ms
    if not math.isfinite(low_ms):
        return duration(low_ms)
    if math.isinf(high_ms):
        return f"{duration(low_ms)}–no bound"
    low, high = duration(low_ms), duration(high_ms)
    unit = " " + high.rpartition(" ")[2]
    return f"{low.removesuffix(unit)}–{high}"


def size_of(trial: Trial) -> str:
    setup = trial.setup
    if setup.prefill_workers:
        return f"{setup.prefill_workers} prefill + {setup.replicas} decode"
    return counted(setup.replicas, "replica")


def figures_of(tuning: Tuning, trial: Trial) -> str:
    if math.isinf(trial.ttft_ms):
        return "failed requests"
    ends = tuning.ranges[trial.setup]
    return (
        f"{duration(trial.ttft_ms)} ({span(ends.ttft_ms)}) to the first token and "
        f"{duration(trial.itl_ms)} ({span(ends.itl_ms)}) between tokens"
    )


def chosen(tuning: Tuning) -> Trial:
    return tuning.best() or tuning.start


def binding(tuning: Tuning) -> str | None:
    """The target that no set-up met, or `both`, which may be met only one at a time."""
    if chosen(tuning).meets:
        return None
    trials = [trial for trial in tuning.trials.values() if math.isfinite(trial.ttft_ms)]
    can_ttft = any(trial.ttft_ms <= tuning.ttft.limit_ms for trial in trials)
    can_itl = any(trial.itl_ms <= tuning.itl.limit_ms for trial in trials)
    if can_ttft == can_itl:
        return "both"
    return "itl" if can_ttft else "ttft"


def verdict(tuning: Tuning) -> str:
    best, trials = chosen(tuning), tuning.trials.values()
    if best.meets:
        lead = "The starting set-up" if best is tuning.start else f"The cheapest, {size_of(best)},"
        return f"{lead} meets both targets, with {figures_of(tuning, best)}."
    most = counted(max(trial.setup.workers for trial in trials), "worker")
    text = f"Nothing meets both targets with up to {most}."
    if math.isinf(best.ttft_ms):
        return f"{text} Requests fail in every set-up: `ttft simulate` says why."
    least_ttft = duration(min(trial.ttft_ms for trial in trials))
    least_itl = duration(min(trial.itl_ms for trial in trials))
    if binding(tuning) == "ttft":
        advice = "Shorten or cache the prompts, or use more compute for each."
        return f"{text} TTFT binds: at best it is {least_ttft}. {advice}"
    if binding(tuning) == "itl":
        advice = "Use fewer bits, more memory bandwidth or more devices in a replica."
        return f"{text} The time between tokens binds: at best it is {least_itl}. {advice}"
    return f"{text} Both bind: TTFT is at best {least_ttft}, and a gap at best {least_itl}."


def pools_pay(tuning: Tuning) -> bool | None:
    return None if tuning.best(has_pools=True) is None else chosen(tuning).setup.prefill_workers > 0


def on_pools(tuning: Tuning) -> str:
    apart, together = tuning.best(has_pools=True), tuning.best(has_pools=False)
    if apart is None or together is None:
        return "Separate prefill and decode pools were not tried."
    if pools_pay(tuning):
        without = f"{size_of(together)}, with {figures_of(tuning, together)}"
        return f"Separate pools pay. Without them, the best is {without}."
    why = "they save no worker" if apart.meets else "they miss too"
    figures = figures_of(tuning, apart)
    return f"Separate pools would not pay, as {why}: {size_of(apart)} gives {figures}."


def on_range(tuning: Tuning) -> str:
    """Whether the verdict stands at both ends of the machine's speed."""
    best = chosen(tuning)
    ends = tuning.ranges[best.setup]
    why = f"The ranges allow that {describe_slowness(slowness_range(tuning.machine))}."
    if not best.meets:
        if "fast" in ends.met_at:
            return f"{why} The nearest miss meets both targets only at the optimistic end."
        return f"{why} The nearest miss fails at the optimistic end too."
    if "slow" in ends.met_at:
        return f"{why} This advice holds at the slow end too."
    fault = "the queue keeps growing" if ends.slow.is_saturated else "it misses"
    text = f"{why} This advice holds only toward the optimistic end: at the slow end, {fault}."
    if not (safe := tuning.safe):
        return f"{text} Nothing else that was tried there holds."
    if safe.setup.workers == best.setup.workers:
        change = f"use {flags_for(tuning.machine.engine, safe.setup)}"
    else:
        change = f"run {size_of(safe)}"
    return f"{text} To hold there too, {change}, for {figures_of(tuning, safe)}."


def doubts(tuning: Tuning) -> list[str]:
    found = list(tuning.machine.assumptions)
    if (best := chosen(tuning)).meets and "slow" not in tuning.ranges[best.setup].met_at:
        found.append("That is within the simulator's error of a target. Measure before you buy.")
    if tuning.machine.engine is None:
        found.append("The server's settings are unknown, so only its number varied. See --engine.")
    return found


def to_json(tuning: Tuning) -> dict[str, object]:
    def describe(trial: Trial) -> dict[str, object]:
        ends = tuning.ranges[trial.setup]
        return {
            "meets": trial.meets,
            "ttft_ms": round(trial.ttft_ms, 1) if math.isfinite(trial.ttft_ms) else None,
            "itl_ms": round(trial.itl_ms, 2) if math.isfinite(trial.itl_ms) else None,
            "ttft_range_ms": range_to_json(ends.ttft_ms),
            "itl_range_ms": range_to_json(ends.itl_ms),
            "slo_met_at": ends.met_at,
            "flags": flags_for(tuning.machine.engine, trial.setup),
            "setup": trial.setup,
        }

    best = chosen(tuning)
    return {
        "verdict": verdict(tuning),
        "met": best.meets,
        "binds": binding(tuning),
        "commands": commands_for(tuning.machine, best.setup),
        "best": describe(best),
        "start": describe(tuning.start),
        "safe": describe(tuning.safe) if tuning.safe else None,
        "step_time_range": slowness_range(tuning.machine),
        "separate_pools_pay": pools_pay(tuning),
        "frontier": list(map(describe, tuning.frontier(best.setup.workers))),
        "simulated": True,
        "warnings": doubts(tuning),
    }
