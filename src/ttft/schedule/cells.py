"""Counting the cells of a KV cache, of which slots may share some."""


class _Run:
    """Cells that were filled one after another. Each slot that uses it holds the first so many."""

    __slots__ = ("held", "size")

    def __init__(self, slot: int) -> None:
        self.held = {slot: 0}
        self.size = 0


class Cells:
    def __init__(self, total: int, slots: int) -> None:
        self.total = self.free = total
        self.counts = [0] * slots
        self._runs: list[list[_Run]] = [[] for _ in range(slots)]

    def add(self, slot: int, count: int) -> None:
        runs = self._runs[slot]
        if not runs or runs[-1].held[slot] < runs[-1].size:  # Another slot went on from there.
            runs.append(_Run(slot))
        runs[-1].held[slot] = runs[-1].size = runs[-1].size + count
        self.counts[slot] += count
        self.free -= count

    def share(self, source: int, slot: int, count: int) -> None:
        """Let an empty slot hold the first cells of another."""
        self.counts[slot] = count
        for run in self._runs[source]:
            if count <= 0:
                break
            run.held[slot] = min(run.held[source], count)
            self._runs[slot].append(run)
            count -= run.held[slot]

    def cut(self, slot: int, keep: int) -> None:
        runs = self._runs[slot]
        while (excess := self.counts[slot] - keep) > 0:
            run = runs[-1]
            self.counts[slot] -= min(excess, run.held[slot])
            run.held[slot] -= excess
            if run.held[slot] <= 0:
                del run.held[slot], runs[-1]
            size = max(run.held.values(), default=0)
            self.free += run.size - size
            run.size = size

    def check_books(self) -> None:
        runs = {run for own in self._runs for run in own}
        assert self.free >= 0, "more cells were taken than there are"
        assert sum(run.size for run in runs) + self.free == self.total, "cells were lost"
        for slot, own in enumerate(self._runs):
            assert sum(run.held[slot] for run in own) == self.counts[slot]
