"""What the user chose. Apart from the rest, so that `--help` need not load it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ttft.mend.names import Mend
from ttft.schedule.policy import Routing


@dataclass(frozen=True, slots=True)
class ProxySettings:
    urls: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 0
    ca_file: Path | None = None
    routing: Routing = Routing.FIRST_TOKEN
    max_in_flight: int | None = None
    max_queue: int = 128
    deadline_ms: float | None = None
    hedge_share: float = 0.0
    fallback_url: str | None = None
    fallback_key_env: str | None = None
    fallback_model: str | None = None
    keeps_warm: bool = False
    loaded_model: str | None = None
    keeps_prompts: bool = False
    asks_usage: bool = False
    mends: frozenset[Mend] = frozenset()
    warms_paid: bool = False
    allowed_hosts: Sequence[str] = ()
    page_key: str | None = None
