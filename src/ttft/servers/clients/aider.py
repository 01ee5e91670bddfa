"""aider, checked against 0.86 (args.py, main.py, and the prompts under coders/).

It calls through a library whose headers do not name it, so its prompts have to.
"""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice, Flags, Remedy

_NAME = "aider"


def _prefix_remedies(where: str) -> list[Remedy]:
    """Its repository map comes after a number of examples that depends on the edit format."""
    if not where.startswith("messages") or where.startswith("messages[0]"):
        return []
    note = (
        "The repository map, which comes before the conversation, then changes only with the "
        "files in the chat. With --map-refresh manual it waits for /map-refresh."
    )
    return [Flags(_NAME, add=("--map-refresh", "files"), note=note)]


AIDER = ClientProgram(
    name=_NAME,
    agents=("aider",),
    openings=(
        "Act as an expert software developer",
        "Act as an expert code analyst",
        "Act as an expert architect engineer",
        "You are an expert software engineer that generates concise",
        "*Briefly* summarize this partial conversation",
    ),
    prefix_remedies=_prefix_remedies,
    side_request_remedies=[
        Flags(_NAME, add=("--no-auto-commits",), note="It then asks for no commit messages."),
        Advice("Or send those and its summaries to another server's model, with --weak-model."),
    ],
    shorter_prompt_remedies=[
        Flags(_NAME, add=("--map-tokens", "512"), note="0 leaves out the repository map."),
        Advice("/tokens shows what fills the prompt, and /drop removes a file from it."),
    ],
)
