"""Whether a model reads the tools before the system text or after it."""

from collections.abc import Sequence
from itertools import takewhile

from ttft.apis.segments import SYSTEM, TOOLS, Segment
from ttft.inputs.logged import Logged
from ttft.servers.known import UNKNOWN, server_of_model
from ttft.servers.server import Server


def reads_tools_first(sample: Sequence[Logged], provider: Server) -> bool:
    """Hosted APIs do. Most open models' templates put them after the system text.

    With no word of the server, either may hold, so the part that varies more is taken to be first.
    """
    if provider is not UNKNOWN:
        return provider.is_hosted
    sample = [each for each in sample if each.segments[0].role == TOOLS]
    if any(server_of_model(each.model) for each in sample):
        return True
    tools = {each.segments[0].text for each in sample}
    systems = {tuple(_system_after_tools(each.segments)) for each in sample}
    return len(tools) > len(systems)


def _system_after_tools(segments: list[Segment]) -> list[Segment]:
    return list(takewhile(lambda each: each.role == SYSTEM, segments[1:]))
