"""Searching, embedding and reranking before the model call."""

from collections.abc import Iterator

from ttft.diagnose.causes.cause import Cause
from ttft.diagnose.finding import Claim
from ttft.diagnose.traffic.books import Traffic
from ttft.record.record import is_retrieval
from ttft.record.table import STAGE
from ttft.servers.remedy import Advice

_UNDER_ONE_DEADLINE = Advice(
    "Run the sources in parallel under one deadline, cache their results, and rerank only if time "
    "remains (`ttft.Retriever` does)."
)


def _in_traffic(traffic: Traffic) -> Iterator[Claim]:
    stages = list(filter(is_retrieval, traffic.table.names_after(STAGE)))
    if met := traffic.affected_by(traffic.stages_ms(stages)):
        text = f"{met.who} wait for retrieval, typically for {met.usual}."
        text += met.largest_part({name: STAGE + name for name in stages})
        yield met.claim(text, [_UNDER_ONE_DEADLINE])


CAUSE = Cause("retrieval", in_traffic=_in_traffic, summary="Requests wait for retrieval")
