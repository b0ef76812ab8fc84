"""The destination of `-o`: standard output, a pipe, or a file that is safe to replace."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
lazy from pyarrow import parquet

from evorun.data.readers.table_reader import COMPRESSION_OPENERS, PARQUET_SUFFIXES
from evorun.errors import InputError
from evorun.formatting import format_list, replace_control_characters
from evorun.storage.file_io import open_atomically, to_csv_bytes
from evorun.storage.protected_files import check_overwrite, is_open_as

TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES)
HTML_SUFFIXES = (".html", ".htm")
GENERIC_SUFFIXES = ("", ".txt", ".out", ".dat", ".log", ".tmp")  # which imply no format
FORMAT_SUFFIX = re.compile(r"\.(?!\d+$)\w{1,8}")  # unlike a date, or the ten letters of `mktemp`


@dataclass(frozen=True)
class CommandOutput:
    """An output path that was validated before any work is done."""

    path: Path | None  # None: standard output

    @classmethod
    def prepare_table(cls, path: Path | None, inputs: Iterable[Path | None] = ()) -> CommandOutput:
        """`inputs` are the files and run directories that the command reads."""
        return cls.prepare_text(path, TABLE_SUFFIXES, inputs)

    @classmethod
    def prepare_text(
        cls, path: Path | None, suffixes: Sequence[str], inputs: Iterable[Path | None] = ()
    ) -> CommandOutput:
        """`suffixes` are those that match the text's format, such as `.py`."""
        if path is None or str(path) == "-" or is_open_as(path, 1):
            return cls(None)
        check_overwrite(path, [input_path for input_path in inputs if input_path])
        if _get_format_suffix(path) not in (*suffixes, *GENERIC_SUFFIXES) and not _is_stream(path):
            message = f"-o {path.name} must end in one of {format_list(suffixes)}"
            raise InputError(message, code="unsupported_suffix")
        return cls(path)

    def write_text(self, text: str) -> None:
        with self._open_stream() as stream:
            stream.write(replace_control_characters(text).encode())

    def write_bytes(self, content: bytes) -> None:
        with self._open_stream() as stream:
            if stream.isatty():
                message = "this format is binary, so it is not written to a terminal. Add -o FILE"
                raise InputError(message, code="binary_output")
            stream.write(content)

    def write_table(self, chunks: Iterable[pd.DataFrame]) -> None:
        """The chunks have the same columns, and are written as they come."""
        suffix = _get_format_suffix(self.path) if self.path else ""
        with self._open_stream() as stream:
            if suffix in PARQUET_SUFFIXES:
                _write_parquet(chunks, stream)
                return
            for index, chunk in enumerate(chunks):
                text = to_csv_bytes(
                    chunk, header=index == 0, separator="\t" if suffix == ".tsv" else ","
                )
                stream.write(
                    replace_control_characters(text.decode()).encode() if stream.isatty() else text
                )

    @contextmanager
    def _open_stream(self) -> Iterator[IO[bytes]]:
        with ExitStack() as stack:
            if self.path is None:
                sys.stdout.flush()
                stream: IO[bytes] = sys.stdout.buffer
                stack.callback(stream.flush)
            elif _is_stream(self.path):
                stream = stack.enter_context(self.path.open("ab"))
            else:
                stream = stack.enter_context(open_atomically(Path(os.path.realpath(self.path))))
            if self.path and (open_compressed := COMPRESSION_OPENERS.get(self.path.suffix.lower())):
                stream = stack.enter_context(open_compressed(stream, "wb"))
            yield stream


def _get_format_suffix(path: Path) -> str:
    """Return the suffix that names the format, ignoring a compression suffix."""
    name = path.with_suffix("") if path.suffix.lower() in COMPRESSION_OPENERS else path
    return name.suffix.lower() if FORMAT_SUFFIX.fullmatch(name.suffix) else ""


def _is_stream(path: Path) -> bool:
    """Return True for a pipe, a device or an inherited descriptor, which cannot be replaced."""
    descriptor = re.fullmatch(r"/dev/fd|/proc/.*/fd", os.path.realpath(path.parent))
    return bool(descriptor) or is_open_as(path, 2) or (path.exists() and not path.is_file())


def _write_parquet(chunks: Iterable[pd.DataFrame], stream: IO[bytes]) -> None:
    with ExitStack() as stack:
        writer = None
        for chunk in chunks:
            if len(duplicates := chunk.columns[chunk.columns.duplicated()]):
                message = f"a Parquet file cannot have two columns named {duplicates[0]!r}"
                raise InputError(message, code="duplicate_column")
            text_columns = chunk.select_dtypes(["object", "str", "category"]).columns
            typed = chunk.astype(dict.fromkeys(text_columns, "str"))
            table = pa.Table.from_pandas(typed, preserve_index=False)
            writer = writer or stack.enter_context(parquet.ParquetWriter(stream, table.schema))
            writer.write_table(table.cast(writer.schema))
