"""The application's own work before the model call, other than retrieval."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.traffic.books import Traffic
from ttft.record.record import is_retrieval
from ttft.record.table import STAGE
from ttft.servers.remedy import Advice

_OVERLAP = Advice(
    "Run checks and rewriting beside retrieval or the model call, rather than before them; cache "
    "what repeats; and put off whatever the prompt does not need."
)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    stages = [name for name in traffic.table.names_after(STAGE) if not is_retrieval(name)]
    if met := traffic.affected_by(
        traffic.stages_ms(stages) + traffic.ledger.spent_ms("application")
    ):
        parts = {name: STAGE + name for name in stages} | {"time in no stage": "application_ms"}
        text = f"{met.who} wait for the application's other work, typically for {met.usual}."
        yield met.claim(text + met.largest_part(parts), [_OVERLAP])


CAUSE = Cause(
    "orchestration",
    in_traffic=_in_traffic,
    summary="The application does other work before it calls the model",
)
