"""The engine as a child process, so that it shares no interpreter with whatever times it."""

import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ttft.engine.api.progress import PROGRESS_OPENING
from ttft.errors import TtftError

_STOP_S = 10


@contextmanager
def engine_process(*arguments: str) -> Iterator[str]:
    """Run `ttft serve` on a free port, and yield its URL."""
    command = [sys.executable, "-m", "ttft", "serve", *arguments, "--port", "0"]
    # A session of its own keeps Ctrl-C from reaching it before the report is written.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as child:
        assert child.stderr is not None
        try:
            last_line = "it said nothing"
            for last_line in child.stderr:
                if url := re.search(r"^Serving .* at (http://\S+)$", last_line):
                    break
            else:
                raise TtftError(
                    f"The engine did not start: {last_line.strip().removeprefix('Error: ')}"
                )
            news = (line for line in child.stderr if not line.startswith(PROGRESS_OPENING))
            relay = threading.Thread(target=sys.stderr.writelines, args=(news,), daemon=True)
            relay.start()
            yield url[1]
        finally:
            child.terminate()
            try:
                child.wait(_STOP_S)
            except subprocess.TimeoutExpired:
                child.kill()
