"""The doctor in a terminal."""

from pathlib import Path

from ttft.diagnose.probes.diagnosis import Diagnosis
from ttft.diagnose.probes.results import Status
from ttft.record.run import Reference
from ttft.render.terminal import (
    describe_endpoint,
    hanging,
    heading,
    new_console,
    print_ending,
    print_findings,
    waterfall,
)


def describe_reference(reference: Reference) -> str:
    together = "one at a time" if reference.concurrency == 1 else f"{reference.concurrency} at once"
    return (
        f"{reference.input_tokens:,} tokens in ({reference.shared_tokens:,} shared), "
        f"{reference.output_tokens:,} out, {together}"
    )


def print_diagnosis(diagnosis: Diagnosis, page: Path | None) -> None:
    console = new_console()
    console.print()
    hanging(console, "", describe_endpoint(diagnosis.evidence.info), style="dim")
    hanging(
        console, "", diagnosis.verdict, style="bold green" if diagnosis.meets_target else "bold"
    )
    if diagnosis.meets_target is not None:
        heading(console, f"Where it goes: {describe_reference(diagnosis.evidence.reference)}")
        console.print(waterfall(diagnosis.waterfall))

    print_findings(console, diagnosis.findings)
    heading(console, "Probes")
    for result in diagnosis.probes:
        style = "" if result.status is Status.DONE else "yellow"
        hanging(console, f"  {result.probe:<15}", result.summary, style=style)
    print_ending(console, diagnosis.warnings, page)
