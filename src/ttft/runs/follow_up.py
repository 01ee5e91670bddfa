"""What a `ttft fix` command takes over from an examination, from traffic or from a simulation."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from ttft.apis.known import API_NAMES
from ttft.apis.tokens import BYTES_PER_TOKEN
from ttft.diagnose import fix_commands
from ttft.diagnose.fix_commands import NO_FIX_COMMANDS, FixCommands, FixTarget, FixWorkload
from ttft.diagnose.traffic.mend_offers import upstream_of
from ttft.diagnose.verdicts.doctor import DoctorDiagnosis
from ttft.diagnose.verdicts.traffic import TrafficDiagnosis
from ttft.errors import InputError
from ttft.inputs.logged import holds_records, read_logged
from ttft.inputs.records import stream_records
from ttft.inputs.reference import plain_prompt
from ttft.inputs.scripts import MOST_REQUESTS
from ttft.net.address import Address, is_loopback
from ttft.net.endpoint import EndpointOptions
from ttft.net.transport import Transport
from ttft.predict.knobs import replica_commands
from ttft.predict.machine import Machine
from ttft.record.run import Reference, Run, RunInfo
from ttft.record.scrubbing import is_secret
from ttft.record.table import Column, Table
from ttft.servers.known import server_named
from ttft.servers.runtime import Setup
from ttft.workload.load import Load

_SAMPLED_JOBS = 200


def after_doctor(
    diagnosis: DoctorDiagnosis,
    given: EndpointOptions | None = None,
    like: Path | None = None,
    caps: dict[str, object] | None = None,
    command: Sequence[str] = (),
) -> FixCommands:
    """`given` is None for a saved examination. `command` starts the embedded engine."""
    info, reference = diagnosis.evidence.info, diagnosis.evidence.reference
    server = server_named(info.server.kind)
    target = FixTarget(
        server=server,
        command=command,
        model=None if command else _model(info.model),
        api=_api(info.api) if given is None else _api(given.api.name if given.api else None),
        speaks_own_api=bool(server.own_api and server.own_api.name == info.api),
        url_flags=caps or {},
    )
    if not command:
        target = _reached(target, given or EndpointOptions(info.url))
    workload = FixWorkload(lengths=reference, concurrency=reference.concurrency)
    # Of a file with no prompts, the reference has the lengths.
    if like and (plain_prompt(like) or _holds_prompts(like)):
        workload = replace(workload, like=like, has_prompts=True)
    return fix_commands.for_findings(diagnosis.findings, target, workload)


def after_traffic(
    diagnosis: TrafficDiagnosis | None,
    paths: Sequence[Path],
    info: RunInfo | None = None,
    given: EndpointOptions | None = None,
) -> FixCommands:
    """For the largest group with findings. `paths` are files that can be read with no flag."""
    if diagnosis is None or not any(group.findings for group in diagnosis.groups):
        return NO_FIX_COMMANDS
    index = next(index for index, group in enumerate(diagnosis.groups) if group.findings)
    table, server = diagnosis.tables[index], diagnosis.traffics[index].server
    workload = _workload_of(table, paths, is_whole=len(diagnosis.groups) == 1)
    api = _api(table.labels("api").commonest() or (info.api if info else None))
    models = table.labels("model")
    has_several_models = len(np.unique(models.codes)) > 1
    target = FixTarget(
        server=server,
        # Kept prompts name their own API and models.
        model=None if workload.has_prompts and has_several_models else _model(models.commonest()),
        api=None if workload.has_prompts else api,
        speaks_own_api=bool(server.own_api and server.own_api.name == api),
    )
    is_real = not table.flag("simulated").any()
    url = info.url if info else upstream_of(table)
    if options := given or (EndpointOptions(url) if url and is_real else None):
        target = _reached(target, options)
    return fix_commands.for_findings(diagnosis.groups[index].findings, target, workload)


def after_prediction(
    machine: Machine, setup: Setup, load: Load, in_flight: float, slo: str | None
) -> FixCommands:
    """`in_flight` is the mean number of requests in the whole fleet."""
    turns = [job.turns[0] for job in islice(load.jobs(), _SAMPLED_JOBS)]
    input_tokens = round(float(np.median([turn.input_tokens for turn in turns] or [1])))
    lengths = Reference(
        input_tokens=input_tokens,
        shared_tokens=min(load.shared_tokens, input_tokens),
        output_tokens=max(round(float(np.median([t.output_tokens for t in turns] or [1]))), 1),
    )
    # An overload piles up requests without end, but no more than the slots are ever served.
    concurrency = round(min(in_flight / setup.workers, setup.slots))
    if load.most_users:
        concurrency = round(load.most_users / setup.workers)
    command = next(iter(replica_commands(machine, setup)), None)
    server = server_named(machine.engine.name if machine.engine else None)
    workload = FixWorkload(lengths=lengths, concurrency=concurrency)
    return fix_commands.for_prediction(server, command, workload, slo)


def _reached(target: FixTarget, given: EndpointOptions) -> FixTarget:
    """With the URL and its flags, but nothing that could be a key."""
    try:
        address = Address.parse(given.url)
    except InputError:  # A file may hold anything.
        return target
    # An API's own ending says more than --api does: that no /v1 comes before it.
    path = urlsplit(given.url.strip() if "://" in given.url else f"//{given.url.strip()}").path
    url = replace(address, base_path=path).public_url if address.api else address.public_url
    hidden = {
        "its password": address.user_info,
        "its query": "?" in given.url,
        "--header": given.headers,
        "--extra-body": given.extra_body,
    }
    flags = {
        "--api-key-env": given.api_key_env,
        "--ca-file": given.ca_file,
        "--transport": None if given.transport is Transport.HTTP1 else given.transport,
    }
    return replace(
        target,
        url=url,
        is_elsewhere=not is_loopback(address.host),
        url_flags={**flags, **target.url_flags},
        left_out=[name for name, value in hidden.items() if value],
    )


def _model(name: str | None) -> str | None:
    return name if name and name.isprintable() and not is_secret("", name) else None


def _api(name: str | None) -> str | None:
    return name if name in API_NAMES else None


def _workload_of(table: Table, paths: Sequence[Path], is_whole: bool) -> FixWorkload:
    """`--like` takes one file and sends all of it, so some traffic goes by its typical lengths."""
    tokens = table.prompt_tokens
    tokens = np.where(np.isnan(tokens), table["prompt_bytes"] / BYTES_PER_TOKEN, tokens)
    input_tokens = _median(tokens)
    if paths and _holds_prompts(paths[0]):
        return FixWorkload(like=paths[0], has_prompts=True)
    if not input_tokens:
        return FixWorkload()
    if is_whole and len(paths) == 1 and (paths[0].is_file() or paths[0].is_dir()):
        return FixWorkload(like=paths[0])
    shared_tokens = _median(np.fmax(table["shared_share"] * tokens, table["cached_tokens"]))
    output_tokens = _median(table["output_tokens"]) or Reference().output_tokens
    lengths = Reference(input_tokens, min(shared_tokens, input_tokens), output_tokens)
    return FixWorkload(lengths=lengths)


def _median(values: Column) -> int:
    known = values[np.isfinite(values)]
    return round(float(np.median(known))) if len(known) else 0


def _holds_prompts(path: Path) -> bool:
    """A pipe has been used up."""
    with contextlib.suppress(InputError):
        if holds_records(path):
            records = islice(stream_records(path, Run(None, [])), MOST_REQUESTS)
            return any(record.body for record in records)
        return path.is_file() and bool(next(read_logged(path, with_times=False), None))
    return False
