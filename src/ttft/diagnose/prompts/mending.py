"""What the mends would do to logged requests, and what that would save."""

from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ttft.apis.known import api_named, api_of_body
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.diagnose.prompts.replay import Terms
from ttft.inputs.logged import Logged
from ttft.mend.mender import Mended, Mender
from ttft.mend.names import Mend
from ttft.mend.showing import lines_changed_by


class MendGain(Struct, kw_only=True):
    name: str
    requests: int = 0  # That it would act on.
    spared_tokens: int = 0  # In all.
    gain_ms: float = 0.0  # The mean over all requests.
    line: int | None = None  # Of the first request that it would rewrite.
    changes: list[str] = []  # To that request: lines that start with "- " or "+ ".


class MendTrial:
    """A log does not tell whose each request is, so all count as one caller's."""

    def __init__(self, mends: Collection[Mend], terms: Terms) -> None:
        self._mender, self._terms = Mender(mends), terms
        self._gains: dict[str, MendGain] = {}
        self._requests = 0

    def watching(self, requests: Iterable[Logged]) -> Iterator[Logged]:
        """Passes them on, as a pipe can be read only once."""
        for logged in requests:
            self._requests += 1
            api = api_named(logged.api) if logged.api else api_of_body(logged.body, OPENAI_CHAT)
            server = self._terms.provider
            if mended := self._mender.mend(api, logged.body, logged.model, None, server):
                self._add(logged, mended)
            yield logged

    def gains(self) -> list[MendGain]:
        gains = sorted(self._gains.values(), key=lambda gain: -gain.spared_tokens)
        return [replace(each, gain_ms=round(each.gain_ms / self._requests, 1)) for each in gains]

    def _add(self, logged: Logged, mended: Mended) -> None:
        mendings, _ = self._mender.settle(mended, logged.tokens, cached_tokens=None)
        for mending in mendings:
            gain = self._gains.setdefault(mending.name, MendGain(name=mending.name))
            gain.requests += 1
            gain.spared_tokens += mending.spared_tokens
            gain.gain_ms += _saved_ms(logged, mended, mending.spared_tokens, self._terms)
            if gain.line is None and (step := mended.steps.get(Mend(mending.name))):
                gain.line, gain.changes = logged.line, lines_changed_by(*step)


def _saved_ms(logged: Logged, mended: Mended, spared_tokens: int, terms: Terms) -> float:
    tokens = logged.tokens or mended.outline.tokens
    cached_tokens = mended.unmended_tokens * tokens / max(mended.outline.tokens, 1)
    after_ms = terms.prefill_ms(tokens, min(cached_tokens + spared_tokens, tokens))
    return terms.prefill_ms(tokens, cached_tokens) - after_ms
