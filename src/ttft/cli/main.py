"""The entry point. It imports nothing at first, so that an early Ctrl-C is caught too."""

import sys

_INTERRUPTED_STATUS = 130


def main() -> None:
    try:
        from ttft.cli.app import run

        run()
    except (KeyboardInterrupt, SystemExit) as error:
        # Within a command, Typer turns Ctrl-C into a silent exit.
        if isinstance(error, SystemExit) and error.code != _INTERRUPTED_STATUS:
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(_INTERRUPTED_STATUS)
