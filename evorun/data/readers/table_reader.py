"""Read a path as frames of cells, with the reader for its suffix."""

import bz2
import gzip
import lzma
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import pandas as pd
import pyarrow as pa

from evorun.data.readers.delimited import read_delimited
from evorun.data.readers.dialect import limit_line_length, open_text
from evorun.data.readers.header_layout import Header, ReadOptions
from evorun.data.readers.table_body import RowBlock, RowFilter
from evorun.data.readers.workbook import read_workbook
from evorun.errors import InputError
from evorun.formatting import format_list
lazy from evorun.data.readers.parquet import read_parquet

STDIN = Path("-")
BLOCK_SIZE = 1 << 23  # characters of text, or cells of Parquet, that are parsed at once
COMPRESSION_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".html", ".yaml", ".arff")
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@dataclass
class TableReader:
    """Reads a file of rows, and appends a note on each skipped part to `notes`.

    Training stores `detected_header`, and new files are read with it as `trained`. No heuristic
    then skips a row, unless the file `is_labeled` like the training file. A file without a header
    may lack the column `target`. `header`, `encoding` and `header_rows` override detection.
    """

    path: Path
    sheet: str | None = None
    notes: list[str] = field(default_factory=list)
    header: bool | None = None
    trained: Header | None = None
    target: str | None = None
    is_labeled: bool = False
    encoding: str | None = None
    header_rows: int | None = None
    detected_header: Header | None = field(default=None, init=False)

    def read_frame(self) -> pd.DataFrame:
        return pd.concat(self.iter_chunks(single_chunk=True), ignore_index=True)

    def iter_chunks(self, single_chunk: bool = False) -> Iterator[pd.DataFrame]:
        """Yield the rows in order, indexed from 0 across all chunks."""
        name = "standard input" if self.path == STDIN else self.path.name or str(self.path)
        row_count = 0
        try:
            for frame in self._iter_frames(single_chunk):
                if len(frame):
                    yield frame.set_axis(pd.RangeIndex(row_count, row_count + len(frame)))
                    row_count += len(frame)
        except FileNotFoundError, NotADirectoryError:
            raise InputError(f"there is no file {self.path}", code="file_not_found") from None
        except UnicodeError as error:
            raise InputError(
                f"{name} is not valid text ({error}). Set `data.encoding` or --encoding to the "
                "file's encoding, or save it as UTF-8",
                ("data", "encoding"),
                code="wrong_encoding",
            ) from None
        except READ_ERRORS as error:
            raise InputError(f"cannot read {name}: {error}", code="unreadable_file") from None
        except InputError as error:
            raise error.with_location(name) from None
        if not row_count:
            raise InputError(f"{name} has a header but no rows", code="no_rows")

    def _iter_frames(self, single_chunk: bool) -> Iterator[pd.DataFrame]:
        suffix = self.path.suffix.lower()
        if "\0" in str(self.path):
            raise FileNotFoundError
        if suffix in PARQUET_SUFFIXES or (self.path != STDIN and self.path.is_dir()):
            size = None if single_chunk else BLOCK_SIZE
            parquet = read_parquet(self.path, PARQUET_SUFFIXES, self.notes, size)
            self.detected_header, frames = parquet
            yield from frames
            return
        keep_all = self.trained is not None and not self.is_labeled
        options = ReadOptions(self.header, self.trained, self.target, keep_all, self.header_rows)
        with ExitStack() as stack:
            stream = self._open_stream(stack)
            if suffix in UNSUPPORTED_SUFFIXES:
                message = f"the format {suffix} is not supported. Convert to CSV, Parquet or Excel"
                raise InputError(message, code="unsupported_format")
            if suffix in WORKBOOK_SUFFIXES:
                self.detected_header, frame = read_workbook(stream, self.sheet, options, self.notes)
                yield frame
            else:
                yield from self._read_text(stream, options, single_chunk)

    def _read_text(
        self, stream: IO[bytes], options: ReadOptions, single_chunk: bool
    ) -> Iterator[pd.DataFrame]:
        text = open_text(limit_line_length(stream), self.encoding, self.trained)
        legacy_encoding = None if text.encoding.startswith("utf") else text.encoding
        if legacy_encoding and not self.encoding:
            self.notes.append(
                f"Decoded {self.path.name} as {legacy_encoding}. If its text is garbled, set "
                "`data.encoding` or --encoding."
            )
        layout, blocks = read_delimited(text, options, self.notes, block_size=BLOCK_SIZE)
        self.detected_header = replace(layout.header, encoding=legacy_encoding)
        blocks = RowFilter(layout, options, self.notes).filter_blocks(blocks)
        if single_chunk and (parts := list(blocks)):
            blocks = iter([RowBlock.from_blocks(parts)])
        for block in blocks:
            yield block.cells.rename_columns(layout.header.names).to_pandas()

    def _open_stream(self, stack: ExitStack) -> IO[bytes]:
        """Return the decompressed bytes as a seekable stream."""
        if self.path == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("expected piped input", code="no_input")
            return _copy_to_temporary_file(limit_line_length(sys.stdin.buffer), stack)
        if self.path.is_char_device():
            raise InputError("expected a file, got a device", code="not_a_file")
        stream: IO[bytes] = stack.enter_context(self.path.open("rb"))
        if not stream.seekable():
            stream = _copy_to_temporary_file(stream, stack)
        suffix = self.path.suffix.lower()
        if suffix == ".zip":
            stream = _open_single_member(stack.enter_context(zipfile.ZipFile(stream)))
        elif suffix in COMPRESSION_OPENERS:
            stream = COMPRESSION_OPENERS[suffix](stream)
        return stack.enter_context(stream)


def _copy_to_temporary_file(pipe: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(TemporaryFile())
    shutil.copyfileobj(pipe, copy)
    copy.seek(0)
    return copy


def _open_single_member(archive: zipfile.ZipFile) -> IO[bytes]:
    names = [name for name in archive.namelist() if name[-1] != "/" and "__MACOSX" not in name]
    if len(names) != 1:
        message = f"expected one file in the archive, got {format_list(names) or 'none'}"
        raise InputError(message, code="invalid_archive")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise InputError(f"extract the archive first ({error})", code="invalid_archive") from None
