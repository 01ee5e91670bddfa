"""What the mends would do to logged requests, and what that would save."""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ttft.apis.known import api_named, api_of_body
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.request import Body
from ttft.diagnose.prompts.difference import Fate, text_difference
from ttft.diagnose.prompts.replay import Terms
from ttft.inputs.logged import Logged
from ttft.mend.breakpoints import CACHE_KEY_FIELD
from ttft.mend.mender import Mended, Mender
from ttft.mend.names import Mend
from ttft.mend.showing import before_and_after

_MOST_LINES = 16
_SIGNS = {Fate.REMOVED: "-", Fate.ADDED: "+"}


class MendGain(Struct, kw_only=True):
    name: str
    requests: int = 0  # That it would act on.
    spared_tokens: int = 0  # In all.
    gain_ms: float = 0.0  # The mean over all requests.
    line: int | None = None  # Of the first request that it would rewrite.
    changes: list[str] = []  # To that request: places, each with lines that start "- " or "+ ".


class MendTrial:
    """A log does not tell whose each request is, so all count as one caller's."""

    def __init__(
        self, mends: Collection[Mend], terms: Terms, most_requests: int | None = None
    ) -> None:
        self.requests = 0  # That were tried.
        self._mender, self._terms, self._most_requests = Mender(mends), terms, most_requests
        self._gains: dict[str, MendGain] = {}

    def watching(self, requests: Iterable[Logged]) -> Iterator[Logged]:
        """Passes them on, as a pipe can be read only once."""
        for logged in requests:
            if self.requests != self._most_requests:
                self._try(logged)
            yield logged

    def gains(self) -> list[MendGain]:
        gains = sorted(self._gains.values(), key=lambda gain: -gain.spared_tokens)
        return [replace(each, gain_ms=round(each.gain_ms / self.requests, 1)) for each in gains]

    def _try(self, logged: Logged) -> None:
        self.requests += 1
        api = api_named(logged.api) if logged.api else api_of_body(logged.body, OPENAI_CHAT)
        mended = self._mender.mend(api, logged.body, logged.model, None, self._terms.provider)
        if mended is None:
            return
        growth = mended.outline.tokens / mended.asked_tokens  # The log counted no notes.
        sent_tokens = round(logged.tokens * growth) if logged.tokens else None
        mendings, _ = self._mender.settle(mended, sent_tokens, cached_tokens=None)
        for mending in mendings:
            gain = self._gains.setdefault(mending.name, MendGain(name=mending.name))
            gain.requests += 1
            # A cache key only makes a hit likelier, by a share that no log tells.
            if not (mending.name == Mend.BREAKPOINTS and CACHE_KEY_FIELD in mended.body):
                gain.spared_tokens += mending.spared_tokens
                gain.gain_ms += _saved_ms(logged, mended, mending.spared_tokens, self._terms)
            if gain.line is None and (step := mended.steps.get(Mend(mending.name))):
                gain.line, gain.changes = logged.line, _changed_lines(*step)


def _saved_ms(logged: Logged, mended: Mended, spared_tokens: int, terms: Terms) -> float:
    tokens = logged.tokens or mended.asked_tokens
    cached_tokens = mended.unmended_tokens * tokens / mended.asked_tokens
    after_ms = terms.prefill_ms(tokens, min(cached_tokens + spared_tokens, tokens))
    return terms.prefill_ms(tokens, cached_tokens) - after_ms


def _changed_lines(before: Body, after: Body) -> list[str]:
    lines = []
    for stretch in text_difference(*before_and_after(before, after)):
        changed = [
            f"{_SIGNS[line.fate]} {text}"
            for line in stretch.lines
            if line.fate in _SIGNS and (text := line.start + line.marked + line.end).strip()
        ]
        if changed:
            lines += [f"{stretch.first_place}:", *changed]
    if len(lines) > _MOST_LINES:
        return [*lines[:_MOST_LINES], "Later changes are not shown."]
    return lines
