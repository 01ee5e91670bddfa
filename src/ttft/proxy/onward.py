"""Which version of a request an upstream gets: mended, asking for usage, or the client's own."""

from ttft.apis.request import Body
from ttft.proxy.asked import with_model, with_usage_asked
from ttft.proxy.attempt import Attempt, Owner
from ttft.proxy.dispatch import Dispatch
from ttft.proxy.recording import Passage
from ttft.proxy.upstream import Upstream
from ttft.proxy.usage import asking_for_usage
from ttft.servers.tap import Tap

_MAY_BE_OUR_FIELD = (400, 422)
_TOO_LARGE = 413


class OnwardRequest:
    """It keeps the passage's `asked` in step with `request`."""

    def __init__(self, passage: Passage, dispatch: Dispatch) -> None:
        self.request = passage.request
        self._passage = passage
        self._dispatch = dispatch
        self._refused_usage: Upstream | None = None

    def apply_mends(self) -> None:
        if rewrite := self._passage.rewrite:
            self.request = rewrite.request
            self._passage.asked = rewrite.asked

    def attempt_at(self, upstream: Upstream, owner: Owner) -> Attempt:
        passage, fallback_model = self._passage, self._dispatch.settings.fallback_model
        if upstream.is_fallback:  # The mends were made for another provider's cache.
            self._undo_mends()
            passage.rewrite = None
        request, asked = self.request, passage.asked
        body = asked.body if asked else {}
        asks_usage = False
        fuller = self._body_asking_usage(upstream)
        if fuller and (changed := with_usage_asked(request, fuller)):
            request = changed
            body = fuller
            asks_usage = True
        if body and upstream.is_fallback and fallback_model:
            request = with_model(request, body, fallback_model)
        tap = None
        if asked and request.api:
            tap = Tap(request.api, asked.is_stream, passage.keeps_answer)
        attempt = Attempt(owner, upstream, request, tap)
        attempt.asks_usage = asks_usage
        return attempt

    def withdraw_a_change(self, attempt: Attempt) -> bool:
        """If the upstream may have refused the request for one. Returns whether it did so."""
        if attempt.asks_usage and attempt.status in _MAY_BE_OUR_FIELD:
            self._refused_usage = attempt.upstream
            return True
        if self.request is not self._passage.request and self._may_refuse_mends(attempt):
            self._undo_mends()
            self._refused_usage = None
            return True
        return False

    def on_chosen(self, attempt: Attempt) -> None:
        if attempt.upstream is self._refused_usage and attempt.status == 200:
            attempt.upstream.takes_usage_option = False

    def _undo_mends(self) -> None:
        self.request = self._passage.request
        self._passage.asked = self._passage.client_asked

    def _body_asking_usage(self, upstream: Upstream) -> Body | None:
        asked, api = self._passage.asked, self.request.api
        may_ask = upstream.takes_usage_option and upstream is not self._refused_usage
        if self._dispatch.settings.asks_usage and may_ask and asked and api:
            return asking_for_usage(api, asked.body)
        return None

    def _may_refuse_mends(self, attempt: Attempt) -> bool:
        """A chat template that rejects a message gives a 500 on some servers."""
        is_own_error = attempt.status == 500 and self._dispatch.is_alone
        return attempt.status in (*_MAY_BE_OUR_FIELD, _TOO_LARGE) or is_own_error
