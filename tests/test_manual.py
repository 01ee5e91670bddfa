"""The README and the manual: their links lead somewhere, and their commands are real."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_NO_SERVER = ("ttft estimate", "ttft simulate", "ttft diagnose tests/")


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def blocks_of(page):
    found = FENCED.findall(page.read_text())
    return [text.replace("\\\n", " ") for kind, text in found if kind in ("sh", "console")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors_of(linked), target


def test_every_printed_command_has_the_flags_that_it_is_given(cli):
    text = "\n".join(block for page in PAGES for block in blocks_of(page))
    commands = re.findall(r"^(?:\$ | *)ttft (\w+) (.*)", text, re.MULTILINE)
    assert len(commands) > 40
    known = {name: cli(name, "--help").out for name in {name for name, _ in commands}}
    for name, rest in commands:
        own = re.split(r" (?:--|\||#) ", f" {rest}")[0]
        for flag in re.findall(r"(?<= )--[a-z-]+", own):
            assert re.search(rf"{flag}(?![\w-])", known[name]), f"ttft {name} {flag}"


@pytest.mark.parametrize(
    "block",
    [
        block.removeprefix("$ ")
        for page in PAGES
        for block in blocks_of(page)
        if block.removeprefix("$ ").startswith(NEEDS_NO_SERVER)
    ],
    ids=lambda block: block[:40],
)
def test_an_example_that_needs_no_server_prints_what_it_shows(cli, block):
    command, _, shown = block.partition("\n")
    words = [ROOT / w if w.startswith("tests/") else w for w in shlex.split(command)[1:]]
    outcome = cli(*words)
    printed = " ".join(f"{outcome.err} {outcome.out}".split())
    for stretch in re.split(r"^\.\.\.$", shown, flags=re.MULTILINE):
        assert " ".join(stretch.split()) in printed
