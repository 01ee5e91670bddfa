"""A service-level objective, as written on the command line and kept with a run."""

import re
from dataclasses import dataclass

from ttft.errors import InputError

_LATENCY = re.compile(r"(ttft|ttfv|itl|tpot|e2e)\.p(\d{1,2}(?:\.\d+)?)<=?(\d*\.?\d+)(ms|s)")
_ERRORS = re.compile(r"errors<=?(\d*\.?\d+)%")


@dataclass(frozen=True, slots=True)
class Objective:
    text: str
    metric: str
    share: float
    limit_ms: float


@dataclass(frozen=True, slots=True)
class Slo:
    text: str
    objectives: tuple[Objective, ...]
    failed_share: float  # At most this share of requests may fail.

    @classmethod
    def parse(cls, text: str) -> "Slo":
        objectives, failed_share = [], 0.0
        clauses = "".join(text.lower().split()).strip(",").split(",")
        for clause in clauses:
            if (match := _LATENCY.fullmatch(clause)) and float(match[2]):
                limit_ms = float(match[3]) * (1000 if match[4] == "s" else 1)
                objectives.append(Objective(clause, match[1], float(match[2]) / 100, limit_ms))
            elif match := _ERRORS.fullmatch(clause):
                failed_share = float(match[1]) / 100
            else:
                raise InputError(
                    f"Can't read {clause!r} in --slo. Write it like ttft.p95<500ms,itl.p95<50ms,"
                    "errors<1%; the metrics are ttft, ttfv, itl, tpot and e2e."
                )
        return cls(",".join(clauses), tuple(objectives), failed_share)
