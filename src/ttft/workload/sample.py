"""A sample conversation with a coding agent, written to have two ordinary faults.

Its instructions give the time of day, and its tools come in another order on each turn.
"""

import random

from ttft.apis.request import Body
from ttft.workload.script import ScriptLine

SAMPLE = "a sample agent conversation"
_RULES = """\
You work in the repository of a small bookshop's web site. Follow these rules.
Read a file before you change it, and change no more than the task needs.
Keep to the style of the code around your change. Names say what a thing is, and carry its unit.
Prices are whole cents, never floats. Times are stored in UTC, and shown in the shop's own zone.
Run the tests after each change. If one fails, say which, and do not weaken it to make it pass.
Never print, log or commit a customer's address, card number or password.
The database is changed only by a migration, which can be run twice without harm.
Ask before you delete a file, add a dependency or touch anything under deploy/.
When you have finished, say in two or three sentences what you changed and how you checked it.
The code is in shop/: catalogue.py lists and searches books, basket.py holds a customer's order,
checkout.py takes payment, stock.py counts copies, and mail.py sends receipts. Tests are in tests/.
"""
_TOOLS = {
    "read_file": ("Return the text of a file, with the number of each line.", "path"),
    "search": ("List the lines in the repository that match a regular expression.", "pattern"),
    "apply_patch": ("Change files by a unified diff, which must apply cleanly.", "diff"),
    "run_tests": ("Run the tests whose names contain this text, and report failures.", "name"),
}
_TURNS = (
    ("Where is the basket's total worked out?", "In total_cents, in shop/basket.py."),
    ("Does it include postage?", "No. Postage is added later, in shop/checkout.py."),
    ("Make postage free for orders over 30 euros.", "Done: postage_cents now returns 0 for those."),
    ("Is an order of exactly 30 euros free?", "No, only one of 30.01 or more."),
    ("It should be. Change that.", "Done, and a test now covers exactly 3000 cents."),
    ("Do gift cards count toward the 30 euros?", "They do, as they are lines of the basket."),
    ("Leave them out.", "Done. Only books count now."),
    ("Show the saving on the receipt.", "The receipt now has a line for free postage."),
    ("Run all the tests.", "All 48 pass."),
    ("Sum up what changed.", "Postage is free from 30 euros of books, and receipts say so."),
)


def sample_lines() -> list[ScriptLine]:
    tools, order = [_tool(name) for name in _TOOLS], random.Random(2)
    history: list[Body] = []
    lines = []
    for turn, (question, answer) in enumerate(_TURNS):
        clock = f"The time is 09:{10 + 3 * turn}:{17 * turn % 60:02}."
        system = {"role": "system", "content": f"You are a coding agent. {clock}\n{_RULES}"}
        history.append({"role": "user", "content": question})
        tools = order.sample(tools[1:], len(tools) - 1) + tools[:1]
        lines.append(ScriptLine({"messages": [system, *history], "tools": tools}))
        history.append({"role": "assistant", "content": answer})
    return lines


def _tool(name: str) -> Body:
    description, argument = _TOOLS[name]
    schema = {
        "type": "object",
        "properties": {argument: {"type": "string"}},
        "required": [argument],
    }
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}
