"""Request bodies for each API."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ttft.apis.api import Api
from ttft.record.run import ServerKind

Body = dict[str, Any]

_TAKES_IGNORE_EOS = (ServerKind.LLAMA_SERVER, ServerKind.VLLM, ServerKind.SGLANG, ServerKind.TTFT)
_RESPONSES_MIN_OUTPUT_TOKENS = 16


@dataclass(frozen=True, slots=True)
class TextPrompt:
    """`system` is what several requests may share; `history` alternates user, assistant."""

    user: str
    max_tokens: int
    system: str = ""
    history: tuple[str, ...] = ()
    # Set to ask for caching of `system`, where a provider wants to be asked.
    cache_key: str | None = None


Prompt = TextPrompt  # SHIM


@dataclass(frozen=True, slots=True)
class Dialect:
    """An API as one server speaks it."""

    api: Api
    model: str
    server: ServerKind = ServerKind.UNKNOWN
    takes_system_role: bool = True
    takes_stream_options: bool = True
    takes_max_tokens: bool = True
    takes_ignore_eos: bool = False
    takes_cache_key: bool = False
    takes_cache_breakpoints: bool = False

    def body(self, prompt: Prompt) -> Body:
        if prompt.system and not self.takes_system_role:
            first, *rest = (*prompt.history, prompt.user)
            *history, user = (f"{prompt.system}\n\n{first}", *rest)
            prompt = replace(prompt, system="", history=tuple(history), user=user)
        match self.api:
            case Api.OPENAI_CHAT:
                renamed = self.server is ServerKind.OPENAI or not self.takes_max_tokens
                limit_name = "max_completion_tokens" if renamed else "max_tokens"
                body = {"messages": self._messages(prompt), limit_name: prompt.max_tokens}
            case Api.OPENAI_COMPLETIONS:
                text = "\n\n".join(filter(None, (prompt.system, *prompt.history, prompt.user)))
                body = {"prompt": text, "max_tokens": prompt.max_tokens}
            case Api.OPENAI_RESPONSES:
                limit = max(prompt.max_tokens, _RESPONSES_MIN_OUTPUT_TOKENS)
                body = {"input": self._messages(prompt), "max_output_tokens": limit}
            case Api.ANTHROPIC:
                body = _anthropic_body(prompt)
            case Api.GEMINI:
                body = _gemini_body(prompt)
            case Api.OLLAMA:
                # No other option: Ollama reloads the model when `num_ctx` and the like change.
                options = {"num_predict": prompt.max_tokens}
                body = {"messages": self._messages(prompt), "options": options}
        if (self.takes_ignore_eos or self.server in _TAKES_IGNORE_EOS) and self._is_completions:
            body["ignore_eos"] = True
        if (
            prompt.cache_key
            and self.server is ServerKind.OPENAI
            and self.api is not Api.OPENAI_COMPLETIONS
        ):
            body["prompt_cache_key"] = prompt.cache_key
        return self.streaming(body)

    def streaming(self, body: Body) -> Body:
        """Aim a body at this model, and ask for a stream with usage."""
        if self.api is Api.GEMINI:
            return body  # Both are in its path.
        body = {**body, "model": self.model, "stream": True}
        if self._is_completions and self.takes_stream_options:
            body["stream_options"] = {"include_usage": True}
        return body

    def adapted_to(self, complaint: str) -> "Dialect | None":
        """A dialect without what a server refused, if the complaint names an optional part."""
        if self.takes_stream_options and "stream_options" in complaint:
            return replace(self, takes_stream_options=False)
        if self.takes_max_tokens and "max_completion_tokens" in complaint:
            return replace(self, takes_max_tokens=False)
        if self.takes_system_role and re.search(
            r"(?i)system.*(support|allow)|must alternate", complaint
        ):
            return replace(self, takes_system_role=False)
        return None

    @property
    def _is_completions(self) -> bool:
        return self.api in (Api.OPENAI_CHAT, Api.OPENAI_COMPLETIONS)

    def _messages(self, prompt: Prompt) -> list[Body]:
        if not prompt.system:
            return _turns(prompt)
        content: str | list[Body] = prompt.system
        if (
            prompt.cache_key
            and self.server is ServerKind.OPENAI
            and takes_cache_breakpoints(self.model)
        ):
            kind = "input_text" if self.api is Api.OPENAI_RESPONSES else "text"
            marker = {"mode": "explicit"}
            content = [{"type": kind, "text": prompt.system, "prompt_cache_breakpoint": marker}]
        return [{"role": "system", "content": content}, *_turns(prompt)]


def takes_cache_breakpoints(openai_model: str) -> bool:
    """From gpt-5.6 on, OpenAI caches at breakpoints rather than at any prefix."""
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", openai_model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def _turns(prompt: Prompt) -> list[Body]:
    texts = (*prompt.history, prompt.user)
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def _anthropic_body(prompt: Prompt) -> Body:
    body: Body = {"messages": _turns(prompt), "max_tokens": prompt.max_tokens}
    if prompt.system:
        body["system"] = [{"type": "text", "text": prompt.system}]
        if prompt.cache_key:
            body["system"][0]["cache_control"] = {"type": "ephemeral"}
    return body


def _gemini_body(prompt: Prompt) -> Body:
    contents = [
        {"role": turn["role"].replace("assistant", "model"), "parts": [{"text": turn["content"]}]}
        for turn in _turns(prompt)
    ]
    body: Body = {"contents": contents, "generationConfig": {"maxOutputTokens": prompt.max_tokens}}
    if prompt.system:
        body["systemInstruction"] = {"parts": [{"text": prompt.system}]}
    return body


def merged(body: Body, extra: Body) -> Body:
    """Lay `extra` over `body`, object by object. A null removes a field."""
    result = dict(body)
    for name, value in extra.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict) and isinstance(result.get(name), dict):
            result[name] = merged(result[name], value)
        else:
            result[name] = value
    return result
