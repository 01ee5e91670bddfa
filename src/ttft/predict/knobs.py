"""A simulated set-up as the user would write it for their engine."""

from ttft.predict.machine import Machine
from ttft.servers.runtime import Runtime, Setup


def flags_for(engine: Runtime | None, setup: Setup) -> str:
    return engine.flags(setup) if engine else "as it is"


def replica_commands(machine: Machine, setup: Setup) -> list[str]:
    """The first starts one replica. Any others are comments."""
    engine = machine.engine
    commands = engine.commands(setup) if engine else []
    if engine and engine.parallel_flag and machine.rig and machine.rig.devices > 1:
        commands[0] += f" {engine.parallel_flag} {machine.rig.devices}"
    return commands


def commands_for(machine: Machine, setup: Setup) -> list[str]:
    engine, commands = machine.engine, replica_commands(machine, setup)
    if engine and engine.cluster_flags and setup.workers > 1:
        commands[0] += f" {engine.cluster_flags(setup)}"
    elif setup.prefill_workers:
        prefill = f"{setup.prefill_workers} of these as prefill workers"
        commands.append(f"# Run {prefill}, and {setup.replicas} to decode.")
    elif setup.replicas > 1:
        urls = "URL1 URL2" if setup.replicas == 2 else f"URL1 ... URL{setup.replicas}"
        commands.append(f"ttft proxy {urls}  # In front of {setup.replicas} replicas.")
    return commands
