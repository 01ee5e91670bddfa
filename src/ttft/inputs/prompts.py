"""Reading a user's own prompts: text, CSV, JSON Lines, request bodies or ShareGPT."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from ttft.apis.known import output_limit
from ttft.apis.segments import prompt_text
from ttft.apis.tokens import estimate_tokens
from ttft.errors import InputError
from ttft.inputs.cells import EMPTY, whole_number
from ttft.inputs.delimited import Csv
from ttft.inputs.documents import json_values
from ttft.inputs.logged import logged_body
from ttft.inputs.names import first_of, plain_name
from ttft.inputs.text import read_text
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
_BODY_FIELDS = {"model", "messages", "contents", "tools", "instructions"}


def read_prompts(
    path: Path, output_tokens: Length, overrides_output: bool, max_turns: int
) -> tuple[Job, ...]:
    """An entry's output length holds unless `overrides_output`. The extension names the format."""
    file = _PromptFile(path, output_tokens, overrides_output, max_turns, random.Random(0))
    if jobs := tuple(Job(tuple(turns)) for turns in file.conversations() if turns):
        return jobs
    raise InputError(f"{path} holds no prompts.")


@dataclass(frozen=True, slots=True)
class _PromptFile:
    path: Path
    output_tokens: Length
    overrides_output: bool
    max_turns: int
    source: random.Random

    def conversations(self) -> Iterator[list[Turn]]:
        text = read_text(self.path)
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise InputError(
                f"{self.path}, line {line}: this is not a text file. Save it as text, CSV or JSON."
            )
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        looks_like_json = suffix != ".txt" and text.lstrip().startswith(("{", "[{", "[\n"))
        if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
            return (self._json_value(value, line) for line, value in json_values(text, self.path))
        if suffix in (".csv", ".tsv") and text.strip():
            table = Csv([text], self.path, lambda row: any(plain_name(n) in _PROMPT for n in row))
            return ([self._row(fields, line)] for line, fields in table.named_rows("prompt"))
        return ([self._turn(line.strip())] for line in text.split("\n") if line.strip())

    def _json_value(self, value: object, line: int) -> list[Turn]:
        if isinstance(value, str):
            return [self._row({"prompt": value}, line)]
        fields = {plain_name(k): v for k, v in value.items()} if isinstance(value, dict) else {}
        if fields.keys() & {"conversations", "conversation"}:
            return self._sharegpt(first_of(fields, ("conversations", "conversation")), line)
        has_text = any(isinstance(fields.get(name), str) for name in _PROMPT)
        if has_text and not fields.keys() & _BODY_FIELDS:
            return [self._row(fields, line)]
        body = logged_body(value, self.path, line).body
        turn = Turn(
            estimate_tokens(prompt_text(body)),
            self._output(output_limit(body)),
            body=body,
            keeps_own_limit=not self.overrides_output,
        )
        return [turn]

    def _row(self, fields: dict[str, Any], line: int) -> Turn:
        place = f"{self.path}, line {line}"
        text = next(fields[name] for name in _PROMPT if isinstance(fields.get(name), str))
        if not text.strip():
            raise InputError(f"{place}: the prompt is empty.")
        output = first_of(fields, _OUTPUT)
        tokens = None
        if output and str(output).lower() not in EMPTY:
            tokens = whole_number(output, "the output length", place, MAX_TOKENS)
        return self._turn(text, tokens, system=str(first_of(fields, _SYSTEM) or ""))

    def _sharegpt(self, messages: object, line: int) -> list[Turn]:
        """Real dumps have empty messages, and ones where the model opens: these are passed over."""
        place = f"{self.path}, line {line}"
        if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
            raise InputError(
                f"{place}: conversations must be a list of objects with from and value."
            )
        said = []
        for message in messages:
            speaker = first_of(message, ("from", "role"))
            text = first_of(message, ("value", "content"))
            if not isinstance(speaker, str) or not isinstance(text, str):
                raise InputError(f"{place}: a message of the conversation lacks from or value.")
            if text.strip():
                said.append((_SPEAKERS.get(speaker.lower(), "model"), text))
        system = "\n".join(text for speaker, text in said if speaker == "system")
        turns: list[Turn] = []
        for (speaker, text), (next_speaker, next_text) in pairwise([*said, ("", "")]):
            if speaker == "user" and len(turns) < self.max_turns:
                answer = next_text if next_speaker == "model" else ""
                turns.append(self._turn(text, estimate_tokens(answer), system, answer))
                system = ""
        return turns

    def _turn(
        self, text: str, own_output_tokens: int | None = None, system: str = "", answer: str = ""
    ) -> Turn:
        return Turn(
            estimate_tokens(system + text),
            self._output(own_output_tokens),
            text=_encodable(text),
            system=_encodable(system),
            scripted_answer=_encodable(answer) or None,
        )

    def _output(self, own_tokens: int | None) -> int:
        if own_tokens and not self.overrides_output:
            return own_tokens
        return self.output_tokens.draw(self.source)


def _encodable(text: str) -> str:
    """JSON may hold half a surrogate pair."""
    return text.encode(errors="replace").decode()
