"""The doctor's report."""

from ttft.diagnose.fix_commands import NO_FIX_COMMANDS, FixCommands
from ttft.diagnose.probes.results import Status
from ttft.diagnose.verdicts.doctor import DoctorDiagnosis
from ttft.record.run import Reference
from ttft.render.blocks import Block, Detail, Headline, Report, Section, Text, Tone
from ttft.render.doctor_charts import doctor_charts
from ttft.render.fix_commands import fix_commands_section
from ttft.render.parts import describe_endpoint, findings_section, waterfall_of
from ttft.units import duration

_TERMS = (
    "The server floor is what even a tiny prompt waits, and prefill is the model reading the "
    "prompt."
)


def doctor_report(diagnosis: DoctorDiagnosis, fix: FixCommands = NO_FIX_COMMANDS) -> Report:
    probes = diagnosis.evidence
    tone = Tone.GOOD if diagnosis.meets_target else Tone.STRONG
    if diagnosis.has_failures:
        tone = Tone.BAD
    blocks: list[Block] = [Headline(diagnosis.verdict, tone)]
    if diagnosis.has_reference:
        title = f"Where it goes: {_describe_reference(probes.reference)}"
        if diagnosis.is_extrapolated:
            title += " (extrapolated)"
        subject = "Your own request" if diagnosis.is_own_request else "The reference workload"
        note = Detail([Text(f"{subject}, on a new connection. {_TERMS}", Tone.MUTED)])
        blocks.append(Section(title, [note, waterfall_of(diagnosis.waterfall)]))
    results = [
        Text(each.summary, Tone.PLAIN if each.status is Status.DONE else Tone.DOUBTFUL, each.probe)
        for each in diagnosis.probes
    ]
    if probes.samples.hides_decoding:
        caveat = (
            "The times below leave out thinking, and time for which the stream was held back. "
            f"With those, a tiny prompt took {duration(probes.samples.tiny_recorded_ms)}."
        )
        results.insert(0, Text(caveat, Tone.MUTED))
    blocks += [
        findings_section(diagnosis.findings),
        *fix_commands_section(fix),
        *doctor_charts(diagnosis),
        Section("Probes", results),
    ]
    endpoint = describe_endpoint(probes.info, probes.gateway.name if probes.gateway else None)
    return Report("ttft doctor", endpoint, blocks, diagnosis.warnings)


def _describe_reference(reference: Reference) -> str:
    together = "one at a time" if reference.concurrency == 1 else f"{reference.concurrency} at once"
    return (
        f"{reference.input_tokens:,} tokens in ({reference.shared_tokens:,} shared), "
        f"{reference.output_tokens:,} out, {together}"
    )
