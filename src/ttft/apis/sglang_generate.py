"""SGLang's own API."""

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in, ms_in, read_error
from ttft.apis.openai_chat import ignore_eos_field
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt
from ttft.record.record import ServerTimings

_SECONDS_PER_MS = 0.001


class SglangGenerate(Api):
    name = "sglang-generate"
    path = "/generate"
    models_path = "/v1/models"
    version = None
    is_imitated = False
    prompt_field = "text"
    limit_fields = ("max_new_tokens",)
    limit_holder = "sampling_params"
    ends_with_done = True

    def generates_at(self, path: str) -> bool:
        return path == self.path  # Many other services generate something.

    def is_own_body(self, body: Body) -> bool:
        return isinstance(body.get(self.prompt_field), str)

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        sampling = {"max_new_tokens": prompt.max_tokens, **ignore_eos_field(dialect)}
        return {"text": prompt.as_one_text(), "sampling_params": sampling}

    def streaming(self, body: Body, dialect: Dialect) -> Body:
        return {**body, "stream": True}

    def read_event(self, event: Event, reading: Reading) -> None:
        if text := event.get("text"):
            # Each event repeats all the text so far, unless the server is set to send only the new.
            if added := text.removeprefix(reading.repeated_text):
                reading.on_text(added)
            reading.repeated_text = text
        elif "text" not in event and event.get("output_ids"):  # It runs without a tokenizer.
            reading.on_action()
        if meta := event.get("meta_info"):
            reading.input_tokens = count_in(meta, "prompt_tokens")
            reading.cached_tokens = count_in(meta, "cached_tokens")
            reading.output_tokens = count_in(meta, "completion_tokens")
            if reason := meta.get("finish_reason"):
                reading.server = _timings(meta)
                reading.on_stop_reason(reason.get("type"))
                if reading.error and reason.get("message"):
                    read_error(reason, reading)
                reading.on_end()


def _timings(meta: Event) -> ServerTimings:
    """All but the total need the server's --enable-metrics."""
    started_ms = ms_in(meta, "forward_entry_time", _SECONDS_PER_MS)
    ended_ms = ms_in(meta, "prefill_finished_time", _SECONDS_PER_MS)
    prefill_ms = None
    if started_ms and ended_ms and ended_ms >= started_ms:
        prefill_ms = round(ended_ms - started_ms, 3)
    return ServerTimings(
        queue_ms=ms_in(meta, "queue_time", _SECONDS_PER_MS),
        prefill_ms=prefill_ms,
        total_ms=ms_in(meta, "e2e_latency", _SECONDS_PER_MS),
    )


SGLANG_GENERATE = SglangGenerate()
