"""Measuring two arrangements in alternation, on the same requests, until the matter is settled."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ttft.diagnose.change import Arrangement
from ttft.diagnose.duel import Duel
from ttft.mend.names import Mend
from ttft.record.record import Record
from ttft.runs.fix.player import LONGEST_PAUSE_S, Manner, Player, player_for
from ttft.runs.fix.venues import Venues
from ttft.workload.script import Script, Wave

_TURNS_TO_LEARN = 2  # A mend sees what changes only on the second.

IsSettled = Callable[[bool], bool]  # It is told whether a lap has just ended.


@dataclass
class Bout:
    before: Arrangement
    after: Arrangement
    duel: Duel
    counted_waves: int  # In a lap.
    keeps_pauses: bool


@dataclass
class Ring:
    venues: Venues
    manner: Manner
    script: Script
    holds_many_prompts: bool  # So that two laps can share the server, wave by wave.
    on_record: Callable[[Record], None]
    _waves_s: dict[tuple[str, bool], list[float]] = field(default_factory=dict)

    def lap_of(self, bout: Bout) -> list[Wave]:
        is_mended = bool(bout.before.mends or bout.after.mends)
        return self.script.lap(bout.counted_waves, _TURNS_TO_LEARN if is_mended else 1)

    def takes_turns_by_lap(self, bout: Bout) -> bool:
        """Otherwise by wave, which leaves a machine far less time to drift."""
        if Mend.SIDE_REQUESTS in bout.before.mends | bout.after.mends:
            return True  # Its warming would slow the other side's wave.
        if bout.before.command == bout.after.command:
            return not self.holds_many_prompts
        return not self.venues.fits_two

    def lap_s(self, arrangement: Arrangement, lap: list[Wave], keeps_pauses: bool) -> float:
        """Judged by how long its waves have taken. 0 if it has played none."""
        total_s = 0.0
        for wave in lap:
            if wave.has_turn and (seen_s := self._waves_s.get(_kind(arrangement, wave))):
                total_s += sum(seen_s) / len(seen_s)
            total_s += min(wave.pause_s, LONGEST_PAUSE_S) if keeps_pauses else 0.0
        return total_s

    async def solo(self, arrangement: Arrangement, lap: list[Wave], until_s: float) -> list[Record]:
        """It stops at that time, once a wave has counted."""
        records: list[Record] = []
        api = self.manner.api_of(self.script.typical)
        async with player_for(self.venues, self.manner, arrangement, api) as player:
            for wave in lap:
                records += await self._play(player, arrangement, wave, keeps_pauses=False)
                if wave.is_counted and time.monotonic() > until_s:
                    break
        return records

    async def fight(self, bout: Bout, is_settled: IsSettled) -> None:
        lap, turns = self.lap_of(bout), itertools.count()
        play_lap = self._by_lap if self.takes_turns_by_lap(bout) else self._by_wave
        while not (await play_lap(bout, lap, turns, is_settled) or is_settled(True)):
            pass

    async def _by_wave(
        self, bout: Bout, lap: list[Wave], turns: Iterator[int], is_settled: IsSettled
    ) -> bool:
        api, thinks = self.manner.api_of(self.script.typical), bout.duel.counts_thinking
        async with (
            player_for(self.venues, self.manner, bout.after, api, thinks) as after,
            player_for(self.venues, self.manner, bout.before, api, thinks) as before,
        ):
            sides = [(before, bout.before), (after, bout.after)]
            for wave in lap:
                turn = next(turns)
                played = {
                    player: await self._play(player, arrangement, wave, bout.keeps_pauses)
                    for player, arrangement in sides
                }
                bout.duel.add(played[before], played[after], turn)
                if wave.has_turn:
                    sides.reverse()
                if wave is not lap[-1] and is_settled(False):
                    return True
        return False

    async def _by_lap(
        self, bout: Bout, lap: list[Wave], turns: Iterator[int], is_settled: IsSettled
    ) -> bool:
        api, thinks = self.manner.api_of(self.script.typical), bout.duel.counts_thinking
        turn, sides = next(turns), [bout.before, bout.after]
        is_after_first = (
            bool(turn % 2) if self.venues.fits_two else self.venues.is_running(bout.after)
        )
        played = []
        for arrangement in reversed(sides) if is_after_first else sides:
            async with player_for(self.venues, self.manner, arrangement, api, thinks) as player:
                played.append(
                    [await self._play(player, arrangement, w, bout.keeps_pauses) for w in lap]
                )
        for before, after in zip(*(reversed(played) if is_after_first else played), strict=True):
            bout.duel.add(before, after, turn)
        return False

    async def _play(
        self, player: Player, arrangement: Arrangement, wave: Wave, keeps_pauses: bool
    ) -> list[Record]:
        await self.venues.turn_to(await self.venues.venue(arrangement))
        records = await player.play(wave, keeps_pauses)
        if wave.has_turn:
            lasted_s = time.time() - min(each.due_at for each in records)
            self._waves_s.setdefault(_kind(arrangement, wave), []).append(lasted_s)
        for record in records:
            self.on_record(record)
        return records


def _kind(arrangement: Arrangement, wave: Wave) -> tuple[str, bool]:
    return repr(arrangement), wave.is_counted
