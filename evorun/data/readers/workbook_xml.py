"""Read what calamine does not report from a workbook's XML: percent formats and used ranges.

Calamine allocates a sheet's used range densely, so its size is checked before loading.
"""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import IO, Any
from xml.etree import ElementTree

from evorun.errors import InputError

BUILT_IN_PERCENT_FORMATS = ("9", "10")  # the numFmtId of 0% and 0.00%, from ECMA-376
FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')  # a percent sign in one does not scale
MAX_SPARSE_CELLS = 2_000_000  # a larger used range needs MIN_FILLED_FRACTION
MIN_FILLED_FRACTION = 0.01
CHUNK_BYTES = 1 << 20
MAX_TAG_BYTES = 512  # the overlap of consecutive chunks
ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
# The column and row of a `<c>` element with content. An empty one only carries a style.
FILLED_CELL = re.compile(
    rb"""<(?:\w{1,20}:)?c\s(?:[^<>]{0,200}?\s)??r=["']([A-Z]{1,3})(\d{1,9})["'][^<>]{0,200}"""
    rb"(?<!/)>(?!</)"
)


def find_sheet_path(archive: zipfile.ZipFile, sheet_name: str) -> str:
    """Return the archive member that holds the sheet. Raise KeyError if there is none."""
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    paths = {
        sheet.get("name"): targets[value]
        for sheet in workbook.iterfind("{*}sheets/{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id")
    }
    path = paths[sheet_name].removeprefix("/")
    return path if path.startswith("xl/") else f"xl/{path}"


def parse_column_number(reference: str) -> int:
    """Return the one-based column of a reference such as `AB12`, or 0 for an empty one."""
    number = 0
    for letter in reference.rstrip("0123456789").upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def restore_percent_signs(
    grid: list[list[Any]], origin: tuple[int, int], stream: IO[bytes], sheet_name: str
) -> None:
    """Replace each percent-formatted number in `grid` by its text: 0.12 becomes `12%`, as in CSV.

    `origin` is the sheet's (row, column) index of `grid[0][0]`. Other formats than .xlsx and .xlsm
    are left unchanged.
    """
    if not zipfile.is_zipfile(stream):
        return
    with zipfile.ZipFile(stream) as archive:
        if not {"xl/styles.xml", "xl/workbook.xml"} <= set(archive.namelist()):
            return
        try:
            for row_index, column_index in _find_percent_cells(archive, sheet_name):
                row, column = row_index - origin[0], column_index - origin[1]
                in_grid = 0 <= row < len(grid) and 0 <= column < len(grid[row])
                if in_grid and type(grid[row][column]) in (int, float):
                    grid[row][column] = _format_percentage(grid[row][column])
        except (ElementTree.ParseError, KeyError, ValueError) as error:
            raise InputError(f"invalid number formats ({error})", code="invalid_workbook") from None


def _format_percentage(fraction: float) -> str:
    digits = f"{Decimal(repr(fraction)).scaleb(2).normalize():f}"
    padding = "0" if digits[-4:-3] == "." else ""  # 1.125 could be read as 1,125
    return f"{digits}{padding}%"


def _find_percent_cells(archive: zipfile.ZipFile, sheet_name: str) -> Iterator[tuple[int, int]]:
    """Yield the zero-based (row, column) index of each cell that has a percent style."""
    styles = _find_percent_styles(ElementTree.fromstring(archive.read("xl/styles.xml")))
    if not styles:
        return
    row_number = 0
    with archive.open(find_sheet_path(archive, sheet_name)) as sheet:
        for _, row in ElementTree.iterparse(sheet):
            if row.tag.rpartition("}")[2] != "row":
                continue
            row_number = int(row.get("r", row_number + 1))
            column_number = 0
            for cell in row:
                column_number = parse_column_number(cell.get("r", "")) or column_number + 1
                if cell.get("s", "0") in styles:
                    yield row_number - 1, column_number - 1
            row.clear()


