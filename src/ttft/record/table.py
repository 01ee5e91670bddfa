"""Records as columns: a hundred bytes a request, so that a long run fits in little memory."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ttft.record.file import stream_records
from ttft.record.record import FailureKind, Record, ServerTimings
from ttft.record.run import Run

Mask = NDArray[np.bool_]
Column = NDArray[np.float32]

# Past this, the gaps of only every second request are kept, then every fourth, and so on.
MAX_GAPS = 1 << 18

_OWN = (
    *("ttft_ms", "ttfv_ms", "e2e_ms", "itl_ms", "send_lag_ms"),
    *("dns_ms", "connect_ms", "tls_ms", "send_ms"),
    *(
        "input_tokens",
        "output_tokens",
        "cached_tokens",
        "planned_input_tokens",
        "planned_cached_tokens",
    ),
    *("planned_output_tokens", "warmup", "cold", "buffered", "ttft_is_upper_bound"),
)
_SERVERS = ("load_ms", "tokenize_ms", "queue_ms", "prefill_ms")
_NAMES = {name: index for index, name in enumerate((*_OWN, *_SERVERS, "step", "failure"))}
_KINDS = list(FailureKind)


@dataclass(frozen=True, slots=True)
class Table:
    """Rows are in the order sent. Unknown is NaN. Selecting rows copies no column."""

    rows: NDArray[np.intp]
    _due_at: NDArray[np.float64]
    _values: Column
    _gap_rows: NDArray[np.int32]
    _gaps_ms: Column
    steps: list[str | None]
    failure_messages: dict[FailureKind, str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Column:
        return np.asarray(self._values[self.rows, _NAMES[name]])

    def flag(self, name: str) -> Mask:
        return self[name] > 0

    def set_cold(self, mask: Mask) -> None:
        self._values[self.rows[mask], _NAMES["cold"]] = 1

    def where(self, mask: Mask) -> "Table":
        return replace(self, rows=self.rows[mask])

    def in_step(self, label: str) -> "Table":
        return self.where(self["step"] == (self.steps.index(label) if label in self.steps else -1))

    @property
    def due_at(self) -> NDArray[np.float64]:
        return self._due_at[self.rows]

    @property
    def ok(self) -> Mask:
        return np.isnan(self["failure"])

    @property
    def handshake_ms(self) -> Column:
        return np.asarray(
            sum(np.nan_to_num(self[name]) for name in ("dns_ms", "connect_ms", "tls_ms"))
        )

    def failures(self) -> dict[FailureKind, int]:
        kinds, counts = np.unique(self["failure"][~self.ok], return_counts=True)
        return {_KINDS[int(kind)]: int(count) for kind, count in zip(kinds, counts, strict=True)}

    def token_gaps_ms(self) -> Column:
        is_selected = np.zeros(len(self._due_at), np.bool_)
        is_selected[self.rows] = True
        return self._gaps_ms[is_selected[self._gap_rows]]


def to_table(records: Iterable[Record]) -> Table:
    own, servers, no_timings = attrgetter(*_OWN), attrgetter(*_SERVERS), ServerTimings()
    due_at, values, gap_rows, gaps_ms, stride = array("d"), array("f"), array("i"), array("f"), 1
    steps: dict[str | None, int] = {}
    messages: dict[FailureKind, str] = {}
    for row, record in enumerate(records):
        failure = None
        if record.failure:
            failure = _KINDS.index(record.failure.kind)
            messages.setdefault(record.failure.kind, record.failure.message)
        step = steps.setdefault(record.step, len(steps))
        fields = (*own(record), *servers(record.server or no_timings), step, failure)
        due_at.append(record.due_at)
        values.extend([math.nan if value is None else value for value in fields])
        if row % stride == 0 and not record.buffered:
            gaps_ms.extend(record.token_gaps_ms)
            gap_rows.extend([row] * len(record.token_gaps_ms))
            if len(gaps_ms) > MAX_GAPS:
                stride *= 2
                kept = np.array(gap_rows) % stride == 0
                gap_rows = array("i", np.array(gap_rows, np.int32)[kept].tobytes())
                gaps_ms = array("f", np.array(gaps_ms, np.float32)[kept].tobytes())
    return Table(
        np.argsort(due_at, kind="stable"),
        np.asarray(due_at, np.float64),
        np.asarray(values, np.float32).reshape(-1, len(_NAMES)),
        np.asarray(gap_rows, np.int32),
        np.asarray(gaps_ms, np.float32),
        list(steps),
        messages,
    )


def read_table(path: Path) -> tuple[Run, Table]:
    """The run comes without its records."""
    run = Run(None, [])
    return run, to_table(stream_records(path, run))
