"""A user's traffic as laps that can be played again and again, each time new to every cache."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ttft.apis.api import Api
from ttft.apis.outline import outline_of
from ttft.apis.request import Body
from ttft.apis.segments import (
    ASSISTANT,
    TOOLS,
    USER,
    Segment,
    segments_of,
    with_tools_after_system,
)
from ttft.mend.side_requests import Habits, Outward
from ttft.schedule.replica import WORTH_SHARING_TOKENS, Outline
from ttft.workload.own import with_text_replaced

_MOST_IN_A_WAVE = 12
_MIXED_LENGTHS_FACTOR = 3
_LONG_TEXT_CHARS = 400
_NEIGHBOURS = 16  # Requests back, among which one's cached prefix is looked for.


@dataclass(frozen=True, eq=False)
class ScriptLine:
    """One request of the traffic."""

    body: Body
    api: Api | None = None
    sent_s: float | None = None
    ended_s: float | None = None
    output_tokens: int | None = None  # As recorded.
    is_side: bool = False

    @cached_property
    def segments(self) -> list[Segment]:
        return with_tools_after_system(segments_of(self.body))

    @cached_property
    def outline(self) -> Outline:
        return outline_of("", self.segments)

    @cached_property
    def is_first_turn(self) -> bool:
        return all(each.role != ASSISTANT for each in self.segments)

    @cached_property
    def first_question(self) -> str:
        return next((each.text for each in self.segments if each.role == USER), "")

    def goes_on_from(self, other: "ScriptLine") -> bool:
        is_longer = len(self.segments) > len(other.segments) and not self.is_first_turn
        return is_longer and self.first_question == other.first_question


class Cue(NamedTuple):
    line: ScriptLine
    offset_s: float
    is_counted: bool = True


class Wave(NamedTuple):
    """Requests that are under way together. The next wave waits for them all."""

    cues: tuple[Cue, ...]
    pause_s: float = 0.0  # That came before it.

    @property
    def has_turn(self) -> bool:
        return any(not cue.line.is_side for cue in self.cues)

    @property
    def is_counted(self) -> bool:
        return any(cue.is_counted for cue in self.cues)

    @property
    def tokens(self) -> float:
        return sum(cue.line.outline.tokens for cue in self.cues)


@dataclass(frozen=True)
class Script:
    waves: list[Wave]
    description: str
    is_own_text: bool  # If not, it is made-up words of the right lengths, which no mend can judge.
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        lines: Sequence[ScriptLine],
        description: str,
        is_own_text: bool,
        concurrency: int | None = None,
        most_at_once: int = _MOST_IN_A_WAVE,
    ) -> "Script":
        """Without a concurrency, requests overlap as they were recorded."""
        lines = _with_side_requests_marked(lines) if is_own_text else lines
        if concurrency and concurrency > 1:
            return cls(_together(lines, concurrency), description, is_own_text)
        most_at_once = 1 if concurrency else min(most_at_once, _MOST_IN_A_WAVE)
        return cls(_as_recorded(lines, most_at_once), description, is_own_text)

    @cached_property
    def lines(self) -> list[ScriptLine]:
        return [cue.line for wave in self.waves for cue in wave.cues]

    @property
    def concurrency(self) -> int:
        return max(len(wave.cues) for wave in self.waves)

    @property
    def longest_pause_s(self) -> float:
        return max(wave.pause_s for wave in self.waves)

    @property
    def models(self) -> list[str]:
        """The commonest first."""
        named = (each.body.get("model") for each in self.lines)
        return [name for name, _ in Counter(m for m in named if isinstance(m, str)).most_common()]

    @property
    def has_mixed_lengths(self) -> bool:
        sizes = ([cue.line.outline.tokens for cue in wave.cues] for wave in self.waves)
        return any(max(each) > _MIXED_LENGTHS_FACTOR * min(each) for each in sizes)

    @property
    def typical(self) -> ScriptLine:
        turns = sorted((e for e in self.lines if not e.is_side), key=lambda e: e.outline.tokens)
        return turns[len(turns) // 2]

    @cached_property
    def conversations(self) -> int:
        """That a server must hold at once: those between a request and the one that it extends."""
        counts = [1]
        for at, line in enumerate(self.lines):
            earlier = self.lines[max(at - _NEIGHBOURS, 0) : at][::-1]
            shared = [line.outline.shared_with(each.outline) for each in earlier]
            if shared and max(shared) - shared[0] >= WORTH_SHARING_TOKENS / 2:
                between = earlier[: shared.index(max(shared))]
                counts.append(1 + len({None if e.is_side else e.first_question for e in between}))
        return statistics.median_high(counts[1:] or counts)

    def lap(self, counted_waves: int, learning_turns: int = 1) -> list[Wave]:
        """From the middle of the traffic. The requests that only fill the cache are not counted."""
        turns = [at for at, wave in enumerate(self.waves) if wave.has_turn]
        lap: list[Wave] = []
        for size in range(min(counted_waves + learning_turns, len(turns)), len(turns) + 1):
            first = (len(turns) - size) // 2
            lap = self._marked(
                turns[first], turns[first + size - 1] + 1, min(learning_turns, size - 1)
            )
            if sum(wave.is_counted for wave in lap) >= counted_waves:
                break
        if any(wave.is_counted for wave in lap):
            return lap
        return [wave._replace(cues=_counting(wave, lambda line: True)) for wave in lap]

    def _marked(self, start: int, end: int, learning_turns: int) -> list[Wave]:
        before = [cue.line for wave in self.waves[:start] for cue in wave.cues][-_NEIGHBOURS:]
        has_later_turns = not all(each.is_first_turn for each in self.lines)
        played: list[ScriptLine] = []

        def is_counted(line: ScriptLine) -> bool:
            if has_later_turns and line.is_first_turn:
                return False
            in_lap, in_traffic = (
                max((line.outline.shared_with(each.outline) for each in lines), default=0.0)
                for lines in (played, before)
            )
            return in_traffic - in_lap < WORTH_SHARING_TOKENS / 2

        lap: list[Wave] = []
        for wave in self.waves[start:end]:
            is_learning = sum(each.has_turn for each in lap) < learning_turns
            cues = _counting(wave, (lambda line: False) if is_learning else is_counted)
            lap.append(wave._replace(cues=cues))
            played += [cue.line for cue in wave.cues]
        return lap


def salted(body: Body, salt: str) -> Body:
    """With a few characters before its first text, so that it shares nothing with another lap."""
    segments = with_tools_after_system(segments_of(body))
    for text in (each.text for each in segments if each.role != TOOLS and each.text):
        if changed := with_text_replaced(body, text, f"{salt}\n{text}"):
            return changed
    return body


def halved(body: Body) -> Body:
    """Without the second half of each long text but the tools."""
    for text in {each.text for each in segments_of(body) if each.role != TOOLS}:
        if len(text) >= _LONG_TEXT_CHARS:
            body = with_text_replaced(body, text, text[: len(text) // 2]) or body
    return body


def _counting(wave: Wave, is_counted: Callable[[ScriptLine], bool]) -> tuple[Cue, ...]:
    return tuple(
        c._replace(is_counted=not c.line.is_side and is_counted(c.line)) for c in wave.cues
    )


def _with_side_requests_marked(lines: Sequence[ScriptLine]) -> list[ScriptLine]:
    """Only conversations have any: among lone requests, each is somebody's own."""
    if all(line.is_first_turn for line in lines):
        return list(lines)
    continued = {line.first_question for line in lines if not line.is_first_turn}
    habits, marked = Habits(), []
    for line in lines:
        outward = Outward.of(line.segments, is_stream=line.body.get("stream") is not False)
        is_opening = line.is_first_turn and line.first_question in continued
        if not is_opening and habits.is_side(outward, now_s=0.0):
            line = replace(line, is_side=True)
        else:
            habits.on_turn(outward, now_s=0.0)
        marked.append(line)
    return marked


