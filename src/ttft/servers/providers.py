# SHIM
from types import SimpleNamespace
from typing import Any

from ttft.record.run import ServerKind
from ttft.servers.known import server_at


def provider_at(host: str) -> Any:
    return (server := server_at(host)) and SimpleNamespace(kind=ServerKind(server.name))
