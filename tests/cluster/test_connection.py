import subprocess
import sys

_JOBS = """
import os, sys
from ttft.cluster.connection import LOCAL, connected

home = os.environ["HOME"]
with connected(LOCAL, 1):
    from ray._private.state import jobs

    print([job["Entrypoint"] for job in jobs()], os.environ["HOME"] == home, file=sys.stderr)
"""


def test_our_command_line_stays_out_of_rays_list_of_jobs():
    """Ray has no option for this, so a new version could undo it."""
    command = [sys.executable, "-c", _JOBS, "--api-key", "sk-secret"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "['ttft'] True" in done.stderr
