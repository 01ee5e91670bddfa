"""OpenAI's Responses."""

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, read_error
from ttft.apis.openai_chat import cache_key_field, marked_messages, read_usage
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt

_MIN_OUTPUT_TOKENS = 16  # It refuses fewer.


class OpenAiResponses(Api):
    name = "openai-responses"
    path = "/responses"
    prompt_field = "input"
    is_chat = True
    takes_bare_text = True
    instruction_fields = ("instructions",)
    assistant_roles = ("assistant", "function_call", "reasoning")
    result_roles = ("function_call_output",)
    media_fields = ("image_url", "file_data")
    cache_marker = "prompt_cache_breakpoint"
    limit_fields = ("max_output_tokens",)
    effort_path = ("reasoning", "effort")
    never_resent_fields = ("conversation", "store", "background")
    is_stored_by_default = True

    def is_own_body(self, body: Body) -> bool:
        return self.prompt_field in body

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        return {
            "input": marked_messages(prompt, dialect, part_type="input_text"),
            "max_output_tokens": max(prompt.max_tokens, _MIN_OUTPUT_TOKENS),
            **cache_key_field(prompt, dialect),
        }

    def text_part(self, text: str) -> Body:
        return {"type": "input_text", "text": text}

    def user_message(self, text: str) -> Body:
        return {"type": "message", "role": "user", "content": [self.text_part(text)]}

    def assistant_message(self, text: str) -> Body:
        part = {"type": "output_text", "text": text}
        return {"type": "message", "role": "assistant", "content": [part]}

    def as_last_event(self, answer: Event) -> Event:
        return {"type": "response.completed", "response": answer}

    def read_event(self, event: Event, reading: Reading) -> None:
        kind, delta = event.get("type", "").removeprefix("response."), event.get("delta")
        match kind:
            case "output_text.delta" if delta:
                reading.on_text(delta)
            case "reasoning_text.delta" | "reasoning_summary_text.delta" if delta:
                reading.on_reasoning()
            case "function_call_arguments.delta" | "custom_tool_call_input.delta" | "refusal.delta":
                if delta:
                    reading.on_action()
            case "output_item.added":
                item = event.get("item") or {}
                if item.get("type") in ("function_call", "custom_tool_call") and item.get("name"):
                    reading.on_action()
            case "completed" | "incomplete" | "failed":
                response = event.get("response") or {}
                if usage := response.get("usage"):
                    read_usage(usage, "input", "output", reading)
                reading.on_stop_reason(response.get("status"))
                reading.on_stop_reason((response.get("incomplete_details") or {}).get("reason"))
                if kind == "failed" or response.get("error"):
                    read_error(response.get("error") or "the response failed", reading)
                reading.on_end()
            case "error":
                read_error(event, reading)


OPENAI_RESPONSES = OpenAiResponses()
