"""`ttft fix` from start to end: a first look, the search, and the files that it leaves."""

import asyncio
import contextlib
import os
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ttft.diagnose.candidates import Candidates, Grounds
from ttft.diagnose.change import Arrangement
from ttft.diagnose.duel import table_of
from ttft.diagnose.gate import judge
from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.verdicts.fix import FixVerdict
from ttft.diagnose.verdicts.turns import diagnose_turns
from ttft.engine.settings import DEMO_MODEL, default_threads
from ttft.errors import EndpointError, InputError
from ttft.extras import require_engine
from ttft.inputs.sources import load
from ttft.net import loop
from ttft.net.detect import Detected
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.record.record import Record
from ttft.record.run import RunInfo
from ttft.record.slo import Slo
from ttft.render.fix import fix_report
from ttft.runs.doctor.budget import Budget, Caps, ProbeStoppedError
from ttft.runs.files import check_writable, open_records, write_page
from ttft.runs.fix import host
from ttft.runs.fix.bouts import Ring
from ttft.runs.fix.player import Manner, usual_answer_tokens
from ttft.runs.fix.search import Search
from ttft.runs.fix.server_copy import NotStartedError
from ttft.runs.fix.venues import Venues
from ttft.runs.fix.weights import smaller_weights
from ttft.runs.observer import UNOBSERVED, Observer
from ttft.servers.command import ServerCommand
from ttft.servers.known import server_named
from ttft.servers.launch import Demand
from ttft.servers.launches import LAUNCHES, read_command
from ttft.servers.server import Server
from ttft.workload.script import Script

FILE_NAMES = {
    "page": "report.html",
    "first_look": "first-look.jsonl",
    "before": "before.jsonl",
    "after": "after.jsonl",
}
_FIRST_LOOK_WAVES = 8
_FIRST_LOOK_SHARE = 0.12  # Of the budget.
_FIRST_LOOK_TOKENS_SHARE = 0.2
_STOPPING_S = 5.0
_DIAGNOSED_TARGET_MS = 50.0  # So that a wait which many would accept still has its causes listed.
_TOKENS_OF_AN_ESTIMATE = 1.3  # Code, and a template's marks, take more than four bytes a token.


@dataclass(frozen=True, slots=True)
class FixSettings:
    script: Script
    caps: Caps
    command: Sequence[str] = field(default=(), repr=False)  # Without one, a URL is given.
    budget_s: float = 600.0
    target_ms: float | None = None
    slo: Slo | None = None


@dataclass(frozen=True, slots=True)
class Fixed:
    verdict: FixVerdict
    files: dict[str, Path]

    def to_json(self) -> dict[str, object]:
        return {**self.verdict.to_json(), "files": {k: str(v) for k, v in self.files.items()}}


def fix(
    target: EndpointOptions, settings: FixSettings, folder: Path, observer: Observer = UNOBSERVED
) -> Fixed:
    """With a command, the target's URL is not used."""
    server, command = None, None
    if settings.command:
        if sys.platform == "win32":
            raise InputError("On Windows, start the server yourself, and give ttft fix its URL.")
        server, command = read_command(settings.command, os.environ)
    check_writable(folder)
    run = _FixRun(target, settings, server, command, folder, observer)
    verdict = loop.run(run.run())
    files = {name: folder / FILE_NAMES[name] for name in ("page", "first_look")}
    if verdict.is_confirmed and verdict.confirmation:
        sides = {"before": verdict.confirmation.before, "after": verdict.confirmation.after}
        for name, records in sides.items():
            files[name] = folder / FILE_NAMES[name]
            _write(files[name], verdict.info, records, observer)
    write_page(files["page"], fix_report(verdict))
    return Fixed(verdict, files)


def embedded_engine(model: str | None, say: Callable[[str], None]) -> list[str]:
    """The command that serves the model, which is fetched here, where its progress can be seen."""
    require_engine(instead="To fix a server of yours, give its command or its URL. ")
    from ttft.engine.weights.pull import pull

    say(f"Using the embedded engine, with {model or DEMO_MODEL}.")
    pull(model or DEMO_MODEL)
    program = [sys.argv[0]] if Path(sys.argv[0]).name == "ttft" else [sys.executable, "-m", "ttft"]
    return [*program, "serve", *filter(None, [model])]


