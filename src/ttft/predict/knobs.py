"""The settings that each engine lets its user change, and how they are written for it."""

import itertools
from dataclasses import replace

from ttft.predict.engines import Engine
from ttft.predict.machine import Machine
from ttft.predict.setup import Setup
from ttft.schedule.policy import Policy

_BATCH_TOKENS = (128, 256, 512, 1024, 2048, 8192)
_SMALL_BATCH_TOKENS = (32, 64, 128, 512, 2048)
_SHARES_OF_THE_ITL_LIMIT = (0.4, 0.7, 0.85, 3.0, 12.0)


def candidates(engine: Engine | None, start: Setup, itl_limit_ms: float) -> list[Setup]:
    """The start comes first."""
    found = [start]
    if engine is Engine.TTFT:
        policies = (Policy.FIRST_TOKEN, Policy.DECODE_FIRST, Policy.PREFILL_FIRST)
        steps_ms = [None, *(round(share * itl_limit_ms) or 1 for share in _SHARES_OF_THE_ITL_LIMIT)]
        found += (
            replace(start, policy=policy, itl_target_ms=step_ms, batch_tokens=None)
            for policy, step_ms in itertools.product(policies, steps_ms)
        )
    elif engine in (Engine.LLAMA_CPP, Engine.OLLAMA):
        found += (
            replace(start, slots=slots, batch_tokens=tokens)
            for slots, tokens in itertools.product((1, 2, 4, 8, 16), _SMALL_BATCH_TOKENS)
        )
    elif engine is not None:
        for tokens in _BATCH_TOKENS:
            plain = replace(
                start, batch_tokens=tokens, chunk_tokens=None, slots=min(start.slots, tokens)
            )
            found += [plain, replace(plain, slots=min(plain.slots, 32))]
            if engine is Engine.VLLM and tokens >= 512:
                found.append(replace(plain, chunk_tokens=tokens // 2))
            if engine is Engine.SGLANG:
                found += (
                    replace(plain, policy=p) for p in (Policy.DECODE_FIRST, Policy.PREFILL_FIRST)
                )
    return list(dict.fromkeys(found))


def flags_for(engine: Engine | None, setup: Setup) -> str:
    """Those of vLLM 0.35, SGLang 1.0, TensorRT-LLM 1.0, llama-server b9222 and Ollama 0.24."""
    tokens, slots = setup.batch_tokens, setup.slots
    match engine:
        case Engine.TTFT:
            target = f" --itl-target {setup.itl_target_ms:g}" if setup.itl_target_ms else ""
            return f"--policy {setup.policy}{target} --slots {slots}"
        case Engine.LLAMA_CPP:
            return f"-np {slots} -kvu -b {tokens} -ub {min(tokens or 512, 512)}"
        case Engine.OLLAMA:
            return f"OLLAMA_NUM_PARALLEL={slots}, num_batch {tokens}"
        case Engine.VLLM:
            chunk = f" --long-prefill-token-threshold {setup.chunk_tokens}" * bool(
                setup.chunk_tokens
            )
            return f"--max-num-batched-tokens {tokens} --max-num-seqs {slots}{chunk}"
        case Engine.SGLANG:
            mixed = " --enable-mixed-chunk" * (setup.policy is Policy.DECODE_FIRST)
            return f"--chunked-prefill-size {tokens} --max-running-requests {slots}{mixed}"
        case Engine.TENSORRT_LLM | Engine.NIM:
            return f"--max_num_tokens {tokens} --max_batch_size {slots} --enable_chunked_prefill"
    return "as it is"


def commands_for(machine: Machine, setup: Setup) -> list[str]:
    """MODEL stands for the user's own name or path, which a catalogue's name is not."""
    flags, devices = flags_for(machine.engine, setup), machine.rig.devices if machine.rig else 1

    def parallel(flag: str) -> str:
        return f" {flag} {devices}" * (devices > 1)

    commands = {
        Engine.TTFT: [f"ttft serve MODEL {flags}"],
        Engine.LLAMA_CPP: [f"llama-server -m MODEL {flags}"],
        Engine.OLLAMA: [
            f"OLLAMA_NUM_PARALLEL={setup.slots} ollama serve",
            f"# In the Modelfile: PARAMETER num_batch {setup.batch_tokens}",
        ],
        Engine.VLLM: [f"vllm serve MODEL {flags}{parallel('--tensor-parallel-size')}"],
        Engine.SGLANG: [f"sglang serve --model-path MODEL {flags}{parallel('--tp-size')}"],
        Engine.TENSORRT_LLM: [f"trtllm-serve MODEL {flags}{parallel('--tp_size')}"],
        Engine.NIM: [f"# Give NIM's TensorRT-LLM backend the equal of: {flags}"],
        None: [],
    }[machine.engine]
    if machine.engine is Engine.TTFT and setup.workers > 1:
        size = f"--replicas {setup.replicas}"
        if setup.prefill_workers:
            size = f"--prefill-workers {setup.prefill_workers} --decode-workers {setup.replicas}"
        return [f"{commands[0]} {size} --ray ADDRESS"]
    if setup.prefill_workers:
        pools = (
            f"{setup.prefill_workers} of these as prefill workers, and {setup.replicas} to decode"
        )
        return [*commands, f"# Run {pools}."]
    if setup.replicas > 1:
        urls = "URL1 URL2" if setup.replicas == 2 else f"URL1 ... URL{setup.replicas}"
        return [*commands, f"ttft proxy {urls}  # In front of {setup.replicas} replicas."]
    return commands
