"""The failures that tell against an endpoint, apart from those that the doctor provoked."""

import math
from collections import Counter
from collections.abc import Sequence

from ttft.diagnose.probes.samples import TO_EITHER_HOP
from ttft.record.record import FailureKind, Record
from ttft.record.run import Reference, Side, Step

# These are sent while others of ours are in flight.
CROWDED_STEPS = (
    Step.CACHE_BURST,
    Step.DECODE_BURST,
    Step.PREFILL_BURST,
    Step.LONG_AHEAD,
    Step.SHORT_BEHIND,
    Step.RUNNING_STREAM,
    Step.LONG_INTO_STREAM,
)
OVERLOAD = (FailureKind.RATE_LIMIT, FailureKind.OVERLOADED)


def unprovoked_failures(records: Sequence[Record], reference: Reference) -> Counter[FailureKind]:
    return Counter(
        record.failure.kind
        for record in records
        if record.failure and not _was_provoked(record, record.failure.kind, reference)
    )


def empty_answers(records: Sequence[Record], reference: Reference) -> int:
    """Those that ended with no token and no error, where our own low cap does not explain it."""
    caps = [record.planned_output_tokens or 0 for record in records if record.ttft_ms is not None]
    thinks = any(record.reasoning_tokens for record in records)
    # Some servers show nothing under a low cap, as their first tokens are markup or thought.
    least_showing_cap = min(filter(None, caps), default=math.inf if thinks else 0)
    return sum(
        not _was_provoked(record, FailureKind.ERROR, reference)
        for record in records
        if record.ok and record.ttft_ms is None and not record.hung_up
        if not _was_cut_by_cap(record, least_showing_cap)
    )


def _was_cut_by_cap(record: Record, least_showing_cap: float) -> bool:
    cap_tokens = record.planned_output_tokens
    if record.reasoning_tokens:
        return True
    if record.output_tokens:
        return cap_tokens is None or record.output_tokens >= cap_tokens
    return cap_tokens is not None and cap_tokens < least_showing_cap


def _was_provoked(record: Record, kind: FailureKind, reference: Reference) -> bool:
    # Refusing a probe is how a server tells its context's length, or the fields that it takes.
    if kind is FailureKind.TOO_LONG or record.warmup:
        return True
    if record.step == Step.WARM_UP and record.group is not None:
        return True  # The user's own request being fitted to the server, or one to the next hop.
    if record.step == Step.OWN:
        return kind is FailureKind.REJECTED  # It may make no sense without one of its traits.
    if record.step in TO_EITHER_HOP:
        return record.group == Side.BEHIND
    return kind in OVERLOAD and record.step in CROWDED_STEPS and reference.concurrency == 1
