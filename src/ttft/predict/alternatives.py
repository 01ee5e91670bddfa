"""Other models, precisions and hardware that would prefill a prompt sooner."""

from dataclasses import replace

from ttft.predict.hardware import Hardware, known_hardware
from ttft.predict.machine import Wish, rig_for
from ttft.predict.models import known_shapes
from ttft.predict.physics import Rig
from ttft.predict.precisions import PRECISIONS
from ttft.predict.shape import Shape
from ttft.record.run import Alternative, Reference
from ttft.servers.known import server_named

_WORTH_IT = 0.75  # Of the present time, or less.
_WORTH_BUYING = 0.5
_A_CPU = Hardware("CPU", tflops=0.5, bandwidth_gb_s=60, memory_gb=32)


def alternatives(
    shape: Shape,
    hardware: Hardware | None,
    server_name: str,
    gpu_share: float | None,
    reference: Reference,
) -> list[Alternative]:
    """The least drastic of each kind. No hardware means a CPU."""
    now = rig_for(shape, hardware or _A_CPU, server_named(server_name).runtime, Wish(""))
    whole = replace(now, cpu_layers=0)
    if hardware and gpu_share is not None:
        now = replace(now, cpu_layers=round(shape.layers * (1 - gpu_share)))
    spans = [(reference.shared_tokens, max(reference.unshared_tokens, 2))]
    now_ms = now.step_ms(spans)

    def first_worth_it(rigs: list[Rig], share: float = _WORTH_IT) -> list[Rig]:
        tokens = reference.input_tokens + reference.output_tokens
        fitting = (rig for rig in rigs if rig.kv_room_bytes > rig.kv_bytes(tokens))
        return [rig for rig in fitting if rig.step_ms(spans) < share * now_ms][:1]

    kinds = (
        ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0") if now.engine.runs_gguf else ("fp8", "int8")
    )
    smaller = [PRECISIONS[name] for name in kinds if PRECISIONS[name].bits < now.precision.bits]
    others = sorted(known_shapes(), key=lambda other: -other.params)
    others_here = [rig_for(other, now.hardware, now.engine, Wish("")) for other in others]
    dense = [rig for rig in others_here if not rig.shape.experts]
    sparse = [rig for rig in others_here if rig.shape.experts]
    devices = sorted(known_hardware(), key=lambda each: each.tflops)
    elsewhere = [replace(whole, hardware=each) for each in devices if not each.is_apple]

    found = []
    for wording, rigs in (
        ("the same model in {0.precision.name}", [replace(whole, precision=p) for p in smaller]),
        ("a smaller model such as {0.shape.name}", dense),
        ("a mixture of experts such as {0.shape.name}", sparse),
    ):
        for rig in first_worth_it(rigs):
            found.append(Alternative(wording.format(rig), share=rig.step_ms(spans) / now_ms))
    for rig in first_worth_it(elsewhere, _WORTH_BUYING):
        found.append(Alternative(f"one {rig.hardware.name}", prefill_ms=rig.step_ms(spans)))
    return found
