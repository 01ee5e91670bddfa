"""A user's file as text, however it was saved. Every reader begins here."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from ttft.errors import InputError
from ttft.record.record import MAX_LINE_CHARS

MAX_FILE_CHARS = 1 << 28
WHOLE_FILE = range(sys.maxsize)
RECORD_OPENING = '{"type":"'
_BLOCK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_CELLS_TO_LINES = bytes.maketrans(b',;"\t', b"\n\n\n\n")
_FIRST_CELLS = 3
# Unicode, Western, Cyrillic and East Asian. With more to choose from, a Western file that has only
# an accent or two is often taken for Polish, Baltic or Thai.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-32 cp1252 cp1251 cp932 euc-jp gb18030 big5 cp949"


class DamagedFileError(InputError):
    """Whatever it held is lost, so it may have been requests."""


def text_blocks(path: Path) -> Iterator[str]:
    """In one pass, so a pipe will do. Lines end in a line feed, and only a long one is split."""
    return (text for _, text in _placed_text(path))


def _placed_text(path: Path) -> Iterator[tuple[int, str]]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    decoder: codecs.IncrementalDecoder | None = None
    for offset, block in _byte_blocks(path):
        # Our records are UTF-8, though a writer that was killed may have left half a character.
        if offset == 0 and block.startswith(RECORD_OPENING.encode()):
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # ASCII reads alike in these encodings, so the choice waits for a block that can settle it.
        if decoder is None and not block.isascii():
            decoder = codecs.getincrementaldecoder(_encoding_of(block, path))(errors="replace")
        text = decoder.decode(block) if decoder else block.decode("ascii")
        if "\r" in text:  # Python's csv module doubles it on Windows, with no blank line meant.
            text = text.replace("\r\r\n", "\r\n")
        yield offset, newlines.decode(text)


def _byte_blocks(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each with about where it begins in the file as it is stored."""
    offset = 0
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP_MAGIC) else raw
            while block := file.read(_BLOCK_BYTES):
                block += file.readline(_BLOCK_BYTES)
                if not block[-1:].isascii():  # Half a character alone would mislead the detector.
                    block += file.readline(_BLOCK_BYTES)
                yield offset, block
                offset = raw.tell() if raw.seekable() else offset + len(block)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DamagedFileError(f"{path} is damaged ({error}).") from None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def _encoding_of(block: bytes, path: Path) -> str:
    import chardet

    # The first cells show the language. Of the rest, digits and repeats would drown the few words.
    cells = block.translate(_CELLS_TO_LINES).splitlines(keepends=True)
    words = [cell for cell in cells if not cell.isascii()]
    # One torn character would rule UTF-8 out, so the sample is of whole cells if half are whole.
    whole = [word for word in words if word.decode(errors="ignore").encode() == word]
    if 2 * len(whole) >= len(words):
        words = whole
    sample = b"".join(dict.fromkeys([*cells[:_FIRST_CELLS], *words]))
    found = chardet.detect(sample, max_bytes=len(block), include_encodings=_ENCODINGS.split())
    encoding = found["encoding"]
    if encoding is None:
        raise InputError(f"{path} is not a text file. Save a spreadsheet as CSV.")
    return encoding


def read_text(path: Path) -> str:
    blocks, chars = [], 0
    for block in text_blocks(path):
        blocks.append(block)
        chars += len(block)
        if chars > MAX_FILE_CHARS:
            raise InputError(f"{path} is larger than the limit of 256 MiB. Use a sample of it.")
    return "".join(blocks)


def line_blocks(path: Path, stretch: range = WHOLE_FILE) -> Iterator[tuple[int, str]]:
    """Yield whole lines, many at a time, with the number of the first.

    Stretches of the file's bytes that meet end to end share out its lines, each line once.
    """
    number, unfinished, offset = 1, "", 0
    for offset, block in _placed_text(path):
        if offset >= stretch.stop:
            return
        lines, newline, rest = block.rpartition("\n")
        if newline:
            if offset in stretch:
                yield number, unfinished + lines
            number += block.count("\n")
            unfinished = ""
        unfinished += rest
        if len(unfinished) > MAX_LINE_CHARS:
            raise InputError(f"{path}, line {number}: longer than the limit of 16 MiB.")
    if unfinished and offset in stretch:
        yield number, unfinished
