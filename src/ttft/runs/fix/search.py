"""Trying one change after another against the best so far, and then confirming the winner."""

import asyncio
import time
from dataclasses import dataclass, field, replace

from ttft.diagnose.candidates import Candidates, together
from ttft.diagnose.change import Alteration, Arrangement
from ttft.diagnose.duel import LEAST_PAIRS, SEARCH_CONFIDENCE, Duel
from ttft.diagnose.verdicts.fix import (
    CONFIRMING_CONFIDENCE,
    ChangeTrial,
    FixVerdict,
    TrialOutcome,
    Untried,
)
from ttft.record.slo import Slo
from ttft.runs.doctor.budget import ProbeStoppedError
from ttft.runs.fix.bouts import Bout, IsSettled, Ring
from ttft.runs.fix.player import LONGEST_PAUSE_S
from ttft.runs.fix.server_copy import NotStartedError
from ttft.runs.observer import Observer
from ttft.units import duration

MOST_STARTS = 12  # Where two copies fit side by side. Otherwise each trial takes two or more.
_MOST_PAIRS = 30
_LAP_WAVES = 6
_CONFIRMING_WAVES = 12
_CONFIRMING_SHARE = 0.15  # Of the budget, if the least confirmation takes less.
_EXACT_ENOUGH_SHARE = 0.07  # Of the gain: half its interval.
_SLOWER_FACTOR = 1.15
# While the cache is off, a mend's notes only lengthen the prompt, and so it is slower.
_IDLE = (TrialOutcome.NO_GAIN, TrialOutcome.UNSETTLED, TrialOutcome.SLOWER)
_CUT_PROMPTS = "The server then reads only part of each prompt."


