"""Google's Gemini API, whose path names the model and asks for the stream."""

from urllib.parse import quote

from ttft.apis.api import Api, Dialect
from ttft.apis.events import Event, count_in
from ttft.apis.reading import Reading
from ttft.apis.request import Body, TextPrompt


class GeminiApi(Api):
    name = "gemini"
    path = "/models/{model}:streamGenerateContent"
    path_pattern = r"/models/(?P<model>[^/:]+):(?:streamG|g)enerateContent"
    version = "/v1beta"
    stream_query = "alt=sse"
    key_header = "x-goog-api-key"
    is_imitated = False
    prompt_field = "contents"
    is_chat = True
    content_field = "parts"
    instruction_fields = ("systemInstruction", "system_instruction")
    assistant_roles = ("model",)
    media_fields = ("inlineData", "inline_data", "file_data")
    limit_fields = ("maxOutputTokens",)
    limit_holder = "generationConfig"
    effort_path = ("generationConfig", "thinkingConfig", "thinkingLevel")

    def is_own_body(self, body: Body) -> bool:
        return self.prompt_field in body

    def path_for(self, model: str) -> str:
        return self.path.format(model=quote(model.removeprefix("models/"), safe=""))

    def asks_for_stream(self, path: str, stream_field: object) -> bool:
        return "streamGenerate" in path if stream_field is None else bool(stream_field)

    def body(self, prompt: TextPrompt, dialect: Dialect) -> Body:
        contents = [
            {
                "role": turn["role"].replace("assistant", "model"),
                "parts": [{"text": turn["content"]}],
            }
            for turn in prompt.turns()
        ]
        body: Body = {
            "contents": contents,
            "generationConfig": {"maxOutputTokens": prompt.max_tokens},
        }
        if prompt.system:
            body["systemInstruction"] = {"parts": [{"text": prompt.system}]}
        return body

    def text_part(self, text: str) -> Body:
        return {"text": text}

    def user_message(self, text: str) -> Body:
        return {"role": "user", "parts": [self.text_part(text)]}

    def assistant_message(self, text: str) -> Body:
        return {"role": "model", "parts": [self.text_part(text)]}

    def streaming(self, body: Body, dialect: Dialect) -> Body:
        return body

    def read_event(self, event: Event, reading: Reading) -> None:
        for candidate in event.get("candidates") or ():
            for part in (candidate.get("content") or {}).get("parts") or ():
                if part.get("functionCall"):
                    reading.on_action()
                elif part.get("text") and part.get("thought"):
                    reading.on_reasoning()
                elif text := part.get("text"):
                    reading.on_text(text)
            if reason := candidate.get("finishReason"):
                reading.on_stop_reason(reason)
                if reason == "SAFETY":
                    reading.on_bare_refusal()
                reading.on_end()
        if (event.get("promptFeedback") or {}).get("blockReason"):
            reading.on_bare_refusal()
            reading.on_end()
        if usage := event.get("usageMetadata"):
            reading.input_tokens = count_in(usage, "promptTokenCount")
            reading.cached_tokens = count_in(usage, "cachedContentTokenCount")
            reading.reasoning_tokens = count_in(usage, "thoughtsTokenCount")
            answer_tokens = count_in(usage, "candidatesTokenCount")
            if answer_tokens is not None or reading.reasoning_tokens is not None:
                reading.output_tokens = (answer_tokens or 0) + (reading.reasoning_tokens or 0)


GEMINI = GeminiApi()
