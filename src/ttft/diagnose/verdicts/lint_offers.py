"""Offering a mend for a finding of the lint, where a trial on the same requests bore it out."""

from collections.abc import Collection, Sequence

from ttft.diagnose.finding import Finding
from ttft.diagnose.prompts.changes import OF_A_VALUE, Why
from ttft.diagnose.prompts.mending import MendTrial
from ttft.diagnose.traffic.mend_offers import MOVES_TEXT
from ttft.mend.names import Mend
from ttft.servers.remedy import Remedy, ThroughProxy, in_words

# The surest first, as what a mend spares is counted toward its findings in this order.
_MENDS: dict[str | None, Mend] = {
    **dict.fromkeys((Why.TOOL_ORDER, Why.KEY_ORDER), Mend.ORDER),
    **dict.fromkeys((*OF_A_VALUE, Why.EVIDENCE_FIRST), Mend.CHANGING_TEXT),
    Why.NO_BREAKPOINT: Mend.BREAKPOINTS,
}
TRIED_MENDS = frozenset(_MENDS.values())
_LEAST_SPARED_SHARE = 0.25  # Of a finding's tokens.


def offer_mends(
    findings: Sequence[tuple[Finding, int]],
    trial: MendTrial,
    upstream: str | None,
    were_on: Collection[str],
) -> None:
    """Each finding comes with its mean tokens. The trial overrules an offer from fingerprints."""
    gains = {gain.name: gain for gain in trial.gains()}
    left_tokens = {name: gain.spared_tokens / trial.requests for name, gain in gains.items()}
    for why, mend in _MENDS.items():
        for finding, tokens in (pair for pair in findings if pair[0].why == why):
            remedies: list[Remedy] = [
                each for each in finding.remedies if not isinstance(each, ThroughProxy)
            ]
            spared_tokens = min(left_tokens.get(mend, 0), tokens)
            if mend not in were_on and spared_tokens > _LEAST_SPARED_SHARE * tokens:
                left_tokens[mend] -= spared_tokens
                gain = gains[mend]
                token_ms = gain.gain_ms * trial.requests / gain.spared_tokens
                tokens_a_time = spared_tokens * trial.requests / gain.requests
                offer = ThroughProxy(
                    mend=mend.value,
                    gain_ms=round(token_ms * tokens_a_time, 1),
                    upstream=upstream,
                    other_mends=tuple(each.value for each in Mend if each in were_on),
                    note=MOVES_TEXT if mend is Mend.CHANGING_TEXT else "",
                )
                remedies.append(offer)
            finding.remedies, finding.fix = remedies, in_words(remedies)
