"""The lint's report."""

from ttft.diagnose.verdicts.lint import LintDiagnosis, LintFinding
from ttft.diagnose.verdicts.lint_offers import TRIED_MENDS
from ttft.mend.names import Mend
from ttft.render.blocks import (
    Bar,
    Block,
    Cell,
    Commands,
    Grid,
    Headline,
    Report,
    Section,
    Text,
    Tone,
)
from ttft.render.mends import trial_section
from ttft.render.parts import findings_section
from ttft.servers.remedy import ThroughProxy
from ttft.units import counted, duration


def lint_report(lint: LintDiagnosis, trial_command: str) -> Report:
    """`trial_command` lints the same file with --mend."""
    about = "an estimated " if lint.tokens_are_estimated else ""
    requests = counted(lint.requests, "request")
    subject = f"{requests} of {about}{lint.mean_tokens:,} tokens on average"
    prefill = f"The mean prefill takes {duration(lint.prefill_ms)}"
    if lint.prefix_gain_ms:
        prefill += (
            f", and a prefix that the cache can serve would save {duration(lint.prefix_gain_ms)}"
        )
    rows: list[list[Cell]] = []
    for name, tokens in lint.parts.items():
        share = tokens / max(lint.mean_tokens, 1)
        rows.append([f"  {name}", f"{tokens:,}", f"{share:.0%}", Bar(share)])
    blocks: list[Block] = [
        Headline(lint.verdict, Tone.STRONG if lint.findings else Tone.GOOD),
        Text(f"{prefill} ({lint.priced})."),
    ]
    if any(lint.parts.values()):
        blocks.append(Section("Where the tokens go", [Grid([], rows)]))
    blocks.append(findings_section(lint.findings, " a request", _place))
    if lint.mends is not None:
        blocks.append(trial_section(lint.mends, lint.requests))
    if lint.mend_command:
        text = Text("To apply those mends, send the requests through:")
        blocks.append(Section("Next", [text, Commands([lint.mend_command])]))
    elif lint.mends is None and lint.has_bodies and any(map(_offers_rewrite, lint.findings)):
        text = Text("To see what the mends would rewrite, and what that would save:")
        blocks.append(Section("Next", [text, Commands([trial_command])]))
    return Report("ttft lint", subject, blocks, lint.warnings)


def _offers_rewrite(finding: LintFinding) -> bool:
    offers = (each.mend for each in finding.remedies if isinstance(each, ThroughProxy))
    return any(mend in TRIED_MENDS or mend == Mend.STEADY_OPTIONS for mend in offers)


def _place(finding: LintFinding) -> list[str]:
    excerpts = zip(finding.lines, finding.excerpts, strict=False)
    quoted = [f"line {line}: {text}" for line, text in excerpts]
    kind = " at ".join(filter(None, (finding.why, finding.where)))
    return [kind, *quoted] if kind else quoted
