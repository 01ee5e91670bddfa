"""The doctor from start to end: who to examine, the probes, the diagnosis and its files."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ttft.diagnose.fix_commands import FixCommands
from ttft.diagnose.verdicts.doctor import DoctorDiagnosis, diagnose_probes
from ttft.engine.process import engine_process
from ttft.engine.settings import DEMO_MODEL
from ttft.errors import InputError
from ttft.extras import require_engine
from ttft.inputs.reference import OwnRequests
from ttft.net import loop
from ttft.net.endpoint import Endpoint, EndpointOptions
from ttft.predict.alternatives import alternatives
from ttft.predict.hardware import find_hardware
from ttft.predict.models import find_shape, known_shape
from ttft.record.run import Reference, RunInfo
from ttft.render.doctor import doctor_report
from ttft.runs.doctor.examine import choose_caps, examine
from ttft.runs.doctor.hop import endpoint_behind
from ttft.runs.doctor.own import describe_sending
from ttft.runs.files import open_records, to_json, write_file, write_page
from ttft.runs.follow_up import after_doctor
from ttft.runs.observer import UNOBSERVED, Observer

EMBEDDED = ""  # In place of a URL: start the embedded engine, and examine that.


@dataclass(frozen=True, slots=True)
class DoctorSettings:
    reference: Reference = field(default_factory=Reference)
    budget_s: float = 60.0
    max_in_flight: int | None = None
    max_total_tokens: int | None = None
    hardware: str | None = None  # The server's, to price other models and GPUs.
    weights: str | None = None
    like: OwnRequests | None = None
    like_file: Path | None = None  # That they came from, unless flags gave other lengths.
    # The next hop: its URL, its name for the model, and the variable that holds its key.
    behind: str | None = field(default=None, repr=False)
    behind_model: str | None = None
    behind_api_key_env: str | None = None


@dataclass(frozen=True, slots=True)
class Checkup:
    diagnosis: DoctorDiagnosis
    page: Path
    profile: Path
    records: Path
    fix: FixCommands

    def to_json(self) -> dict[str, object]:
        files = {"page": str(self.page), "profile": str(self.profile), "records": str(self.records)}
        return {**self.diagnosis.to_json(), **self.fix.to_json(), "files": files}


def doctor(
    target: EndpointOptions, settings: DoctorSettings, folder: Path, observer: Observer = UNOBSERVED
) -> Checkup:
    """Examine an endpoint, and write the records, a profile and a page into `folder`."""
    if settings.weights and not settings.hardware:
        raise InputError("--weights needs --hardware.")
    if settings.behind is None and (settings.behind_model or settings.behind_api_key_env):
        raise InputError("--behind-model and --behind-api-key-env need --behind.")
    own_model = (target.model or DEMO_MODEL) if target.url == EMBEDDED else None
    own_command = ["ttft", "serve", *filter(None, [target.model])] if own_model else []
    pricer = None
    if settings.hardware:
        pricer = _Pricer(settings.hardware, settings.weights or own_model)
    with contextlib.ExitStack() as stack:
        if own_model:
            url = stack.enter_context(_embedded_engine(own_model, observer))
            target = replace(target, url=url, model=None)
        endpoint, reference = Endpoint(target), settings.reference
        next_hop = None
        if settings.behind is not None:
            next_hop = endpoint_behind(
                endpoint, settings.behind, settings.behind_model, settings.behind_api_key_env
            )
        # A gateway on this machine may lead to a server that bills by the token.
        farthest = next_hop if next_hop and not next_hop.is_loopback else endpoint
        caps = choose_caps(
            farthest, reference.concurrency, settings.max_in_flight, settings.max_total_tokens
        )
        observer.on_notice(f"Caps: {caps}, about {settings.budget_s:g} s.")
        if settings.like and settings.like.specimens and not farthest.is_loopback:
            observer.on_notice(describe_sending(settings.like.specimens, endpoint.address.host))
        writer = stack.enter_context(open_records(folder / "records.jsonl", observer.on_notice))
        observer.on_start()
        run = loop.run(
            examine(
                endpoint,
                reference,
                settings.budget_s,
                caps,
                writer,
                observer,
                settings.like,
                next_hop,
            )
        )
        if pricer and run.info:
            pricer.add_alternatives(run.info)
            writer.write(run.info)

    diagnosis = diagnose_probes(run)
    given_caps: dict[str, object] = {
        "--max-in-flight": settings.max_in_flight,
        "--max-total-tokens": settings.max_total_tokens,
    }
    fix = after_doctor(diagnosis, target, settings.like_file, given_caps, own_command)
    checkup = Checkup(diagnosis, folder / "report.html", folder / "profile.json", writer.path, fix)
    write_file(checkup.profile, to_json(checkup.diagnosis.evidence.profile()) + "\n")
    write_page(checkup.page, doctor_report(diagnosis, fix))
    return checkup


class _Pricer:
    """Made before any probe is sent, so that a wrong name costs no run."""

    def __init__(self, hardware: str, weights: str | None) -> None:
        self._hardware = None if hardware.lower() == "cpu" else find_hardware(hardware)
        self._shape = find_shape(weights) if weights else None

    def add_alternatives(self, info: RunInfo) -> None:
        # The name is the server's, and so is looked up nowhere but in the catalogue.
        shape = self._shape or known_shape(info.model or "")
        if shape is None:
            info.warnings.append(f"To price alternatives to {info.model}, give --weights.")
        elif seen := info.examination:
            seen.alternatives = alternatives(
                shape, self._hardware, info.server.kind, info.server.gpu_share, seen.reference
            )


@contextlib.contextmanager
def _embedded_engine(model: str, observer: Observer) -> Iterator[str]:
    require_engine(instead="To examine a server of yours, give its URL. ")
    from ttft.engine.weights.pull import pull

    observer.on_notice(f"Starting the embedded engine on {model}.")
    pull(model)  # Here, where its progress can be seen.
    with engine_process(model) as url:
        yield url
