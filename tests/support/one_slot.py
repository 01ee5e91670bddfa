"""The records that a proxy would write of a short session on a server with one slot.

Nothing sleeps: the server's times are computed. It serves one request at a time, to its end.
"""

import random

from tests.support.bodies import prose
from tests.support.field_server import common_words
from tests.support.known_cache import ANSWER, body_of, tokens_of
from ttft.apis.fingerprinting import Fingerprinter
from ttft.apis.known import APIS
from ttft.diagnose.turns.recent import RecentTurns
from ttft.record.record import Record, ServerTimings
from ttft.servers.describing import describe

_CHAT = next(api for api in APIS if api.name == "openai-chat")
_FLOOR_MS, _ANSWER_MS, _PAUSE_S = 30, 1500, 4


class Talk:
    """A conversation with instructions of its own."""

    def __init__(self, draw, system_chars=12_000, has_tools=True):
        self._draw, self.said = draw, []
        self.system = prose(draw, system_chars)
        self.tools = {name: prose(draw, 2000) for name in ("read", "task") if has_tools}

    def next_body(self, chars=None):
        question = prose(self._draw, chars or self._draw.randint(100, 600))
        self.said += [ANSWER, question] if self.said else [question]
        return body_of(_CHAT.name, self.system, self.tools, self.said)


class OneSlot:
    """`tells` holds what it reports beside the prompt's length: "cached", "prefill"."""

    def __init__(self, tells, seed=0, token_ms=1.0, has_cache=True):
        self.draw, self.records = random.Random(seed), []
        self._tells, self._token_ms, self._has_cache = tells, token_ms, has_cache
        self._slot, self._free_at, self._fingerprinter = [], 1.78e9, Fingerprinter()

    def talk(self, **traits):
        return Talk(self.draw, **traits)

    def title(self):
        return body_of(_CHAT.name, "Name this chat.", {}, [prose(self.draw, 600)])

    def send(self, body, at_once=False, answer_ms=_ANSWER_MS, stall_ms=0, **fields):
        """`at_once` sends it just after the last one. A stall has no cause that records show."""
        due_at = self.records[-1].due_at + 0.05 if at_once else self._free_at + _PAUSE_S
        tokens = tokens_of(body)
        cached = min(common_words(self._slot, tokens), len(tokens) - 1)
        self._slot = tokens if self._has_cache else []
        prefill_ms = (len(tokens) - cached) * self._token_ms * self.draw.uniform(0.9, 1.1)
        ttft_ms = 1000 * max(self._free_at - due_at, 0) + _FLOOR_MS + prefill_ms + stall_ms
        self._free_at = due_at + (ttft_ms + answer_ms) / 1000
        record = Record(
            id=f"r{len(self.records)}",
            due_at=due_at,
            host="127.0.0.1:8080",
            ttft_ms=ttft_ms,
            ttfv_ms=ttft_ms,
            e2e_ms=ttft_ms + answer_ms,
            input_tokens=len(tokens),
            cached_tokens=cached if "cached" in self._tells else None,
            server=ServerTimings(prefill_ms=prefill_ms) if "prefill" in self._tells else None,
            **fields,
        )
        describe(record, _CHAT, body, {}, self._fingerprinter)
        self.records.append(record)

    def loaded(self):
        recent = RecentTurns()
        for record in self.records:
            recent.add(record)
        return recent.loaded()
