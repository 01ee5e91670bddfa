"""The entry point. It imports nothing at first, so that an early Ctrl-C is caught too."""

import sys

_INTERRUPTED_STATUS = 130


def main() -> None:
    try:
        from ttft.cli.app import run

        run()
    except BaseException as error:
        if not _is_interruption(error):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(_INTERRUPTED_STATUS)


def _is_interruption(error: BaseException) -> bool:
    if isinstance(error, SystemExit):  # Within a command, Typer turns Ctrl-C into a silent exit.
        return error.code == _INTERRUPTED_STATUS
    # While a module loads, Python or a compiled library may raise another error in its place.
    if isinstance(error, ImportError | RuntimeError):
        return isinstance(error.__cause__ or error.__context__, KeyboardInterrupt)
    return isinstance(error, KeyboardInterrupt)
