"""What else a host was asked to do just before each request."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ttft.record.record import SideCall
from ttft.record.table import Column, Labels, Mask, Table

_SAME_INSTANT_S = 0.002  # An age has seven digits.


@dataclass(frozen=True, slots=True)
class Neighbours:
    """One value for each request."""

    other_model: Labels  # The last one called on its host, if that was not its own.
    changed_options: Labels  # Since the last request to its host and model.
    others_between: Column  # Requests to its host and model since its prefix was last sent.

    def where(self, rows: NDArray[np.intp] | Mask) -> "Neighbours":
        return Neighbours(
            self.other_model.where(rows),
            self.changed_options.where(rows),
            self.others_between[rows],
        )


def neighbours_of(table: Table, side_calls: Sequence[SideCall]) -> Neighbours:
    hosts, models = table.labels("host"), table.labels("model")
    servers = hosts.codes.astype(np.int64) * len(models.names) + models.codes
    return Neighbours(
        other_model=_other_model(table, side_calls),
        changed_options=_changed_options(table.labels("options"), _previous(servers)),
        others_between=_others_between(table, servers),
    )


def _previous(keys: NDArray[np.integer]) -> NDArray[np.intp]:
    """The row before each with the same key; its own, for the first."""
    order = np.argsort(keys, kind="stable")
    previous = np.arange(len(keys))
    follows = keys[order[1:]] == keys[order[:-1]]
    previous[order[1:][follows]] = order[:-1][follows]
    return previous


def _other_model(table: Table, side_calls: Sequence[SideCall]) -> Labels:
    side_calls = [call for call in side_calls if call.kind != "tokenize"]  # That loads nothing.
    hosts = table.labels("host").extended([call.host for call in side_calls])
    models = table.labels("model").extended([call.model for call in side_calls])
    order = np.argsort(np.append(table.due_at, [c.due_at for c in side_calls]), kind="stable")
    last_codes = np.empty_like(models.codes)
    last_codes[order] = models.codes[order][_previous(hosts.codes[order])]
    # Where a file names no host, two models may well be on two.
    is_other = (last_codes != models.codes) & ~hosts.among([None])
    codes = np.where(is_other, last_codes + 1, 0)[: len(table)]
    return Labels(codes.astype(np.int32), [None, *models.names])


def _changed_options(options: Labels, previous: NDArray[np.intp]) -> Labels:
    def settings(code: int) -> set[str]:
        return set(filter(None, (options.names[code] or "").split(",")))

    changed: list[str | None] = [None] * len(previous)
    for row in np.flatnonzero(options.codes != options.codes[previous]):
        differing = settings(options.codes[row]) ^ settings(options.codes[previous[row]])
        changed[row] = ", ".join(sorted({setting.partition("=")[0] for setting in differing}))
    return Labels.of(changed)


def _others_between(table: Table, servers: NDArray[np.int64]) -> Column:
    between, ages_s = np.full(len(table), np.nan, np.float32), table["shared_age_s"]
    for server in np.unique(servers[~np.isnan(ages_s)]):
        rows = np.flatnonzero(servers == server)
        due_at = table.due_at[rows]
        since = np.searchsorted(due_at, due_at - ages_s[rows] + _SAME_INSTANT_S)
        between[rows] = np.where(np.isnan(ages_s[rows]), np.nan, np.arange(len(rows)) - since)
    return np.maximum(between, 0)
