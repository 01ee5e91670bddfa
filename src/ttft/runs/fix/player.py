"""Playing a lap of the script to one arrangement."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace

from ttft.apis.adapting import adapted
from ttft.apis.api import Api, Dialect
from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.known import api_of_body, output_limit
from ttft.apis.request import Body
from ttft.diagnose.change import Arrangement
from ttft.net.client import Client
from ttft.net.exchange import Overrun, Until
from ttft.record.record import FailureKind, Record
from ttft.record.run import Reference
from ttft.runs.doctor.budget import Budget
from ttft.runs.fix.venues import Venues
from ttft.servers.describing import describe
from ttft.workload.own import as_text, capped
from ttft.workload.script import Cue, ScriptLine, Wave, halved, salted

LONGEST_PAUSE_S = 10.0
_LONE_ANSWER_TOKENS = 12  # Enough to time the gap between tokens.
_MOST_ANSWER_TOKENS = 256  # Where requests overlap, an answer's length is another's wait.
_THINKING_TOKENS = 4096
_MOST_ADAPTATIONS = 4
_NO_SUCH_API = (FailureKind.PATH, FailureKind.MALFORMED)


@dataclass
class Manner:
    """How one run sends its requests, to whichever arrangement."""

    spoken: Dialect
    budget: Budget
    is_overlapping: bool
    keeps_models: bool  # The traffic asks for several, by name.
    warn: Callable[[str], None]
    hides_thinking: bool = False  # So that a short answer has no token at all.
    dialects: dict[Api, Dialect] = field(default_factory=dict)  # As refusals have shaped them.
    unspoken: set[Api] = field(default_factory=set)
    fingerprinter: Fingerprinter = field(default_factory=Fingerprinter)

    def api_of(self, line: ScriptLine) -> Api:
        with contextlib.suppress(StopIteration):
            return line.api or api_of_body(line.body, self.spoken.api)
        return self.spoken.api

    def answer_tokens(self, line: ScriptLine) -> int:
        most = _MOST_ANSWER_TOKENS if self.is_overlapping else _LONE_ANSWER_TOKENS
        return min(usual_answer_tokens(line), most)


def usual_answer_tokens(line: ScriptLine) -> int:
    """Of the user's own traffic, where it is not cut short as a replay's is."""
    limit = output_limit(line.body) or _THINKING_TOKENS
    return line.output_tokens or min(limit, Reference().output_tokens)


class Player:
    def __init__(
        self, manner: Manner, arrangement: Arrangement, client: Client, counts_thinking: bool
    ) -> None:
        self._manner, self._arrangement, self._client = manner, arrangement, client
        self._counts_thinking = counts_thinking
        self._salt = f"{secrets.randbelow(10**6):06}"
        self._ended_s = 0.0

    async def play(self, wave: Wave, keeps_pauses: bool) -> list[Record]:
        if keeps_pauses:
            await asyncio.sleep(
                self._ended_s + min(wave.pause_s, LONGEST_PAUSE_S) - time.monotonic()
            )
        await self._client.preconnect(len(wave.cues))
        answers_tokens = sum(self._manner.answer_tokens(cue.line) for cue in wave.cues)
        self._manner.budget.spend(round(wave.tokens) + answers_tokens)
        records = await asyncio.gather(*map(self._send_on_cue, wave.cues))
        self._ended_s = time.monotonic()
        return records

    async def _send_on_cue(self, cue: Cue) -> Record:
        await asyncio.sleep(min(cue.offset_s, LONGEST_PAUSE_S))
        record = await self._send(cue.line)
        record.warmup = not cue.is_counted
        return record

    async def _send(self, line: ScriptLine) -> Record:
        """A request that the server refuses is changed to suit it, for the rest of the run."""
        manner = self._manner
        for _ in range(_MOST_ADAPTATIONS):
            dialect, body = self._request(line)
            until = Until.FIRST_TOKEN if manner.hides_thinking else Until.END
            record = await self._client.stream(
                dialect,
                body,
                until=Until.FIRST_VISIBLE if self._counts_thinking else until,
                overrun=Overrun(output_limit(body) or _MOST_ANSWER_TOKENS),
            )
            if not self._adapts(dialect, body, record):
                break
        describe(record, dialect.api, body, {}, manner.fingerprinter)
        return record

    def _request(self, line: ScriptLine) -> tuple[Dialect, Body]:
        manner, body = self._manner, line.body
        if (api := manner.api_of(line)) in manner.unspoken:
            api, body = manner.spoken.api, as_text(body, manner.spoken)
        dialect = manner.dialects.get(api) or replace(manner.spoken, api=api)
        if manner.keeps_models and isinstance(model := line.body.get("model"), str):
            dialect = replace(dialect, model=model)
        body = salted(halved(body) if self._arrangement.halves_prompts else body, self._salt)
        is_long = self._counts_thinking or manner.hides_thinking
        body = capped(body, dialect, _THINKING_TOKENS if is_long else manner.answer_tokens(line))
        if dialect.takes_ignore_eos and line.output_tokens and not is_long:
            body = dialect.streaming({**body, "ignore_eos": True})
        return dialect, self._arrangement.applied_to(body)

    def _adapts(self, dialect: Dialect, body: Body, record: Record) -> bool:
        manner = self._manner
        if record.failure is None:
            if record.ttft_ms is None and record.reasoning_tokens and not manner.hides_thinking:
                manner.hides_thinking = True
                return True
            return False
        if dialect.api != manner.spoken.api and record.failure.kind in _NO_SUCH_API:
            manner.unspoken.add(dialect.api)
            manner.warn(f"The server does not speak {dialect.api}, so only the text was sent.")
            return True
        better = adapted(dialect, body, record.failure)
        tried = {each.name for each in self._arrangement.fields}
        if better is None or not better.takes_system_role or tried & set(better.refused_fields):
            return False
        for name in set(better.refused_fields) - set(dialect.refused_fields):
            manner.warn(f'The server refuses "{name}", so the requests went without it.')
        manner.dialects[dialect.api] = replace(better, model=manner.spoken.model)
        return True


@contextlib.asynccontextmanager
async def player_for(
    venues: Venues,
    manner: Manner,
    arrangement: Arrangement,
    api: Api,
    counts_thinking: bool = False,
) -> AsyncIterator[Player]:
    async with venues.client(arrangement, api) as client:
        yield Player(manner, arrangement, client, counts_thinking)
