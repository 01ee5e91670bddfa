"""Run a quiet command, saying now and then that it is still going."""

import subprocess
import sys
import time

started_s = time.monotonic()
with subprocess.Popen(sys.argv[1:]) as process:
    while True:
        try:
            sys.exit(process.wait(30))
        except subprocess.TimeoutExpired:
            print(f"  still compiling, {time.monotonic() - started_s:.0f} s so far", flush=True)
