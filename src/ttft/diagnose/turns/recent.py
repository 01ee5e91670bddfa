"""The latest turns of a stream of records, for a proxy to show as they come."""

from collections import deque
from itertools import islice

from msgspec.structs import replace

from ttft.diagnose.traffic.keeping import Assumptions
from ttft.diagnose.turns.explain import explain_turns, turns_by_row
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.inputs.sources import Loaded
from ttft.record.fingerprints import Reuse, ReuseFinder
from ttft.record.record import Record, SideCall
from ttft.record.table import Table
from ttft.record.tabulate import add_reuse, tabulate

_CONTEXT_REQUESTS = 200  # Before the latest, to explain those by.


class RecentTurns:
    """It reads each record's fingerprints once, which is most of the work for long prompts."""

    def __init__(self, limit: int = 2000, assumptions: Assumptions | None = None) -> None:
        self._kept: deque[tuple[Record, Reuse]] = deque(maxlen=limit)
        self._side_calls: deque[SideCall] = deque(maxlen=limit)
        self._finder, self._added = ReuseFinder(), 0
        self._assumptions = assumptions

    def add(self, record: Record) -> None:
        reuse = self._finder.add(record, self._added)
        self._added += 1
        self._kept.append((replace(record, fingerprints=[], body=None), reuse))

    def add_side_call(self, call: SideCall) -> None:
        self._side_calls.append(call)

    def loaded(self, count: int | None = None) -> Loaded:
        """The last `count` requests, or all that are kept. Each call makes a table of its own."""
        start = 0 if count is None else max(len(self._kept) - count, 0)
        kept = list(islice(self._kept, start, None))
        columns = tabulate(record for record, _ in kept)
        if kept:
            add_reuse(columns, [reuse for _, reuse in kept])
        side_calls = sorted(self._side_calls, key=lambda call: call.due_at)
        return Loaded(Table.of(columns.compact()), None, [], side_calls=side_calls, is_window=True)

    def turns(self) -> list[ExplainedTurn]:
        return explain_turns(self.loaded(), self._assumptions)

    def latest(self, count: int = 1) -> list[ExplainedTurn]:
        """Those that were added last, in the order in which they were added."""
        loaded = self.loaded(count + _CONTEXT_REQUESTS)
        by_row = turns_by_row(loaded, self._assumptions)
        rows = range(max(len(by_row) - count, 0), len(by_row))
        return [by_row[row] for row in rows]
