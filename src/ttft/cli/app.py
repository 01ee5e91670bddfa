"""The `ttft` command. Commands import their libraries only when run, to keep `--help` quick."""

import contextlib
import os
import sys
from typing import Annotated

import typer

from ttft.cli import (
    bench,
    compare,
    diagnose,
    doctor,
    estimate,
    export,
    fix,
    lint,
    proxy,
    pull,
    report,
    serve,
    simulate,
    tune,
)
from ttft.cli.groups import with_groups
from ttft.cli.output import print_json, say
from ttft.cli.run import run_command
from ttft.errors import InputError, TtftError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    doctor.doctor,
    fix.fix,
    diagnose.diagnose,
    lint.lint,
    bench.bench,
    report.report,
    compare.compare,
    export.export,
    estimate.estimate,
    simulate.simulate,
    tune.tune,
    proxy.proxy,
    serve.serve,
    pull.pull,
):
    app.command()(with_groups(command))
# All that follows the first word of its command is that command's.
app.command("run", context_settings={"allow_interspersed_args": False})(with_groups(run_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ttft {version('ttft')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Find out why a language model is slow to start answering, and what to change."""


def _run_within_memory() -> None:
    # The error is raised afterwards, as the first one's traceback holds on to what was read.
    with contextlib.suppress(MemoryError):
        app(prog_name="ttft")
        return
    raise InputError("Out of memory. Give a smaller input, or allow ttft more memory.")


def run() -> None:
    # Our matrices are tiny; a pool of BLAS threads would only spin beside the timing.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    try:
        _run_within_memory()
    except TtftError as error:
        say(f"Error: {error}")
        if "--json" in sys.argv and sys.argv[1] != "run":  # There it is another program's flag.
            print_json({"error": str(error)})
        sys.exit(error.exit_status)
