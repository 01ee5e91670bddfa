"""The columns that turns read, as one plain object for each request."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ttft.apis.tokens import BYTES_PER_TOKEN
from ttft.diagnose.calls import TRIED_AGAIN
from ttft.diagnose.mended import mendings_of
from ttft.diagnose.turns.turn import ExplainedTurn
from ttft.record.table import Column, Mask, Table

_LINKS = {"previous", "repeats", "earlier"}
_LABELS = {"host", "model", "broke_at", "broke_role", "broke_how", "broke_tools", "retried_after"}


@dataclass(slots=True, eq=False)
class ListedRequest:
    """Unknown is NaN. The last fields are filled in as the requests are placed."""

    turn: ExplainedTurn
    row: int  # In the order of the files.
    due_at: float
    first_at: float
    ended_at: float
    tokens: float  # As the server counted them, or else by an estimate.
    counted_tokens: float
    reported_cached: float
    planned_cached: float
    prompt_bytes: float
    opening_bytes: float
    shared_share: float
    stranded_share: float
    shared_age_s: float
    ending_key: float
    found_conversation: float
    found_turn: float
    found_row: float
    previous_offset: float
    repeats_offset: float
    earlier_offset: float
    prefill_ms: float
    queue_ms: float
    admission_ms: float
    retries: float
    output_tokens: float
    brings_result: bool
    changed_system_too: bool
    extends: bool
    has_tools: bool
    is_buffered: bool
    was_tried_again: bool
    host: str | None
    model: str | None
    broke_at: str | None
    broke_role: str | None
    broke_how: str | None
    broke_tools: str | None
    retried_after: str | None

    previous: "ListedRequest | None" = None  # The turn that it goes on from.
    repeats: "ListedRequest | None" = None  # The same prompt, answered before.
    earlier: "ListedRequest | None" = None  # The one that it broke from, or shares most with.

    @property
    def old_bytes(self) -> float:
        """Those that were sent before."""
        return self.prompt_bytes * min(self.shared_share + self.stranded_share, 1)

    @property
    def is_answered(self) -> bool:
        return not math.isnan(self.first_at)


def listed_requests(calls: Table) -> list[ListedRequest]:
    """In the order sent, with the failed tries that were joined to their calls."""
    tries = np.flatnonzero(calls.columns.numbers.get(TRIED_AGAIN, np.zeros(0)) > 0)
    table = Table(calls.columns, np.concatenate([tries, calls.rows]))
    # A retried call begins with its first try, but is listed where its last was sent.
    sent_at = table.due_at + np.where(_was_joined(table), table.known("retry_ms") / 1000, 0)
    table = table.where(np.argsort(sent_at, kind="stable"))
    columns = _columns(table)
    requests = [
        ListedRequest(**dict(zip(columns, values, strict=True)))
        for values in zip(*columns.values(), strict=True)
    ]
    by_row: dict[float, ListedRequest] = {each.row: each for each in requests}
    for each in requests:
        each.previous = by_row.get(each.row - each.previous_offset)
        each.repeats = by_row.get(each.row - each.repeats_offset)
        each.earlier = by_row.get(each.row - each.earlier_offset)
    return requests


def _was_joined(table: Table) -> Mask:
    return ~table.labels("retried_after").among([None])


def _columns(table: Table) -> dict[str, list[Any]]:
    numbers = {
        "row": table.rows,
        "due_at": table.due_at,
        "first_at": table.due_at + table["ttft_ms"] / 1000,
        "ended_at": np.fmax(table.ended_at, table.due_at + table["ttft_ms"] / 1000),
        "tokens": _tokens(table),
        "counted_tokens": table["input_tokens"],
        "reported_cached": table["cached_tokens"],
        "planned_cached": table["planned_cached_tokens"],
        "found_conversation": table["conversation"],
        "found_turn": table["turn"],
        "retries": table.known("retries"),
        "extends": table.flag("extends"),
        "changed_system_too": table.flag("changed_system_too"),
        "brings_result": table.flag("brings_result"),
        "has_tools": table.has_feature("tools"),
        "is_buffered": table.flag("buffered"),
        "was_tried_again": table.flag(TRIED_AGAIN),
    }
    columns = {name: values.tolist() for name, values in numbers.items()}
    columns["turn"] = list(_bare_turns(table))
    # The other fields are named as their columns are.
    for name in ListedRequest.__dataclass_fields__.keys() - columns.keys() - _LINKS:
        columns[name] = table.labels(name).tolist() if name in _LABELS else table[name].tolist()
    return columns


def _tokens(table: Table) -> Column:
    by_size = table["prompt_bytes"] / BYTES_PER_TOKEN
    tokens: Column = np.where(np.isnan(table.prompt_tokens), by_size, table.prompt_tokens)
    return tokens.round()


def _bare_turns(table: Table) -> Iterator[ExplainedTurn]:
    waits_ms = np.fmax(table["ttfv_ms"], table["ttft_ms"])
    saw_nothing = ~table.ok & np.isnan(table["ttfv_ms"])
    waits_ms = np.where(saw_nothing, np.fmax(table["waited_ms"], waits_ms), waits_ms)
    for id, due_at, wait_ms, failure, client, mendings, warming_tokens in zip(
        table.columns.ids[table.rows].tolist(),
        table.due_at.tolist(),
        waits_ms.tolist(),
        table.labels("failure").tolist(),
        table.labels("client").tolist(),
        mendings_of(table),
        table["warming_tokens"].tolist(),
        strict=True,
    ):
        yield ExplainedTurn(
            id=id,
            due_at=due_at if math.isfinite(due_at) else None,
            wait_ms=round(wait_ms, 1) if math.isfinite(wait_ms) else None,
            failure=failure,
            client=client,
            mends=mendings,
            warming_tokens=None if math.isnan(warming_tokens) else round(warming_tokens),
        )
