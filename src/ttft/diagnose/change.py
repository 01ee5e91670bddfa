"""A change that can be tried, and the arrangement of server, requests and proxy that it makes."""

import json
import shlex
from dataclasses import dataclass, field, replace

from ttft.apis.request import Body, merged
from ttft.mend.names import Mend
from ttft.servers.command import ServerCommand
from ttft.servers.remedy import Flags, RequestField, Variable


@dataclass(frozen=True)
class Arrangement:
    command: ServerCommand | None  # None for a server that was given by its URL.
    fields: tuple[RequestField, ...] = ()
    mends: frozenset[Mend] = frozenset()
    halves_prompts: bool = False

    def applied_to(self, body: Body) -> Body:
        for each in self.fields:
            body = merged(body, {each.name: each.value})
        return body

    @property
    def request_fields(self) -> Body:
        """As --extra-body takes them."""
        fields: Body = {}
        for each in self.fields:
            is_nested = isinstance(each.value, dict)
            added = {each.name: each.value}
            fields = merged(fields, added) if is_nested else fields | added
        return fields


@dataclass(frozen=True)
class HalvedPrompts:
    note: str = "Only you can tell what a prompt can do without."


Edit = Flags | Variable | RequestField | Mend | HalvedPrompts


@dataclass(frozen=True)
class Alteration:
    edits: tuple[Edit, ...]
    why: str
    predicted_ms: float | None = None
    is_hunch: bool = False
    is_about_cache: bool = False
    needs_pause_s: float = 0.0
    changes_answers: bool = False  # It is then only offered.
    shows_in_thinking: bool = False  # Its gain is in the wait for a visible token.
    notes: tuple[str, ...] = field(default=())

    def made_of(self, arrangement: Arrangement) -> Arrangement:
        for edit in self.edits:
            arrangement = _edited(arrangement, edit)
        return arrangement

    def label(self, before: Arrangement) -> str:
        """In the words that the user would type, and only what differs."""
        parts = []
        for edit in self.edits:
            after = _edited(before, edit)
            parts.append(_label(edit, before, after))
            before = after
        return ", ".join(filter(None, parts))

    @property
    def remarks(self) -> list[str]:
        notes = (each.note for each in self.edits if not isinstance(each, Mend))
        return [*filter(None, notes), *self.notes]


def _edited(arrangement: Arrangement, edit: Edit) -> Arrangement:
    command = arrangement.command
    match edit:
        case Flags() if command:
            return replace(arrangement, command=command.without(*edit.drop).with_flags(edit.add))
        case Variable() if command:
            return replace(arrangement, command=command.with_variables({edit.name: edit.value}))
        case RequestField() if edit not in arrangement.fields:
            return replace(arrangement, fields=(*arrangement.fields, edit))
        case Mend():
            return replace(arrangement, mends=arrangement.mends | {edit})
        case HalvedPrompts():
            return replace(arrangement, halves_prompts=True)
    return arrangement


def _label(edit: Edit, before: Arrangement, after: Arrangement) -> str:
    match edit:
        case Flags() if before.command and after.command:
            added, dropped = after.command.differences(before.command)
            parts = [shlex.join(added), f"without {shlex.join(dropped)}" if dropped else ""]
            return ", ".join(filter(None, parts))
        case Variable():
            return f"{edit.name}={edit.value}"
        case RequestField() if edit.value is None:
            return f'without "{edit.name}"'
        case RequestField():
            return f'"{edit.name}": {json.dumps(edit.value)}'
        case Mend():
            return f"mend {edit}"
    return "long texts cut by half"
