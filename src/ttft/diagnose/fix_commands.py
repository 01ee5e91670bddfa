"""The `ttft fix` commands that would check a report's advice. Only this file spells them."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from ttft.diagnose.causes import long_prompt
from ttft.diagnose.finding import Finding
from ttft.mend.names import Mend
from ttft.record.run import Reference
from ttft.servers.known import UNKNOWN
from ttft.servers.launches import LAUNCHES
from ttft.servers.remedy import RequestField, ThroughProxy
from ttft.servers.server import Server
from ttft.workload.script_limits import LEAST_INPUT_TOKENS, MOST_AT_ONCE, MOST_INPUT_TOKENS

# A placeholder is one plain word, so that a shell makes nothing of one that is left in.
_URL, _ARGUMENTS, MODEL = "YOUR_URL", "YOUR_ARGUMENTS", "MODEL"
_MEANINGS = {
    _URL: "your server's URL",
    _ARGUMENTS: "the arguments that you start the server with",
    MODEL: "your model's name or path",
}
_NEEDS_PROMPTS = (
    "ttft fix can try a mend only on your own prompts, and it has none here. Record them with "
    "--keep-prompts (on ttft run or ttft proxy), and give that file to --like."
)


class FixCommand(Struct):
    command: str  # Quoted for a shell.
    purpose: str  # Whole sentences, which also say what each placeholder stands for.
    placeholders: list[str]  # Words in the command that the user must replace.


@dataclass(frozen=True, slots=True)
class FixCommands:
    commands: Sequence[FixCommand] = ()
    notes: Sequence[str] = ()

    def to_json(self) -> dict[str, object]:
        return {"fix_commands": self.commands, "fix_notes": self.notes}


NO_FIX_COMMANDS = FixCommands()


@dataclass(frozen=True, kw_only=True)
class FixWorkload:
    """What to send: a file's requests, or else made-up ones of some lengths."""

    like: Path | None = None
    has_prompts: bool = False
    lengths: Reference | None = None
    concurrency: int = 1


@dataclass(frozen=True, kw_only=True)
class FixTarget:
    """Where to send it. Nothing here may be secret."""

    server: Server = UNKNOWN
    url: str | None = None
    is_elsewhere: bool = False  # Known to be on another machine.
    command: Sequence[str] = ()  # That starts the server, where ttft knows it.
    model: str | None = None
    api: str | None = None
    speaks_own_api: bool = False
    url_flags: dict[str, object] = field(default_factory=dict)  # A copy has no need of these.
    left_out: Sequence[str] = ()  # What the URL needs too, but may hold a key.


def for_findings(
    findings: Sequence[Finding], target: FixTarget, workload: FixWorkload
) -> FixCommands:
    """Each form is given only if it has something to try."""
    if not findings:
        return NO_FIX_COMMANDS
    commands, notes = [], []
    if target.command:
        purpose = "To try settings on copies of the embedded engine:"
        commands.append(_with_command(target, workload, target.command, purpose))
    else:
        if tried := list(_tried_by_url(findings, target, workload)):
            commands.append(_with_url(target, workload, f"To try {' and '.join(tried)}:"))
            if target.left_out:
                notes.append(
                    f"Beside the URL, give {' and '.join(target.left_out)} again: what may hold "
                    "a key is not repeated here."
                )
        if launch := LAUNCHES.get(target.server):
            where = ", from the server's machine" if target.is_elsewhere else ""
            purpose = f"To try settings on copies of {target.server.name}{where}:"
            arguments = () if launch.serves_many_models else (_ARGUMENTS,)
            words = (*launch.programs[0], *arguments)
            commands.append(_with_command(target, workload, words, purpose))
    if _offers_mend(findings) and not workload.has_prompts:
        notes.append(_NEEDS_PROMPTS)
    return FixCommands(commands, notes)


def for_prediction(
    server: Server, command: str | None, workload: FixWorkload, slo: str | None
) -> FixCommands:
    """`command` starts one replica as it was simulated, with MODEL for the user's own."""
    terms = {"--slo": slo}
    if not (command and server in LAUNCHES):
        purpose = "To measure the running server, and what changes to the requests would save:"
        return FixCommands([_with_url(FixTarget(url_flags=dict(terms)), workload, purpose)])
    purpose = "To measure one real replica, and try other settings on it:"
    words = [*_workload_flags(workload), *_flags(terms)]
    if LAUNCHES[server].serves_many_models:
        words += ["--model", MODEL]
    return FixCommands([_spelled([*words, "--", *shlex.split(command)], purpose, [MODEL])])


def _offers_mend(findings: Sequence[Finding]) -> bool:
    """Warming ahead needs the model's own answers in each prompt, which a replay lacks."""
    remedies = (remedy for each in findings for remedy in each.remedies)
    return any(isinstance(r, ThroughProxy) and r.mend != Mend.WARM_AHEAD for r in remedies)


def _tried_by_url(
    findings: Sequence[Finding], target: FixTarget, workload: FixWorkload
) -> Iterator[str]:
    if _offers_mend(findings) and workload.has_prompts:
        yield "the mends"
    has_field = any(isinstance(r, RequestField) for each in findings for r in each.remedies)
    if has_field or (target.speaks_own_api and target.server in LAUNCHES):
        yield "request fields"
    if any(each.cause == long_prompt.CAUSE.name for each in findings):
        yield "shorter prompts"


def _with_url(target: FixTarget, workload: FixWorkload, purpose: str) -> FixCommand:
    flags = {"--model": target.model, "--api": target.api, **target.url_flags}
    words = [target.url or _URL, *_workload_flags(workload), *_flags(flags)]
    return _spelled(words, purpose, [] if target.url else [_URL])


def _with_command(
    target: FixTarget, workload: FixWorkload, command: Sequence[str], purpose: str
) -> FixCommand:
    launch = LAUNCHES.get(target.server)
    model = target.model if launch and launch.serves_many_models else None
    flags = _flags({"--model": model, "--api": target.api})
    placeholders = [_ARGUMENTS] if _ARGUMENTS in command else []
    return _spelled([*_workload_flags(workload), *flags, "--", *command], purpose, placeholders)


def _workload_flags(workload: FixWorkload) -> list[str]:
    flags: dict[str, object] = {"--like": workload.like}
    if (lengths := workload.lengths) and not workload.like:
        lengths = lengths.within(MOST_INPUT_TOKENS)
        flags |= {
            "--input-tokens": max(lengths.input_tokens, LEAST_INPUT_TOKENS),
            "--shared-tokens": lengths.shared_tokens,
            "--output-tokens": lengths.output_tokens,
        }
    if workload.concurrency > 1:
        flags["--concurrency"] = min(workload.concurrency, MOST_AT_ONCE)
    return _flags(flags)


def _flags(values: dict[str, object] | dict[str, str | None]) -> list[str]:
    words = []
    for flag, value in values.items():
        if value is not None:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return words


def _spelled(words: Sequence[str], purpose: str, placeholders: list[str]) -> FixCommand:
    for word in placeholders:
        purpose = f"{purpose[:-1]}. In place of {word}, put {_MEANINGS[word]}:"
    return FixCommand(" ".join(["ttft", "fix", *map(_quoted, words)]), purpose, placeholders)


def _quoted(word: str) -> str:
    """A terminal is never sent a control character, so a word that has one goes as escapes."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
