"""Decode a text file with a limit on line length, and detect its encoding and delimiter."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO

import chardet

from evorun.data.readers.header_layout import (
    SAMPLE_ROWS,
    Header,
    SampleRow,
    find_trained_header,
    get_common_width,
    remove_comments,
)
from evorun.data.readers.row_classification import NUMBER
from evorun.errors import InputError

MAX_LINE_BYTES = 16_000_000  # 800 bytes for each cell of the widest table
BUFFER_BYTES = 1 << 16
NO_DELIMITER = "\x1f"
SPACES = " "
UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16")
# Each further candidate makes the detector misread more files in Windows-1252.
LEGACY_ENCODINGS = ("cp1252", "cp1251", "cp932")
# Symbols of Windows-1252, as in µg/m³, score up to this much as Cyrillic. Real words score more.
PENALTIES = {"cp1251": 0.04}
NON_WORD_BYTES = re.compile(rb"[\x01-?]+")  # digits, delimiters and whitespace
ENCODING_SAMPLE_BYTES = 1 << 20  # around the first non-ASCII byte
SAMPLE_CHARACTERS = 1 << 18  # the layout is found within these
MIN_SAMPLE_LINES = 12  # of a table so wide that they exceed the sample
MAX_CELL_LENGTH = 1 << 23  # characters; a longer cell has an unclosed quote


def limit_line_length(stream: IO[bytes]) -> IO[bytes]:
    """Wrap `stream` so that reading a line of more than MAX_LINE_BYTES raises InputError."""
    return io.BufferedReader(_LineLimitedStream(stream), BUFFER_BYTES)


class _LineLimitedStream(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._line_bytes = 0  # read since the last line break

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._line_bytes = 0
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        content = self._stream.read(min(len(buffer), BUFFER_BYTES))
        last_break = max(content.rfind(b"\n"), content.rfind(b"\r"))
        tail_bytes = len(content) - last_break - 1
        self._line_bytes = tail_bytes + (self._line_bytes if last_break < 0 else 0)
        if self._line_bytes > MAX_LINE_BYTES:
            message = f"a line exceeds the limit of {MAX_LINE_BYTES:,} bytes"
            raise InputError(f"{message}. Write one row per line", code="line_too_long")
        buffer[: len(content)] = content
        return len(content)


def open_text(
    stream: IO[bytes], encoding: str | None = None, trained: Header | None = None
) -> io.TextIOWrapper:
    """Decode a seekable stream with `encoding`, or with the detected one if it is None."""
    codec = normalize_encoding(encoding or _detect_encoding(stream, trained))
    return io.TextIOWrapper(stream, "utf-8-sig" if codec in ("utf-8", "ascii") else codec)


def normalize_encoding(encoding: str) -> str:
    """Return the canonical name of a text codec."""
    try:
        "".encode(encoding)
    except LookupError, ValueError:
        message = f"{encoding!r} is not a text encoding such as utf-8, cp932 or windows-1251"
        raise InputError(message, ("data", "encoding"), code="unknown_encoding") from None
    return codecs.lookup(encoding).name


def _detect_encoding(stream: IO[bytes], trained: Header | None) -> str:
    """Return the codec name for a seekable stream, and rewind it.

    A few rows are weak evidence, so new rows that are not Unicode have training's encoding.
    """
    chunks = iter(partial(stream.read, ENCODING_SAMPLE_BYTES), b"")
    sample = next((chunk for chunk in chunks if not chunk.isascii()), b"")
    if b"\0" not in sample:  # the detector's models are of prose, so it gets the distinct words
        sample = b" ".join(dict.fromkeys(NON_WORD_BYTES.split(sample + stream.readline())))
    stream.seek(0)
    trained_encoding = trained.encoding if trained else None
    candidates = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=len(sample) + 1,
        include_encodings=UNICODE_ENCODINGS + (() if trained_encoding else LEGACY_ENCODINGS),
        no_match_encoding=None,
        compat_names=False,
    )
    best = max(candidates, key=lambda c: c["confidence"] - PENALTIES.get(c["encoding"] or "", 0))
    return best["encoding"] or trained_encoding or "utf-8"


def detect_delimiter(text: IO[str], trained: Header | None) -> tuple[str, list[SampleRow]]:
    """Return the delimiter, and the first rows split by it."""
    sample = text.readlines(SAMPLE_CHARACTERS)
    sample += itertools.islice(text, max(0, MIN_SAMPLE_LINES - len(sample)))
    for line_number, line in enumerate(sample, 1):
        if "\0" in line:
            raise InputError(
                f"line {line_number:,} has a NUL character, so this is not text. For UTF-16 "
                "without a byte order mark, set `data.encoding` or --encoding to utf-16-le",
                code="binary_file",
            )
    tables = {key: _parse_sample_rows(sample, key) for key in [*"\t;|,", SPACES, NO_DELIMITER]}
    delimiter = _choose_by_names(tables, trained) or _choose_by_shape(tables, sample)
    return delimiter, tables[delimiter]


def _choose_by_names(tables: dict[str, list[SampleRow]], trained: Header | None) -> str | None:
    """Return the delimiter that yields the most trained names, or None if none yields any."""
    matches = {key: find_trained_header(rows, trained) for key, rows in tables.items()}
    counts = {key: count for key, (_, count) in matches.items() if count}
    if not counts:
        return None
    headers = {key: tables[key][matches[key][0]] for key in counts}
    # Spaces come last, since a title may mention the names.
    delimiter = max(counts, key=lambda key: (counts[key], key != SPACES, len(headers[key].cells)))
    if len(headers[delimiter].cells) > 1:
        return delimiter
    for key in counts:  # one name, but R's row names may come before the values
        if all(row.is_quoted for row in tables[key]) and len(tables[key][-1].cells) == 2:
            return key
    return NO_DELIMITER


def _choose_by_shape(tables: dict[str, list[SampleRow]], sample: list[str]) -> str:
    """Return the delimiter that yields the most consistent row width."""
    tables = {key: remove_comments(rows) for key, rows in tables.items()}
    if not _can_be_space_separated(sample, tables[SPACES]):
        del tables[SPACES]
    delimiter = max(tables, key=lambda key: _score_delimiter(tables[key]))
    rows = tables[delimiter]
    if get_common_width(rows) < 2 or (delimiter == "," and _has_decimal_commas(rows)):
        return NO_DELIMITER
    return delimiter


def iter_records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each row's cells and its source lines."""
    record_lines: list[str] = []

    def iter_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            if delimiter == SPACES:  # R's write.table escapes a quote with a backslash
                line = line.replace("\t", " ").replace('\\"', '""').strip() + "\n"
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
    for cells in csv.reader(iter_lines(), delimiter=delimiter, skipinitialspace=True):
        yield cells, record_lines.copy()
        record_lines.clear()


