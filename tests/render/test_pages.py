import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHROMIUM = shutil.which("chromium")
HOSTILE_NAME = "</script><img src=x onerror=document.title='owned'>[bold]\\u001b[2J"


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
@pytest.mark.parametrize(("name", "charts"), [("doctor", 3), ("bench", 4)])
def test_a_page_draws_offline_and_text_stays_text(cli, tmp_path, name, charts):
    records = (Path(__file__).parents[1] / f"record/format-1/{name}.jsonl").read_text()
    (tmp_path / "run.jsonl").write_text(
        records.replace('"model":"truth"', f'"model":"{HOSTILE_NAME}"')
    )
    terminal = cli("report", "run.jsonl", "--html", "page.html").out
    assert "[bold]" in terminal and "\x1b" not in terminal
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout
    assert page.count('class="chart js-plotly-plot"') == charts
    assert f"<title>ttft {name}</title>" in page and "&lt;img src=x" in page
