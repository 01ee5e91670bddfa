"""Putting what the ledger shows of a cause into words, beside its remedy."""

from collections.abc import Iterator

import numpy as np

from ttft.diagnose.breakdown import Source
from ttft.diagnose.finding import Cause
from ttft.diagnose.remedies import capacity_fix, fix_for, reasoning_fix
from ttft.diagnose.traffic.ledger import Ledger
from ttft.record.record import is_retrieval
from ttft.record.table import STAGE, Mask
from ttft.units import duration

_CACHEABLE_TOKENS = 1024
_SLOW_TOKENS_PER_S = 1500


def describe(ledger: Ledger, cause: Cause, target_ms: float) -> tuple[str, str]:
    """The evidence and the fix."""
    cost_ms, table, server = ledger.causes[cause], ledger.table, ledger.server
    affected = cost_ms > min(20, cost_ms.max() / 2)
    share, usual = affected.mean(), duration(float(np.median(cost_ms[affected])))
    who = "Nearly all requests" if share > 0.97 else f"{_percent(share)} of requests"

    def median(name: str) -> float:
        return float(np.median(table.known(name)[affected]))

    match cause:
        case Cause.RETRIEVAL | Cause.ORCHESTRATION:
            what = "retrieval" if cause is Cause.RETRIEVAL else "the application's other work"
            text = (
                f"{who} wait for {what}, "
                f"typically {usual}.{_largest_stage(ledger, cause, affected)}"
            )
        case Cause.RETRIES:
            text = f"{who} failed at first and were sent again, which typically took {usual}."
        case Cause.CONNECTION:
            text = f"{who} open a new connection, which typically takes {usual}."
        case Cause.NETWORK:
            text = f"{who} spend time in transport, typically {usual}."
            if median("paint_ms") > float(np.median(cost_ms[affected])) / 2:
                return (
                    f"{text} Most is between the application and the user's screen.",
                    "Serve users from nearer, see that no proxy before the application buffers "
                    "(nginx: proxy_buffering off;), and draw each token as it comes.",
                )
        case Cause.BUFFERING:
            if median("held_ms") > 0:
                return (
                    f"{who} have their first token held in the application, typically for {usual}.",
                    "Pass each token on as it comes: return a streaming response, and keep "
                    "compression and body-reading middleware off this route.",
                )
            text = f"{who} get their answer in one piece, after typically {usual} of decoding."
            return text, f"Ask for a stream. {fix_for(cause, server)}"
        case Cause.REASONING:
            return f"{who} think before answering, typically for {usual}.", reasoning_fix(server)
        case Cause.QUEUEING:
            return _queueing(ledger, f"{who} wait their turn at the server, typically {usual}")
        case Cause.HEAD_OF_LINE:
            text = (
                f"{who} are short but arrive behind a long prompt, and typically wait {usual}. "
                "Short ones that don't, hardly wait."
            )
        case Cause.COLD_START:
            pause = ledger.cold_after_ms
            after = f" after {duration(pause)} or more of idleness" if np.isfinite(pause) else ""
            text = f"{who} meet a cold server{after}, which typically adds {usual}."
        case Cause.CONTENTION:
            own = "" if ledger.is_shared else " or this traffic's own load"
            text = f"{who} are typically {usual} slower than their prompts{own} can explain."
        case Cause.CACHE_ROUTING | Cause.NO_PREFIX_CACHE:
            text = (
                f"{who} miss the prefix cache, and typically spend {usual} on "
                f"{ledger.prompts.missed_tokens:,.0f} tokens that it could serve. "
                f"{_percent(ledger.prompts.hit_share or 0)} hit it."
            )
            return text, f"{fix_for(cause, server)} {fix_for(Cause.UNSTABLE_PREFIX, server)}"
        case Cause.UNSTABLE_PREFIX:
            text = (
                f"{who} part from earlier ones in {place_of_break(ledger)}, ahead of text that "
                f"repeats. That is {_percent(median('stranded_share'))} of the prompt, and "
                f"prefilling it again typically takes {usual}."
            )
        case Cause.LONG_PROMPT:
            before = round(median("input_tokens") - median("cached_tokens"))
            before = before or round(median("planned_input_tokens"))
            after_tokens = ledger.prompts.budget_tokens
            text = (
                f"{who} have more than {after_tokens:,} tokens to prefill, typically {before:,}, "
                f"and the excess takes {usual}."
            )
            if not (ledger.prompts.has_slope or ("prefill", Source.REPORTED) in ledger.phases):
                text += (
                    " That is at most: the prompts are too alike in length to show how much of "
                    "the wait is fixed. A doctor's --profile would tell."
                )
            return text, fix_for(cause, server, before=before, after=after_tokens)
        case _:
            typical_ms = float(np.median(cost_ms)) + target_ms / 2
            text = (
                f"The server typically takes {duration(typical_ms)} with no queue, and shorter "
                "prompts would not cure that. "
                f"The gain is that of one {2 * typical_ms / target_ms:.2g} "
                "times as fast. `ttft doctor` tells the model's part from the network's."
            )
    return text, fix_for(cause, server)


