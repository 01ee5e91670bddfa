"""From the tallies of a replay to findings."""

import re
from typing import NamedTuple

from msgspec import Struct

from ttft.diagnose.finding import Cause, Finding, ranked
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.content import PARTS
from ttft.diagnose.prompts.replay import Tally, Terms, Totals
from ttft.units import counted


class _Kind(NamedTuple):
    cause: Cause
    least_requests: int
    least_share: float  # Each new tenant or conversation misses once, and that is no fault.
    seen: str
    fix: str


_UNSTABLE, _UNCACHED, _LONG = Cause.UNSTABLE_PREFIX, Cause.NO_PREFIX_CACHE, Cause.LONG_PROMPT
_MOVE = "Move it after all that repeats, into the last message"
_FOLD = (
    "Fold old turns in large steps, "
    "so that the prefix holds for many turns (ttft.PromptBudget does)."
)
_FILTER = "The gain assumes that a quarter is kept."
_KINDS = {
    Why.TIMESTAMP: _Kind(
        *(_UNSTABLE, 1, 0.02, "A timestamp changes ahead of text that repeats"),
        f"{_MOVE}, or give only the date.",
    ),
    Why.RANDOM_ID: _Kind(
        *(_UNSTABLE, 2, 0.02, "An id changes ahead of text that repeats"),
        f"{_MOVE}, or into the request's metadata.",
    ),
    Why.USER_NAME: _Kind(
        *(_UNSTABLE, 2, 0.01, "A user's name comes ahead of text that all users share"),
        "Put what is particular to a user after the shared instructions.",
    ),
    Why.VALUE: _Kind(_UNSTABLE, 2, 0.3, "A value changes ahead of text that repeats", f"{_MOVE}."),
    Why.TOOL_ORDER: _Kind(
        *(_UNSTABLE, 1, 0, "The same tools come in a changing order"), "Sort the tools by name."
    ),
    Why.KEY_ORDER: _Kind(
        *(_UNSTABLE, 1, 0, "The same JSON comes with its keys in a changing order"),
        "Serialise it with sorted keys.",
    ),
    Why.TOOL_SET: _Kind(
        *(_UNSTABLE, 2, 0.3, "The set of tools changes, and tools come first in a prompt"),
        "Send one set throughout, or a few fixed ones, and steer with tool_choice.",
    ),
    Why.EVIDENCE_FIRST: _Kind(
        *(_UNSTABLE, 2, 0.3, "Retrieved or other changing text comes ahead of text that repeats"),
        "Put instructions and history first, and the evidence in the last message.",
    ),
    Why.SLIDING: _Kind(
        _UNSTABLE, 2, 0.05, "History slides: the oldest turn goes at every turn", _FOLD
    ),
    Why.REWRITTEN: _Kind(
        _UNSTABLE, 2, 0.05, "History or its summary is rewritten at every turn", _FOLD
    ),
    Why.TOO_SHORT: _Kind(
        *(
            _UNCACHED,
            1,
            0.4,
            "The shared prefix is under the provider's minimum of {minimum:,} tokens",
        ),
        "Move more that is stable, such as examples or tools, into the prefix.",
    ),
    Why.EXPIRED: _Kind(
        *(
            _UNCACHED,
            1,
            0.1,
            "A prefix comes again after its {minutes:g} minutes of retention have passed",
        ),
        "{longer}Or refresh it with a small request before it expires.",
    ),
    Why.NO_BREAKPOINT: _Kind(
        *(_UNCACHED, 1, 0.1, "A prefix repeats, but no {marker} asks for it to be cached"),
        "Put {marker} on this block, the last that repeats.",
    ),
    Why.MISPLACED_BREAKPOINT: _Kind(
        *(_UNCACHED, 1, 0.3, "A prefix repeats, but {marker} is not at its end"),
        "Put {marker} on the last block that repeats, and keep changing text out of that block.",
    ),
    Why.REPEATS: _Kind(
        _LONG, 1, 0.15, "A passage is repeated within a prompt", "Send each passage once."
    ),
    Why.LOGS: _Kind(
        *(_LONG, 1, 0.1, "Raw logs fill the prompt"), f"Send only the lines that matter. {_FILTER}"
    ),
    Why.JSON_DUMP: _Kind(
        *(_LONG, 1, 0.1, "A JSON dump fills the prompt"),
        f"Send only the fields and rows needed. {_FILTER}",
    ),
    Why.LONG_HISTORY: _Kind(_LONG, 1, 0.05, "History takes the prompt over the budget", _FOLD),
    Why.MUCH_EVIDENCE: _Kind(
        *(_LONG, 1, 0.05, "Evidence takes the prompt over the budget"),
        "Send only the best passages.",
    ),
    Why.MANY_TOOLS: _Kind(
        *(_LONG, 1, 0.05, "Tool schemas take the prompt over the budget"),
        "Send only the relevant tools.",
    ),
    Why.LONG_INSTRUCTIONS: _Kind(
        *(_LONG, 1, 0.05, "Instructions take the prompt over the budget"), "Shorten them."
    ),
}
_HOSTED = {"openai": r"gpt-\d|o\d\b", "anthropic": "claude", "gemini": "gemini"}


