"""ttft's own records as columns. Several processes share the decoding of a large file."""

import multiprocessing
import os
import re
import signal
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path

import numpy as np

from ttft.inputs.formats.file import InputFile, collector_paused
from ttft.inputs.records import stream_records
from ttft.inputs.text import WHOLE_FILE
from ttft.record.run import Run
from ttft.record.table import Columns, Labels, joined
from ttft.record.tabulate import tabulate

BYTES_A_PROCESS = 64 << 20
_MAX_PROCESSES = 4
_OUR_LINE = re.compile(r'(?=.*"type": ?"(request|run|paint|side)")\{.*"version": ?\d')


def recognises(file: InputFile) -> bool:
    return not file.head or bool(_OUR_LINE.match(file.head))


def read(file: InputFile) -> Columns:
    path, run, is_wide = file.path, file.run, file.is_wide
    size = path.stat().st_size
    count = min(size // BYTES_A_PROCESS, os.cpu_count() or 1, _MAX_PROCESSES)
    if count < 2 or file.is_unbroken:
        shares = [_read_share(path, is_wide, WHOLE_FILE)]
    else:
        # One stretch each, as finding what a prompt shares takes the requests just before it.
        edges = [*(size * number // count for number in range(count)), WHOLE_FILE.stop]
        first, *later = starmap(range, pairwise(edges))
        with ProcessPoolExecutor(count - 1, initializer=_end_quietly_on_ctrl_c) as pool:
            others = pool.map(partial(_read_share, path, is_wide), later)
            shares = [_read_share(path, is_wide, first), *others]
    infos = [own.info for _, own in shares if own.info]
    run.info = max(infos, key=lambda i: (i.started_at, i.is_complete, len(i.steps)), default=None)
    run.warnings += dict.fromkeys(text for _, own in shares for text in own.warnings)
    for _, own in shares:
        run.painted_ms |= own.painted_ms
        run.side_calls += own.side_calls
    columns = joined([part for part, _ in shares])
    if run.info and "server_kind" not in columns.labels:
        kinds: list[str | None] = [run.info.server.kind]
        columns.labels["server_kind"] = Labels(np.zeros(len(columns.ids), np.int32), kinds)
    return columns


def _end_quietly_on_ctrl_c() -> None:
    if multiprocessing.parent_process():
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def _read_share(path: Path, is_wide: bool, stretch: range) -> tuple[Columns, Run]:
    run = Run(None, [])
    with collector_paused():
        return tabulate(stream_records(path, run, stretch), is_wide), run
