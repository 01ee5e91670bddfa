"""A client's own settings that would cure what its turns met."""

from collections.abc import Iterable

from ttft.diagnose.causes import long_prompt, unstable_prefix
from ttft.diagnose.turns.turn import ExplainedTurn, RequestKind
from ttft.servers.clients import client_named
from ttft.servers.remedy import Remedy


def client_settings(turns: Iterable[ExplainedTurn]) -> dict[str, list[Remedy]]:
    """By the name of each client that was recognised, also one that has nothing to change."""
    settings: dict[str, list[Remedy]] = {}
    side_ids: set[str | None] = set()
    for turn in turns:
        if turn.kind is RequestKind.SIDE:
            side_ids.add(turn.id)
        if not turn.client:
            continue
        found = settings.setdefault(turn.client, [])
        client = client_named(turn.client)
        if client is None or turn.cause is None or turn.kind is RequestKind.SIDE:
            continue
        cures: list[Remedy] = []
        if turn.cause == unstable_prefix.CAUSE.name:
            cures = client.prefix_remedies(turn.where or "")
        elif turn.cause == long_prompt.CAUSE.name:
            cures = client.shorter_prompt_remedies
        elif turn.evicted_by in side_ids or turn.waited_for in side_ids:
            cures = client.side_request_remedies
        found += [cure for cure in cures if cure not in found]
    return settings
