"""Cline. Its settings are described at docs.cline.bot."""

from ttft.servers.clients.program import ClientProgram
from ttft.servers.remedy import Advice

CLINE = ClientProgram(
    name="Cline",
    agents=("cline",),
    openings=("You are Cline", "You are CLINE"),
    shorter_prompt_remedies=[
        Advice("In Cline's settings, turn on Use Compact Prompt, and turn off unused MCP servers.")
    ],
    commands=("cline",),
    connecting="Cline keeps its address in its settings, as the provider's Base URL.",
)
