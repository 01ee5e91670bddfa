"""The sender itself was late: the wait is in the load tester, and not in the server."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.traffic.books import Traffic
from ttft.servers.remedy import Advice
from ttft.units import duration

_FREE_THE_TESTER = Advice(
    "Give the load tester a core of its own, add --workers, or lower the load, and measure again. "
    "Change nothing on the server for this."
)
_LIFT_THE_CAP = Advice(
    "Requests were due faster than the client let them out. Raise its cap on requests at once "
    "(--max-concurrency in vllm bench serve) to see what the server does at this rate, or lower "
    "the rate. If it has no cap, give it a core of its own."
)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if not (met := traffic.affected_by(traffic.ledger.spent_ms("client lag"))):
        return
    text = f"{met.who} wait in the client that measured them, typically for {met.usual}."
    if traffic.client_stall_ms:
        text += (
            f" It stalled for up to {duration(traffic.client_stall_ms)} at a time, so it sent late "
            "and read late, and these records say little of the server."
        )
    is_capped = not np.isnan(traffic.table["concurrency"]).all()
    yield met.claim(text, [_LIFT_THE_CAP if is_capped else _FREE_THE_TESTER])


CAUSE = Cause(
    "client", in_traffic=_in_traffic, is_waste=True, summary="The measuring client itself runs late"
)
