"""Which blocks of the KV cache hold each slot's tokens. Slots share a block until one writes."""

import heapq

BLOCK_TOKENS = 32  # Fixed by the kernels.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockTables:
    def __init__(self, cells: int, slots: int) -> None:
        # A slot may leave its last block part empty, and have copied a part where it branched off.
        self.block_count = blocks_for(cells) + 2 * slots
        self.tables: list[list[int]] = [[] for _ in range(slots)]
        self._users = [0] * self.block_count
        self._free = list(range(self.block_count))  # The lowest first: the rest take no memory.

    def cut(self, slot: int, length: int) -> None:
        table = self.tables[slot]
        while len(table) > blocks_for(length):
            self._release(table.pop())

    def share(self, source: int, slot: int, length: int) -> None:
        self.cut(slot, 0)
        self.tables[slot] = self.tables[source][: blocks_for(length)]
        for block in self.tables[slot]:
            self._users[block] += 1

    def make_writable(self, slot: int, start: int, end: int) -> tuple[int, int] | None:
        """Returns a block that must first be copied, and where to."""
        self.cut(slot, start)
        table, copy = self.tables[slot], None
        if start % BLOCK_TOKENS and self._users[table[-1]] > 1:
            copy = (table[-1], self._take())
            self._release(table[-1])
            table[-1] = copy[1]
        table += [self._take() for _ in range(blocks_for(end) - len(table))]
        return copy

    def _take(self) -> int:
        block = heapq.heappop(self._free)
        self._users[block] = 1
        return block

    def _release(self, block: int) -> None:
        self._users[block] -= 1
        if not self._users[block]:
            heapq.heappush(self._free, block)
