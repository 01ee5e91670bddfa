from pathlib import Path
from typing import Annotated

import typer

from ttft.cli import options
from ttft.cli.options import count_option
from ttft.cli.output import emit, say

_DEFAULT_TOKENS_PER_S = 5000


def _provider(name: str | None) -> str | None:
    from ttft.servers.known import PROVIDER_NAMES

    return options.one_of(PROVIDER_NAMES, name)


def lint(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="Request bodies as JSON Lines or an array, or records that keep them.",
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
    as_json: options.AsJson = False,
) -> None:
    """Find what breaks the prefix cache, and what prompts could lose."""
    import msgspec

    from ttft.diagnose.prompts.replay import Terms, replay
    from ttft.diagnose.prompts.report import report
    from ttft.inputs.logged import read_logged
    from ttft.inputs.profile import read_profile
    from ttft.record.profile import PrefillFit
    from ttft.render.lint import lint_report

    fit = read_profile(profile).prefill_fit if profile else None
    basis = (
        f"by {profile}"
        if fit
        else f"at {_DEFAULT_TOKENS_PER_S:,} tokens a second; --profile sets yours"
    )
    count_tokens = None
    if tokenizer:
        from ttft.extras import require_tokenizers

        require_tokenizers()
        from ttft.workload.tokenizer import token_counter

        count_tokens = token_counter(tokenizer)
    fit = fit or PrefillFit(0.0, 1000 / _DEFAULT_TOKENS_PER_S, 0.0, 0)
    terms = Terms(fit, provider, min_prefix, max_tokens, count_tokens)
    result = report(replay(read_logged(file), terms), terms)
    json = {**msgspec.structs.asdict(result), "priced": basis}
    emit(lint_report(result, basis), json, as_json=as_json)
    if fail_over is not None and any((f.gain_ms or 0) >= fail_over for f in result.findings):
        say(f"Failed: a finding is worth {fail_over:g} ms or more.")
        raise typer.Exit(1)
