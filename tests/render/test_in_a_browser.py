"""Pages as Chromium shows them, on a phone and in both themes."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support.charts import charts_in
from ttft.diagnose.verdicts.doctor import diagnose_probes
from ttft.inputs.records import read_run
from ttft.render import blocks
from ttft.render.charts import BLUE, Axis, Chart, Mark, Plot
from ttft.render.doctor import doctor_report
from ttft.render.html import page_of

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
PHONE = {"width": 390, "height": 800}

# WCAG's ratio for each piece of text, against the nearest background that is painted.
CONTRASTS = """() => {
  const luminance = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(value => value / 255)
      .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour.startsWith("rgba") ? behind(element.parentElement) : colour;
  };
  const hasText = node => node.nodeType === Node.TEXT_NODE && node.data.trim();
  const elements = [...document.querySelectorAll("main *")];
  return elements.filter(each => [...each.childNodes].some(hasText)).map(element => {
    const style = getComputedStyle(element);
    const ink = element instanceof SVGElement ? style.fill : style.color;
    const [dark, light] = [ink, behind(element)].map(luminance).sort((a, b) => a - b);
    return [(light + 0.05) / (dark + 0.05), element.textContent];
  });
}"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The doctor's page, with every tone, a wide table, and long waits on both kinds of axis."""
    run = read_run(Path(__file__).parents[1] / "diagnose/examined/held-by-gateway.jsonl.gz")
    report = doctor_report(diagnose_probes(run))
    plots = [Plot("waits", Mark.DOTS, BLUE, [10, 20_000], [40, 16_000])]
    charts = [Chart(axis.name, "", "", plots, y_axis=axis) for axis in (Axis.FROM_ZERO, Axis.LOG)]
    tones = [blocks.Text(f"{tone} `<b>{'x' * 90}</b>`", tone) for tone in blocks.Tone]
    wide = blocks.Grid(["column"] * 12, [["12,345 ms"] * 12])
    report.blocks += [*tones, blocks.Section("", [*tones, wide]), blocks.Charts(lambda: charts)]
    path = tmp_path_factory.mktemp("page") / "page.html"
    path.write_text(page_of(report))
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        opened = browser.new_page(viewport=PHONE, has_touch=True, is_mobile=True)
        opened.goto(path.as_uri())
        opened.locator(".js-plotly-plot .ytick").nth(len(charts_in(report))).wait_for()
        yield opened


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_all_text_has_enough_contrast(page, theme):
    page.emulate_media(color_scheme=theme)
    contrasts = page.evaluate(CONTRASTS)
    assert len(contrasts) > 50 and [each for each in contrasts if each[0] < 4.5] == []


def test_nothing_overflows_and_bars_keep_their_width(page):
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    widths = [bar.bounding_box()["width"] for bar in page.locator(".waterfall .bar").all()]
    assert max(widths) > 280


def test_a_finger_on_a_chart_scrolls_the_page(page):
    chart = page.locator(".chart").first
    chart.scroll_into_view_if_needed()
    box, before = chart.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + 0.7 * box["height"]
    touch = page.context.new_cdp_session(page)
    for step, kind in enumerate(["touchStart", *["touchMove"] * 5]):
        point = {"x": x, "y": y - 25 * step}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before} + 50")


def test_axes_read_as_durations(page):
    ticks = page.locator(".ytick").all_text_contents()
    assert all(re.fullmatch(r"[\d.]+ s|[\d.]{1,3} ms", tick) for tick in ticks), ticks
    assert {"10 s", "100 ms"} <= set(ticks)
    assert not any("k" in tick for tick in page.locator(".xtick").all_text_contents())


def test_commands_are_code_and_still_text(page):
    assert "`" not in page.inner_text("main") and not page.locator("main b").count()
    assert {"fake_stream", f"<b>{'x' * 90}</b>"} <= set(page.locator("code").all_text_contents())
