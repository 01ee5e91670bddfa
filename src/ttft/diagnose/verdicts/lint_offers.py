"""Offering a mend for a finding of the lint, where a trial on the same requests bore it out."""

from collections.abc import Collection, Sequence

from ttft.diagnose.finding import Finding
from ttft.diagnose.prompts.changes import OF_A_VALUE, Why
from ttft.diagnose.prompts.mending import MendTrial
from ttft.diagnose.traffic.mend_offers import MOVES_TEXT
from ttft.mend.names import Mend
from ttft.servers.remedy import ThroughProxy, in_words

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
    """Each finding comes with its mean tokens. The trial overrules an offer from fingerprints.

    The mends that acted are judged and offered together, as one can hide what another spares.
    """
    gains = {gain.name: gain for gain in trial.gains() if gain.name in TRIED_MENDS}
    all_tokens = sum(gain.spared_tokens for gain in gains.values()) / trial.requests
    all_ms = sum(gain.gain_ms for gain in gains.values())
    left_tokens = all_tokens
    for why, mend in _MENDS.items():
        for finding, tokens in (pair for pair in findings if pair[0].why == why):
            finding.remedies = [r for r in finding.remedies if not isinstance(r, ThroughProxy)]
            spared_tokens = min(left_tokens, tokens) if mend in gains else 0
            if mend not in were_on and spared_tokens > _LEAST_SPARED_SHARE * tokens:
                left_tokens -= spared_tokens
                mean_ms = all_ms * spared_tokens / all_tokens
                others = {*were_on, *gains} - {mend}
                offer = ThroughProxy(
                    mend=mend.value,
                    gain_ms=round(mean_ms * trial.requests / gains[mend].requests, 1),
                    upstream=upstream,
                    other_mends=tuple(each.value for each in Mend if each in others),
                    note=MOVES_TEXT if Mend.CHANGING_TEXT in gains else "",
                )
                finding.remedies.append(offer)
            finding.fix = in_words(finding.remedies)
