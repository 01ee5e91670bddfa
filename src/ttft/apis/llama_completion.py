"""llama-server's own API. Requests go to its `completion`; its `infill` is read too."""

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in
from ttft.apis.openai_chat import ignore_eos_field, read_timings
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt


class LlamaCompletion(Api):
    name = "llama-completion"
    path = "/completion"
    path_pattern = "/(?:completion|infill)"
    models_path = "/v1/models"
    version = None
    is_imitated = False
    prompt_field = "prompt"
    instruction_fields = ("input_extra", "input_prefix")  # What `infill` puts before the prompt.
    limit_fields = ("n_predict",)

    def is_own_body(self, body: Body) -> bool:
        return "n_predict" in body and "messages" not in body

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        return {
            "prompt": prompt.as_one_text(),
            "n_predict": prompt.max_tokens,
            **ignore_eos_field(dialect),
        }

    def read_event(self, event: Event, reading: Reading) -> None:
        if text := event.get("content"):
            reading.on_text(text)
        if event.get("stop"):
            # `tokens_evaluated` is the whole prompt. `tokens_cached` is no count of hits: it is
            # what the slot holds afterwards.
            reading.input_tokens = count_in(event, "tokens_evaluated")
            reading.output_tokens = count_in(event, "tokens_predicted")
            if timings := event.get("timings"):
                read_timings(timings, reading)
                computed_tokens = count_in(timings, "prompt_n")
                if reading.cached_tokens is None and reading.input_tokens and computed_tokens:
                    reading.cached_tokens = max(reading.input_tokens - computed_tokens, 0)
            reading.on_stop_reason(event.get("stop_type"))
            reading.on_end()


LLAMA_COMPLETION = LlamaCompletion()
