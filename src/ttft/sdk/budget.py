"""Assembling a prompt within a budget, most stable part first."""

import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ttft.errors import InputError
from ttft.inputs.profile import read_profile
from ttft.sdk import shapes, tracing
from ttft.sdk.counting import MESSAGE_TOKENS, Json, Template, TokenCounter, dumps, text_of
from ttft.sdk.evidence import Evidence, as_evidence, select
from ttft.sdk.folding import Summaries, Summarize, block_starts
from ttft.sdk.turns import Turn, calls_of, split_turns, valid_messages

_SUMMARY_HEADING = "Summary of the conversation so far:\n"
# Of what the instructions leave, for a part without a limit of its own. Evidence gets the rest.
_DEFAULT_SHARES = {"tools": 0.5, "tenant": 0.4, "summary": 0.1, "turns": 0.4}
_JOINT_TOKENS = 2  # For the blank line before a part.
_EXCERPT_CHARS = 60


class BudgetError(ValueError):
    """What may not be cut does not fit."""

    def __init__(self, what: str, tokens: int, limit_tokens: int) -> None:
        self.excess_tokens = tokens - limit_tokens
        super().__init__(
            f"{what} take {tokens:,} tokens, "
            f"{self.excess_tokens:,} more than the {limit_tokens:,} allowed."
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """The most tokens for each part."""

    instructions: int | None = None
    tools: int | None = None
    tenant: int | None = None
    summary: int | None = None
    turns: int | None = None
    evidence: int | None = None
    question: int | None = None


class Dropped(NamedTuple):
    part: str
    what: str
    why: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompt:
    """`request` goes into the client's `create` as keyword arguments."""

    request: dict[str, Any]
    tokens: int
    is_estimate: bool
    evidence: list[Evidence]
    dropped: list[Dropped]


@dataclass(slots=True)
class _Parts:
    tools: list[Json] = field(default_factory=list)
    tenant: str = ""
    summary: str = ""
    history: list[Json] = field(default_factory=list)
    evidence: list[Evidence] = field(default_factory=list)
    evidence_tokens: int = 0
    dropped: list[Dropped] = field(default_factory=list)


class PromptBudget:
    """Make one and keep it: it remembers token counts and summaries. Safe across threads.

    The total is `max_tokens`, or what a doctor's `profile` prefills within `ttft_ms` with no
    cache hit. `summarize(summary, messages)`, sync or async, returns a new summary.
    """

    def __init__(
        self,
        instructions: str = "",
        *,
        max_tokens: int | None = None,
        ttft_ms: float | None = None,
        profile: str | os.PathLike[str] | None = None,
        limits: Limits = Limits(),
        tools: Iterable[Any] = (),
        api: Literal["openai", "anthropic"] = "openai",
        model: str | None = None,
        tokenizer: Any = None,
        chat_template: str | Template | None = None,
        summarize: Summarize | None = None,
    ) -> None:
        if api not in ("openai", "anthropic"):
            raise ValueError("api must be 'openai' or 'anthropic'.")
        if (max_tokens is None) == (ttft_ms is None) or (ttft_ms is None) != (profile is None):
            raise ValueError("Give max_tokens, or else both ttft_ms and profile.")
        self.max_tokens = (
            _tokens_within(ttft_ms, profile) if ttft_ms and profile else max_tokens or 0
        )
        self._instructions = instructions
        self._limits = limits
        self._model = model
        self._is_anthropic = api == "anthropic"
        self._tools = sorted(
            (shapes.shaped_tool(t, self._is_anthropic) for t in tools), key=shapes.tool_name
        )
        self._counter = TokenCounter(tokenizer, chat_template)
        self._summaries = Summaries(summarize) if summarize else None
        self._instruction_tokens = self._counter.count(instructions)
        if limits.instructions is not None and self._instruction_tokens > limits.instructions:
            raise BudgetError("The instructions", self._instruction_tokens, limits.instructions)

    def build(
        self,
        question: str,
        *,
        history: Iterable[Any] = (),
        evidence: Iterable[Evidence | str] = (),
        tenant: str = "",
        relevant_tools: Collection[str] | None = None,
        steps: Iterable[Any] = (),
    ) -> Prompt:
        """`steps` are the tool calls and results since the question, and are never cut either.

        Raises BudgetError.
        """
        if not question.strip():
            raise ValueError("The question is empty.")
        limit = self._limits.question
        question_tokens = self._counter.count(question)
        if limit is not None and question_tokens > limit:
            raise BudgetError("The question's words", question_tokens, limit)
        later = []
        for message, fault in valid_messages(steps):
            if fault:
                raise ValueError(f"steps can't be sent: {fault}.")
            later.append(message)
        least_tokens = self._assemble(_Parts(), question, later).tokens
        if least_tokens > self.max_tokens:
            what = (
                "The instructions, the question and its steps"
                if later
                else "The instructions and the question"
            )
            raise BudgetError(what, least_tokens, self.max_tokens)
        turns, left_out = split_turns(history)
        candidates = as_evidence(evidence)
        room = self.max_tokens - least_tokens
        while True:  # Parts counted apart may add up to a little more once joined.
            parts = _Parts(
                dropped=[Dropped("turns", _excerpt(text_of(m)), why) for m, why in left_out]
            )
            left = room - self._fit_tools(parts, question, relevant_tools, later, room)
            left -= self._fit_tenant(parts, tenant, left)
            left -= self._fit_turns(parts, turns, left)
            left -= self._fit_evidence(parts, candidates, left)
            prompt = self._assemble(parts, question, later)
            if prompt.tokens <= self.max_tokens:
                tracing.annotate(retrieved_tokens=parts.evidence_tokens)
                return prompt
            room -= max(left, 0) + prompt.tokens - self.max_tokens

    def prefix(
        self,
        *,
        history: Iterable[Any] = (),
        tenant: str = "",
        relevant_tools: Collection[str] | None = None,
    ) -> Prompt:
        """The next prompt's stable part, as a one-token request to send while retrieval runs."""
        prompt = self.build(".", history=history, tenant=tenant, relevant_tools=relevant_tools)
        prompt.request["max_tokens" if self._is_anthropic else "max_completion_tokens"] = 1
        return prompt

    def _limit(self, part: str) -> int:
        """It depends on no request, as a limit that moved would move the prefix."""
        own: int | None = getattr(self._limits, part)
        share = _DEFAULT_SHARES.get(part, 1.0)
        return int(share * (self.max_tokens - self._instruction_tokens)) if own is None else own

    def _fit_tools(
        self,
        parts: _Parts,
        question: str,
        wanted: Collection[str] | None,
        steps: list[Json],
        room: int,
    ) -> int:
        if unknown := set(wanted or ()) - set(map(shapes.tool_name, self._tools)):
            raise ValueError(f"relevant_tools names no tool of this budget: {sorted(unknown)}.")
        in_use = {shapes.tool_name(call) for message in steps for call in calls_of(message)}
        room = min(room, self._limit("tools"))
        used = 0
        sized = []
        for tool in self._tools:
            if wanted is None or shapes.tool_name(tool) in {*wanted, *in_use}:
                sized.append((tool, self._counter.count(dumps(tool)) + 1))
            else:
                parts.dropped.append(Dropped("tools", shapes.tool_name(tool), "not relevant"))
        if sum(tokens for _, tokens in sized) > room:
            sized.sort(
                key=lambda s: (
                    shapes.tool_name(s[0]) not in in_use,
                    -shapes.relevance(s[0], question),
                )
            )
        for tool, tokens in sized:
            if used + tokens <= room:
                parts.tools.append(tool)
                used += tokens
            else:
                why = "over the limit, and among the least relevant"
                parts.dropped.append(Dropped("tools", shapes.tool_name(tool), why))
        parts.tools.sort(key=shapes.tool_name)
        return used

    def _fit_tenant(self, parts: _Parts, tenant: str, room: int) -> int:
        parts.tenant = self._cut(
            parts, "tenant", tenant, min(room - _JOINT_TOKENS, self._limit("tenant"))
        )
        return self._counter.count(parts.tenant) + _JOINT_TOKENS if parts.tenant else 0

    def _cut(self, parts: _Parts, part: str, text: str, room: int) -> str:
        kept = self._counter.cut(text, room) if room > 0 else ""
        if len(kept) < len(text):
            what = f"the end, from: {_excerpt(text[len(kept) :])}"
            parts.dropped.append(Dropped(part, what, "over the limit"))
        return kept

    def _fit_turns(self, parts: _Parts, turns: list[Turn], room: int) -> int:
        sizes = [sum(map(self._counter.message, turn)) for turn in turns]
        limit = self._limit("turns")
        starts = block_starts(sizes, limit)
        block = next(n for n, start in enumerate(starts) if sum(sizes[start:]) <= max(limit, 0))
        summary, summarised = (
            self._summaries.get(turns, starts, block) if self._summaries else ("", 0)
        )
        used = 0
        if summary:
            heading_tokens = self._counter.count(_SUMMARY_HEADING) + MESSAGE_TOKENS
            kept = self._cut(
                parts, "summary", summary, min(room - heading_tokens, self._limit("summary"))
            )
            parts.summary = kept and _SUMMARY_HEADING + kept
            used = self._counter.count(kept) + heading_tokens if kept else 0
        first = starts[block]
        while first < len(turns) and used + sum(sizes[first:]) > room:
            first += 1
        for number, turn in enumerate(turns[:first]):
            why = "over the limit"
            if self._summaries and number < starts[block]:
                is_folded = number < summarised and parts.summary
                why = (
                    "folded into the summary" if is_folded else f"{why}, and not in the summary yet"
                )
            parts.dropped.append(Dropped("turns", _excerpt(text_of(turn[0])), why))
        parts.history = [message for turn in turns[first:] for message in turn]
        return used + sum(sizes[first:])

    def _fit_evidence(self, parts: _Parts, candidates: list[Evidence], room: int) -> int:
        count = self._counter.count
        for candidate, kept, why in select(candidates, min(room, self._limit("evidence")), count):
            if kept:
                parts.evidence.append(kept)
                parts.evidence_tokens += count(str(kept)) + 1
            if why:
                parts.dropped.append(Dropped("evidence", _excerpt(str(candidate)), why))
        return parts.evidence_tokens

    def _assemble(self, parts: _Parts, question: str, steps: list[Json]) -> Prompt:
        system = [self._instructions, parts.tenant, parts.summary]
        fresh = [
            {"role": "user", "content": "\n\n".join([*map(str, parts.evidence), question])},
            *steps,
        ]
        if self._is_anthropic:
            request = shapes.for_anthropic(system, parts.history, fresh)
        else:
            request = shapes.for_openai(system, parts.history, fresh, parts.tools, self._model)
        opening = [{"role": "system", "content": request["system"]}] if "system" in request else []
        tokens = self._counter.request([*opening, *request["messages"]], parts.tools)
        if parts.tools:
            request["tools"] = parts.tools
        if self._model:
            request["model"] = self._model
        return Prompt(
            request=request,
            tokens=tokens,
            is_estimate=self._counter.is_estimate,
            evidence=parts.evidence,
            dropped=parts.dropped,
        )


def _excerpt(text: str) -> str:
    start = " ".join(text[:_EXCERPT_CHARS].split())
    return f"{start}…" if len(text) > _EXCERPT_CHARS else start


def _tokens_within(ttft_ms: float, profile: str | os.PathLike[str]) -> int:
    try:
        fit = read_profile(Path(profile)).prefill_fit
    except InputError as error:
        raise ValueError(str(error)) from None
    assert fit is not None
    b, c = fit.b_ms_per_token, fit.c_ms_per_token_squared
    spare_ms = ttft_ms - fit.a_ms
    if spare_ms <= 0:
        raise ValueError(f"ttft_ms is under this server's fixed {fit.a_ms:.0f} ms.")
    if not (b or c):
        raise ValueError("The profile shows no cost for a token. Give max_tokens.")
    return int(2 * spare_ms / (b + math.sqrt(b * b + 4 * c * spare_ms)))