@dataclass
class Search:
    ring: Ring
    verdict: FixVerdict
    candidates: Candidates
    slo: Slo | None
    answer_tokens: float
    budget_s: float
    deadline_s: float
    observer: Observer
    _keeps_pauses: bool = False  # A change that was kept shows only with them.
    _tried: set[str] = field(default_factory=set)
    _beaten: list[Arrangement] = field(default_factory=list)
    # Changes to the cache that did nothing, perhaps as another fault hid their own.
    _maybe_hidden: set[str] = field(default_factory=set)

    async def run(self) -> None:
        verdict = self.verdict
        while alteration := self._next(offers=False):
            await self._try(alteration)
        if verdict.is_changed:
            await self._confirm()
        while alteration := self._next(offers=True):
            await self._try(alteration)

    @property
    def _is_on_target(self) -> bool:
        return self.verdict.after_ms <= (self.verdict.target_ms or 0)

    def _untouched(self, offers: bool) -> list[Alteration]:
        verdict = self.verdict
        seen = self._tried | {each.change for each in verdict.untried}
        return [
            each
            for each in self.candidates.remaining(verdict.winner)
            if each.changes_answers == offers
            and each.label(verdict.winner) not in seen
            and each.made_of(verdict.winner) not in self._beaten
        ]

    def _next(self, offers: bool) -> Alteration | None:
        waiting = self._untouched(offers)
        if not offers and all(each.is_hunch for each in waiting):
            waiting[:0] = self._hidden_ones_together()
        for each in [] if self._is_on_target else waiting:
            if (obstacle := self._obstacle(each)) is None:
                return each
            self.verdict.untried.append(Untried(each.label(self.verdict.winner), obstacle))
        return None

    def _hidden_ones_together(self) -> list[Alteration]:
        """A cache that is off hides a prefix that changes, and the other way round."""
        winner, hidden = self.verdict.winner, self._maybe_hidden
        parts = [each for each in self.candidates.remaining(winner) if each.label(winner) in hidden]
        if len(parts) < 2:
            return []
        hidden.clear()
        return [together(parts)]

    def _bout(self, alteration: Alteration) -> Bout:
        before = self.verdict.winner
        duel = Duel(self.answer_tokens, counts_thinking=alteration.shows_in_thinking)
        keeps_pauses = self._keeps_pauses or alteration.needs_pause_s > 0
        return Bout(before, alteration.made_of(before), duel, LEAST_PAIRS, keeps_pauses)

    def _least_s(self, bout: Bout) -> float:
        """A side that has not played yet is taken to be as quick as the other."""
        ring, lap = self.ring, self.ring.lap_of(bout)
        laps_s = [ring.lap_s(each, lap, bout.keeps_pauses) for each in (bout.before, bout.after)]
        starts = sum(not ring.venues.is_running(each) for each in (bout.before, bout.after))
        return starts * ring.venues.start_s + laps_s[0] + (laps_s[1] or laps_s[0])

    def _least_tokens(self, bout: Bout) -> float:
        return 2 * sum(wave.tokens for wave in self.ring.lap_of(bout))

    def _confirming(self, after: Arrangement) -> Bout:
        duel = Duel(self.answer_tokens)
        return Bout(self.verdict.start, after, duel, LEAST_PAIRS, self._keeps_pauses)

    def _search_ends_s(self, alteration: Alteration) -> float:
        """One trial that can't be confirmed is better than none."""
        if alteration.changes_answers or not self.verdict.trials:
            return self.deadline_s
        least_s = self._least_s(self._confirming(self.verdict.winner)) + self.ring.venues.start_s
        return self.deadline_s - max(least_s, _CONFIRMING_SHARE * self.budget_s)

    def _obstacle(self, alteration: Alteration) -> str | None:
        venues, bout = self.ring.venues, self._bout(alteration)
        pause_s = alteration.needs_pause_s
        if pause_s >= LONGEST_PAUSE_S:
            return f"it helps after a pause of {duration(1000 * pause_s)}, which is not replayed"
        if pause_s > self.ring.script.longest_pause_s:
            return "it needs pauses between turns, and the traffic shows none"
        to_confirm = not alteration.changes_answers
        is_restart = bout.before.command != bout.after.command
        if is_restart and venues.fits_two and venues.starts + 1 + to_confirm > MOST_STARTS:
            return f"{MOST_STARTS} starts of the server are the most"
        if self._least_tokens(bout) * (1 + to_confirm) > self.ring.manner.budget.tokens_left:
            return "it did not fit --max-total-tokens"
        if time.monotonic() + (least_s := self._least_s(bout)) > self._search_ends_s(alteration):
            return f"it would take about {least_s:.0f} s, which did not fit --budget"
        return None

    async def _try(self, alteration: Alteration) -> None:
        ring, verdict, bout = self.ring, self.verdict, self._bout(alteration)
        label, duel = alteration.label(bout.before), bout.duel
        waiting = len(self._untouched(alteration.changes_answers)) or 1
        ends_s, least_s = self._search_ends_s(alteration), self._least_s(bout)
        # What is plainly amiss may take half of what is left. Hunches share it.
        share = 1 / waiting if alteration.is_hunch else max(1 / waiting, 0.4)
        own_ends_s = time.monotonic() + max(least_s, share * (ends_s - time.monotonic()))
        if not ring.takes_turns_by_lap(bout):
            bout.counted_waves = _LAP_WAVES
        self.observer.on_trial(
            label, min(self.deadline_s - time.monotonic(), self._left_s(least_s))
        )
        reserved_tokens = 0.0 if alteration.changes_answers else self._least_tokens(bout)

        def is_settled(has_lap_ended: bool) -> bool:
            if duel.breakage(self.slo):
                return True
            if duel.shows_gain(SEARCH_CONFIDENCE) and not duel.is_price_in_doubt(self.slo):
                return True
            # A finding's fault may meet only some of a lap's requests.
            if duel.is_hopeless and (has_lap_ended or alteration.predicted_ms is None):
                return True
            is_late = time.monotonic() > own_ends_s and (
                has_lap_ended or len(duel.pairs) >= LEAST_PAIRS
            )
            is_spent = ring.manner.budget.tokens_left < reserved_tokens
            is_barren = has_lap_ended and not duel.pairs
            return is_late or is_spent or is_barren or len(duel.pairs) >= _MOST_PAIRS

        failure = await self._fight(bout, is_settled, max(ends_s, own_ends_s) + least_s / 2)
        trial = self._judged(alteration, bout, failure)
        verdict.trials.append(trial)
        self._tried.add(label)
        if trial.kept:
            self._beaten.append(bout.before)
            verdict.winner, self._keeps_pauses = bout.after, bout.keeps_pauses
        if alteration.is_about_cache and not alteration.changes_answers:
            if trial.kept:
                self._tried -= self._maybe_hidden
                self._maybe_hidden.clear()
            elif trial.outcome in _IDLE:
                self._maybe_hidden.add(label)
        self.observer.on_trial_end(trial)
        await ring.venues.keep_only(verdict.winner)

    def _left_s(self, trial_s: float) -> float:
        trials = len(self._untouched(offers=False)) + len(self._untouched(offers=True))
        return 1.5 * trial_s * max(trials, 1) + self._least_s(self._confirming(self.verdict.winner))

    async def _fight(self, bout: Bout, is_settled: IsSettled, cut_at_s: float) -> str | None:
        """Returns why the server did not run, if it did not."""
        try:
            async with asyncio.timeout(min(cut_at_s, self.deadline_s) - time.monotonic()):
                await self.ring.fight(bout, is_settled)
        except NotStartedError as error:
            return f"The server did not start. {error}"
        except (TimeoutError, ProbeStoppedError):
            return None
        if bout.duel.breakage(self.slo) and self.ring.venues.is_running(bout.after):
            copy = (await self.ring.venues.venue(bout.after)).copy
            await asyncio.sleep(1.0 if copy else 0)  # Its guard notices an exit within that.
            if copy and not copy.is_running:
                return f"The server died. {copy.complaint()}"
        return None

    def _judged(self, alteration: Alteration, bout: Bout, failure: str | None) -> ChangeTrial:
        duel = bout.duel
        interval_ms = duel.interval_ms(SEARCH_CONFIDENCE)
        note = failure or duel.breakage(self.slo)
        if note:
            outcome = TrialOutcome.FAILED
        elif not duel.shows_gain(SEARCH_CONFIDENCE):
            outcome = TrialOutcome.NO_GAIN if duel.is_hopeless else TrialOutcome.UNSETTLED
            if duel.is_hopeless and duel.after_ms > _SLOWER_FACTOR * duel.before_ms:
                outcome = TrialOutcome.SLOWER
        elif alteration.changes_answers:
            outcome = TrialOutcome.OFFERED
        elif note := _CUT_PROMPTS if duel.cuts_prompts() else duel.price(self.slo):
            outcome = TrialOutcome.TOO_COSTLY
        else:
            outcome = TrialOutcome.KEPT
        is_useful = outcome in (TrialOutcome.KEPT, TrialOutcome.OFFERED)
        trial = ChangeTrial(
            change=alteration.label(bout.before),
            why=alteration.why,
            outcome=outcome,
            predicted_ms=alteration.predicted_ms,
            kept=outcome is TrialOutcome.KEPT,
            changes_answers=alteration.changes_answers,
            note=" ".join(alteration.remarks) if is_useful else note or "",
        )
        if duel.pairs:
            trial.measured_ms, trial.requests = round(duel.gain_ms, 1), duel.requests
            trial.before_ms, trial.after_ms = round(duel.before_ms, 1), round(duel.after_ms, 1)
            trial.interval_ms = interval_ms and (round(interval_ms[0], 1), round(interval_ms[1], 1))
        return trial

    async def _confirm(self) -> None:
        """On requests that played no part in choosing it, so that luck is not reported as gain."""
        ring, verdict = self.ring, self.verdict
        bout = self._confirming(verdict.winner)
        duel, least_s = bout.duel, self._least_s(bout)
        spare_s = min(self.deadline_s - time.monotonic(), 2 * _CONFIRMING_SHARE * self.budget_s)
        ends_s, laps = time.monotonic() + max(spare_s, least_s), 1 + ring.takes_turns_by_lap(bout)
        while bout.counted_waves < _CONFIRMING_WAVES:
            bout.counted_waves += 1
            has_tokens = laps * self._least_tokens(bout) <= ring.manner.budget.tokens_left
            if laps * self._least_s(bout) > 0.8 * spare_s or not has_tokens:
                bout.counted_waves -= 1
                break
        full_lap = ring.lap_of(replace(bout, counted_waves=_CONFIRMING_WAVES))
        counted, most = (sum(w.is_counted for w in lap) for lap in (ring.lap_of(bout), full_lap))
        self.observer.on_trial("confirming the winner", laps * self._least_s(bout))
        lap_began_s = time.monotonic()

        def is_settled(has_lap_ended: bool) -> bool:
            nonlocal lap_began_s
            if duel.breakage(self.slo) or not has_lap_ended:
                return bool(duel.breakage(self.slo))
            lap_s, lap_began_s = time.monotonic() - lap_began_s, time.monotonic()
            low_ms, high_ms = duel.interval_ms(CONFIRMING_CONFIDENCE) or (0.0, float("inf"))
            if not duel.shows_gain(CONFIRMING_CONFIDENCE):  # It may use all the time there is.
                return not duel.pairs or duel.is_hopeless or len(duel.pairs) >= 2 * _MOST_PAIRS
            is_exact = high_ms - low_ms <= 2 * _EXACT_ENOUGH_SHARE * duel.gain_ms
            is_enough = len(duel.pairs) >= 2 * _CONFIRMING_WAVES
            return (is_exact and duel.turns > 1) or is_enough or lap_began_s + lap_s > ends_s

        failure = await self._fight(bout, is_settled, self.deadline_s) or duel.breakage(self.slo)
        await ring.venues.keep_only(verdict.winner)
        if not failure and duel.shows_gain(CONFIRMING_CONFIDENCE):
            verdict.confirmation = duel
            if counted < most:
                verdict.warnings.append(
                    f"The budget let only {counted} of a lap's {most} turns be confirmed, so the "
                    "gain on the whole traffic may differ."
                )
        elif failure or len(duel.pairs) >= LEAST_PAIRS:
            verdict.confirmation = duel if duel.pairs else None
            verdict.winner = verdict.start
            for trial in (each for each in verdict.trials if each.kept):
                trial.kept, trial.outcome = False, TrialOutcome.UNCONFIRMED
                trial.note = failure or "On fresh requests, the gain did not hold."
            await ring.venues.keep_only(verdict.winner)
