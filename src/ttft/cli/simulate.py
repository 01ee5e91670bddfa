from ttft.cli import options
from ttft.cli.load_flags import LoadFlags
from ttft.cli.machine_flags import MachineFlags, SetupFlags
from ttft.cli.output import check_outputs, default_path
from ttft.cli.report import show_summary


def simulate(
    machine_flags: MachineFlags,
    load_flags: LoadFlags,
    setup_flags: SetupFlags,
    *,
    slo_text: options.SloText = None,
    out: options.RecordsFile = None,
    html: options.HtmlFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Predict a load's waits, with the real scheduler and router."""
    from ttft.cli.progress import Notices
    from ttft.render.simulation import simulation_report
    from ttft.runs import simulate as simulating

    slo, plan = options.parse_slo(slo_text), load_flags.plan()
    machine = machine_flags.machine(plan.load)
    setup = setup_flags.setup(machine)
    out = out or default_path("simulate", ".jsonl")
    check_outputs([*load_flags.files(), *machine_flags.files()], out, html)
    result = simulating.simulate(machine, setup, plan, out, Notices(), slo=slo)
    report = simulation_report(result.summary, result.ranges, result.fix)
    show_summary(result.summary, [out], html, as_json, report, result.to_json())
