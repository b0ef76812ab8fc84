"""Encodings, headers of two rows, rows that must not be dropped, and input limits."""

import gzip
import random
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from conftest import expect_error

from evorun.data.readers import dialect, workbook, workbook_xml
from evorun.data.readers.header_layout import Header
from evorun.data.readers.table_reader import TableReader
from evorun.errors import InputError

ROWS = "".join(f"r{row},{row},{row + 10},{row + 20},{row + 30}\n" for row in range(6))
FIRMS = "firm,staff,sales\n" + "".join(f"f{row},{10 + row},{20 + row}\n" for row in range(14))


def read_text(text, file_encoding="utf-8", **options):
    Path("file.csv").write_bytes(text.encode(file_encoding))
    reader = TableReader(Path("file.csv"), **options)
    return reader.read_frame(), reader


def get_error_code(function, *arguments, **options):
    with pytest.raises(InputError) as excinfo:
        function(*arguments, **options)
    return excinfo.value.code


@pytest.mark.parametrize("row_count", [3, 500])
@pytest.mark.parametrize(
    ("encoding", "header", "levels"),
    [
        ("cp932", "日付;店舗;売上", ["東京", "大阪", "①番"]),
        ("cp932", "date;sex;y", ["男", "女"]),
        ("cp1251", "Дата;Город;Цена", ["Москва", "Омск"]),
        ("cp1251", "date;city;y", ["Москва", "Омск"]),
        ("cp1252", "Fläche;Miete;y", ["612 €", "800 €"]),
        ("cp1252", "temp °C;price;y", ["£5", "£7"]),
        ("cp1252", "µg/m³;°C;y", ["1\xa0000", "5 €"]),
        ("cp1252", "año;región;y", ["España", "Perú"]),
        ("utf-8", "a;b;y", ["±5"]),
        ("utf-8-sig", "a;b;y", ["x"]),
        ("utf-16", "日付;店舗;売上", ["東京"]),
    ],
)
def test_encoding_is_detected(encoding, header, levels, row_count):
    rng = random.Random(0)
    rows = [
        [str(row), levels[row % len(levels)], f"{rng.random():.2f}"] for row in range(row_count)
    ]
    text = "\r\n".join([header, *map(";".join, rows)])
    frame, _ = read_text(text, encoding)
    assert (list(frame), frame.to_numpy().tolist()) == (header.split(";"), rows)


@pytest.mark.parametrize(("encoding", "town"), [("cp1250", "Łódź"), ("euc_kr", "서울")])
def test_explicit_encoding_also_applies_to_new_rows_that_are_not_unicode(encoding, town):
    text = f"town,n\n{town},1\n"
    frame, reader = read_text(text, encoding, encoding=encoding)
    assert frame.town[0] == town
    for new_encoding in (encoding, "utf-8", "utf-16"):
        assert read_text(text, new_encoding, trained=reader.detected_header)[0].town[0] == town


@pytest.mark.parametrize(
    ("encoding", "code"),
    [("utf-8", "wrong_encoding"), ("utf-32", "wrong_encoding"), ("zip", "unknown_encoding")],
)
def test_invalid_encoding_is_rejected(encoding, code):
    assert get_error_code(read_text, "a,b\nKöln,1\n", "cp1252", encoding=encoding) == code


@pytest.mark.parametrize("title", ["", "Annual report\n\n"])
@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (",Sales,,Cost,\nid,q1,q2,q1,q2", "id,Sales q1,Sales q2,Cost q1,Cost q2"),
        ("id,Sales,,Cost,\n,q1,q2,q1,q2", "id,Sales q1,Sales q2,Cost q1,Cost q2"),
        ("id,Sales,Sales,Cost,Cost\n,q1,q2,q1,q2", "id,Sales q1,Sales q2,Cost q1,Cost q2"),
        ("id,A,,B,\n,2023,2024,2023,2024", "id,A 2023,A 2024,B 2023,B 2024"),
        ("id,Sales,,x,y\n,q1,q2,,", "id,Sales q1,Sales q2,x,y"),
        ("id,Sales,,,\n,q1,q2,q3,q4", "id,q1,q2,q3,q4"),
    ],
)
def test_two_row_header_is_read_in_training_and_new_rows(title, header, expected):
    frame, reader = read_text(f"{title}{header}\n{ROWS}")
    assert frame.to_csv(index=False) == f"{expected}\n{ROWS}"
    for new_header in (header, expected):
        new_frame, _ = read_text(f"{new_header}\nr0,0,10,20,30\n", trained=reader.detected_header)
        pd.testing.assert_frame_equal(new_frame, frame[:1])


def test_header_rows_overrides_detection():
    text = "a,b\nkg,m\n1,2\n3,4\n5,6\n"
    assert len(read_text(text, header_rows=1)[0]) == 4
    assert len(read_text("a,b\n100,10\n1,2\n", header_rows=2)[0]) == 1
    words = "name,name,pet\nfirst,last,\nAnn,Lee,cat\n"
    assert get_error_code(read_text, words) == "duplicate_column"
    assert list(read_text(words, header_rows=2)[0]) == ["name first", "name last", "pet"]


