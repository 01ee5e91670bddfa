"""Reading a user's own prompts: text, CSV, JSON Lines, request bodies or ShareGPT."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ttft.apis.request import Body
from ttft.errors import InputError
from ttft.inputs.bodies import (
    as_body,
    estimate_tokens,
    output_limit,
    prompt_text,
)
from ttft.inputs.documents import json_values, read_text
from ttft.inputs.names import plain_name
from ttft.inputs.sheets import sheet_rows, whole_number
from ttft.workload.lengths import MAX_TOKENS, Length
from ttft.workload.turns import Job, Turn

_PROMPT = (
    "prompt",
    "prompts",
    "text",
    "question",
    "input",
    "query",
    "instruction",
    "content",
    "message",
)
_OUTPUT = ("outputtokens", "maxtokens", "outputlength", "outputtokenscount")
_SYSTEM = ("system", "systemprompt")
_SPEAKERS = {"human": "user", "user": "user", "system": "system"}


@dataclass(frozen=True, slots=True)
class _Reader:
    output_tokens: Length
    overrides_output: bool
    max_turns: int
    source: random.Random

    def turn(self, text: str, own_output_tokens: int | None, **fields: str | None) -> Turn:
        system = fields.get("system") or ""
        return Turn(
            estimate_tokens(system + text),
            self.output(own_output_tokens),
            text=text.encode(errors="replace").decode(),
            system=system.encode(errors="replace").decode(),
            scripted_answer=fields.get("answer"),
        )

    def output(self, own_tokens: int | None) -> int:
        return (
            own_tokens
            if own_tokens and not self.overrides_output
            else self.output_tokens.draw(self.source)
        )

    def row(self, fields: dict[str, str], place: str) -> Turn:
        if not fields["prompt"].strip():
            raise InputError(f"{place}: the prompt is empty.")
        output = fields.get("output")
        tokens = whole_number(output, "the output length", place, MAX_TOKENS) if output else None
        return self.turn(fields["prompt"], tokens, system=fields.get("system"))

    def json_value(self, value: object, place: str) -> tuple[Turn, ...]:
        if isinstance(value, str):
            return (self.row({"prompt": value}, place),)
        fields = (
            {plain_name(name): item for name, item in value.items()}
            if isinstance(value, dict)
            else {}
        )
        if "conversations" in fields or "conversation" in fields:
            return tuple(
                self.sharegpt(fields.get("conversations", fields.get("conversation")), place)
            )
        text = next((fields[name] for name in _PROMPT if isinstance(fields.get(name), str)), None)
        if text is not None and not fields.keys() & {
            "model",
            "messages",
            "contents",
            "tools",
            "instructions",
        }:
            output, system = (
                next((str(fields[n]) for n in names if fields.get(n)), "")
                for names in (_OUTPUT, _SYSTEM)
            )
            return (self.row({"prompt": text, "output": output, "system": system}, place),)
        return (self.body(as_body(value, place)),)

    def body(self, body: Body) -> Turn:
        input_tokens, output_tokens = (
            estimate_tokens(prompt_text(body)),
            self.output(output_limit(body)),
        )
        return Turn(
            input_tokens, output_tokens, body=body, keeps_own_limit=not self.overrides_output
        )

    def sharegpt(self, messages: object, place: str) -> Iterator[Turn]:
        """Real dumps have conversations that are empty or open with the model; those parts are
        passed over.
        """
        if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise InputError(
                f"{place}: conversations must be a list of objects with from and value."
            )
        said = [
            (each.get("from", each.get("role")), each.get("value", each.get("content")))
            for each in messages
        ]
        if not all(isinstance(speaker, str) and isinstance(text, str) for speaker, text in said):
            raise InputError(f"{place}: a message of the conversation lacks from or value.")
        said = [
            (_SPEAKERS.get(speaker.lower(), "model"), text)
            for speaker, text in said
            if text.strip()
        ]
        system = "\n".join(text for speaker, text in said if speaker == "system")
        questions = [index for index, (speaker, _) in enumerate(said) if speaker == "user"]
        for index in questions[: self.max_turns]:
            answer = next(
                (text for speaker, text in said[index + 1 : index + 2] if speaker == "model"), None
            )
            answer = answer and answer.encode(errors="replace").decode()
            yield self.turn(
                said[index][1],
                estimate_tokens(answer) if answer else None,
                system=system,
                answer=answer,
            )
            system = ""


def read_prompts(
    path: Path, output_tokens: Length, overrides_output: bool, max_turns: int
) -> tuple[Job, ...]:
    """An entry's output length holds unless `overrides_output`. The extension names the format."""
    reader = _Reader(output_tokens, overrides_output, max_turns, random.Random(0))
    text = read_text(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{path}, line {line}: this is not a text file. Save it as text, CSV or JSON."
        )
    if not text.strip():
        conversations = []
    elif suffix in (".json", ".jsonl", ".ndjson") or (
        suffix != ".txt" and text.lstrip().startswith(("{", "[{", "[\n"))
    ):
        conversations = [
            reader.json_value(value, f"{path}, line {line}")
            for line, value in json_values(text, path)
        ]
    elif suffix in (".csv", ".tsv"):
        rows = sheet_rows(text, path, {"prompt": _PROMPT}, {"output": _OUTPUT, "system": _SYSTEM})
        conversations = [(reader.row(fields, f"{path}, line {line}"),) for line, fields in rows]
    else:
        conversations = [
            (reader.turn(line.strip(), None),) for line in text.split("\n") if line.strip()
        ]
    if jobs := tuple(Job(turns) for turns in conversations if turns):
        return jobs
    raise InputError(f"{path} holds no prompts.")
