"""Time and memory of `diagnose` on large files, beside DuckDB merely reading each one.

python -m benchmarks.diagnose_scale [ROWS] [records csv jsonl parquet]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from benchmarks.load_testers import wait_for
from tests.support import traffic
from tests.support.processes import TTFT
from ttft.record.record import MARKS

SEED_ROWS = 100_000
AS_RECORD = """
    'request' AS type, 1 AS version, id, request_received_at AS due_at, 'm' AS model, region,
    request_type, input_tokens, cached_tokens, output_tokens, 25.0 AS mean_gap_ms,
    {since[first_token_received_at]} AS ttft_ms, ttft_ms AS ttfv_ms,
    {since[response_completed_at]} AS e2e_ms, {since[retrieval_started_at]} AS application_ms,
    [{{name: 'retrieval', start_ms: application_ms, end_ms: {since[retrieval_completed_at]},
      charged_ms: round({since[retrieval_completed_at]} - application_ms, 3)}}] AS stages,
    struct_pack({marks}) AS marks
""".format(
    since={mark: f"round(1000 * ({mark} - request_received_at), 3)" for mark in MARKS},
    marks=", ".join(MARKS),
)
AS_ISO = "* REPLACE ({})".format(
    ", ".join(
        f"strftime(make_timestamp(({m} * 1e6)::BIGINT), '%Y-%m-%dT%H:%M:%S.%fZ') AS {m}"
        for m in MARKS
    )
)
FORMATS = {
    "records": (AS_RECORD, "json"),
    "csv": (AS_ISO, "csv"),
    "jsonl": ("*", "json"),
    "parquet": ("*", "parquet"),
}


def timed(command):
    started_s = time.monotonic()
    with tempfile.TemporaryFile() as output:
        _, memory_mb = wait_for(subprocess.Popen(list(map(str, command)), stdout=output))
        output.seek(0)
        return time.monotonic() - started_s, memory_mb, output.read()


def main(rows=1_000_000, *formats):
    world = traffic.World(requests=SEED_ROWS, utilisation=0.9, slots=2, token_ms=0.4)
    columns = traffic.without_start_mark(traffic.simulate(world, 0)) | {
        MARKS[5]: [None] * SEED_ROWS
    }
    span_s = columns[MARKS[-1]].max() - traffic.START_AT
    with tempfile.TemporaryDirectory() as folder:
        seed = traffic.write_jsonl(Path(folder) / "seed.jsonl", columns)
        shifted = ", ".join(
            f"round({mark}::DOUBLE + copy * {span_s}, 6) AS {mark}" for mark in MARKS
        )
        table = f"""SELECT md5(random()::TEXT)[:16] AS id, s.* REPLACE ({shifted})
            FROM range({int(rows) // SEED_ROWS}) AS copies(copy), '{seed}' AS s"""
        for name in formats or FORMATS:
            selection, kind = FORMATS[name]
            path = Path(folder) / f"traffic.{kind}"
            duckdb.sql(
                "SET enable_progress_bar = false; "
                f"COPY (SELECT {selection} FROM ({table})) TO '{path}' (FORMAT {kind})"
            )
            took_s, memory_mb, output = timed([*TTFT, "diagnose", path, "--json"])
            result = json.loads(output)
            assert result["requests"] == int(rows), result
            scan = (
                f"import duckdb; duckdb.sql('''SELECT max(COLUMNS(*)) FROM '{path}' ''').fetchall()"
            )
            print(
                f"| {name}, "
                f"{path.stat().st_size >> 20:,} MB | {took_s:.1f} s | {memory_mb:,.0f} MB "
                f"| {took_s / timed([sys.executable, '-c', scan])[0]:.1f} | "
                f"{result['findings'][0]['cause']} |",
                flush=True,
            )
            path.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
