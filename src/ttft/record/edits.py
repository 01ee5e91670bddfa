"""What is left, behind a change, of the parts of an earlier prompt, and what was done to them."""

from enum import StrEnum

from ttft.record.record import DIGEST_CHARS, Fingerprint

# Text behind a change counts as stable if one run of it, of so many bytes and such a share, was
# sent before. Passages that two searches both happened to find make shorter runs.
_STABLE_RUNS = ((1000, 0.4), (500, 0.7))
# Within a conversation, a message is an edit of the last turn's, rather than new text, if this
# share of its pieces is as it was. Scattered small edits spoil most pieces.
_EDITED_SHARE = 0.15
_MOVED_SHARE = 0.6  # Of the pieces of tools that were only shuffled, fewer than this may survive.
_SEAM_PIECES = 1  # Spoilt where text is cut out, or added.


class Edit(StrEnum):
    """What happened to the part of a prompt at which its prefix broke."""

    REORDERED = "reordered"
    DROPPED = "dropped"
    REWRITTEN = "rewritten"  # An old message was cut short or replaced.
    MOVED = "moved"  # Text that came with the last question comes with the next one instead.
    CHANGED = "changed"


def pieces_of(part: Fingerprint) -> list[str]:
    starts = range(0, len(part.digests), DIGEST_CHARS)
    return [part.digests[start : start + DIGEST_CHARS] for start in starts]


def bytes_a_piece(part: Fingerprint) -> float:
    return part.size_bytes / max(len(part.digests) // DIGEST_CHARS, 1)


def common_pieces(ours: Fingerprint, theirs: Fingerprint) -> int:
    pairs = enumerate(zip(pieces_of(ours), pieces_of(theirs), strict=False))
    return next((number for number, (one, other) in pairs if one != other), 0)


def bytes_stranded(
    ours: list[Fingerprint], theirs: list[Fingerprint], shared_pieces: int, is_conversation: bool
) -> float:
    """Of our parts from the break on, what theirs from the break on had too."""
    whole = {part.digests for part in theirs}
    by_place = {part.where: part for part in reversed(theirs)}
    owners = _owners(theirs, ours) if is_conversation else {}
    stranded_bytes = 0.0
    for part in ours:
        other = by_place.get(part.where)
        if owners and not shared_pieces and part.digests not in whole:
            other = next(filter(None, map(owners.get, pieces_of(part))), other)
        if part.digests in whole or (other and _is_reordered(part, other)):
            stranded_bytes += part.size_bytes - shared_pieces * bytes_a_piece(part)
        elif other:
            stranded_bytes += bytes_kept(part, other, shared_pieces, is_conversation)
        shared_pieces = 0
    return stranded_bytes


def _owners(theirs: list[Fingerprint], ours: list[Fingerprint]) -> dict[str, Fingerprint]:
    """By their pieces, those of their parts that we lack: one may have been edited and moved."""
    whole = {part.digests for part in ours}
    return {
        piece: part for part in theirs if part.digests not in whole for piece in pieces_of(part)
    }


def bytes_kept(part: Fingerprint, other: Fingerprint, skipped: int, is_conversation: bool) -> float:
    pieces, known = pieces_of(part)[skipped:], set(pieces_of(other))
    piece_bytes = bytes_a_piece(part)
    kept = longest = run = 0
    for piece in pieces:
        run = run + 1 if piece in known else 0
        kept += piece in known
        longest = max(longest, run)
    old_bytes = max(min(part.size_bytes, other.size_bytes) - skipped * piece_bytes, 0.0)
    if is_conversation and kept and kept * piece_bytes >= _EDITED_SHARE * old_bytes:
        return old_bytes
    least_bytes = min(max(size, share * len(pieces) * piece_bytes) for size, share in _STABLE_RUNS)
    return longest * piece_bytes if longest * piece_bytes >= least_bytes else 0.0


def _is_reordered(part: Fingerprint, other: Fingerprint) -> bool:
    """Tools of the very same size, with pieces that have moved. An edit leaves them in order."""
    if part.where != "tools" or part.size_bytes != other.size_bytes:
        return False
    places = {piece: place for place, piece in enumerate(pieces_of(other))}
    found = [places[piece] for piece in pieces_of(part) if piece in places]
    return found != sorted(found) or len(found) < _MOVED_SHARE * len(places)


def _has_slid(part: Fingerprint, other: Fingerprint) -> bool:
    """A whole chat in one text: it goes on further into the old one, to its end, and adds more."""
    common = common_pieces(part, other)
    pieces, old = pieces_of(part)[common:], pieces_of(other)[common:]
    places = {piece: place for place, piece in enumerate(old)}
    kept = [(place, places[piece]) for place, piece in enumerate(pieces) if piece in places]
    if not kept:
        return False
    (first, old_first), (last, old_last) = kept[0], kept[-1]
    reaches_end = old_last >= len(old) - 1 - _SEAM_PIECES
    return first <= _SEAM_PIECES and old_first > first and reaches_end and last < len(pieces) - 2


def edit_of(ours: list[Fingerprint], theirs: list[Fingerprint], is_conversation: bool) -> Edit:
    part, other = ours[0], theirs[0]
    if _is_reordered(part, other):
        return Edit.REORDERED
    if len(ours) == 1 and _has_slid(part, other):
        return Edit.DROPPED
    if not is_conversation or part.where == "tools":
        return Edit.CHANGED
    # A short answer may recur by chance, so it takes two parts in a row to show a shift.
    opening, later = [each.digests for each in ours[:2]], [each.digests for each in theirs[1:]]
    if any(later[start : start + 2] == opening for start in range(len(later))):
        return Edit.DROPPED
    is_history = part.role in ("assistant", "result") or part.size_bytes < other.size_bytes / 2
    return Edit.REWRITTEN if is_history and part.role != "system" else Edit.CHANGED
