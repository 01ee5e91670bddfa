"""What passes between `ttft run` and its proxy's process."""

from dataclasses import dataclass
from pathlib import Path

from ttft.proxy.settings import ProxySettings
from ttft.record.outbox import Rotation


@dataclass(frozen=True)
class ProxyJob:
    settings: ProxySettings
    out: Path
    rotation: Rotation


@dataclass(frozen=True)
class ProxyReady:
    pass


@dataclass(frozen=True)
class ProxyRefused:
    reason: str


@dataclass(frozen=True)
class ProxyNotice:
    text: str


@dataclass(frozen=True)
class RecordedLine:
    json: bytes  # Without the request's body.


ProxyMessage = ProxyReady | ProxyRefused | ProxyNotice | RecordedLine
