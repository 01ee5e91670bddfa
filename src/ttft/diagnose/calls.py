"""From requests as they were recorded to calls as their users met them."""

from collections import defaultdict, deque

import numpy as np

from ttft.diagnose.mended import mark_warming
from ttft.inputs.sources import Loaded
from ttft.record.record import FailureKind
from ttft.record.table import Mask, Table
from ttft.units import counted, duration

TRIED_AGAIN = "was_tried_again"  # The column that marks the tries which left the table.
_LONGEST_BACK_OFF_S = 130  # The SDKs obey a Retry-After of up to two minutes.
_INSTANTS = ("ttft_ms", "ttfv_ms", "e2e_ms", "headers_ms", "waited_ms")


def as_calls(loaded: Loaded) -> None:
    """A wait that was given up is a failure, and a retry's wait begins with the first try."""
    if loaded.info and loaded.info.examination:
        return
    mark_abandoned(loaded)
    if TRIED_AGAIN in loaded.table.columns.numbers:  # They are joined already.
        return
    mark_warming(loaded)
    tries = _join_retries(loaded.table)
    if tries.any():
        loaded.table.set(TRIED_AGAIN, tries)
        kept = loaded.table.where(~tries)
        loaded.table = kept.where(np.argsort(kept.due_at, kind="stable"))
        loaded.warnings.append(
            f"{counted(int(tries.sum()), 'request')} failed and the client tried again. Each is "
            "joined to its call, whose wait begins with the first try."
        )


def mark_abandoned(loaded: Loaded) -> None:
    """As `Record.is_abandoned`, for requests from any source."""
    if loaded.info and loaded.info.examination:  # The doctor hangs up on purpose.
        return
    table = loaded.table
    was_thinking = table.flag("reasoning_events") & np.isnan(table["ttfv_ms"])
    saw_nothing = np.isnan(table["ttft_ms"]) | was_thinking
    abandoned = table.where(table.ok & table.flag("hung_up") & saw_nothing)
    if not len(abandoned):
        return
    message = "The client gave up before any visible token came"
    if not np.isnan(abandoned["waited_ms"]).all():
        message += f", typically after {duration(float(np.nanmedian(abandoned['waited_ms'])))}"
    abandoned.set_label("failure", FailureKind.ABANDONED.value)
    abandoned.set_label("failure_message", f"{message}.")


def _join_retries(table: Table) -> Mask:
    """Returns the earlier tries. A retry has the same prompt, and says so or follows a failure."""
    keys, ok, is_try = table["prompt_key"], table.ok, np.zeros(len(table), np.bool_)
    attempts, sent_at = table["attempt"], table.due_at
    ended_at = table.ended_at
    rows = np.flatnonzero(np.isin(keys, keys[~ok])).tolist()
    # A load tester sends one prompt again and again, whatever became of the last.
    repeated, answered = set(), set()
    for row in rows:
        if keys[row] in answered:
            repeated.add(keys[row])
        if ok[row]:
            answered.add(keys[row])

    failed: defaultdict[float, deque[int]] = defaultdict(deque)
    for row in rows:
        waiting = failed[keys[row]]
        while waiting and ended_at[waiting[0]] < sent_at[row] - _LONGEST_BACK_OFF_S:
            waiting.popleft()
        if np.isnan(attempts[row]):
            tries = [] if keys[row] in repeated else list(waiting)
        else:
            tries = [each for each in waiting if attempts[each] == attempts[row] - 1]
        if (earlier := next((t for t in tries if ended_at[t] <= sent_at[row]), None)) is not None:
            waiting.remove(earlier)
            is_try[earlier] = True
            _begin_with(table.where(np.array([row])), table.where(np.array([earlier])))
        if not ok[row]:
            waiting.append(row)
    return is_try


def _begin_with(call: Table, earlier: Table) -> None:
    earlier_s = call.due_at - earlier.due_at
    for name in _INSTANTS:
        call.set(name, call[name] + 1000 * earlier_s)
    call.set("retry_ms", call.known("retry_ms") + 1000 * earlier_s)
    call.set("retries", call.known("retries") + earlier.known("retries") + 1)
    call.set("shared_age_s", call["shared_age_s"] - earlier_s)
    call.set("due_at", earlier.due_at)
    if reason := earlier.labels("failure").commonest():
        call.set_label("retried_after", reason)
