"""The change that cures each cause, in the words of the server at hand.

Flags are those of llama-server b9222, Ollama 0.24, vLLM 0.35 and SGLang 1.0.
"""

from ttft.diagnose.finding import Cause
from ttft.record.run import ServerKind as Kind

# Kind.HOSTED stands for every hosted API, and Kind.UNKNOWN for any server without an entry.
_FIXES: dict[Cause, dict[Kind, str]] = {
    Cause.COLD_START: {
        Kind.OLLAMA: "Start Ollama with OLLAMA_KEEP_ALIVE=-1, and load the model at start-up "
        "with an empty request.",
        Kind.LLAMA_SERVER: "Drop --no-warmup and set --sleep-idle-seconds -1. As a router of "
        "several models, raise --models-max so that this one stays loaded.",
        Kind.VLLM: "Send a warm-up request before the replica takes traffic, and keep one "
        "replica running.",
        Kind.SGLANG: "Drop --skip-server-warmup, and keep one replica running.",
        Kind.HOSTED: "Send a tiny request ahead of the user's, or choose an always-on model.",
        Kind.UNKNOWN: "Keep the model loaded, and send a warm-up request before users arrive.",
    },
    Cause.CONNECTION: {
        Kind.UNKNOWN: "Reuse one client and keep its connections open between turns: httpx and "
        "the vendors' SDKs drop them after 5 s unless given httpx.Limits(keepalive_expiry=300).",
    },
    Cause.NETWORK: {
        Kind.HOSTED: "Call the provider's nearest region, or run your application in its region.",
        Kind.UNKNOWN: "Run the application in the same region as the server.",
    },
    Cause.BUFFERING: {
        Kind.HOSTED: "Turn off response buffering in any gateway of yours, and choose the "
        "provider's asynchronous content filter if it has one.",
        Kind.UNKNOWN: "Turn off response buffering in the proxy or gateway in front of the "
        "server (nginx: proxy_buffering off;).",
    },
    Cause.REASONING: {
        Kind.LLAMA_SERVER: "start llama-server with --reasoning off.",
        Kind.OLLAMA: 'send "think": false (on /v1, "reasoning_effort": "none").',
        Kind.VLLM: 'send "chat_template_kwargs": {{"enable_thinking": false}}.',
        Kind.SGLANG: 'send "chat_template_kwargs": {{"enable_thinking": false}}.',
        Kind.TTFT: 'send "chat_template_kwargs": {{"enable_thinking": false}}.',
        Kind.OPENAI: 'send the lowest "reasoning_effort" that the model takes (on Responses, '
        '"reasoning": {{"effort": ...}}).',
        Kind.ANTHROPIC: 'send "thinking": {{"type": "disabled"}}.',
        Kind.GEMINI: 'set generationConfig.thinkingConfig to {{"thinkingBudget": 0}}, or to the '
        "lowest thinkingLevel.",
        Kind.UNKNOWN: 'lower "reasoning_effort", or use a model that does not think.',
    },
    Cause.RETRIES: {
        Kind.HOSTED: "Stay under the rate limit or have it raised, and fail over to another region "
        "or model at once rather than back off (the SDKs' max_retries=0).",
        Kind.UNKNOWN: "Find why the server refuses or drops these calls, and fail over to another "
        "replica at once rather than back off (the SDKs' max_retries=0).",
    },
    Cause.ORCHESTRATION: {
        Kind.UNKNOWN: "Run checks and rewriting beside retrieval or the model call, rather than "
        "before them; cache what repeats; and put off whatever the prompt does not need.",
    },
    Cause.RETRIEVAL: {
        Kind.UNKNOWN: "Run the sources in parallel under one deadline, cache their results, and "
        "rerank only if time remains (ttft.Retriever does).",
    },
    Cause.UNSTABLE_PREFIX: {
        Kind.UNKNOWN: "Keep timestamps, ids and retrieved text after all that repeats in a prompt; "
        "`ttft lint` shows where prompts part.",
    },
    Cause.QUEUEING: {
        Kind.LLAMA_SERVER: "Start llama-server with -np {slots} -kvu.",
        Kind.OLLAMA: "Start Ollama with OLLAMA_NUM_PARALLEL={slots}.",
        Kind.VLLM: "Start vLLM with --max-num-seqs {slots} or more.",
        Kind.SGLANG: "Start SGLang with --max-running-requests {slots} or more.",
        Kind.TTFT: "Start ttft serve with --slots {slots}.",
        Kind.UNKNOWN: "Let the server run {slots} requests at once (its slots, or batch size).",
    },
    Cause.BATCH_WAIT: {
        Kind.HOSTED: "Choose the provider's low-latency tier, or another model.",
        Kind.UNKNOWN: "Set the batching delay of the server or its gateway to 0, or use an "
        "engine with continuous batching.",
    },
    Cause.HEAD_OF_LINE: {
        Kind.VLLM: "Start vLLM with --long-prefill-token-threshold 512.",
        Kind.SGLANG: "Start SGLang with --schedule-policy shortest-prefill-first.",
        Kind.LLAMA_SERVER: "llama-server has no flag for this. Send long prompts to a replica of "
        "their own, or run the same GGUF with ttft serve, which lets short ones overtake.",
        Kind.OLLAMA: "Ollama has no setting for this. Send long prompts to a replica of their "
        "own, or run the same GGUF with ttft serve, which lets short ones overtake.",
        Kind.HOSTED: "Send long prompts to a separate deployment or key.",
        Kind.UNKNOWN: "Turn on chunked prefill, or send long prompts to a replica of their own.",
    },
    Cause.CONTENTION: {
        Kind.HOSTED: "Try another region or model, or the provider's priority tier.",
        Kind.UNKNOWN: "Move other traffic and other jobs off this server, or add a replica.",
    },
    Cause.LONG_PROMPT: {
        Kind.UNKNOWN: "Cut the part of the prompt that changes from {before:,} tokens to "
        "{after:,}: fewer passages, a summary for old turns. Put whatever repeats first.",
    },
    Cause.SLOW_PREFILL: {
        Kind.LLAMA_SERVER: "Run on a GPU with -ngl all, give -tb every physical core, or use a "
        "smaller model.",
        Kind.OLLAMA: "Run on a GPU (`ollama ps` should say 100% GPU), or use a smaller model.",
        Kind.TTFT: "Run on a GPU with --gpu-layers, give --threads every physical core, or use "
        "a smaller model.",
        Kind.VLLM: "Use a smaller or FP8 model, or more GPUs with --tensor-parallel-size.",
        Kind.SGLANG: "Use a smaller or FP8 model, or more GPUs with --tp-size.",
        Kind.HOSTED: "Choose a smaller or faster model.",
        Kind.UNKNOWN: "Use a smaller model or faster hardware.",
    },
    Cause.CPU_OFFLOAD: {
        Kind.UNKNOWN: "Make the model fit the GPU: a smaller quantisation, a lower "
        "OLLAMA_CONTEXT_LENGTH, or OLLAMA_KV_CACHE_TYPE=q8_0.",
    },
    Cause.CONTEXT_TRUNCATED: {
        Kind.OLLAMA: "Start Ollama with OLLAMA_CONTEXT_LENGTH={context}, or raise num_ctx in the "
        "Modelfile if that sets it.",
        Kind.LLAMA_SERVER: "Start llama-server with -c {context}.",
        Kind.VLLM: "Start vLLM with --max-model-len {context}, and don't send "
        "truncate_prompt_tokens.",
        Kind.SGLANG: "Start SGLang with --context-length {context} and without "
        "--allow-auto-truncate.",
        Kind.HOSTED: "Choose a model with a context of {context} tokens, or shorten the prompt.",
        Kind.UNKNOWN: "Raise the server's context length to {context} tokens.",
    },
    Cause.NO_PREFIX_CACHE: {
        Kind.LLAMA_SERVER: "Start llama-server with --cache-prompt in place of --no-cache-prompt. "
        "A sliding-window model also needs --swa-full.",
        Kind.OLLAMA: "Ollama's cache is always on, so this model can't use it, or other requests "
        "evict it: raise OLLAMA_NUM_PARALLEL, or try a model without a sliding window.",
        Kind.VLLM: "Start vLLM with --enable-prefix-caching.",
        Kind.SGLANG: "Start SGLang without --disable-radix-cache.",
        Kind.ANTHROPIC: 'Choose a model that caches, and put "cache_control": {{"type": '
        '"ephemeral"}} on the last block of the shared prefix.',
        Kind.GEMINI: "Put the shared prefix in an explicit cache (cachedContent).",
        Kind.HOSTED: "Choose a model with prompt caching, and opt in if the provider asks.",
        Kind.UNKNOWN: "Turn on the server's prefix cache, and keep what repeats at the start of "
        "the prompt.",
    },
    Cause.CACHE_ROUTING: {
        Kind.OPENAI: 'Send the same "prompt_cache_key" with requests that share a prefix, at '
        "under 15 requests a minute a key.",
        Kind.GEMINI: "Put the shared prefix in an explicit cache (cachedContent).",
        Kind.HOSTED: "Pin one provider, region or deployment, and send a cache key if the API "
        "takes one.",
        Kind.UNKNOWN: "Make the load balancer send requests that share a prefix to one replica "
        "(`ttft proxy` does; in nginx: hash $http_x_conversation_id consistent;).",
    },
}


