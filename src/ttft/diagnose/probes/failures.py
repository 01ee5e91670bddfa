"""The failures that tell against an endpoint, apart from those that the doctor provoked."""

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
