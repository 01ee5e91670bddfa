"""A call failed at first, and the user waited through the pause and another try."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.traffic.books import Traffic


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("retries")):
        text = f"{met.who} failed at first and were sent again, which typically took {met.usual}."
        remedies = remedies_for(
            traffic.server,
            own="Find why the server refuses or drops these calls, and fail over to another "
            "replica at once rather than back off (the SDKs' max_retries=0).",
            hosted="Stay under the rate limit or have it raised, and fail over to another region "
            "or model at once rather than back off (the SDKs' max_retries=0).",
        )
        yield met.claim(text, remedies)


CAUSE = Cause("retries", in_traffic=_in_traffic, is_waste=True)
