"""All that can be known of a client. Each one's file gives what applies."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ttft.servers.clients.addressing import Addressing
from ttft.servers.remedy import Remedy


@dataclass(frozen=True, kw_only=True, eq=False)
class ClientProgram:
    name: str  # As records store it and reports print it.

    # How to know it.
    agents: tuple[str, ...] = ()  # How it starts its name in a header, in lower case.
    headers: tuple[str, ...] = ()  # Names that only it sends.
    openings: tuple[str, ...] = ()  # How one of the first parts of its prompts starts.
    gives_tools: bool = False  # On every turn, so that a request with none is a side request.

    # How `ttft run` connects it.
    commands: tuple[str, ...] = ()  # Its programs, and the packages that hold them.
    addressing: Addressing | None = None
    connecting: str = ""  # What to check if none of its requests came.

    # Its own switches. The first is given the part that changes, as a fingerprint names it.
    prefix_remedies: Callable[[str], list[Remedy]] = lambda where: []
    side_request_remedies: list[Remedy] = field(default_factory=list)
    shorter_prompt_remedies: list[Remedy] = field(default_factory=list)
