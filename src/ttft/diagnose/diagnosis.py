"""The one diagnosis: every cause looks at the evidence, and the claims that stand are ranked."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import Struct

from ttft.diagnose.causes import CAUSES
from ttft.diagnose.causes.cause import Cause, Seen
from ttft.diagnose.finding import Claim, Finding
from ttft.diagnose.ledger import Phase
from ttft.diagnose.thresholds import is_significant
from ttft.servers.remedy import in_words

AnyFinding = TypeVar("AnyFinding", bound=Finding)
Claims = list[tuple[Cause, Claim]]


class Diagnosis(Struct, kw_only=True):
    """What every command that diagnoses concludes. Each adds figures of its own."""

    verdict: str
    meets_target: bool | None  # None if too little was measured to say.
    waterfall: list[Phase]
    findings: Sequence[Finding]


def claims_on(seen: Seen) -> Claims:
    """Without those whose measured gain is small, or within its noise."""
    return [
        (cause, claim)
        for cause in CAUSES
        for claim in cause.claims_on(seen)
        if claim.error_ms is None or is_significant(claim.gain_ms or 0.0, claim.error_ms)
    ]


def standing(claims: Claims) -> Claims:
    """Those that no other claim defeats."""
    winners: dict[str | None, Claim] = {}
    for _, claim in sorted(claims, key=lambda pair: pair[1].weight * (pair[1].gain_ms or 0.0)):
        winners[claim.contest] = claim
    claims = [pair for pair in claims if not pair[1].contest or winners[pair[1].contest] is pair[1]]
    found = {cause.name for cause, _ in claims}
    return [
        (cause, claim)
        for cause, claim in claims
        if found.isdisjoint(claim.unless) and claim.needs in (None, *found)
    ]


def finding_of(cause: Cause, claim: Claim) -> Finding:
    return Finding(
        cause=cause.name,
        summary=claim.summary or cause.summary,
        gain_ms=None if claim.gain_ms is None else round(claim.gain_ms, 1),
        evidence=claim.evidence,
        fix=in_words(claim.remedies),
        remedies=list(claim.remedies),
        where=claim.where,
        why=claim.why,
    )


def ranked(findings: Iterable[AnyFinding]) -> list[AnyFinding]:
    """Largest gain first; those whose gain can't be known come last."""
    gravest = {cause.name for cause in CAUSES if cause.is_gravest}
    return sorted(findings, key=lambda each: (each.cause not in gravest, -(each.gain_ms or 0.0)))


def findings_of(claims: Claims) -> list[Finding]:
    return ranked(finding_of(cause, claim) for cause, claim in standing(claims))
