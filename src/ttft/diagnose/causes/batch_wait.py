"""A lone request waits for a batch to fill."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.probes.pricing import Price
from ttft.units import duration


def _in_probes(price: Price) -> Iterator[Claim]:
    seen = price.seen.concurrency
    if price.seen.reference.concurrency < seen.batch_wait_size:
        text = (
            f"{seen.batch_wait_size} requests sent together start {duration(seen.batch_wait.ms)} "
            "sooner than one alone, which waits for a batch to fill."
        )
        remedies = remedies_for(
            price.seen.server,
            own="Set the batching delay of the server or its gateway to 0, or use an engine with "
            "continuous batching.",
            hosted="Choose the provider's low-latency tier, or another model.",
        )
        yield seen.batch_wait.claim(text, remedies)


CAUSE = Cause("batch-wait", _in_probes, summary="A lone request waits for a batch to fill")
