"""The section that points from advice to `ttft fix`."""

from ttft.diagnose.fix_commands import FixCommands
from ttft.render.blocks import Block, Commands, Section, Text, Tone


def fix_commands_section(fix: FixCommands) -> list[Block]:
    """Empty if there is nothing to say."""
    blocks: list[Block] = []
    for each in fix.commands:
        blocks += [Text(each.purpose), Commands([each.command])]
    blocks += [Text(note, Tone.MUTED) for note in fix.notes]
    return [Section("Check it by measuring", blocks)] if blocks else []
