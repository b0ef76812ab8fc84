import bz2
import gzip
import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error

from evorun.data.readers.table_reader import STDIN, TableReader
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats

CLEAN = pd.DataFrame({
    "größe": np.arange(30) * 1.25 + 1000,
    "town": ["Zürich", "Köln", "São Paulo"] * 10,
    "y": np.arange(30) % 7 - 3.5,
})  # fmt: skip
TEXT = CLEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines(keepends=True)
FILE_VARIANTS = {
    "semicolons.csv": CLEAN.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs.tsv": CLEAN.to_csv(index=False, sep="\t").encode(),
    "spaces.txt": CLEAN.to_csv(index=False, sep=" ").encode(),
    "spaces_and_commas.txt": CLEAN.to_csv(index=False, sep=" ", decimal=",").encode(),
    "title.csv": f"Sales report\n\n{TEXT}".encode(),
    "padded_title.csv": f"Sales report,,\n,,\n{TEXT}".encode(),
    "footer.csv": f"{TEXT}\nSource: our own,,\n".encode(),
    "fenced.csv": f"```csv\n{TEXT}```\n".encode(),
    "empty_rows.csv": (HEADER + "\n,,\n".join(LINES) + ",,\n\n").encode(),
    "last_separator.csv": (HEADER + "".join(LINES).replace("\n", ",\n")).encode(),
    "units.csv": (HEADER + "cm,,kg\n" + "".join(LINES)).encode(),
    "total.csv": (TEXT + "Total,,-20\n").encode(),
    "two_headers.csv": (HEADER + "".join(LINES[:9]) + HEADER + "".join(LINES[9:])).encode(),
    "bom.csv": TEXT.encode("utf-8-sig"),
    "utf16.csv": TEXT.encode("utf-16"),
    "windows.csv": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": TEXT.replace("\n", "\r").encode(),
    "packed.csv.gz": gzip.compress(TEXT.encode()),
    "packed.csv.bz2": bz2.compress(TEXT.encode()),
}


def read_typed_columns(path):
    return infer_formats(TableReader(Path(path)).read_frame(), Diagnostics())[1].to_dict("list")


@pytest.mark.parametrize("name", [*FILE_VARIANTS, "book.xlsx", "table.parquet", "archive.zip"])
def test_file_variants_give_the_clean_values(name):
    if name.endswith(".xlsx"):
        CLEAN.to_excel(name, index=False, startrow=2)
    elif name.endswith(".parquet"):
        CLEAN.to_parquet(name)
    elif name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr("inner.csv", TEXT)
    else:
        Path(name).write_bytes(FILE_VARIANTS[name])
    assert read_typed_columns(name) == CLEAN.assign(town=CLEAN.town.str.lower()).to_dict("list")


@pytest.mark.parametrize("text", ["level\n1.5\n2.25\n3\n", "level\n1,5\n2,25\n3\n\n"])
def test_one_column(text):
    Path("one.csv").write_text(text)
    assert read_typed_columns("one.csv") == {"level": [1.5, 2.25, 3]}


def test_a_late_decimal_is_not_rounded():
    Path("late.csv").write_text("a,b\n" + "1,2\n" * 30_000 + "1.5,2\n")
    assert read_typed_columns("late.csv")["a"][-1] == 1.5


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("cp1252"))))
    assert TableReader(STDIN).read_frame().town.tolist() == CLEAN.town.tolist()


def test_named_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, TEXT.encode())
    os.close(write_descriptor)
    assert (
        TableReader(Path(f"/dev/fd/{read_descriptor}")).read_frame().town.tolist()
        == CLEAN.town.tolist()
    )
    os.close(read_descriptor)


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("absent.csv", "file_not_found"),
        ("absent.parquet", "file_not_found"),
        ("a\0.csv", "file_not_found"),
        ("x" * 5000, "unreadable_file"),
        (".", "no_parquet_files"),
        (os.devnull, "not_a_file"),
    ],
    ids=range(6),
)
def test_invalid_path_is_rejected(path, code):
    with expect_error(code):
        TableReader(Path(path)).read_frame()


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("a.csv", b"", "empty_file"),
        ("a.csv", b"a,b\n", "no_rows"),
        ("a.csv", b"a,a,y\n1,2,3\n", "duplicate_column"),
        ("a.csv", b"a,b\n1,2\n3,4\n5,6,7\n8,9\n", "wrong_cell_count"),
        ("a.csv", b"id,price\n1,3,5\n2,4,25\n", "wrong_cell_count"),
        ("a.csv", bytes(range(256)) * 4, "wrong_encoding"),
        ("a.csv", b"a,b\n1,\0\n", "binary_file"),
        ("a.csv", ",".join(f"c{i}" for i in range(20_001)).encode(), "too_many_columns"),
        ("a.csv.gz", gzip.compress(TEXT.encode())[:-20], "unreadable_file"),
        ("a.json", b'{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "unsupported_format"),
        ("a.xlsx", TEXT.encode(), "invalid_workbook"),
        ("a.parquet", TEXT.encode(), "unreadable_file"),
    ],
    ids=range(12),
)
def test_invalid_file_is_rejected(name, content, code):
    Path(name).write_bytes(content)
    with expect_error(code):
        TableReader(Path(name)).read_frame()
