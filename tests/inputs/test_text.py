import gzip
import os
import threading

import pytest

from ttft.errors import InputError
from ttft.inputs.text import line_blocks, read_text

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
