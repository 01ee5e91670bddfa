"""A call failed at first, and the user waited through the pause and another try."""

from collections.abc import Iterator

from ttft.diagnose.causes import gateway
from ttft.diagnose.causes.cause import Cause, remedies_for
from ttft.diagnose.finding import Claim
from ttft.diagnose.traffic.books import Traffic
from ttft.record.record import FailureKind
from ttft.servers.remedy import Advice
from ttft.units import duration

_FIND_WHY = (
    "Find why the server refuses or drops these calls, and fail over to another replica at once "
    "rather than back off (the SDKs' max_retries=0)."
)
_UNDER_THE_LIMIT = (
    "Stay under the rate limit or have it raised, and fail over to another region or model at once "
    "rather than back off (the SDKs' max_retries=0)."
)
_SKIP_THE_DEAD = Advice(
    "If it has no such limit, its log tells why the first tries fail. Have it skip a deployment "
    "that is down (in LiteLLM: allowed_fails and cooldown_time)."
)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    if met := traffic.affected_by(traffic.ledger.spent_ms("retries")):
        reason = met.table.labels("retried_after").commonest()
        lost_ms = met.costs_ms[met.rows]
        text = (
            f"{met.who} failed at first{f' ({reason})' if reason else ''} and were silently sent "
            f"again, which added {duration(lost_ms.min())} to {duration(lost_ms.max())}."
        )
        remedies = remedies_for(
            traffic.server,
            own=_UNDER_THE_LIMIT if reason == FailureKind.RATE_LIMIT else _FIND_WHY,
            hosted=_UNDER_THE_LIMIT,
        )
        yield met.claim(text, remedies)
    if met := traffic.affected_by(traffic.ledger.spent_ms("gateway retries")):
        name = met.table.labels("gateway").commonest()
        text = (
            f"{met.who} failed at first, and {name} sent them again or elsewhere, by its own "
            f"header. That typically added {met.usual}."
        )
        yield met.claim(text, [gateway.LIFT_THE_LIMIT, _SKIP_THE_DEAD], why="in-gateway")


CAUSE = Cause(
    "retries", in_traffic=_in_traffic, is_waste=True, summary="Requests fail and are sent again"
)
