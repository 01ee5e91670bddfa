"""POSTs that passed through unrecorded, so that a silent proxy can say why it is silent."""

import re
from collections import Counter

from ttft.apis.known import API_NAMES
from ttft.units import counted

_MOST_PATHS = 8
_MOST_PATH_CHARS = 80
_UNPRINTABLE = re.compile(r"[^!-~]")
# A long part with a digit may be a key, and would make every request's path a new one.
_OPAQUE_PART = re.compile(r"(?=[^/]*\d)[^/]{20,}")


class UnreadPosts:
    def __init__(self) -> None:
        self._count = 0
        self._by_path: Counter[str] = Counter()

    def add(self, path: str) -> None:
        """The path comes without its query."""
        self._count += 1
        path = _OPAQUE_PART.sub("*", _UNPRINTABLE.sub("?", path[: 2 * _MOST_PATH_CHARS]))
        path = path[:_MOST_PATH_CHARS]
        if path in self._by_path or len(self._by_path) < _MOST_PATHS:
            self._by_path[path] += 1

    def notice(self) -> str | None:
        if not self._count:
            return None
        places = [f"{count:,} to {path}" for path, count in self._by_path.most_common()]
        if others := self._count - self._by_path.total():
            places.append(f"{others:,} to other paths")
        return (
            f"{counted(self._count, 'POST')} passed through untimed, in no API that the proxy "
            f"reads: {', '.join(places)}. It reads {', '.join(API_NAMES)}."
        )
