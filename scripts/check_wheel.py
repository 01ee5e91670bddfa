"""Install the built wheel on its own, compiling nothing, and use it outside the checkout."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import truth_server

MAX_INSTALL_MB = 300
ROOT = Path(__file__).parent.parent

with tempfile.TemporaryDirectory() as scratch:

    def run(*command, check=True):
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        assert not (check and done.returncode), f"{command}\n{done.stdout}{done.stderr}"
        return done

    venv = Path(scratch) / "venv"
    run(sys.executable, "-m", "build", "--wheel", "--outdir", scratch, ROOT)
    run(sys.executable, "-m", "venv", venv)
    wheel = next(Path(scratch).glob("*.whl"))
    run(
        venv / "bin/pip", "install", "--only-binary", ":all:", "-c", ROOT / "constraints.txt", wheel
    )
    size_mb = sum(path.lstat().st_size for path in venv.glob("lib/**/*")) / 1e6
    assert size_mb < MAX_INSTALL_MB, f"the base install takes {size_mb:.0f} MB"

    ttft = venv / "bin/ttft"
    with truth_server("--ttft-ms 5 --itl-ms 1 --per-prompt-token-us 20 --prefix-cache") as truth:
        assert json.loads(run(ttft, "doctor", truth.url, "--json").stdout)["profile"][
            "prefix_cache"
        ]
        run(ttft, "bench", truth.url, "--requests", "3", "--out", "run.jsonl", "--html", "run.html")
    run(ttft, "export", "run.jsonl", "--to", "parquet", "--out", "run.parquet")
    run(ttft, "estimate", "--model", "Qwen3-8B", "--hardware", "L4")  # Reads the package's tables.
    assert "not a URL" in run(ttft, "proxy", "ftp://", check=False).stderr
    missing = run(ttft, "serve", check=False)
    assert missing.returncode == 2 and "ttft[serve] @ file://" in missing.stderr, missing.stderr
    print(f"The wheel works on its own, in {size_mb:.0f} MB.")
