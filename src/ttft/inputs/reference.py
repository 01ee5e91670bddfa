"""The doctor's reference workload, from flags and from a user's own requests."""

import bisect
import json
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path

from ttft.apis.known import API_NAMES, api_named, output_limit
from ttft.apis.request import Body
from ttft.apis.segments import prompt_text, segments_of
from ttft.apis.tokens import BYTES_PER_TOKEN, estimate_tokens
from ttft.apis.traits import features_of
from ttft.errors import InputError
from ttft.inputs.documents import from_first_value
from ttft.inputs.logged import read_logged
from ttft.inputs.records import stream_records
from ttft.inputs.text import text_blocks
from ttft.record.record import Record
from ttft.record.run import Reference, Run
from ttft.schedule.prefix_index import common_length
from ttft.workload.own import Specimen, load_options

_MAX_BODIES = 20_000
_MAX_KINDS = 3
_OWN_LINES = tuple(f'{{"type":"{name}"' for name in ("run", "request", "side", "paint"))


@dataclass(frozen=True, slots=True)
class OwnRequests:
    reference: Reference
    specimens: list[Specimen] = field(default_factory=list)  # The commonest kind first.
    warnings: list[str] = field(default_factory=list)


def choose_reference(
    like: Path | OwnRequests | None = None,
    *,
    input_tokens: int | None = None,
    shared_tokens: int | None = None,
    output_tokens: int | None = None,
    concurrency: int = 1,
    target_ms: float = 300.0,
) -> Reference:
    """Flags win over the file, and the file over the defaults. The shared share carries over."""
    if isinstance(like, Path):
        like = read_own_requests(like)
    base = like.reference if like else Reference()
    input_tokens = input_tokens or base.input_tokens
    if shared_tokens is None:
        shared_tokens = base.shared_tokens * input_tokens // base.input_tokens
    if shared_tokens > input_tokens:
        raise InputError(f"--shared-tokens can't exceed the prompt's {input_tokens:,} tokens.")
    output_tokens = output_tokens or base.output_tokens
    return Reference(input_tokens, shared_tokens, output_tokens, concurrency, target_ms)


def read_own_requests(path: Path) -> OwnRequests:
    """From request bodies, ttft's records, or one prompt as plain text."""
    if body := plain_prompt(path):
        return _from_bodies([body], [])
    if path.is_file():
        opening = next(text_blocks(path), "")
        if opening.partition("\n")[0].replace(" ", "").startswith(_OWN_LINES):
            records = list(islice(stream_records(path, Run(None, [])), _MAX_BODIES))
            if kept := [each for each in records if each.body and segments_of(each.body)]:
                return _from_bodies([record.body or {} for record in kept], kept)
            return _from_lengths(records, path)
    logged = islice(read_logged(path, with_times=False), _MAX_BODIES)
    return _from_bodies([each.body for each in logged], [])


def plain_prompt(path: Path) -> Body | None:
    """A request of the file's whole text, unless that is JSON."""
    if not path.is_file():  # A pipe can be read only once, so it must hold bodies.
        return None
    blocks = text_blocks(path)
    if not _is_plain_text(opening := next(blocks, ""), path):
        return None
    return {"messages": [{"role": "user", "content": "".join(chain([opening], blocks)).strip()}]}


