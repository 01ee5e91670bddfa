"""The mend for a context length that changes, at which Ollama reloads its model."""

from ttft.apis.known import output_limit
from ttft.apis.request import Body

STEADIED_OPTION = "num_ctx"
_MOST_MODELS = 64
_LONGEST_STEP_TOKENS = 32_768  # Doubling a longer context could take more memory than there is.
_USUAL_ANSWER_TOKENS = 1024
_TOKENS_OF_AN_ESTIMATE = 2  # Code and other scripts may have this many for each that is estimated.


class SteadyContext:
    """One for a server, as all its clients share a loaded model."""

    def __init__(self) -> None:
        self._held_tokens: dict[str, int] = {}
        self._last_asked: dict[str, object] = {}

    def mended(self, body: Body, model: str, prompt_tokens: float) -> tuple[Body | None, bool]:
        """Also whether the client's own value would have reloaded the model, and ours does not."""
        options = body.get("options") or {}
        asked = options.get(STEADIED_OPTION) if isinstance(options, dict) else False
        model = model.removesuffix(":latest")
        held = self._held_tokens.get(model)
        if not (asked is None or (type(asked) is int and asked > 0)):
            return None, False
        if len(self._last_asked) >= _MOST_MODELS and model not in self._last_asked:
            return None, False
        has_changed = self._last_asked.get(model, asked) != asked
        self._last_asked[model] = asked
        if asked is None:
            # The server's default may be longer than what is held.
            answer_tokens = output_limit(body) or _USUAL_ANSWER_TOKENS
            fits = held and _TOKENS_OF_AN_ESTIMATE * prompt_tokens + answer_tokens <= held
            sent = held if fits else None
        else:
            sent = self._held_tokens[model] = _grown(held, asked)
        spares_reload = has_changed and sent is not None and sent == held
        if sent == asked:
            return None, spares_reload
        return {**body, "options": {**options, STEADIED_OPTION: sent}}, spares_reload


def _grown(held_tokens: int | None, asked_tokens: int) -> int:
    if held_tokens is None or asked_tokens <= held_tokens:
        return held_tokens or asked_tokens
    return max(asked_tokens, held_tokens + min(held_tokens, _LONGEST_STEP_TOKENS))
