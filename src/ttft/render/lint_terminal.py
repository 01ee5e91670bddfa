"""The lint in a terminal."""

from rich.table import Table

from ttft.diagnose.prompts.report import LintFinding, LintReport
from ttft.render.terminal import hanging, heading, new_console, print_ending, print_findings
from ttft.units import counted, duration

_BAR_CELLS = 40


def _place(finding: LintFinding) -> list[str]:
    quoted = (
        f"line {line}: {text}" for line, text in zip(finding.lines, finding.excerpts, strict=False)
    )
    return [f"{finding.why} at {finding.where}", *quoted]


def print_lint(report: LintReport, basis: str) -> None:
    console = new_console()
    console.print()
    about = "an estimated " * report.tokens_are_estimated
    subject = (
        f"{counted(report.requests, 'request')} of {about}{report.mean_tokens:,} tokens on average"
    )
    hanging(console, "", subject, style="dim")
    hanging(console, "", report.verdict, style="bold" if report.findings else "bold green")
    saving = f", and mending the prefix saves {duration(report.prefix_gain_ms)}" * bool(
        report.prefix_gain_ms
    )
    hanging(console, "", f"The mean prefill takes {duration(report.prefill_ms)}{saving} ({basis}).")
    heading(console, "Where the tokens go")
    table = Table.grid(padding=(0, 1))
    for justify in ("left", "right", "right"):
        table.add_column(justify=justify)
    table.add_column(style="cyan")
    for name, tokens in report.parts.items():
        share = tokens / max(report.mean_tokens, 1)
        table.add_row(f"  {name}", f"{tokens:,}", f"{share:.0%}", "█" * round(_BAR_CELLS * share))
    console.print(table)
    print_findings(console, report.findings, " a request", _place)
    print_ending(console, report.warnings, None)