def _is_plain_text(opening: str, path: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or "\0" in opening or not opening.strip():
        return False
    return not from_first_value(opening).removeprefix("[").lstrip().startswith("{")


def _from_bodies(bodies: list[Body], records: list[Record]) -> OwnRequests:
    """Medians of the prompt's length, and of its share that an earlier one began with."""
    texts = [prompt_text(body) for body in bodies]
    earlier, shared_chars = [texts[0]], [0]
    for text in texts[1:]:
        place = bisect.bisect(earlier, text)  # The longest common prefix is a sorted neighbour's.
        neighbours = earlier[max(place - 1, 0) : place + 1]
        shared_chars.append(max(common_length(text, each) for each in neighbours))
        earlier.insert(place, text)
    shares = [chars / max(len(text), 1) for chars, text in zip(shared_chars, texts, strict=True)]
    counts = [record.input_tokens for record in records if record.input_tokens]
    input_tokens = max(round(statistics.median(counts or map(estimate_tokens, texts))), 1)
    reference = Reference(
        input_tokens=input_tokens,
        shared_tokens=round(input_tokens * statistics.median(shares[1:] or [0.0])),
        output_tokens=_answer_tokens(records, bodies),
    )

    def specimen(rows: list[int]) -> Specimen:
        # A kind's first request shares nothing, unlike all that follow it.
        typical = sorted(rows[1:] or rows, key=lambda row: len(texts[row]) - shared_chars[row])
        row = typical[len(typical) // 2]
        new_segment, chars = _first_new_place(bodies[row], shared_chars[row])
        traits = records[row].traits if records else None
        # JSON may hold half a surrogate pair, which can't be sent.
        body = json.loads(json.dumps(bodies[row], ensure_ascii=False).encode(errors="replace"))
        return Specimen(
            body=body,
            share=len(rows) / len(bodies),
            tokens=estimate_tokens(texts[row]),
            new_segment=new_segment,
            shared_chars=chars,
            api=api_named(traits.api) if traits and traits.api in API_NAMES else None,
        )

    return OwnRequests(reference, list(map(specimen, _kinds(bodies))))


def _kinds(bodies: list[Body]) -> list[list[int]]:
    """Rows with the same traits: the commonest kind, and those that add a trait to it."""
    kinds: defaultdict[frozenset[str], list[int]] = defaultdict(list)
    for row, body in enumerate(bodies):
        kinds[frozenset([*features_of(body), str(load_options(body))])].append(row)
    chosen: list[list[int]] = []
    covered: set[str] = set()
    for traits, rows in sorted(kinds.items(), key=lambda pair: -len(pair[1])):
        if not traits <= covered:
            chosen.append(rows)
            covered |= traits
    return chosen[:_MAX_KINDS]


def _first_new_place(body: Body, shared_chars: int) -> tuple[int, int]:
    """A segment, and a place in it between two words. A request that was sent before whole is
    taken to be new in its last segment."""
    segments = segments_of(body)
    for number, segment in enumerate(segments):
        if shared_chars < len(segment.text):
            return number, max(segment.text.rfind(" ", 0, shared_chars + 1), 0)
        shared_chars = max(shared_chars - len(segment.text) - len("\n"), 0)
    return len(segments) - 1, 0


def _answer_tokens(records: list[Record], bodies: list[Body]) -> int:
    """As recorded. A request's cap is no answer's length: it only bounds the default."""
    if counts := [record.output_tokens for record in records if record.output_tokens]:
        return round(statistics.median(counts))
    usual = Reference().output_tokens
    return round(statistics.median([min(output_limit(b) or usual, usual) for b in bodies or [{}]]))


def _from_lengths(records: list[Record], path: Path) -> OwnRequests:
    how = "use ttft proxy --keep-prompts, or ttft.configure(keep_prompts=True)"
    lengths = [record.input_tokens or _fingerprinted_tokens(record) for record in records]
    if not any(lengths):
        raise InputError(f"{path} holds no request bodies, nor their lengths. To keep them, {how}.")
    input_tokens = round(statistics.median(filter(None, lengths)))
    shares = [_shared_share(before, record) for before, record in pairwise(records)]
    reference = Reference(
        input_tokens=input_tokens,
        shared_tokens=round(input_tokens * statistics.median(shares or [0.0])),
        output_tokens=_answer_tokens(records, []),
    )
    features = {name for record in records if record.traits for name in record.traits.features}
    unpriced = f" and price their traits ({', '.join(sorted(features))})" if features else ""
    hint = (
        f"These records keep no prompts, so only their lengths were used. To send the requests "
        f"themselves{unpriced}, {how}."
    )
    return OwnRequests(reference, warnings=[hint])


def _fingerprinted_tokens(record: Record) -> int:
    return sum(part.size_bytes for part in record.fingerprints) // BYTES_PER_TOKEN


def _shared_share(before: Record, record: Record) -> float:
    """What the server found cached, or more if the request before began alike."""
    cached_share = (record.cached_tokens or 0) / record.input_tokens if record.input_tokens else 0
    pairs = zip(before.fingerprints, record.fingerprints, strict=False)
    same = takewhile(lambda pair: pair[0].digests == pair[1].digests, pairs)
    same_tokens = sum(part.size_bytes for _, part in same) // BYTES_PER_TOKEN
    return min(max(cached_share, same_tokens / max(_fingerprinted_tokens(record), 1)), 1.0)