def fix_for(cause: Cause, server: Kind, **values: int) -> str:
    fixes = _FIXES[cause]
    general = fixes.get(Kind.HOSTED) if server.is_hosted else None
    return (fixes.get(server) or general or fixes[Kind.UNKNOWN]).format(**values)


def buffering_fix(server: Kind, server_header: str | None, by_compressor: bool) -> str:
    """The fault is in whatever stands in front of the engine, which the Server header names."""
    if not server.is_hosted and any(
        name in (server_header or "") for name in ("nginx", "openresty")
    ):
        fix = "In nginx's location for this server, set `proxy_buffering off;`"
        if by_compressor:
            return f"{fix} (or take text/event-stream and application/x-ndjson out of gzip_types)."
        return f"{fix} and `proxy_http_version 1.1;`."
    if by_compressor:
        return (
            "Stop the proxy or middleware from compressing text/event-stream, or send "
            "`Accept-Encoding: identity`."
        )
    return fix_for(Cause.BUFFERING, server)


def reasoning_fix(server: Kind) -> str:
    opening = "This is a choice: thinking buys better answers. Where a quick start matters more, "
    return opening + fix_for(Cause.REASONING, server)


def capacity_fix(server: Kind, concurrency: int | None) -> str:
    """For a queue that more slots would not shorten. `concurrency` is what each should take."""
    if concurrency is None:
        if server.is_hosted:
            return "Spread requests over more deployments or regions, or buy reserved capacity."
        return "Add a replica, or send this one less."
    if server.is_hosted:
        return (
            f"Send at most {concurrency} at once, or spread them over two deployments or regions."
        )
    return (
        f"Add a second replica on hardware of its own, so that each takes {concurrency} at once. "
        "Nothing shows spare compute here, so more slots may make it slower."
    )