@pytest.mark.parametrize(
    "units", ["2015=100;in (%)", "2020 = 100;%", "1 000 t;1.000 EUR", "('000);10³ m"]
)
def test_units_with_digits_are_not_data(units):
    rows = "".join(f"{2010 + row};Mai;10{row},5;1,{row}\n" for row in range(6))
    frame, reader = read_text(f";;Index;Rate\n;;{units}\n{rows}")
    assert (len(frame), reader.detected_header.units[2:]) == (6, units.split(";"))


@pytest.mark.parametrize(
    "text",
    [
        "id,weight\nw,1000 kg\nx,500 kg\ny,20 kg\nz,30 kg\n",
        "id,y\nw,***\nx,1\ny,2\nz,3\n",
        "x,y\nn.d.,rare\n1,a\n2,b\n3,a\n",
    ],
)
def test_first_row_of_data_is_not_units(text):
    assert len(read_text(text, target="y")[0]) == 4


@pytest.mark.parametrize("options", [{}, {"trained": Header(["firm"]), "is_labeled": True}])
@pytest.mark.parametrize(
    ("last_row", "row_count"),
    [
        ("Total,60,130", 15),
        ("Total,6000,13000", 15),
        ("Average,16.6,26.4", 15),
        ("Average,16.5,99", 15),
        ("Total,231,371", 14),
        ("Total,231,26.5", 14),
        ("Average,16.5,26.5", 14),
    ],
)
def test_last_row_is_dropped_only_if_it_is_the_aggregate(last_row, row_count, options):
    assert len(read_text(f"{FIRMS}{last_row}\n", **options)[0]) == row_count


def test_indicator_column_does_not_make_a_total():
    text = "firm,french,closed,sales\nElf,1,0,5\nEni,0,0,7\nAlstom,1,0,9\nTotal,2,0,8\n"
    assert len(read_text(text)[0]) == 4


@pytest.mark.parametrize(
    "text",
    ["y,x\n1,2\n3\n4,5\n", "day,x\n2024-01-01,2\n2024-01-02,3\n2024-01-03\n", "y,x\na,2\nb,3\na\n"],
)
def test_truncated_row_is_an_error_and_not_a_remark(text):
    with expect_error("wrong_cell_count"):
        read_text(text, target="y")


def test_header_keeps_the_original_spelling():
    assert read_text("unit  price ,y\n1,2\n")[1].detected_header.spellings == {
        "unit price": "unit  price "
    }


def test_line_above_the_limit_is_rejected(monkeypatch):
    monkeypatch.setattr(dialect, "MAX_LINE_BYTES", 100_000)
    Path("long.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n" + b"x" * 300_000))
    assert get_error_code(TableReader(Path("long.csv.gz")).read_frame) == "line_too_long"
    assert len(read_text("a,b\r" + "1,2\r" * 60_000)[0]) == 60_000


@pytest.mark.parametrize("skipped_check", ["check_xlsx_range", "check_used_range"])
def test_sheet_with_a_distant_cell_is_rejected(monkeypatch, skipped_check):
    for module in (workbook_xml, workbook):
        monkeypatch.setattr(module, "MAX_SPARSE_CELLS", 1000)
    monkeypatch.setattr(workbook, skipped_check, lambda *_: None)
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("styled")):
        sheet.append(["a", "b"])
        sheet.append([1, 2])
    book.active["CL900"] = "x"
    book["styled"]["CL900"].number_format = "0.00"
    book.save("book.xlsx")
    with expect_error("sheet_too_large", "CL900"):
        TableReader(Path("book.xlsx"), "Sheet").read_frame()
    assert TableReader(Path("book.xlsx"), "styled").read_frame().shape == (1, 2)


def read_ods(empty_row_count):
    """Read a sheet with the header `a`, that many empty rows, and a cell in column C."""
    cell = '<table:table-cell office:value-type="string"><text:p>a</text:p></table:table-cell>'
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    content = (
        f'<office:document-content {namespaces}><table:table table:name="S">'
        f"<table:table-row>{cell}</table:table-row>"
        f'<table:table-row table:number-rows-repeated="{empty_row_count}">'
        "<table:table-cell/></table:table-row>"
        f'<table:table-row><table:table-cell table:number-columns-repeated="2"/>{cell}'
        "</table:table-row></table:table></office:document-content>"
    )
    with zipfile.ZipFile("book.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", content)
    return TableReader(Path("book.ods")).read_frame()


def test_ods_range_is_checked_before_loading(monkeypatch):
    assert read_ods(1).shape == (1, 3)
    monkeypatch.setattr(workbook, "CalamineWorkbook", None)
    with expect_error("sheet_too_large", "C1000002"):
        read_ods(1_000_000)
