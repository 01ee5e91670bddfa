"""From a table's marks to the phases between them."""

import numpy as np

from ttft.record.record import MARKS
from ttft.record.stats import Floats
from ttft.record.table import STAGE, Columns, Labels, Mask

# Marks come from several machines, whose clocks differ a little.
_SKEW_S = 0.002


def mark_impossible(columns: Columns, is_impossible: Mask, reason: str) -> None:
    if is_impossible.any():
        blank = Labels(np.zeros(len(columns.ids), np.int32), [None])
        codes, names = columns.labels.setdefault("impossible", blank)
        codes[is_impossible & (codes == 0)] = len(names)
        names.append(reason)


def derive_from_marks(columns: Columns) -> None:
    """Figures that the table gives itself are kept."""
    numbers, unknown = columns.numbers, np.full(len(columns.ids), np.nan)
    marks = [numbers.get(name, unknown) for name in MARKS]
    received, searching, found, ready, queued, started, sent, first, completed = marks
    latest, latest_name = unknown, ""
    for name, values in zip(MARKS, marks, strict=True):
        if values is not unknown:
            reason = f"marks out of order ({name} before {latest_name})"
            mark_impossible(columns, values < latest - _SKEW_S, reason)
            latest, latest_name = np.fmax(latest, values), name

    def fill(name: str, values: Floats) -> None:
        if not np.isnan(values).all():
            numbers[name] = _first_known(numbers.get(name, unknown), values)

    def span_ms(start: Floats, end: Floats) -> Floats:
        return np.maximum((end - start) * 1000, 0)

    # A row that lacks its table's first mark would look quicker than it was.
    starts = (received, numbers.get("due_at", unknown), searching, ready, queued)
    numbers["due_at"] = due = next((each for each in starts if each is not unknown), unknown)
    has_own_phases = "application_ms" in numbers
    fill("ttft_ms", ((sent if first is unknown else first) - due) * 1000)
    fill("e2e_ms", (completed - due) * 1000)
    if not has_own_phases:
        retrieval_ms = span_ms(searching, found)
        fill(STAGE + "retrieval", retrieval_ms)
        before_ms = span_ms(due, _first_known(ready, queued, found))
        fill("application_ms", np.maximum(before_ms - np.nan_to_num(retrieval_ms), 0))
        fill("queue_ms", span_ms(_first_known(queued, ready), started))
        fill("prefill_ms", span_ms(started, _first_known(sent, first)))
        legs_ms = span_ms(ready, queued), span_ms(sent, first)
        fill("network_ms", _first_known(legs_ms[0] + legs_ms[1], *legs_ms))
    ttft_ms = numbers.get("ttft_ms", unknown)
    later_tokens = numbers.get("output_tokens", unknown) - 1
    decode_ms = numbers.get("e2e_ms", unknown) - ttft_ms
    fill("itl_ms", decode_ms / np.where(later_tokens > 0, later_tokens, np.nan))
    failures = columns.labels.get("failure")
    is_untimed = np.isnan(ttft_ms) & (failures.among([None]) if failures else True)
    mark_impossible(columns, is_untimed, "neither a TTFT nor an error")


def _first_known(values: Floats, *fallbacks: Floats) -> Floats:
    for fallback in fallbacks:
        values = np.where(np.isnan(values), fallback, values)
    return values
