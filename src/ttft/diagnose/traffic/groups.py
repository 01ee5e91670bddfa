"""Which requests are diagnosed together."""

import numpy as np

from ttft.diagnose.traffic.patterns import column_of, dimensions_of
from ttft.errors import InputError
from ttft.record.table import Mask, Table

_MAX_GROUPS = 20
_THINKING_SHARE = 0.2  # Of a model's requests, for it to count as a reasoning model.
# A visible token this much later than the first shows thinking that no count tells of.
_LATER_FACTOR, _LATER_MS = 1.5, 100


def groups_of(
    table: Table, is_timed: Mask, by: str | None, warnings: list[str]
) -> list[tuple[str | None, Mask]]:
    """Reasoning models apart from others, and by a dimension if asked. The most answered first."""
    models = table.labels("model").codes
    thinks = table.flag("reasoning_tokens") | table.flag("reasoning_events")
    thinks |= table["ttfv_ms"] > _LATER_FACTOR * table["ttft_ms"] + _LATER_MS
    shares = np.bincount(models, thinks) / np.maximum(np.bincount(models, is_timed), 1)
    keys = (shares[models] >= _THINKING_SHARE).astype(np.int64)
    values: list[str | None] = [None]
    if by is not None:
        if column_of(table, by) not in table.columns.labels:
            known = ", ".join(dimensions_of(table)) or "none"
            raise InputError(f"These requests have no {by!r} to group by. They have: {known}.")
        codes, values = table.labels(column_of(table, by))
        keys += 2 * codes
    counts = np.bincount(keys[is_timed], minlength=2 * len(values))
    present = [int(key) for key in np.argsort(-counts, kind="stable") if counts[key]]
    if len(present) > _MAX_GROUPS:
        warnings.append(f"Only the {_MAX_GROUPS} largest of {len(present):,} groups are shown.")

    def name_of(key: int) -> str | None:
        value, is_reasoning = divmod(key, 2)
        parts = [f"{by} {values[value] or 'unknown'}"] if by else []
        if counts[2 * value] and counts[2 * value + 1]:
            parts.append("reasoning models" if is_reasoning else "other models")
        return ", ".join(parts) or None

    if len(present) == 1 and by is None:  # Then also those of a model that never answered.
        return [(None, np.ones(len(table), np.bool_))]
    failed = np.bincount(keys[~table.ok], minlength=len(counts))
    for key in np.flatnonzero((failed > 0) & (counts == 0))[:_MAX_GROUPS].tolist():
        warnings.append(
            f"No request of {name_of(key) or 'one model'} was answered: {failed[key]:,} failed."
        )
    return [(name_of(key), keys == key) for key in present[:_MAX_GROUPS]]