class _FixRun:
    def __init__(
        self,
        target: EndpointOptions,
        settings: FixSettings,
        server: Server | None,
        command: ServerCommand | None,
        folder: Path,
        observer: Observer,
    ) -> None:
        self._settings, self._server, self._folder = settings, server, folder
        self._observer, self._start = observer, Arrangement(command)
        self._launch = LAUNCHES[server] if server else None
        self._venues = Venues(target, self._launch, start_within_s=settings.budget_s)
        self._warnings = list(settings.script.warnings)
        self._began_s = time.monotonic()
        self._first_records: list[Record] = []

    async def run(self) -> FixVerdict:
        verdict = None
        try:
            search = await self._first_look()
            verdict = search.verdict
            await search.run()
        except asyncio.CancelledError:
            if verdict is None:
                raise
            verdict.was_interrupted = True
        finally:
            with contextlib.suppress(asyncio.CancelledError):  # Their guards go on without us.
                await self._venues.keep_only()
        verdict.server_starts, verdict.seconds = (
            self._venues.starts,
            time.monotonic() - self._began_s,
        )
        if slo := self._settings.slo:
            proof = verdict.confirmation if verdict.is_confirmed else None
            verdict.gate = judge(table_of(proof.after if proof else self._first_records), slo)
        return verdict

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)

    async def _first_look(self) -> Search:
        settings, script, venues = self._settings, self._settings.script, self._venues
        deadline_s = self._began_s + settings.budget_s - min(_STOPPING_S, settings.budget_s / 20)
        if self._server and self._launch:
            self._warn_of_running_copy(self._server)
            self._observer.on_trial(f"starting a copy of {self._server.name}", settings.budget_s)
        try:
            venue = await venues.venue(self._start)
        except NotStartedError as error:
            raise EndpointError(f"Your command did not start a server. {error}") from None
        detected = await venues.meet(venue, next(iter(script.models), None))
        server = self._server or server_named(detected.facts.kind)
        detected.facts.kind = server.name
        manner = Manner(
            spoken=detected.dialect,
            budget=Budget(settings.caps),
            is_overlapping=script.concurrency > 1,
            keeps_models=len(script.models) > 1 and detected.dialect.model == script.models[0],
            warn=self._warn,
        )
        is_shared = server.shares_in_flight or server.is_hosted or not venue.endpoint.is_loopback
        holds_many = bool(is_shared) and not server.caches_by_slot
        ring = Ring(venues, manner, script, holds_many, self._observer.on_record)
        self._observer.on_trial("a first look", deadline_s - time.monotonic())
        records = self._first_records = await self._play_first(ring, deadline_s)
        await venues.measure_room(venue)
        if not venues.fits_two:
            self._observer.on_notice("Two copies do not fit side by side, so they take turns.")

        info = _info_of(venue.endpoint, detected, script)
        waits_ms = _waits_ms(records)
        for record in records if venue.copy else ():  # A finding's command must outlive the copy.
            record.host = self._upstream(venue.endpoint)
        _write(path := self._folder / FILE_NAMES["first_look"], info, records, self._observer)
        if failed := sum(not each.ok for each in records):
            self._warn(f"{failed} of {len(records)} requests fail as things are, and are left out.")
        looked = diagnose_turns(load([path], is_unbroken=True), Assumptions(_DIAGNOSED_TARGET_MS))
        verdict = FixVerdict(
            info=info,
            workload=script.description,
            first_look=looked,
            first_look_ms=statistics.fmean(waits_ms),
            start=self._start,
            winner=self._start,
            target_ms=settings.target_ms,
            upstream=self._upstream(venue.endpoint),
            warnings=self._warnings,
        )
        grounds = Grounds(
            server=server,
            api=manner.api_of(script.typical),
            model=detected.dialect.model,
            script=script,
            demand=self._demand(venue.endpoint, detected, manner),
            findings=looked.traffic.groups[0].findings if looked.traffic else [],
            thinks=manner.hides_thinking or any(each.reasoning_events for each in records),
            smaller_weights=smaller_weights(self._start.command, self._launch),
        )
        typical = script.typical
        answer_tokens = usual_answer_tokens(typical)
        return Search(
            ring=ring,
            verdict=verdict,
            candidates=Candidates(grounds),
            slo=settings.slo,
            answer_tokens=manner.answer_tokens(typical) if manner.is_overlapping else answer_tokens,
            budget_s=settings.budget_s,
            deadline_s=deadline_s,
            observer=self._observer,
        )

    async def _play_first(self, ring: Ring, deadline_s: float) -> list[Record]:
        script, budget_s = ring.script, self._settings.budget_s
        most_tokens = _FIRST_LOOK_TOKENS_SHARE * ring.manner.budget.tokens_left
        laps = (script.lap(waves) for waves in range(_FIRST_LOOK_WAVES, 1, -1))
        lap = next((each for each in laps if sum(w.tokens for w in each) <= most_tokens), None)
        until_s = time.monotonic() + _FIRST_LOOK_SHARE * budget_s
        try:
            async with asyncio.timeout(deadline_s - time.monotonic()):
                return await ring.solo(self._start, lap or script.lap(1), until_s)
        except TimeoutError:
            raise EndpointError(
                f"The first requests took more than the whole --budget of {budget_s:g} s. Raise "
                "it, or give shorter requests."
            ) from None
        except ProbeStoppedError:
            raise InputError("These requests are too long for --max-total-tokens.") from None

    def _warn_of_running_copy(self, server: Server) -> None:
        if process_id := host.running_copy(LAUNCHES[server]):
            text = (
                f"{server.name} is already running (process {process_id}), and may be holding the "
                "GPU, which would leave these copies less than it has. ttft does not stop it."
            )
            self._warn(text)
            self._observer.on_notice(f"Warning: {text}")

    def _upstream(self, endpoint: Endpoint) -> str:
        if self._launch and self._start.command:
            return self._launch.address_of(self._start.command)
        return endpoint.address.public_url

    def _demand(self, endpoint: Endpoint, detected: Detected, manner: Manner) -> Demand:
        script, is_here = self._settings.script, endpoint.is_loopback
        longest = max(script.lines, key=lambda line: line.outline.tokens)
        answer_tokens = usual_answer_tokens(longest)
        gpu_share = detected.facts.gpu_share
        return Demand(
            concurrency=script.concurrency,
            conversations=script.conversations,
            longest_tokens=round(_TOKENS_OF_AN_ESTIMATE * longest.outline.tokens) + answer_tokens,
            has_mixed_lengths=script.has_mixed_lengths,
            longest_pause_s=script.longest_pause_s,
            models=len(script.models) if manner.keeps_models else 1,
            body=script.typical.body,
            cores=default_threads() if is_here else None,
            cpus=host.usable_cpus() if is_here else None,
            has_gpu=host.has_gpu() if gpu_share is None else gpu_share > 0,
        )


def _waits_ms(records: list[Record]) -> list[float]:
    timed = [each for each in records if each.ok and each.ttft_ms is not None]
    if not timed:
        failure = next((each.failure for each in records if each.failure), None)
        why = failure.message if failure else "Its answers are empty."
        raise EndpointError(f"The server answers none of these requests. {why}")
    return [each.ttft_ms or 0.0 for each in [e for e in timed if not e.warmup] or timed]


def _info_of(endpoint: Endpoint, detected: Detected, script: Script) -> RunInfo:
    return RunInfo(
        id=secrets.token_hex(4),
        started_at=time.time(),
        url=endpoint.address.public_url,
        api=detected.dialect.api.name,
        model=detected.dialect.model,
        server=detected.facts,
        workload={"requests": script.description},
        is_complete=True,
    )


def _write(path: Path, info: RunInfo, records: list[Record], observer: Observer) -> None:
    with open_records(path, observer.on_notice) as writer:
        for line in (info, *records):
            writer.write(line)
