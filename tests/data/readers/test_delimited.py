import csv
import io
import random
from pathlib import Path

import pandas as pd
import pytest
from conftest import expect_error

from evorun.data.readers import dialect, table_reader
from evorun.data.readers.header_layout import Header
from evorun.data.readers.table_reader import TableReader

WORDS = ["red", "São Paulo", "x, y", 'a 5" pipe', '"Rush', "two\nlines", "a;b", "", "€", "a\tb"]


def read_columns(text, encoding="utf-8", **options):
    Path("file.csv").write_bytes(text.encode(encoding))
    source = TableReader(Path("file.csv"), **options)
    return pd.concat(source.iter_chunks()).to_dict("list")


def format_orders(notes):
    rows = (f"{row},{row / 4},{notes.get(row, 'fine')}\n" for row in range(1, 301))
    return "id,weight,note\n" + "".join(rows)


@pytest.mark.parametrize("block", [500, table_reader.BLOCK_SIZE])
@pytest.mark.parametrize(
    ("notes", "line"),
    [
        ({121: '"Rush order'}, 122),
        ({121: '"Rush order', 200: '5" pipe'}, 122),
        ({121: '"Rush order', 200: 'pipe of 5"'}, 122),
        ({121: '"Rush order', 122: '"Late'}, 122),
        ({3: '"', 4: '"'}, 4),
        ({1: '"Rush order'}, 2),
        ({300: '"Rush order'}, 301),
    ],
)
def test_unclosed_quote_is_rejected_with_its_line(monkeypatch, block, notes, line):
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", block)
    with expect_error("unclosed_quote", f"line {line} "):
        read_columns(format_orders(notes))


def test_unclosed_quote_in_header_is_rejected():
    with expect_error("unclosed_quote", "line 1 "):
        read_columns(format_orders({20: '5" pipe'}).replace("note", '"note'))


def test_quote_inside_a_cell_is_text():
    notes = read_columns(format_orders({7: '5" pipe', 90: '3" nail'}))["note"]
    assert (len(notes), notes[6], notes[89]) == (300, '5" pipe', '3" nail')


def test_space_may_precede_a_quote():
    columns = read_columns('k, text, n\na, "x, y", 1\nb, z, 2\n')
    assert columns == {"k": ["a", "b"], "text": ["x, y", "z"], "n": ["1", "2"]}


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("trained", [None, Header(["unnamed 1", "y", "x"])])
def test_row_names_as_r_writes_them(delimiter, trained):
    text = '"y" "x"\n"1" 11.47 5.73\n"2" 4 2\n"3" 7 3.5\n'.replace(" ", delimiter)
    columns = read_columns(text, trained=trained)
    assert (columns["y"], columns["x"]) == (["11.47", "4", "7"], ["5.73", "2", "3.5"])


def test_columns_aligned_with_spaces():
    text = '  mpg  cyl   name\n 18.0    8\t"ford torino"\n  9.5    4\t"vw \\"bug\\""  \n'
    assert read_columns(text) == {
        "mpg": ["18.0", "9.5"],
        "cyl": ["8", "4"],
        "name": ["ford torino", 'vw "bug"'],
    }


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Sales report\nDate Time,y\n" + "3 Jan,5\n" * 4, ["Date Time", "y"]),
        ("weight\n5 kg\n6 kg\n", ["weight"]),
        ("full name\nAnn Lee\nBo Ek\n", ["full name"]),
        ("# x y\n1.5 2\n3 4\n", ["x", "y"]),
    ],
)
def test_space_is_the_delimiter_of_last_resort(text, names):
    assert list(read_columns(text)) == names


def test_late_non_ascii_byte_determines_the_encoding(monkeypatch):
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", 256)
    monkeypatch.setattr(dialect, "ENCODING_SAMPLE_BYTES", 256)
    text = "town,n\n" + "Bonn,1\n" * 3000 + "Köln,2\n"
    assert read_columns(text, "cp1252", trained=Header(["town", "n"]))["town"][-1] == "Köln"


def test_error_line_counts_multiline_cells(monkeypatch):
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", 64)
    text = "Title\n\na,b\n" + '1,"two\nlines"\n' * 50 + "\n1,2,3\n"
    with expect_error("wrong_cell_count", "line 105:"):
        read_columns(text)


@pytest.mark.parametrize("seed", range(30))
def test_csv_writer_output_round_trips(monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(table_reader, "BLOCK_SIZE", rng.choice([40, 300, 10_000]))
    names = ["n", *(f"c{index}" for index in range(rng.randint(1, 4)))]
    rows = [
        [str(rng.randint(-999, 999) / 8), *rng.choices(WORDS, k=len(names) - 1)]
        for _ in range(rng.randint(1, 40))
    ]
    out = io.StringIO()
    writer = csv.writer(
        out,
        delimiter=rng.choice(",;\t|"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
        lineterminator=rng.choice(["\n", "\r\n", "\n\n"]),
    )
    writer.writerows([names, *rows])
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
    expected = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    assert read_columns(out.getvalue(), encoding) == expected
    assert read_columns(out.getvalue(), encoding, trained=Header(names)) == expected