def _find_percent_styles(styles: ElementTree.Element) -> set[str]:
    """Return the indices, as text, of the cell styles that display a number as a percentage."""
    format_ids: set[str | None] = set(BUILT_IN_PERCENT_FORMATS)
    for number_format in styles.iterfind("{*}numFmts/{*}numFmt"):
        if "%" in FORMAT_LITERAL.sub("", number_format.get("formatCode", "")):
            format_ids.add(number_format.get("numFmtId"))
    cell_styles = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(index) for index, style in cell_styles if style.get("numFmtId") in format_ids}


def check_used_range(
    sheet_name: str, cell_count: int, filled_count: int, last_cell: tuple[int, int]
) -> None:
    """Reject a large and nearly empty range. `last_cell` is its (row, column), from 1."""
    if cell_count > max(MAX_SPARSE_CELLS, filled_count / MIN_FILLED_FRACTION):
        row, column = last_cell
        raise InputError(
            f"sheet {sheet_name!r} extends to {_format_column(column)}{row}, but only "
            f"{filled_count:,} of its {cell_count:,} cells are filled. The limit is "
            f"{MAX_SPARSE_CELLS:,} cells unless {MIN_FILLED_FRACTION:.0%} are filled. Delete the "
            "cells outside the table",
            code="sheet_too_large",
        )


def check_xlsx_range(stream: IO[bytes], sheet_name: str) -> None:
    """Apply `check_used_range` to an XLSX sheet without loading it. Other formats pass."""
    rows: set[bytes] = set()
    columns: set[bytes] = set()
    filled_count = 0
    # Calamine reports a damaged workbook.
    with (
        suppress(zipfile.BadZipFile, KeyError, ElementTree.ParseError),
        zipfile.ZipFile(stream) as archive,
        archive.open(find_sheet_path(archive, sheet_name)) as sheet,
    ):
        overlap = b""
        while chunk := sheet.read(CHUNK_BYTES):
            cells = FILLED_CELL.findall(overlap + chunk)
            filled_count += len(cells) - len(FILLED_CELL.findall(overlap))
            columns.update(column for column, _ in cells)
            rows.update(row for _, row in cells)
            overlap = chunk[-MAX_TAG_BYTES:]
    if rows:
        row_numbers = list(map(int, rows))
        column_numbers = [parse_column_number(letters.decode()) for letters in columns]
        height = max(row_numbers) - min(row_numbers) + 1
        width = max(column_numbers) - min(column_numbers) + 1
        last_cell = max(row_numbers), max(column_numbers)
        check_used_range(sheet_name, height * width, filled_count, last_cell)


def check_ods_ranges(stream: IO[bytes]) -> None:
    """Apply `check_used_range` to each sheet of an ODS file. Calamine loads them all at once."""
    with (
        suppress(zipfile.BadZipFile, KeyError, ElementTree.ParseError),
        zipfile.ZipFile(stream) as archive,
        archive.open("content.xml") as content,
    ):
        row = filled_count = last_row = last_column = 0
        for _, element in ElementTree.iterparse(content):
            if element.tag == f"{ODS_TABLE}table-row":
                row_count = _get_repeat_count(element, "rows")
                row += row_count
                column = 0
                for cell in element:
                    column_count = _get_repeat_count(cell, "columns")
                    column += column_count
                    if ODS_VALUE_TYPE in cell.attrib:
                        filled_count += row_count * column_count
                        last_row, last_column = row, max(last_column, column)
                element.clear()
            elif element.tag == f"{ODS_TABLE}table":
                name = element.get(f"{ODS_TABLE}name", "")
                last_cell = last_row, last_column
                check_used_range(name, last_row * last_column, filled_count, last_cell)
                row = filled_count = last_row = last_column = 0


def _get_repeat_count(element: ElementTree.Element, axis: str) -> int:
    count = element.get(f"{ODS_TABLE}number-{axis}-repeated", "")
    return int(count) if re.fullmatch(r"[0-9]{1,12}", count) else 1


def _format_column(number: int) -> str:
    quotient, remainder = divmod(number - 1, 26)
    return (_format_column(quotient) if quotient else "") + chr(ord("A") + remainder)
