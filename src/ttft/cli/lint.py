import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.mend_flags import SomeMends, chosen_mends
from ttft.cli.options import count_option
from ttft.cli.output import emit, say


def _provider(name: str | None) -> str | None:
    from ttft.servers.known import PROVIDER_NAMES

    return options.one_of(PROVIDER_NAMES, name)


def _token_counter(name: str) -> Callable[[str], int]:
    from ttft.extras import require_tokenizers

    require_tokenizers()
    from ttft.workload.tokenizer import token_counter

    return token_counter(name)


def lint(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="Request bodies as JSON Lines or an array, or ttft's records.",
        ),
    ],
    *,
    provider: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            callback=_provider,
            help="Whose caching rules: openai, anthropic, gemini, vllm, sglang, llama-server, "
            "ollama, ttft. Default: any shared prefix is cached.",
        ),
    ] = None,
    min_prefix: Annotated[
        int | None, count_option("The shortest prefix that your model caches.", 0)
    ] = None,
    profile: options.ProfileFile = None,
    tokenizer: options.TokenizerName = None,
    max_tokens: Annotated[
        int | None, count_option("Also report what takes a prompt over this.")
    ] = None,
    fail_over: Annotated[
        float | None,
        options.number_option("MS", "Exit 1 if a finding is worth this much; 0 for any.", True),
    ] = None,
    mend: Annotated[
        bool, typer.Option("--mend", help="Show what the proxy's mends would rewrite and save.")
    ] = False,
    mend_only: SomeMends = None,
    as_json: options.AsJson = False,
) -> None:
    """Find what breaks the prefix cache, and what prompts could lose."""
    from ttft.diagnose.prompts.replay import Terms
    from ttft.diagnose.verdicts.lint import lint_file
    from ttft.inputs.profile import read_profile
    from ttft.render.lint import lint_report
    from ttft.servers.known import server_named

    terms = Terms(
        fit=read_profile(profile).prefill_fit if profile else None,
        provider=server_named(provider),
        min_prefix_tokens=min_prefix,
        budget_tokens=max_tokens,
        count_tokens=_token_counter(tokenizer) if tokenizer else None,
    )
    result = lint_file(file, terms, profile, chosen_mends(mend, mend_only))
    given = {
        "--provider": provider,
        "--min-prefix": min_prefix,
        "--profile": profile,
        "--tokenizer": tokenizer,
    }
    flags = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
    trial_command = shlex.join(["ttft", "lint", str(file), *flags, "--mend"])
    emit(lint_report(result, trial_command), result, as_json=as_json)
    if fail_over is not None and any((f.gain_ms or 0) >= fail_over for f in result.findings):
        say(f"Failed: a finding is worth {fail_over:g} ms or more.")
        raise typer.Exit(1)
