"""What prompts' fingerprints tell: how much of each a cache could serve, and where it broke."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from ttft.record.record import DIGEST_CHARS, Fingerprint

_REMEMBERED = 1 << 20
# Text behind a change counts as stable if one run of it, of so many bytes and such a share, was
# sent before. Passages that two searches both happened to find make shorter runs.
_STABLE_RUNS = ((1000, 0.4), (500, 0.7))


class Reuse(NamedTuple):
    """Shares of one prompt."""

    shared: float  # From its start, with an earlier prompt.
    stranded: float = 0.0  # Sent before too, but behind a change.
    broke_at: str | None = None


class _Memory:
    """Holds at least the latest half of what fits."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()

    def __contains__(self, key: int) -> bool:
        return key in self._new or key in self._old

    def add(self, keys: Iterable[int]) -> None:
        if len(self._new) > _REMEMBERED // 2:
            self._new, self._old = set(), self._new
        self._new.update(keys)


class ReuseFinder:
    """Give it prompts in the order in which they were sent, or near it."""

    def __init__(self) -> None:
        self._prefixes, self._pairs = _Memory(), _Memory()

    def add(self, model: str | None, fingerprints: list[Fingerprint]) -> Reuse:
        if not (pieces := list(_pieces(fingerprints))):
            return Reuse(0.0)
        digests, sizes, places = zip(*pieces, strict=True)
        chain = hash(model)
        chains = [chain := hash((chain, digest)) for digest in digests]
        pairs = list(map(hash, pairwise(digests)))
        first = next((n for n, key in enumerate(chains) if key not in self._prefixes), len(chains))
        longest = run = 0.0
        for number in range(first, len(pairs)):
            is_known = pairs[number] in self._pairs
            run = (run or sizes[number]) + sizes[number + 1] if is_known else 0.0
            longest = max(longest, run)
        self._prefixes.add(chains)
        self._pairs.add(pairs)
        total, shared = sum(sizes), sum(sizes[:first])
        if longest < min(max(size, share * (total - shared)) for size, share in _STABLE_RUNS):
            return Reuse(shared / total)
        return Reuse(shared / total, longest / total, places[first])


def _pieces(fingerprints: list[Fingerprint]) -> Iterator[tuple[str, float, str]]:
    for each in fingerprints:
        starts = range(0, len(each.digests), DIGEST_CHARS)
        for start in starts if each.size_bytes > 0 else ():
            yield (
                each.digests[start : start + DIGEST_CHARS],
                each.size_bytes / len(starts),
                each.where,
            )
