"""A remedy is data, so that it can be printed, applied and measured."""

import json
import shlex
from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct

from ttft.units import duration


class Lever(Enum):
    """Something that a server may have a setting for. A cause asks for these by name."""

    KEEP_LOADED = auto()
    THINKING_OFF = auto()
    SLOTS = auto()  # Takes the number of requests to run at once.
    SHORT_PROMPTS_FIRST = auto()
    FASTER_PREFILL = auto()
    FIT_ON_GPU = auto()
    CONTEXT = auto()  # Takes the number of tokens.
    PREFIX_CACHE = auto()
    CACHE_AFFINITY = auto()
    CACHE_CAPACITY = auto()  # Takes the number of prompts to keep cached at once.
    CHECKPOINTS = auto()  # For a model whose state can't be wound back.
    SEVERAL_MODELS = auto()  # Takes the number to keep loaded side by side.
    STRUCTURED_OUTPUT = auto()  # Compile a schema's grammar sooner.
    LESS_OVERHEAD = auto()  # Of a server's front end, or of a gateway.
    REPORT_MORE = auto()  # Its cached tokens and its timings, with each answer.
    STREAM_THROUGH = auto()  # For a gateway: pass each token on as it comes.


class _Remedy(Struct, frozen=True, omit_defaults=True, kw_only=True, tag_field="kind"):
    note: str = ""  # Whole sentences that follow the instruction: a condition, or a price.


class Flags(_Remedy, frozen=True, tag="flags"):
    """A change to the server's command line."""

    program: str
    add: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()

    def instruction(self) -> str:
        changes = [f"with {shlex.join(self.add)}"] if self.add else []
        if self.drop:
            changes.append(f"without {shlex.join(self.drop)}")
        return f"Start {self.program} {' and '.join(changes)}."


class Variable(_Remedy, frozen=True, tag="env"):
    """An environment variable of a server or a client."""

    program: str
    name: str
    value: str

    def instruction(self) -> str:
        return f"Start {self.program} with {self.name}={shlex.quote(self.value)}."


class RequestField(_Remedy, frozen=True, tag="request-field"):
    """A field to merge into each request's body, as --extra-body does. None removes it."""

    name: str
    value: object

    def instruction(self) -> str:
        if self.value is None:
            return f'Leave "{self.name}" out of the request.'
        return f'Send "{self.name}": {json.dumps(self.value)}.'


class Advice(_Remedy, frozen=True, tag="advice"):
    """What only a person can do."""

    text: str

    def instruction(self) -> str:
        return self.text


class ThroughProxy(_Remedy, frozen=True, tag="mend"):
    """One of the proxy's mends, which changes neither the client nor the server."""

    mend: str
    gain_ms: float  # For a typical request that it cures.
    upstream: str | None = None  # None if the evidence names no server.
    other_mends: tuple[str, ...] = ()  # They were on already, or it needs them.

    def command(self) -> str | None:
        return proxy_command(self.upstream, (*self.other_mends, self.mend))

    def promise(self) -> str:
        return (
            f"The proxy's mend `{self.mend}` would save about {duration(self.gain_ms)} on each "
            "such request, with no change to the client or the server."
        )

    def instruction(self) -> str:
        if command := self.command():
            return f"{self.promise()} Send the requests through `{command}`."
        flags = shlex.join(_mend_flags((*self.other_mends, self.mend)))
        return f"{self.promise()} Add `{flags}` to `ttft proxy` or `ttft run`."


Remedy = Flags | Variable | RequestField | Advice | ThroughProxy


def proxy_command(upstream: str | None, mends: Iterable[str]) -> str | None:
    return shlex.join(["ttft", "proxy", upstream, *_mend_flags(mends)]) if upstream else None


def _mend_flags(mends: Iterable[str]) -> list[str]:
    return [word for mend in mends for word in ("--mend-only", mend)]


def in_words(remedies: Iterable[Remedy]) -> str:
    sentences = (text for remedy in remedies for text in (remedy.instruction(), remedy.note))
    return " ".join(filter(None, sentences))