def place_of_break(ledger: Ledger) -> str | None:
    """Where the most repeated text was cut off from its cache."""
    codes, names = ledger.table.labels("broke_at")
    return names[int(np.bincount(codes, ledger.table.known("stranded_share")).argmax())]


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or not share else f"{share:.1%}"


def _largest_stage(ledger: Ledger, cause: Cause, affected: Mask) -> str:
    names = {n: STAGE + n for n in ledger.table.names_after(STAGE) if is_retrieval(n)}
    if cause is Cause.ORCHESTRATION:
        names = {n: STAGE + n for n in ledger.table.names_after(STAGE) if n not in names}
        names = names and {**names, "time in no stage": "application_ms"}
    means_ms = {name: ledger.table.known(column)[affected].mean() for name, column in names.items()}
    return (
        f" The largest part is {max(means_ms, key=means_ms.__getitem__)}." if len(names) > 1 else ""
    )


def _queueing(ledger: Ledger, text: str) -> tuple[str, str]:
    inferred_ms, reported_ms = (
        float(np.sum(ledger.phases.get(("queue", source), 0)))
        for source in (Source.INFERRED, Source.REPORTED)
    )
    if inferred_ms > reported_ms + ledger.table.known("admission_ms").sum():
        text += " (inferred from prompt lengths and from what else was in flight)"
    elif held_ms := float(ledger.table.known("admission_ms").sum()):
        text += " (mostly in the proxy's queue)" * (held_ms > reported_ms)
    elif not reported_ms:
        text += " (inferred from prompt lengths alone, so the load may be someone else's)"
    at_once = ledger.most_in_flight
    if ledger.is_shared or not at_once or at_once < 2:
        return f"{text}.", capacity_fix(ledger.server, None)
    slots = fix_for(Cause.QUEUEING, ledger.server, slots=at_once)
    return (
        f"{text}, with up to {at_once} in flight.",
        f"{capacity_fix(ledger.server, None)} If it has fewer than {at_once} slots, and "
        f"`ttft doctor --concurrency {at_once}` finds compute to spare, "
        f"{slots[0].lower()}{slots[1:]}",
    )


def unpriced(
    ledger: Ledger, priced: list[Cause], is_held: bool
) -> Iterator[tuple[Cause, str, str]]:
    """Causes that show in the traffic, but whose gain it can't tell."""
    table, server, prompts = ledger.table, ledger.server, ledger.prompts
    if is_held and Cause.BUFFERING not in ledger.causes:
        text = (
            "Answers arrive in one piece, so the first token waits for the last. A doctor's "
            "--profile would tell what that costs."
        )
        yield Cause.BUFFERING, text, f"Ask for a stream. {fix_for(Cause.BUFFERING, server)}"
    if Cause.LONG_PROMPT not in priced:
        return
    is_unplanned = np.isnan(np.fmax(table["planned_cached_tokens"], table["shared_share"])).all()
    is_cacheable = np.median(table.known("input_tokens")) >= _CACHEABLE_TOKENS
    if prompts.hit_share == 0 and is_cacheable and is_unplanned:
        cached_tokens = np.median(table.known("cached_tokens"))
        cause = Cause.UNSTABLE_PREFIX if cached_tokens else Cause.NO_PREFIX_CACHE
        text = (
            f"The cache serves {cached_tokens:,.0f} tokens of a typical prompt, and no prompt much."
        )
        yield cause, f"{text} The gain depends on how much of them repeats.", fix_for(cause, server)
    if prompts.ms_per_token > 1000 / _SLOW_TOKENS_PER_S:
        text = f"Prefill runs at about {1000 / prompts.ms_per_token:,.0f} tokens a second."
        yield Cause.SLOW_PREFILL, text, fix_for(Cause.SLOW_PREFILL, server)
