"""Applying the mends that rewrite a request, and keeping the books on what each spares."""

import hashlib
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from itertools import takewhile

from ttft.apis.anthropic import ANTHROPIC
from ttft.apis.api import Api
from ttft.apis.fingerprinting import new_key
from ttft.apis.ollama import OLLAMA
from ttft.apis.openai_chat import OPENAI_CHAT
from ttft.apis.outline import outline_of
from ttft.apis.request import Body
from ttft.apis.segments import SYSTEM, TOOLS, segments_of
from ttft.apis.tokens import estimate_tokens
from ttft.apis.traits import has_stored_history
from ttft.mend.breakpoints import CACHE_KEY_FIELD, with_cache_control
from ttft.mend.changing_text import move_changing_text
from ttft.mend.chat import Chat
from ttft.mend.conversations import SeenConversations
from ttft.mend.names import Mend
from ttft.mend.order import KnownOrder
from ttft.mend.probation import Probation
from ttft.mend.recent import recalled
from ttft.mend.steady_options import SteadyContext
from ttft.record.record import Mending
from ttft.schedule.prefix_index import PrefixIndex
from ttft.schedule.replica import WORTH_SHARING_TOKENS, Outline
from ttft.servers import anthropic, openai
from ttft.servers.known import UNKNOWN, server_of_model
from ttft.servers.server import Server

_REMEMBERED_PROMPTS = 64
_LEAST_GAIN_SHARE = 0.1  # Of what it should have spared.
_LEAST_CACHED_TOKENS = 1024  # No provider is sure to cache less.
# Requests that differ in one of these are different people's, or are cached apart.
_OWNER_FIELDS = ("user", "safety_identifier", "cache_salt", "extra_key")


@dataclass(slots=True)
class _Scope:
    """What is learnt of one credential's requests to one model."""

    probation: Probation = field(default_factory=Probation)
    has_missed: bool = False  # The server reported no hit on a prefix that it could have cached.


@dataclass(slots=True)
class Mended:
    """A request as it is to be sent. With no steps, its body is the client's own."""

    body: Body
    outline: Outline
    scope: str
    steps: dict[Mend, tuple[Body, Body]] = field(default_factory=dict)  # Before and after each.
    unmended_tokens: float = 0.0  # That a cache would serve of the client's own.
    added_tokens: float = 0.0  # Of notes. That a cache serves them again spares nothing.
    foreseen_tokens: dict[Mend, float] = field(default_factory=dict)  # That each should spare.

    @property
    def is_rewritten(self) -> bool:
        return bool(self.steps)

    @property
    def asked_tokens(self) -> float:
        """Of the client's own request."""
        return max(self.outline.tokens - self.added_tokens, 1)

    def take(self, mend: Mend, body: Body) -> None:
        self.steps[mend] = (self.body, body)
        self.body = body


class _SentBefore:
    """A cache that holds the latest prompts."""

    def __init__(self) -> None:
        self._index: PrefixIndex[object] = PrefixIndex()
        self._order: deque[object] = deque()

    def shared_tokens(self, outline: Outline) -> float:
        """Remembers the prompt too."""
        blocks, _ = self._index.longest(outline.blocks) or (0, None)
        self._order.append(key := object())
        self._index.extend(key, outline.blocks)
        if len(self._order) > _REMEMBERED_PROMPTS:
            self._index.remove(self._order.popleft())
        return outline.tokens_in(blocks)


