import gzip
import os
import random
import threading
from itertools import pairwise

import pytest

from ttft.errors import InputError
from ttft.inputs.text import WHOLE_FILE, line_blocks, read_text

WESTERN = ["Zürich", "São Paulo", "café", "España", "Århus", "Tromsø", "€5", "it\u2019s"]
CYRILLIC = ["Москва", "Почему небо голубое?"]
JAPANESE = ["東京", "空はなぜ青いのですか。"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16"]
CASES = [
    *((word, "cp1252") for word in WESTERN),
    *((word, "cp1251") for word in CYRILLIC),
    *((word, "shift_jis") for word in JAPANESE),
    *((word, each) for word in ("é", "Москва", "東京, 하늘 🙂; 为什么") for each in UNICODE),
]


@pytest.mark.parametrize("repeats", [1, 40])
@pytest.mark.parametrize(("word", "encoding"), CASES)
def test_a_short_table_reads_in_the_encoding_it_was_saved_in(tmp_path, word, encoding, repeats):
    text = "ttft_ms,region\n" + "".join(f"{100 + n},{word}\n90,us\n" for n in range(repeats))
    (path := tmp_path / "a.csv").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("word", "encoding"),
    [("é", "utf-8"), ("Zürich", "cp1252"), ("Москва", "cp1251"), ("東京", "utf-16")],
)
def test_a_word_after_megabytes_of_ascii(tmp_path, word, encoding, pack):
    text = "120,us\n" * 300_000 + f"130,{word}"
    (path := tmp_path / "a.csv").write_bytes(pack(text.encode(encoding)))
    blocks = list(line_blocks(path))
    assert "\n".join(lines for _, lines in blocks) == text
    assert blocks[-1] == (300_001, f"130,{word}")


def test_a_last_line_torn_inside_a_character_spoils_no_other(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes('"café"\n"東京'.encode()[:-1])
    assert read_text(path) == '"café"\n"東'


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_bytes, args=["Zürich\n".encode("cp1252")])
    writer.start()
    assert read_text(path) == "Zürich\n"
    writer.join()


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data[:12] + data[20:]])
def test_a_damaged_gzip_gets_one_message(tmp_path, damage):
    data = gzip.compress("".join(map(str, range(5000))).encode())
    (path := tmp_path / "a.gz").write_bytes(damage(data))
    with pytest.raises(InputError, match="is damaged"):
        read_text(path)


@pytest.mark.parametrize("ascii_lines", [0, 30_000])
@pytest.mark.parametrize("after_tear", [b"\n", b""])
def test_records_stay_utf_8_around_a_torn_character(tmp_path, ascii_lines, after_tear):
    line = '{"type":"request","region":"Zürich 東京"}\n'
    torn = line.encode()[:-4] + after_tear
    start = b'{"type":"request"}\n' * ascii_lines
    (path := tmp_path / "a.jsonl").write_bytes(start + line.encode() + torn + line.encode() * 2)
    assert read_text(path).count(line) == 3


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_stretches_share_out_a_files_lines_in_order(tmp_path, pack):
    text = random.Random(0).randbytes(1 << 20).hex("\n", 50)
    (path := tmp_path / "a").write_bytes(pack(text.encode()))
    size = path.stat().st_size
    edges = (0, size // 3, 2 * size // 3, WHOLE_FILE.stop)
    shares = [list(line_blocks(path, range(start, stop))) for start, stop in pairwise(edges)]
    assert all(shares)
    assert [block for share in shares for block in share] == list(line_blocks(path))


@pytest.mark.parametrize("ascii_chars", range((1 << 19) - 3, 1 << 19))
def test_a_long_line_whose_first_accent_lies_across_two_blocks(tmp_path, ascii_chars):
    text = "a" * ascii_chars + "🙂 é\n"
    (path := tmp_path / "a.json").write_bytes(text.encode())
    assert read_text(path) == text
