"""File I/O for run directories: untrusted reads, atomic writes, CSV, and zip archives of arrays."""

import csv
import io
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from evorun.data.time.time_axis import format_times
from evorun.errors import InputError

TEMPORARY_NAME = re.compile(r"\.partial-[0-9a-f]{32}")  # of a file that is being written
# Exceptions that values of the wrong type or shape in a file can cause.
INVALID_CONTENT_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    RecursionError,
)
CORRUPT_FILE_ERRORS = (
    *INVALID_CONTENT_ERRORS,
    OSError,
    EOFError,
    MemoryError,
    RuntimeError,
    ImportError,
    BadZipFile,
)
# Where a spreadsheet may start a cell: it splits at semicolons in many locales, and then ignores
# the quotes around a field. Existing apostrophes are matched too, so escaping is reversible.
FORMULA_PREFIX = "['\"]*[-=+@\uff1d\uff0b\uff0d\uff20]"
FORMULA_START = re.compile(rf"(?:^|(?<=[;\t\r\n]))(?={FORMULA_PREFIX})")
ESCAPE = re.compile(rf"(?:^|(?<=[;\t\r\n]))'(?={FORMULA_PREFIX})")
SIGNED_NUMBER = re.compile(r"[-+]([.,]*[0-9][0-9.,]*([eE][-+]?[0-9]+)?)?(?=[;\t\r\n]|\Z)")


class CorruptFileError(InputError):
    """A file of a run does not have the content that evorun writes."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path} is corrupt: {cause}", code="corrupt_file")


def read_file(path: Path) -> bytes:
    """Return a regular file's content. A pipe or a device is refused, as it might never end."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file", code="not_regular_file")
    return path.read_bytes()


@contextmanager
def open_atomically(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` only once it is complete."""
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        with temporary_path.open("xb") as file:
            if path.is_file() and not path.is_symlink():
                with suppress(OSError):  # keep the permissions, if the file system has them
                    shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = (
            str(path) if error.filename in (None, str(temporary_path)) else error.filename
        )
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    with open_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def to_csv_bytes(frame: pd.DataFrame, header: bool = True, separator: str = ",") -> bytes:
    """Return `frame` as CSV, with an apostrophe before text that a spreadsheet would evaluate."""
    header_buffer = io.StringIO()
    if header:
        writer = csv.writer(header_buffer, delimiter=separator, lineterminator="\n")
        writer.writerow(_escape_formulas(pd.Series(frame.columns)))
    columns = []
    needs_quotes = False  # for any delimiter at which a spreadsheet may split
    for _, values in frame.items():
        if values.dtype.kind == "M":
            values = pd.Series(format_times(values), dtype="str")
        if values.dtype.kind not in "iufb":
            values = _escape_formulas(values)
            needs_quotes = needs_quotes or bool(values.str.contains("[,;\t]").any())
        columns.append(pa.array(values))
    table = pa.table(columns, [str(index) for index in range(len(columns))])

    def write_rows(quoting: str) -> bytes:
        buffer = io.BytesIO()
        options = arrow_csv.WriteOptions(
            include_header=False, delimiter=separator, quoting_style=quoting
        )
        arrow_csv.write_csv(table, buffer, options)
        return buffer.getvalue()

    try:
        return header_buffer.getvalue().encode() + write_rows("needed" if needs_quotes else "none")
    except pa.ArrowInvalid:  # some cell needs quotes
        return header_buffer.getvalue().encode() + write_rows("needed")


def _escape_formulas(values: pd.Series) -> pd.Series:
    text = values.astype("str")
    candidates = text.str.contains(f"(?:^|[;\t\r\n]){FORMULA_PREFIX}").to_numpy()
    if candidates.any():
        text = text.copy()
        text[candidates] = [FORMULA_START.sub(_get_escape, cell) for cell in text[candidates]]
    return text


def _get_escape(start: re.Match[str]) -> str:
    return "" if SIGNED_NUMBER.match(start.string, start.start()) else "'"


def unescape_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """Remove the apostrophes that `to_csv_bytes` added to the names and cells of `frame`."""
    frame = frame.rename(columns=lambda name: ESCAPE.sub("", name))
    for name, values in frame.select_dtypes("str").items():
        if values.str.contains("'", regex=False).any():
            frame[name] = values.str.replace(ESCAPE, "", regex=True)
    return frame


def open_archive(content: bytes) -> zipfile.ZipFile:
    """Open a zip archive. evorun does not compress, so a compressed archive is refused."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if sum(entry.file_size for entry in archive.infolist()) > len(content):
        raise ValueError("an archive unpacks to more than its own size")
    return archive


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def load_arrays(content: bytes) -> dict[str, np.ndarray]:
    archive = open_archive(content)
    return {name.removesuffix(".npy"): read_array(archive, name) for name in archive.namelist()}


def dump_arrays(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
