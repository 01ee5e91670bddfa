"""One pass over the requests, adding up what a cache serves and what keeps it from more."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from ttft.apis.tokens import BYTES_PER_TOKEN, size_bytes
from ttft.diagnose.finding import Claim
from ttft.diagnose.prompts.breaks import Alignment
from ttft.diagnose.prompts.changes import Why
from ttft.diagnose.prompts.content import dead_weight, parts_of
from ttft.diagnose.prompts.history import History, Sent
from ttft.inputs.logged import Logged
from ttft.record.profile import PrefillFit
from ttft.servers.caching import CacheRules
from ttft.servers.known import UNKNOWN
from ttft.servers.remedy import Advice
from ttft.servers.server import Server
from ttft.units import counted

DEFAULT_TOKENS_PER_S = 5000
_DEFAULT_FIT = PrefillFit(0.0, 1000 / DEFAULT_TOKENS_PER_S, 0.0, 0)
# Less than this behind a change is no reason to move it.
_LEAST_TOKENS = 64
_LEAST_UNMARKED_TOKENS = 1024
_LEAST_DEAD_SHARE = 0.05
_GOOD_ENOUGH_SHARE = 1 / 3
_CALIBRATION_REQUESTS = 50
_OVER_BUDGET = {
    "history": Why.LONG_HISTORY,
    "evidence": Why.MUCH_EVIDENCE,
    "tools": Why.MANY_TOOLS,
    "instructions": Why.LONG_INSTRUCTIONS,
}


@dataclass(frozen=True, slots=True)
class Terms:
    fit: PrefillFit | None = None
    provider: Server = UNKNOWN
    min_prefix_tokens: int | None = None
    budget_tokens: int | None = None
    count_tokens: Callable[[str], int] | None = None

    def prefill_ms(self, input_tokens: float, cached_tokens: float) -> float:
        return (self.fit or _DEFAULT_FIT).prefill_ms(input_tokens, cached_tokens)


@dataclass(slots=True)
class Tally:
    """One kind of fault, over all requests."""

    lines: tuple[int, ...]  # Of an example, then of the request that it is set against.
    excerpts: tuple[str, ...]
    rules: CacheRules
    requests: int = 0
    tokens: float = 0.0
    ms: float = 0.0
    regained_tokens: float = 0.0  # By the cache, as against cut from the prompt.
    places: Counter[str] = field(default_factory=Counter)
    example_place: str = ""


class Fault(NamedTuple):
    """How a cause speaks of one of its kinds, and how common that must be. See `Replay.claims`."""

    seen: str
    advice: str
    least_share: float = 0.0
    least_requests: int = 1


@dataclass(slots=True)
class Replay:
    requests: int = 0
    counted_requests: int = 0  # Those whose tokens the server had counted.
    timed_requests: int = 0
    tokens: float = 0.0
    served_tokens: float = 0.0
    prefill_ms: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)
    faults: dict[Why, Tally] = field(default_factory=dict)
    models: Counter[str] = field(default_factory=Counter)

    def claims(self, faults: dict[Why, Fault]) -> Iterator[Claim]:
        """A fault's words may name the cache's {minimum}, {minutes}, {longer} and {marker}."""
        for why, fault in faults.items():
            tally = self.faults.get(why)
            least_requests = max(fault.least_requests, fault.least_share * self.requests)
            if tally is None or tally.requests < least_requests:
                continue
            rules = {
                "minimum": tally.rules.min_tokens,
                "minutes": (tally.rules.retention_s or 0) / 60,
                "longer": tally.rules.longer_retention or "Batch such requests together.",
                "marker": tally.rules.marker,
            }
            evidence = (
                f"{fault.seen.format(**rules)}, in {tally.requests:,} of "
                f"{counted(self.requests, 'request')}, "
                f"for {tally.tokens / tally.requests:,.0f} tokens each."
            )
            yield Claim(
                evidence,
                [Advice(fault.advice.format(**rules))],
                gain_ms=tally.ms / self.requests,
                where=tally.places.most_common(1)[0][0],
                why=why,
            )


def replay(requests: Iterable[Logged], terms: Terms) -> Replay:
    requests = iter(requests)
    totals, history = Replay(), History()
    sample = list(islice(requests, _CALIBRATION_REQUESTS))
    tokens_per_byte = 1 / BYTES_PER_TOKEN
    if terms.count_tokens:  # Tokenising them all would take many times as long as the rest.
        texts = [segment.text for logged in sample for segment in logged.segments]
        bytes_with_separators = sum(map(size_bytes, texts)) + len(texts)
        tokens_per_byte = sum(map(terms.count_tokens, texts)) / bytes_with_separators
    for logged in chain(sample, requests):
        seen, rules = Sent.of(logged), terms.provider.cache_rules(logged.model, logged.body)
        if terms.min_prefix_tokens is not None:
            rules = rules._replace(min_tokens=terms.min_prefix_tokens)
        size = size_bytes(seen.text)
        _Visit(seen, logged.tokens or size * tokens_per_byte, rules, terms, totals).run(history)
        history.add(seen, rules)
    return totals


@dataclass(slots=True)
class _Visit:
    seen: Sent
    tokens: float
    rules: CacheRules
    terms: Terms
    totals: Replay
    cached: float = 0.0  # In tokens. It grows as each fault is taken to be mended.
    _noted: set[Why] = field(default_factory=set)

    @property
    def per_char(self) -> float:
        return self.tokens / len(self.seen.text)

    def run(self, history: History) -> None:
        seen, totals = self.seen, self.totals
        shared, nearest = history.longest(seen)
        self._serve(history, shared)
        totals.requests += 1
        totals.counted_requests += seen.logged.tokens is not None
        totals.timed_requests += seen.logged.at_s is not None
        totals.models[seen.logged.model] += 1
        totals.tokens += self.tokens
        repeats = [(0, shared)]
        is_growth = nearest and shared >= len(nearest.text) and shared >= len(seen.text) / 2
        if not is_growth and (best := self._align(history, shared, nearest)):
            self._note_breaks(best)
            repeats += best.repeats
        self._note_content(repeats)

    def _align(self, history: History, shared: int, nearest: Sent | None) -> Alignment | None:
        """Aligning is most of the work, so the likeliest look-alike that explains much will do."""
        seen, kin, tried = self.seen, history.kin(self.seen), []
        for earlier in history.look_alikes(seen, nearest):
            tried.append(Alignment(seen, earlier, shared, kin).run())
            if tried[-1].repeated_chars >= _GOOD_ENOUGH_SHARE * (len(seen.text) - shared):
                break
        return max(tried, key=lambda each: each.repeated_chars, default=None)

    def _serve(self, history: History, shared: int) -> None:
        seen, rules, per_char = self.seen, self.rules, self.per_char
        fresh = history.unexpired(seen, shared, rules)
        marked = history.at_breakpoints(seen, fresh, rules) if rules.marker else fresh
        served = marked * per_char // rules.step_tokens * rules.step_tokens
        self.cached = served = served if served >= rules.min_tokens else 0
        self.totals.served_tokens += served
        self.totals.prefill_ms += self.terms.prefill_ms(self.tokens, served)
        whole = sum(end <= shared for end in seen.ends)
        where = seen.logged.segments[max(whole - 1, 0)].where
        if shared * per_char < rules.min_tokens:
            if shared * per_char >= rules.min_tokens / 4:
                self._regain(Why.TOO_SHORT, where, shared * per_char)
        else:
            unmarked = fresh * per_char - served
            if (
                rules.marker
                and fresh * per_char >= rules.min_tokens
                and (not served or unmarked >= _LEAST_UNMARKED_TOKENS)
            ):
                has_marks = any(segment.is_breakpoint for segment in seen.logged.segments)
                self._regain(
                    Why.MISPLACED_BREAKPOINT if has_marks else Why.NO_BREAKPOINT, where, unmarked
                )
            if (shared - fresh) * per_char >= _LEAST_TOKENS:
                self._regain(Why.EXPIRED, where, (shared - fresh) * per_char)

    def _note_breaks(self, alignment: Alignment) -> None:
        behind_chars = alignment.repeated_chars
        for each in alignment.breaks:
            is_history = each.why in (Why.SLIDING, Why.REWRITTEN)
            self.seen.has_rewritten_history |= is_history and behind_chars > 0
            # Folding history now and then is the cure, so only twice running counts.
            is_excused = is_history and not alignment.earlier.has_rewritten_history
            if behind_chars * self.per_char >= _LEAST_TOKENS and not is_excused:
                tally = self._regain(
                    each.why, each.segment.where, each.repeated_chars * self.per_char
                )
                if not tally.excerpts or tally.example_place != tally.places.most_common(1)[0][0]:
                    tally.lines = (self.seen.logged.line, alignment.earlier.logged.line)
                    tally.excerpts = each.excerpts()
                    tally.example_place = each.segment.where
            behind_chars -= each.repeated_chars

    def _note_content(self, repeats: list[tuple[int, int]]) -> None:
        per_char, parts = self.per_char, self.totals.parts
        sizes: dict[str, tuple[float, float, str]] = {}
        for name, segment, chars, new_chars in parts_of(self.seen, repeats):
            parts[name] = parts.get(name, 0.0) + chars * per_char
            if chars:
                size, new, where = sizes.get(name, (0.0, 0.0, segment.where))
                sizes[name] = size + chars * per_char, new + new_chars * per_char, where
        for why, segment, chars, sample in dead_weight(self.seen, repeats):
            if chars * per_char >= _LEAST_DEAD_SHARE * self.tokens:
                tally = self._cut(why, segment.where, chars * per_char, chars * per_char)
                tally.excerpts = tally.excerpts or (" ".join(sample.split()),)
        excess = self.tokens - (self.terms.budget_tokens or self.tokens)
        large = {n: s for n, s in sizes.items() if n in _OVER_BUDGET and s[0] > self.tokens / 5}
        if excess <= 0:
            return
        for name, (size, new, where) in large.items():
            share = min(excess / sum(each[0] for each in large.values()), 1.0)
            # Text that is cached still costs a little: each new token attends to it.
            tally = self._cut(_OVER_BUDGET[name], where, size * share, new * share)
            attended = (size - new) * share * 2 * (self.tokens - self.cached)
            tally.ms += (self.terms.fit or _DEFAULT_FIT).c_ms_per_token_squared * attended

    def _tally(self, why: Why, where: str, tokens: float, ms: float) -> Tally:
        tally = self.totals.faults.get(why)
        if tally is None:
            tally = self.totals.faults[why] = Tally((self.seen.logged.line,), (), self.rules)
        if why not in self._noted:
            self._noted.add(why)
            tally.requests += 1
        tally.tokens += tokens
        tally.ms += ms
        tally.places[where] += 1
        return tally

    def _regain(self, why: Why, where: str, tokens: float) -> Tally:
        before, self.cached = self.cached, min(self.cached + tokens, self.tokens)
        tally = self._tally(why, where, tokens, self.terms.prefill_ms(self.cached, before))
        tally.regained_tokens += self.cached - before
        return tally

    def _cut(self, why: Why, where: str, tokens: float, uncached_tokens: float) -> Tally:
        saved_ms = self.terms.prefill_ms(self.tokens, self.tokens - uncached_tokens)
        return self._tally(why, where, tokens, saved_ms)
