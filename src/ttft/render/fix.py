"""The report of `ttft fix`."""

import json
from collections.abc import Sequence

from ttft.diagnose.duel import Duel
from ttft.diagnose.verdicts.fix import ChangeTrial, FixVerdict, TrialOutcome
from ttft.render.blocks import (
    Block,
    Charts,
    Commands,
    Detail,
    Grid,
    Headline,
    Report,
    Section,
    Text,
    Tone,
)
from ttft.render.charts import GREEN, GREY, Chart, Mark, Plot
from ttft.render.parts import findings_section
from ttft.render.turns import turns_section
from ttft.units import counted, duration

_OUTCOMES = {
    TrialOutcome.NO_GAIN: "no gain",
    TrialOutcome.SLOWER: "slower",
    TrialOutcome.UNSETTLED: "not settled in the time",
    TrialOutcome.TOO_COSTLY: "too costly",
    TrialOutcome.FAILED: "failed",
    TrialOutcome.UNCONFIRMED: "not confirmed",
}


def fix_report(verdict: FixVerdict, explains: bool = False) -> Report:
    """The first look is left to the page, unless it `explains`."""
    blocks: list[Block] = [
        Headline(verdict.verdict, Tone.GOOD if verdict.is_confirmed else Tone.STRONG)
    ]
    if verdict.was_interrupted:
        blocks.append(Text("The search was interrupted.", Tone.DOUBTFUL))
    if verdict.gate and not verdict.gate.met:
        blocks.append(Text(f"SLO missed: {'; '.join(verdict.gate.violations)}.", Tone.BAD))
    if explains:
        blocks.append(Section("As it was", turns_section(verdict.first_look.turns).blocks[:1]))
    by_outcome = {each: [t for t in verdict.trials if t.outcome is each] for each in TrialOutcome}
    blocks += _gains("What helped", by_outcome[TrialOutcome.KEPT])
    blocks += _gains("Not applied, as it changes the answers", by_outcome[TrialOutcome.OFFERED])
    latest = {each.change: each for each in verdict.trials}.values()  # Some are tried twice.
    kept_parts = "".join(f", {each.change}, " for each in by_outcome[TrialOutcome.KEPT])
    useless = [e for e in latest if e.outcome in _OUTCOMES and f", {e.change}, " not in kept_parts]
    if useless:
        blocks.append(Section("What did not help", [Text(trial_line(e)) for e in useless]))
    if verdict.untried:
        lines = [Text(f"{each.change}: {each.why}.") for each in verdict.untried]
        blocks.append(Section("Not tried", lines))
    if verdict.is_changed:
        blocks.append(Section("To get it", _instructions(verdict)))
    elif traffic := verdict.first_look.traffic:
        blocks.append(findings_section(traffic.groups[0].findings))
    blocks.append(Section("", [Text(_method(verdict), Tone.MUTED)]))
    if verdict.is_confirmed and (duel := verdict.confirmation):
        blocks.append(Charts(lambda: [_chart(duel)]))
    if not explains:
        blocks.append(
            Detail([Section("As it was", turns_section(verdict.first_look.turns).blocks)])
        )
    info = verdict.info
    subject = f"{verdict.workload}, to {info.model.rpartition('/')[2] if info.model else 'a model'}"
    return Report("ttft fix", f"{subject} on {info.server.kind}", blocks, verdict.warnings)


def trial_line(trial: ChangeTrial) -> str:
    outcome = _OUTCOMES.get(trial.outcome, trial.outcome.value)
    figures = ""
    if trial.before_ms and trial.after_ms and trial.outcome is not TrialOutcome.FAILED:
        figures = f" ({duration(trial.before_ms)} to {duration(trial.after_ms)})"
    note = trial.note if trial.outcome in _OUTCOMES else ""
    return f"{trial.change}: {outcome}{figures}. {note}".rstrip()


def _gains(title: str, trials: Sequence[ChangeTrial]) -> list[Block]:
    rows = []
    for each in trials:
        low_ms, high_ms = each.interval_ms or (float("nan"), float("nan"))
        interval = f"{duration(low_ms)} to {duration(high_ms)}"
        words = f"{each.why[0].upper()}{each.why[1:]}. {each.note}".rstrip()
        rows.append([each.change, duration(each.measured_ms or 0), interval, words])
    table = Grid(("", "saves", "99% interval", ""), rows, ends_in_words=True)
    return [Section(title, [table])] if rows else []


def _instructions(verdict: FixVerdict) -> list[Block]:
    winner, blocks = verdict.winner, list[Block]()
    if winner.command and winner.command != verdict.start.command:
        blocks += [Text("Start the server like this:"), Commands([winner.command.shown().line()])]
        if winner.command.secrets():
            blocks.append(Text("Put your key back in place of REDACTED.", Tone.MUTED))
    if fields := winner.request_fields:
        removing = " A null stands for a field to leave out." if None in fields.values() else ""
        blocks += [Text(f"Add this to each request.{removing}"), Commands([json.dumps(fields)])]
    if command := verdict.proxy_command:
        blocks += [Text("Send the requests through this proxy:"), Commands([command])]
    return blocks


def _method(verdict: FixVerdict) -> str:
    sentences = ["Waits are means, without the first requests, which fill the cache."]
    if (duel := verdict.confirmation) and (interval_ms := verdict.interval_ms):
        low, high = map(duration, interval_ms)
        sentences.append(
            f"Confirmed on {counted(duel.requests, 'fresh request')} each way, in alternation: the "
            f"gain is {low} to {high} (95% interval)."
        )
        if gaps_ms := duel.gaps_ms():
            before, after = map(duration, gaps_ms)
            sentences.append(f"The gap between tokens was {before}, and is {after}.")
    starts = (
        f" and {counted(verdict.server_starts, 'server start')}" if verdict.server_starts else ""
    )
    sentences.append(f"It took {verdict.seconds:.0f} s{starts}.")
    return " ".join(sentences)


def _chart(duel: Duel) -> Chart:
    plots = []
    for name, colour, records in (("before", GREY, duel.before), ("after", GREEN, duel.after)):
        waits_ms = [duel.wait_ms(each) for each in records if not each.warmup]
        plots.append(Plot(name, Mark.JOINED_DOTS, colour, range(1, len(waits_ms) + 1), waits_ms))
    caption = "Each request of the confirmation, as things were and with the changes."
    return Chart("Before and after", caption, "request", plots)
