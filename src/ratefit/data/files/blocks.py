"""A text file as blocks of UTF-8 that hold whole records."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
lazy from charset_normalizer import from_bytes

from ratefit.errors import RatefitError

BLOCK_BYTES = 1 << 23
QUOTE, NEWLINE, RETURN = b'"\n\r'

# In order of preference. Offered every code page, the library takes most short Western files for another.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]
_CACHE_BYTES = 1 << 18
_MAX_CELL_LINES = 1000  # a quote that stays open for longer is an inch mark


def read_blocks(stream: IO[bytes], encoding: str | None) -> Iterator[bytes]:
    """Yield blocks whose lines end in LF or CRLF. Only a file above BLOCK_BYTES has more than one."""
    while block := stream.read(_measure_block(stream)):
        lines = [block]
        if not block.endswith(b"\n") or b"\0" in block[:64]:
            lines.append(stream.read() if b"\0" in block[:64] else stream.readline())  # UTF-16 cannot be cut
        is_open = QUOTE in block and sum(count_byte(x, QUOTE) for x in lines) % 2
        while is_open and len(lines) < _MAX_CELL_LINES and (line := stream.readline()):
            lines.append(line)
            is_open = line.count(QUOTE) % 2 == 0
        yield _normalize_line_ends(_to_utf8(b"".join(lines), encoding).removeprefix(codecs.BOM_UTF8))


def _measure_block(stream: IO[bytes]) -> int:
    """Return a size that ends with a line, if the stream can seek, which saves copying the block."""
    if not (isinstance(stream, io.BufferedReader) and stream.seekable()):
        return BLOCK_BYTES
    start = stream.seek(BLOCK_BYTES, io.SEEK_CUR) - BLOCK_BYTES
    size = BLOCK_BYTES + len(stream.readline(_CACHE_BYTES))
    stream.seek(start)
    return size


def count_byte(block: bytes, byte: int) -> int:
    """As bytes.count, several times faster."""
    return sum(int(np.count_nonzero(view[:_CACHE_BYTES] == byte)) for view in _iterate_views(block))


def _to_utf8(data: bytes, encoding: str | None) -> bytes:
    if encoding:
        return data.decode(encoding).encode()
    if data.isascii():
        return data
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=np.inf, preemptive_behaviour=False)
    if not (match := min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)):
        raise RatefitError(
            "This is not a table in a known format, nor text in UTF-8, UTF-16 or Windows-1252. "
            "If it is text, set encoding, as in encoding='shift_jis'."
        )
    return data if match.encoding == "utf_8" else str(match).encode()


def _normalize_line_ends(block: bytes) -> bytes:
    lone_returns = ((view[:-1] == RETURN) & (view[1:] != NEWLINE) for view in _iterate_views(block))
    return re.sub(rb"\r+\n|\r", b"\n", block) if RETURN in block and any(map(np.any, lone_returns)) else block


def _iterate_views(block: bytes) -> Iterator[np.ndarray]:
    """Yield views that fit in the cache, each overlapping the next by one byte."""
    codes = np.frombuffer(block, np.uint8)
    return (codes[start : start + _CACHE_BYTES + 1] for start in range(0, len(codes), _CACHE_BYTES))
