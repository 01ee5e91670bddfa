"""One pass over the requests, which sets each against those before it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from ttft.apis.segments import with_tools_after_system
from ttft.apis.tokens import BYTES_PER_TOKEN, size_bytes
from ttft.diagnose.prompts.breaks import Alignment, Break
from ttft.diagnose.prompts.changes import OF_A_VALUE, OF_HISTORY, Why, label_before
from ttft.diagnose.prompts.content import dead_weight, parts_of
from ttft.diagnose.prompts.history import History, Sent
from ttft.diagnose.prompts.order import reads_tools_first
from ttft.diagnose.prompts.replay import DEFAULT_FIT, Replay, Tally, Terms
from ttft.inputs.logged import Logged
from ttft.servers.caching import CacheRules
from ttft.servers.clients import client_of_request

_LEAST_TOKENS = 64  # Less than this behind a change is no reason to move it.
_LEAST_UNMARKED_TOKENS = 1024
_NEAR_MINIMUM_SHARE = 0.25  # A shorter prefix could not well be lengthened to a cache's minimum.
_LEAST_DEAD_SHARE = 0.05
_LARGE_PART_SHARE = 0.2
_GOOD_ENOUGH_SHARE = 1 / 3
_CALIBRATION_REQUESTS = 50
_MOST_VALUES = 10_000
_OVER_BUDGET = {
    "history": Why.LONG_HISTORY,
    "evidence": Why.MUCH_EVIDENCE,
    "tools": Why.MANY_TOOLS,
    "instructions": Why.LONG_INSTRUCTIONS,
}


def replay(requests: Iterable[Logged], terms: Terms) -> Replay:
    requests = iter(requests)
    totals = Replay()
    history = History()
    sample = list(islice(requests, _CALIBRATION_REQUESTS))
    tokens_per_byte = 1 / BYTES_PER_TOKEN
    if terms.count_tokens and sample:  # Tokenising all would take many times as long as the rest.
        texts = [segment.text for logged in sample for segment in logged.segments]
        bytes_with_separators = sum(map(size_bytes, texts)) + len(texts)
        tokens_per_byte = sum(map(terms.count_tokens, texts)) / bytes_with_separators
    are_tools_first = reads_tools_first(sample, terms.provider)
    for logged in chain(sample, requests):
        if not are_tools_first:
            logged = logged._replace(segments=with_tools_after_system(logged.segments))
        seen = Sent.of(logged)
        rules = terms.provider.cache_rules(logged.model, logged.body)
        if terms.min_prefix_tokens is not None:
            rules = rules._replace(min_tokens=terms.min_prefix_tokens)
        tokens = logged.tokens or size_bytes(seen.text) * tokens_per_byte
        _Visit(seen, tokens, rules, terms, totals).run(history)
        history.add(seen, rules)
    return totals


class _PartTokens(NamedTuple):
    tokens: float
    new_tokens: float
    where: str


@dataclass(slots=True)
class _Visit:
    seen: Sent
    tokens: float
    rules: CacheRules
    terms: Terms
    totals: Replay
    cached_tokens: float = 0.0  # It grows as each fault is taken to be mended.
    # What the server served beyond our model of its cache. No fault can have cost those.
    unforeseen_tokens: float = 0.0
    _noted: set[Why] = field(default_factory=set)

    @property
    def tokens_per_char(self) -> float:
        return self.tokens / len(self.seen.text)

    def run(self, history: History) -> None:
        shared, nearest = history.longest(self.seen)
        self._count()
        self._serve(history, shared)
        repeats = [(0, shared)]
        extends_one = nearest and shared >= max(len(nearest.text), len(self.seen.text) / 2)
        is_growth = extends_one or history.is_next_turn(self.seen)
        if not is_growth and (best := self._align(history, shared, nearest)):
            self._note_breaks(best)
            repeats += best.repeats
        self._note_dead_weight(repeats)
        self._note_excess(self._parts(repeats))

    def _count(self) -> None:
        logged, totals = self.seen.logged, self.totals
        totals.requests += 1
        totals.counted_requests += logged.tokens is not None
        totals.timed_requests += logged.at_s is not None
        totals.tokens += self.tokens
        totals.models[logged.model] += 1
        if logged.client:
            totals.clients[logged.client] += 1
        elif client := client_of_request({}, logged.segments):
            totals.clients[client.name] += 1

    def _align(self, history: History, shared: int, nearest: Sent | None) -> Alignment | None:
        """Aligning is most of the work, so the likeliest look-alike that explains much will do."""
        seen = self.seen
        kin = history.kin(seen)
        tried = []
        for earlier in history.look_alikes(seen, nearest):
            tried.append(Alignment(seen, earlier, shared, kin).run())
            if tried[-1].repeated_chars >= _GOOD_ENOUGH_SHARE * (len(seen.text) - shared):
                break
        return max(tried, key=lambda each: each.repeated_chars, default=None)

    def _serve(self, history: History, shared: int) -> None:
        seen, rules = self.seen, self.rules
        fresh = history.unexpired(seen, shared, rules)
        marked = history.at_breakpoints(seen, fresh, rules) if rules.marker else fresh
        foreseen_tokens = marked * self.tokens_per_char // rules.step_tokens * rules.step_tokens
        if foreseen_tokens < rules.min_tokens:
            foreseen_tokens = 0
        self.cached_tokens = foreseen_tokens
        if seen.logged.cached_tokens is not None:
            self.cached_tokens = min(seen.logged.cached_tokens, self.tokens)
            self.unforeseen_tokens = max(self.cached_tokens - foreseen_tokens, 0)
        self.totals.served_tokens += self.cached_tokens
        self.totals.prefill_ms += self.terms.prefill_ms(self.tokens, self.cached_tokens)
        self._note_broken_rules(shared, fresh, foreseen_tokens)

    def _note_broken_rules(self, shared: int, fresh: int, foreseen_tokens: float) -> None:
        """Of the `shared` characters, the `fresh` ones had not expired."""
        rules, segments = self.rules, self.seen.logged.segments
        shared_tokens = shared * self.tokens_per_char
        fresh_tokens = fresh * self.tokens_per_char
        whole_segments = sum(end <= shared for end in self.seen.ends)
        where = segments[max(whole_segments - 1, 0)].where
        if shared_tokens < rules.min_tokens:
            if shared_tokens >= _NEAR_MINIMUM_SHARE * rules.min_tokens:
                self._regain(Why.TOO_SHORT, where, shared_tokens)
            return
        unmarked_tokens = fresh_tokens - foreseen_tokens
        is_much_unmarked = not foreseen_tokens or unmarked_tokens >= _LEAST_UNMARKED_TOKENS
        if rules.marker and fresh_tokens >= rules.min_tokens and is_much_unmarked:
            has_marks = any(segment.is_breakpoint for segment in segments)
            why = Why.MISPLACED_BREAKPOINT if has_marks else Why.NO_BREAKPOINT
            self._regain(why, where, unmarked_tokens)
        if shared_tokens - fresh_tokens >= _LEAST_TOKENS:
            self._regain(Why.EXPIRED, where, shared_tokens - fresh_tokens)

    def _note_breaks(self, alignment: Alignment) -> None:
        behind_chars = alignment.repeated_chars
        for each in alignment.breaks:
            self.seen.has_rewritten_history |= each.why in OF_HISTORY and behind_chars > 0
            # Folding history now and then is the cure, so only twice running counts.
            is_fold = each.why in OF_HISTORY and not each.edits_result
            is_excused = is_fold and not alignment.earlier.has_rewritten_history
            if behind_chars * self.tokens_per_char >= _LEAST_TOKENS and not is_excused:
                self._note_break(each, alignment.earlier)
            behind_chars -= each.repeated_chars

    def _note_break(self, found: Break, earlier: Sent) -> None:
        why, where = found.why, found.segment.where
        if why in OF_A_VALUE and len(self.totals.values) < _MOST_VALUES:
            label = label_before(found.segment.text, found.at)
            why = self.totals.values.setdefault((where, label), why)
        tally = self._regain(why, where, found.repeated_chars * self.tokens_per_char)
        if tally is None:
            return
        tally.roles[where] = found.segment.role
        tally.edited_results += found.edits_result
        if tally.example_place != tally.usual_place:
            tally.lines = (self.seen.logged.line, earlier.logged.line)
            tally.excerpts = found.excerpts()
            tally.example_place = where

    def _note_dead_weight(self, repeats: list[tuple[int, int]]) -> None:
        for why, segment, chars, sample in dead_weight(self.seen, repeats):
            tokens = chars * self.tokens_per_char
            if tokens >= _LEAST_DEAD_SHARE * self.tokens:
                tally = self._cut(why, segment.where, tokens, uncached_tokens=tokens)
                tally.excerpts = tally.excerpts or (" ".join(sample.split()),)

    def _parts(self, repeats: list[tuple[int, int]]) -> dict[str, _PartTokens]:
        """Also adds them to the totals."""
        parts: dict[str, _PartTokens] = {}
        for name, segment, chars, new_chars in parts_of(self.seen, repeats):
            if chars:
                so_far = parts.get(name, _PartTokens(0.0, 0.0, segment.where))
                parts[name] = _PartTokens(
                    tokens=so_far.tokens + chars * self.tokens_per_char,
                    new_tokens=so_far.new_tokens + new_chars * self.tokens_per_char,
                    where=so_far.where,
                )
        for name, part in parts.items():
            self.totals.parts[name] = self.totals.parts.get(name, 0.0) + part.tokens
        return parts

    def _note_excess(self, parts: dict[str, _PartTokens]) -> None:
        """The large parts share the cut to the budget."""
        excess_tokens = self.tokens - (self.terms.budget_tokens or self.tokens)
        if excess_tokens <= 0:
            return
        large = {
            name: part
            for name, part in parts.items()
            if name in _OVER_BUDGET and part.tokens > _LARGE_PART_SHARE * self.tokens
        }
        for name, part in large.items():
            share = min(excess_tokens / sum(each.tokens for each in large.values()), 1.0)
            why = _OVER_BUDGET[name]
            tally = self._cut(why, part.where, part.tokens * share, part.new_tokens * share)
            # Text that is cached still costs a little: each new token attends to it.
            cut_cached_tokens = (part.tokens - part.new_tokens) * share
            pairs = 2 * cut_cached_tokens * (self.tokens - self.cached_tokens)
            tally.ms += (self.terms.fit or DEFAULT_FIT).c_ms_per_token_squared * pairs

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

    def _regain(self, why: Why, where: str, tokens: float) -> Tally | None:
        """None if the server says that it served these tokens after all."""
        served_tokens = min(self.unforeseen_tokens, tokens)
        self.unforeseen_tokens -= served_tokens
        tokens -= served_tokens
        if served_tokens and tokens < _LEAST_TOKENS:
            return None
        before = self.cached_tokens
        self.cached_tokens = min(before + tokens, self.tokens)
        tally = self._tally(why, where, tokens, self.terms.prefill_ms(self.cached_tokens, before))
        tally.regained_tokens += self.cached_tokens - before
        return tally

    def _cut(self, why: Why, where: str, tokens: float, uncached_tokens: float) -> Tally:
        saved_ms = self.terms.prefill_ms(self.tokens, self.tokens - uncached_tokens)
        return self._tally(why, where, tokens, saved_ms)