class Mender:
    def __init__(self, chosen: Collection[Mend]) -> None:
        self._chosen = frozenset(chosen)
        self._scopes: dict[str, _Scope] = {}
        self._conversations = SeenConversations()
        self._order = KnownOrder()
        self._context = SteadyContext()
        self._key = new_key()
        self._unmended = _SentBefore()
        self._after = {Mend.ORDER: _SentBefore(), Mend.CHANGING_TEXT: _SentBefore()}

    def mend(
        self, api: Api, body: Body, model: str, owner: Hashable, server: Server
    ) -> Mended | None:
        """Nothing passes between requests of different `owner`s, such as credentials.

        None for a body of an odd shape, which is the server's to refuse.
        """
        try:
            return self._mended(api, body, model, owner, server)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            return None

    def _mended(self, api: Api, body: Body, model: str, owner: Hashable, server: Server) -> Mended:
        owners = [owner, api.name, model, *(body.get(name) for name in _OWNER_FIELDS)]
        if isinstance(metadata := body.get("metadata"), dict):
            owners.append(metadata.get("user_id"))
        name = self._digest(owners)
        scope = self._scope(name)
        is_on = {mend for mend in self._chosen if scope.probation.is_on(mend)}
        scope.probation.count_request()

        def outlined(body: Body, chat: Chat | None) -> Outline:
            if chat:
                return chat.outline(name, reads_tools_first=server.is_hosted)
            return outline_of(name, segments_of(body))

        chat = Chat.of(api, body)
        mended = Mended(body, outlined(body, chat), name)
        shared_tokens = mended.unmended_tokens = self._unmended.shared_tokens(mended.outline)
        for mend, cache in self._after.items():
            rewritten = self._rewritten(mend, chat, name) if chat and mend in is_on else None
            length_tokens = mended.outline.tokens
            if rewritten:
                chat = Chat.of(api, rewritten, earlier=chat)
                mended.take(mend, rewritten)
                mended.outline = outlined(rewritten, chat)
            before_tokens, shared_tokens = shared_tokens, cache.shared_tokens(mended.outline)
            added_tokens = mended.outline.tokens - length_tokens
            mended.added_tokens += added_tokens
            spared_tokens = shared_tokens - before_tokens - added_tokens
            if rewritten or abs(spared_tokens) >= WORTH_SHARING_TOKENS:
                mended.foreseen_tokens[mend] = spared_tokens
        _credit_order_with_tools(mended)
        if Mend.STEADY_OPTIONS in is_on and api == OLLAMA:
            steadied, spares = self._context.mended(mended.body, model, mended.outline.tokens)
            _enable(mended, Mend.STEADY_OPTIONS, steadied, spares_all=spares)
        if Mend.BREAKPOINTS in is_on and api.is_chat:
            marked = self._with_breakpoints(api, mended, model, server, scope)
            # A key only steers a request. Without one, most prompts are cached all the same.
            is_needed = marked and (scope.has_missed or CACHE_KEY_FIELD not in marked)
            _enable(mended, Mend.BREAKPOINTS, marked, spares_all=bool(is_needed))
        return mended

    def settle(
        self, mended: Mended, input_tokens: int | None, cached_tokens: int | None
    ) -> tuple[list[Mending], list[Mend]]:
        """Once it is answered: what each mend spared, and those that now turn themselves off."""
        scope = self._scope(mended.scope)
        scale = input_tokens / max(mended.outline.tokens, 1) if input_tokens else 1.0
        foreseen_tokens = scale * sum(max(each, 0) for each in mended.foreseen_tokens.values())
        share = 1.0
        if cached_tokens is not None and foreseen_tokens:
            gained_tokens = cached_tokens - scale * (mended.unmended_tokens + mended.added_tokens)
            share = min(max(gained_tokens, 0) / foreseen_tokens, 1)
        if cached_tokens == 0 and mended.unmended_tokens + foreseen_tokens >= _LEAST_CACHED_TOKENS:
            scope.has_missed = True
        mendings = []
        stopped: list[Mend] = []
        for mend, tokens in mended.foreseen_tokens.items():
            mendings.append(Mending(mend.value, round(max(tokens, 0) * scale * share)))
            # A reload that is spared is worth it even with no cache.
            if abs(tokens) >= WORTH_SHARING_TOKENS and mend is not Mend.STEADY_OPTIONS:
                if tokens > 0 and share >= _LEAST_GAIN_SHARE:
                    scope.probation.on_success(mend)
                elif scope.probation.on_failure(mend):
                    stopped.append(mend)
        return mendings, stopped

    def on_refusal(self, mended: Mended) -> list[Mend]:
        """The server took only the client's own request. Returns the mends that turn off."""
        probation = self._scope(mended.scope).probation
        return [m for m in mended.foreseen_tokens if probation.on_failure(m, did_harm=True)]

    def _digest(self, values: list[object]) -> str:
        return hashlib.blake2b(ascii(values).encode(), key=self._key, digest_size=16).hexdigest()

    def _scope(self, name: str) -> _Scope:
        return recalled(self._scopes, name, _Scope)

    def _rewritten(self, mend: Mend, chat: Chat, scope_name: str) -> Body | None:
        if mend is Mend.ORDER:
            return self._order.mended(scope_name, chat.body)
        if has_stored_history(chat.body):  # The server would keep each note for good.
            return None
        body, moved = move_changing_text(chat, self._conversations.previous_of(scope_name, chat))
        self._conversations.add(scope_name, chat, moved)
        return body

    def _with_breakpoints(
        self, api: Api, mended: Mended, model: str, server: Server, scope: _Scope
    ) -> Body | None:
        """Behind a gateway or at an unknown address, the model's name or a miss tells the need."""
        body, dialect = mended.body, server.dialect(api, model)
        may_be_any = server is UNKNOWN or server.is_gateway or server.is_hosted
        maker = (server_of_model(model) if may_be_any else None) or server
        is_claude = maker is anthropic.ANTHROPIC
        is_unserved = scope.has_missed and not server.is_hosted
        if api == ANTHROPIC:
            needs_marks = is_claude or (may_be_any and scope.has_missed)
            needs_key = False
        else:
            takes_marks = dialect.takes_cache_control or (is_claude and is_unserved)
            needs_marks = api == OPENAI_CHAT and takes_marks
            needs_key = dialect.takes_cache_key or (maker is openai.OPENAI and is_unserved)
        if not (needs_marks or needs_key) or body.get(CACHE_KEY_FIELD):
            return None
        segments = segments_of(body)
        is_too_short = mended.outline.tokens < maker.cache_rules(model, {}).min_tokens
        if is_too_short or any(each.is_breakpoint for each in segments):
            return None
        if needs_marks:
            return with_cache_control(api, body)
        opening = takewhile(lambda each: each.role in (TOOLS, SYSTEM), segments)
        key = self._digest([mended.scope, hash(tuple(opening))])
        return {**body, CACHE_KEY_FIELD: f"ttft-{key}"}


def _credit_order_with_tools(mended: Mended) -> None:
    """Behind changing text, the order alone would spare nothing. The tools are still its part."""
    foreseen = mended.foreseen_tokens
    if Mend.ORDER in mended.steps and Mend.CHANGING_TEXT in mended.steps:
        tools = segments_of({"tools": mended.body.get("tools")})
        owed_tokens = sum(estimate_tokens(each.text) for each in tools) - foreseen[Mend.ORDER]
        owed_tokens = max(min(owed_tokens, foreseen[Mend.CHANGING_TEXT]), 0)
        foreseen[Mend.ORDER] += owed_tokens
        foreseen[Mend.CHANGING_TEXT] -= owed_tokens


def _enable(mended: Mended, mend: Mend, body: Body | None, spares_all: bool) -> None:
    """For a mend without which the server would have cached nothing at all."""
    if body:
        mended.take(mend, body)
        mended.foreseen_tokens[mend] = 0.0
    if spares_all:
        mended.foreseen_tokens[mend], mended.unmended_tokens = mended.unmended_tokens, 0.0