def _parse_sample_rows(sample: list[str], delimiter: str) -> list[SampleRow]:
    """Parse the leading comments, ignoring unbalanced quotes in them, and the first rows."""
    comments = list(itertools.takewhile(lambda line: line.startswith("#"), sample))
    comments = [line.replace('"', "") if line.count('"') % 2 else line for line in comments]
    rows: list[SampleRow] = []
    end_line = 0
    # An overlong cell means a wrong delimiter, or an error that is reported later.
    with suppress(csv.Error):
        for cells, lines in iter_records(comments + sample[len(comments) :], delimiter):
            end_line += len(lines)
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                is_quoted = lines[0].startswith('"')
                rows.append(SampleRow(stripped, end_line, is_quoted, delimiter == ",", cells))
            if len(rows) == SAMPLE_ROWS + min(len(comments), 10 * SAMPLE_ROWS):
                break
    return rows


def _can_be_space_separated(sample: list[str], rows: list[SampleRow]) -> bool:
    """Return True if the rows hold numbers or quoted text, and no other delimiter."""
    if not rows or (len(rows[0].cells) == 1 and not rows[0].is_quoted):
        return False
    lines = "".join(line for line in sample[: rows[-1].end_line] if not line.startswith("#"))
    if re.search("[,;|]", re.sub(r'"[^"]*"|(?<=\d),(?=\d)', "", lines)):
        return False
    evidence_count = sum(row.is_quoted or row.has_number for row in rows)
    return 2 * evidence_count >= len(rows)


def _score_delimiter(rows: list[SampleRow]) -> tuple[float, int]:
    """Return the fraction of rows with the most common width, and the last row's number count."""
    width = get_common_width(rows)
    if width < 2:
        return 0.0, 0
    fraction = sum(len(row.cells) == width for row in rows) / len(rows)
    return fraction, sum(bool(NUMBER.fullmatch(cell)) for cell in rows[-1].cells)


def _has_decimal_commas(rows: list[SampleRow]) -> bool:
    """Return True for one name above rows such as 1,5."""
    if len(rows[0].cells) > 1 or get_common_width(rows) > 2:
        return False
    return all(NUMBER.fullmatch(",".join(row.cells)) for row in rows[1:])
