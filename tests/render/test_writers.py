"""Both writers, on a report that holds every kind of block."""

import json
import re
import subprocess
import sys
import typing
from html import unescape
from pathlib import Path

from ttft.diagnose.prompts.difference import Fate, ShownLine
from ttft.render import blocks
from ttft.render.charts import BLUE, Chart, Mark, Plot
from ttft.render.html import page_of
from ttft.render.terminal import print_report

MARKUP = "<i>[red]\x1b[2J"


def every_block(text):
    """Each block's words start with its own name."""
    waterfall = blocks.Waterfall([blocks.PhaseBar(f"Waterfall{text}", 12.0, "measured", 0.0, 1.0)])
    plot = Plot(text, Mark.DOTS, BLUE, [text], [1.0], labels=[text])
    row = [f"Grid{text}", blocks.Text(text), blocks.Bar(0.5)]
    line = ShownLine(Fate.ADDED, f"Difference{text}", text, text)
    difference = blocks.Difference([blocks.PromptStretch(Fate.CHANGED, text, text, [line])])
    words = dict.fromkeys(["key", "label", "kind", "wait", "reason"], text)
    bar = blocks.TurnBar(
        **words, wait_ms=1, figures=[text], tokens={"new": 1}, tone=blocks.Tone.BAD, blocks=None
    )
    batches = [blocks.TurnBatch(text, [bar], is_folded=False)]
    drawn = blocks.DrawnConversation(
        text, f"Conversations{text}", text, [text], 1, 1, batches, False
    )
    return [
        difference,
        blocks.Conversations([drawn]),
        blocks.Headline(f"Headline{text}", subject=text),
        blocks.Text(f"Text{text} " + "word " * 40, label=text),
        blocks.Grid([text, text, ""], [row]),
        waterfall,
        blocks.RankedFinding(1, f"RankedFinding{text}", text, [text], text, text),
        blocks.Commands([f"Commands{text}"]),
        blocks.ChangedLines([f"ChangedLines{text}"]),
        blocks.Expandable(text, "1 s", f"Expandable{text}", text, [waterfall]),
        blocks.Charts(lambda: [Chart(f"Charts{text}", text, text, [plot])]),
        blocks.Section(f"Section{text}", []),
        blocks.SideBySide([blocks.Section(f"SideBySide{text}", [])]),
        blocks.Detail([blocks.Text(f"Detail{text}")]),
    ]


REPORT = blocks.Report(MARKUP, MARKUP, every_block(MARKUP), [f"Doubt{MARKUP}"])
KINDS = {kind.__name__ for kind in typing.get_args(blocks.Block)}
ONLY_IN_PAGES = {"Charts", "Detail", "Conversations", "Difference"}


def test_the_page_shows_every_block_and_text_stays_text():
    page = page_of(REPORT, is_live=True)
    assert set(re.findall(r"(\w+)&lt;i&gt;", page)) == KINDS | {"Doubt"}
    assert "<i>" not in page
    figure = json.loads(unescape(re.search(r"data-figure='(.*?)'", page)[1]))
    assert figure["data"][0]["y"] == [1.0] and "<i>" not in json.dumps(figure)


def test_the_terminal_leaves_out_only_drawings_and_detail(capsys):
    print_report(REPORT, {"Page": Path("page.html"), "Records": None})
    out = capsys.readouterr().out
    assert set(re.findall(r"(\w+)<i>\[red\]", out)) == KINDS - ONLY_IN_PAGES | {"Doubt"}
    assert "\x1b" not in out and max(map(len, out.splitlines())) <= 80
    assert out.endswith("\nPage: page.html\n")


def test_the_terminal_builds_no_chart_and_loads_nothing_for_pages():
    program = """
import sys
from ttft.render import bench, compare, doctor, estimate, fleet, lint, traffic, tuning
from ttft.render.blocks import Charts, Report
from ttft.render.terminal import print_report
print_report(Report("", "", [Charts(lambda: sys.exit("A chart was built."))], []))
assert not {"jinja2", "plotly"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