class LintFinding(Finding):
    """The gain and the tokens are means over all requests, and assume earlier changes mended."""

    where: str
    why: Why
    tokens: int
    requests: int
    lines: tuple[int, ...]
    excerpts: tuple[str, ...]


class LintReport(Struct):
    verdict: str
    requests: int
    mean_tokens: int
    tokens_are_estimated: bool
    cached_share: float
    cacheable_share: float
    prefill_ms: float
    prefix_gain_ms: float  # Of mending all that keeps the cache from serving.
    parts: dict[str, int]
    findings: list[LintFinding]
    warnings: list[str]


def report(totals: Totals, terms: Terms) -> LintReport:
    count = totals.requests
    faults = {
        why: tally
        for why, tally in totals.faults.items()
        if tally.requests >= max(_KINDS[why].least_requests, _KINDS[why].least_share * count)
    }
    # A prefix that a change cuts short is not too short in itself.
    if any(_KINDS[why].cause is _UNSTABLE for why in faults):
        faults.pop(Why.TOO_SHORT, None)
    findings = ranked(_finding(why, tally, count) for why, tally in faults.items())
    now = totals.served_tokens / totals.tokens
    could = now + sum(tally.regained_tokens for tally in faults.values()) / totals.tokens
    verdict = f"A cache serves {now:.0%} of the prompt tokens"
    verdict += (
        f", and could serve {could:.0%}." if could > now + 0.005 else ", which is all that it can."
    )
    return LintReport(
        verdict=verdict,
        requests=count,
        mean_tokens=round(totals.tokens / count),
        tokens_are_estimated=totals.counted_requests < count,
        cached_share=round(now, 4),
        cacheable_share=round(could, 4),
        prefill_ms=round(totals.prefill_ms / count, 1),
        prefix_gain_ms=round(sum(f.gain_ms or 0 for f in findings if f.cause is not _LONG), 1),
        parts={name: round(totals.parts.get(name, 0) / count) for name in PARTS},
        findings=findings,
        warnings=_warnings(totals, terms),
    )


def _finding(why: Why, tally: Tally, count: int) -> LintFinding:
    kind, rules = _KINDS[why], tally.rules
    values = {
        "minimum": rules.min_tokens,
        "minutes": (rules.retention_s or 0) / 60,
        "longer": f"{rules.longer_retention or 'Batch such requests together.'} ",
        "marker": rules.marker,
    }
    evidence = (
        f"{kind.seen.format(**values)}, in {tally.requests:,} of {counted(count, 'request')}, "
        f"for {tally.tokens / tally.requests:,.0f} tokens each."
    )
    return LintFinding(
        *(kind.cause, round(tally.ms / count, 1), evidence, kind.fix.format(**values)),
        where=tally.places.most_common(1)[0][0],
        why=why,
        tokens=round(tally.tokens / count),
        requests=tally.requests,
        lines=tally.lines,
        excerpts=tally.excerpts,
    )


def _warnings(totals: Totals, terms: Terms) -> list[str]:
    warnings, model = [], totals.models.most_common(1)[0][0]
    if totals.requests < 5:
        warnings.append(f"With only {counted(totals.requests, 'request')}, little can be told.")
    if terms.provider is None:
        warnings += (
            "Any shared prefix is taken to be cached. For this model's own rules, "
            f"add --provider {name}."
            for name, pattern in _HOSTED.items()
            if re.match(pattern, model)
        )
    elif terms.provider in ("openai", "anthropic", "ollama") and not totals.timed_requests:
        warnings.append(
            "The requests have no timestamp, so none is taken to come after its cache expired."
        )
    return warnings
