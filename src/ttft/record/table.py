"""Requests as columns, so that millions fit in memory. Every source of requests ends up here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ttft.record.record import MARKS, FailureKind

Mask = NDArray[np.bool_]
Column = NDArray[np.float32]

# Prefixes of the columns that an application names.
STAGE, SHADOWED, TAG = "stage:", "shadowed:", "tag:"
SPARED = "spared:"  # And of the tokens that each mend spared.
TEXT = np.dtypes.StringDType()


class Labels(NamedTuple):
    """A column of text, as numbers into its distinct values in the order first seen."""

    codes: NDArray[np.int32]
    names: list[str | None]

    @classmethod
    def of(cls, values: Sequence[str | None]) -> "Labels":
        numbers = {name: number for number, name in enumerate(dict.fromkeys(values))}
        return cls(np.fromiter(map(numbers.__getitem__, values), np.int32, len(values)), [*numbers])

    def among(self, names: Iterable[str | None]) -> Mask:
        wanted = set(names)
        return np.array([name in wanted for name in self.names], np.bool_)[self.codes]

    def where(self, chosen: Mask | NDArray[np.intp]) -> "Labels":
        return Labels(self.codes[chosen], self.names)

    def extended(self, values: Sequence[str | None]) -> "Labels":
        numbers = {name: number for number, name in enumerate(self.names)}
        codes = [numbers.setdefault(value, len(numbers)) for value in values]
        return Labels(np.append(self.codes, np.array(codes, np.int32)), [*numbers])

    def commonest(self) -> str | None:
        return self.names[int(np.bincount(self.codes).argmax())]

    def tolist(self) -> list[str | None]:
        return [self.names[code] for code in self.codes.tolist()]


@dataclass(slots=True)
class Columns:
    """Unknown is NaN or None, and a column that is absent is unknown throughout."""

    ids: NDArray[Any]
    numbers: dict[str, NDArray[Any]]
    labels: dict[str, Labels] = field(default_factory=dict)
    gap_rows: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    gaps_ms: Column = field(default_factory=lambda: np.zeros(0, np.float32))

    def compact(self) -> "Columns":
        """Without the marks, and with seven digits, which is enough for all but a time of day."""
        self.numbers = {
            name: values if name == "due_at" else values.astype(np.float32, copy=False)
            for name, values in self.numbers.items()
            if name not in MARKS
        }
        return self


def joined(parts: list[Columns]) -> Columns:
    """Empties the parts as it goes, so that memory is not needed twice."""
    if len(parts) == 1:
        return parts[0]
    sizes = [len(part.ids) for part in parts]
    starts = np.cumsum([0, *sizes]).tolist()
    whole = Columns(np.concatenate([np.zeros(0, TEXT), *(part.ids for part in parts)]), {})
    for name, kind in {n: v.dtype for part in parts for n, v in part.numbers.items()}.items():
        whole.numbers[name] = values = np.full(len(whole.ids), np.nan, kind)
        for part, start, size in zip(parts, starts, sizes, strict=False):
            values[start : start + size] = part.numbers.pop(name, np.nan)
    for name in dict.fromkeys(name for part in parts for name in part.labels):
        numbers: dict[str | None, int] = {}
        codes = np.zeros(len(whole.ids), np.int32)
        for part, start, size in zip(parts, starts, sizes, strict=False):
            own = part.labels.pop(name, None) or Labels(np.zeros(size, np.int32), [None])
            renumbered = [numbers.setdefault(text, len(numbers)) for text in own.names]
            codes[start : start + size] = np.array(renumbered, np.int32)[own.codes]
        whole.labels[name] = Labels(codes, [*numbers])
    rows = (part.gap_rows + start for part, start in zip(parts, starts, strict=False))
    whole.gap_rows = np.concatenate([whole.gap_rows, *rows])
    whole.gaps_ms = np.concatenate([whole.gaps_ms, *(part.gaps_ms for part in parts)])
    return whole


@dataclass(frozen=True, slots=True)
class Table:
    """Rows are in the order sent. Selecting rows copies no column."""

    columns: Columns
    rows: NDArray[np.intp]

    @classmethod
    def of(cls, columns: Columns) -> "Table":
        due_at = columns.numbers.setdefault("due_at", np.full(len(columns.ids), np.nan))
        return cls(columns, np.argsort(due_at, kind="stable"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Column:
        values = self.columns.numbers.get(name)
        return np.full(len(self), np.nan, np.float32) if values is None else values[self.rows]

    def known(self, name: str) -> Column:
        """With 0 for unknown, as a sum of phases needs."""
        values = self[name]
        values[np.isnan(values)] = 0
        return values

    def flag(self, name: str) -> Mask:
        return self[name] > 0

    def labels(self, name: str) -> Labels:
        found = self.columns.labels.get(name)
        if found is None:
            return Labels(np.zeros(len(self), np.int32), [None])
        return Labels(found.codes[self.rows], found.names)

    def has_feature(self, feature: str) -> Mask:
        labels = self.labels("features")
        return labels.among(name for name in labels.names if feature in (name or "").split(","))

    def names_after(self, prefix: str) -> list[str]:
        names = (*self.columns.numbers, *self.columns.labels)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def set(self, name: str, values: NDArray[Any] | float) -> None:
        """For these rows, in the columns that every selection shares."""
        if name not in self.columns.numbers:
            self.columns.numbers[name] = np.full(len(self.columns.ids), np.nan, np.float32)
        self.columns.numbers[name][self.rows] = values

    def set_label(self, name: str, text: str) -> None:
        if name not in self.columns.labels:
            self.columns.labels[name] = Labels(np.zeros(len(self.columns.ids), np.int32), [None])
        codes, names = self.columns.labels[name]
        if text not in names:
            names.append(text)
        codes[self.rows] = names.index(text)

    def where(self, chosen: Mask | NDArray[np.intp]) -> "Table":
        return replace(self, rows=self.rows[chosen])

    def in_step(self, label: str) -> "Table":
        return self.where(self.labels("step").among([label]))

    @property
    def due_at(self) -> NDArray[np.float64]:
        """NaN where a file does not tell when."""
        return self.columns.numbers["due_at"][self.rows]

    @property
    def lasted_ms(self) -> Column:
        """Until each ended or its client left; 0 where a file tells neither."""
        return np.fmax(self.known("e2e_ms"), self["waited_ms"])

    @property
    def ended_at(self) -> NDArray[np.float64]:
        return self.due_at + self.lasted_ms / 1000

    @property
    def ok(self) -> Mask:
        return self.labels("failure").among([None])

    @property
    def handshake_ms(self) -> Column:
        return self.known("dns_ms") + self.known("connect_ms") + self.known("tls_ms")

    @property
    def prompt_tokens(self) -> Column:
        """As the server counted them, or else as the sender did."""
        counted = self["input_tokens"]
        return np.where(np.isnan(counted), self["planned_input_tokens"], counted)

    def failures(self) -> dict[FailureKind, int]:
        codes, names = self.labels("failure")
        counts = np.bincount(codes, minlength=len(names)).tolist()
        return {FailureKind(name): n for name, n in zip(names, counts, strict=True) if name and n}

    def failure_message(self, kind: FailureKind) -> str:
        codes, names = self.labels("failure_message")
        return names[codes[self.labels("failure").among([kind.value]).argmax()]] or ""

    def token_gaps_ms(self) -> Column:
        is_selected = np.zeros(len(self.columns.ids), np.bool_)
        is_selected[self.rows] = True
        return self.columns.gaps_ms[is_selected[self.columns.gap_rows]]
