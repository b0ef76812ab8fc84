import struct
import zipfile
from datetime import datetime
from pathlib import Path

import openpyxl
from conftest import expect_error

from evorun.data.readers.table_reader import TableReader
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats


def create_workbook(rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    return book


def save_and_read(book, **options):
    book.save("book.xlsx")
    return TableReader(Path("book.xlsx"), **options).read_frame()


def test_merged_cells_are_filled():
    rows = [
        [],
        [None, "Sales report"],
        [None, "region", "Values"],
        [None, None, "units", "price"],
        [None, "West", 1, 2],
        [None, None, 3, 4],
        [None, "East", 5],
        [None, None, 7, 8],
    ]
    frame = save_and_read(
        create_workbook(rows, ["B2:D2", "B3:B4", "C3:D3", "B5:B6", "B7:B8", "C7:D7"])
    )
    assert frame.to_dict("list") == {
        "region": ["West", "West", "East", "East"],
        "units": [1, 3, 5, 7],
        "price": [2, 4, 5, 8],
    }


def test_a_hidden_sheet_is_read_only_by_name():
    book = create_workbook([["a", "b"], [1, 2]])
    hidden = book.create_sheet("lookup")
    hidden.sheet_state = "hidden"
    for row in [["code", "rate"], *([index, 2] for index in range(50))]:
        hidden.append(row)
    assert list(save_and_read(book)) == ["a", "b"]
    assert list(save_and_read(book, sheet="lookup")) == ["code", "rate"]
    with expect_error("unknown_sheet", "'lookup'"):
        save_and_read(book, sheet="lokup")


def test_native_numbers_and_dates_are_not_reparsed():
    day = datetime(2024, 3, 4)
    frame = save_and_read(
        create_workbook([["x", "mixed", "day"], [1.074, 1.074, day], [2.5, "1.074,5", None]])
    )
    assert frame.mixed.tolist() == [1.074, "1.074,5"]
    typed = infer_formats(frame, Diagnostics(), decimal=",", date_format="%Y-%d-%m")[1]
    assert (typed.x.tolist(), typed.day[0]) == ([1.074, 2.5], day)


def test_error_names_the_sheet_row():
    rows = [[], ["a", "b", "c"], *[[1, 2, 3]] * 5, [], ["Costs"], ["item", "cost"], ["ink", 4]]
    with expect_error("second_table", "line 10"):
        save_and_read(create_workbook(rows))


def test_xlsb_workbook():
    def pack_record(kind, body=b""):  # as [MS-XLSB] frames one, for bodies under 128 bytes
        code = [kind] if kind < 128 else [kind & 127 | 128, kind >> 7]
        return bytes([*code, len(body)]) + body

    def pack_text(word):
        return struct.pack("<I", len(word)) + word.encode("utf-16-le")

    def pack_cell(index, value):
        start = struct.pack("<II", index, 0)
        if isinstance(value, str):
            return pack_record(6, start + pack_text(value))
        return pack_record(5, start + struct.pack("<d", value))

    cells = b"".join(
        pack_record(0, struct.pack("<I", line) + bytes(13))
        + pack_cell(0, row[0])
        + pack_cell(1, row[1])
        for line, row in enumerate([("x", "town"), (1.074, "Köln")])
    )
    sheet = (
        pack_record(148, struct.pack("<4I", 0, 1, 0, 1))
        + pack_record(145)
        + cells
        + pack_record(146)
    )
    sheets = pack_record(156, bytes(8) + pack_text("rId1") + pack_text("data")) + pack_record(144)
    link = '<Relationships><Relationship Id="rId1" Target="{}" Type="{}"/></Relationships>'
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/"
    with zipfile.ZipFile("book.xlsb", "w") as book:
        book.writestr("_rels/.rels", link.format("xl/workbook.bin", f"{kind}officeDocument"))
        book.writestr("xl/workbook.bin", sheets + pack_record(132))
        book.writestr(
            "xl/_rels/workbook.bin.rels", link.format("worksheets/1.bin", f"{kind}worksheet")
        )
        book.writestr("xl/worksheets/1.bin", sheet + pack_record(130))
    assert TableReader(Path("book.xlsb")).read_frame().to_dict("list") == {
        "x": [1.074],
        "town": ["Köln"],
    }


def test_percent_format_is_read_as_displayed():
    book = create_workbook([[], [None, "rate", "n"], [None, 0.12, 0.12], [None, 0.075, 2]])
    for reference in ("B3", "B4"):
        book.active[reference].number_format = "0.0%"
    assert save_and_read(book).to_dict("list") == {"rate": ["12%", "7.5%"], "n": [0.12, 2]}