def _as_recorded(lines: Sequence[ScriptLine], most_at_once: int) -> list[Wave]:
    waves: list[Wave] = []
    began_s, busy_until_s = 0.0, None
    for line in lines:
        sent_s, cues = line.sent_s, waves[-1].cues if waves else ()
        idle_s = None if sent_s is None or busy_until_s is None else sent_s - busy_until_s
        overlaps = idle_s is not None and idle_s < 0 and len(cues) < most_at_once
        if overlaps and sent_s and not any(line.goes_on_from(cue.line) for cue in cues):
            waves[-1] = waves[-1]._replace(cues=(*cues, Cue(line, sent_s - began_s)))
        else:
            waves.append(Wave((Cue(line, 0.0),), max(idle_s or 0.0, 0.0)))
            began_s, busy_until_s = sent_s or 0.0, None
        if line.ended_s is not None:
            busy_until_s = max(busy_until_s or line.ended_s, line.ended_s)
    return waves


def _together(lines: Sequence[ScriptLine], concurrency: int) -> list[Wave]:
    """A conversation's turns can't overlap, so a short wave is filled with copies."""
    groups: list[list[ScriptLine]] = []
    for line in (each for each in lines if not each.is_side):
        group = groups[-1] if groups else []
        if 0 < len(group) < concurrency and not any(map(line.goes_on_from, group)):
            group.append(line)
        else:
            groups.append([line])
    return [
        Wave(tuple(Cue(_copy(g[n % len(g)], n // len(g)), 0.0) for n in range(concurrency)))
        for g in groups
    ]


def _copy(line: ScriptLine, person: int) -> ScriptLine:
    question = line.first_question
    body = with_text_replaced(line.body, question, f"{person}. {question}") if person else None
    return replace(line, body=body) if body else line
