"""Read a workbook's sheet as a frame, preserving native numbers and dates."""

import itertools
from datetime import date, datetime, time
from typing import IO, Any

import pandas as pd
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from evorun.data.parsers.text_parser import format_cell
from evorun.data.readers.header_layout import (
    SAMPLE_ROWS,
    Header,
    ReadOptions,
    SampleRow,
    find_layout,
)
from evorun.data.readers.table_body import RowBlock, RowFilter
from evorun.data.readers.workbook_xml import (
    MAX_SPARSE_CELLS,
    check_ods_ranges,
    check_used_range,
    check_xlsx_range,
    restore_percent_signs,
)
from evorun.errors import InputError
from evorun.formatting import format_list, suggest_option

MIN_SHEET_SIZE_RATIO = 5  # to every other sheet, for a sheet to be selected by default


def read_workbook(
    stream: IO[bytes], sheet_name: str | None, options: ReadOptions, notes: list[str]
) -> tuple[Header, pd.DataFrame]:
    try:
        sheet, ranges = _load_sheet(stream, sheet_name, notes)
    except CalamineError as error:
        raise InputError(f"invalid workbook ({error})", code="invalid_workbook") from None
    top, left = sheet.start or (0, 0)
    if (cell_count := sheet.height * sheet.width) > MAX_SPARSE_CELLS:  # XLS and XLSB
        filled_count = sum(len(cells) - cells.count("") for cells in sheet.iter_rows())
        last_cell = top + sheet.height, left + sheet.width
        check_used_range(sheet.name, cell_count, filled_count, last_cell)
    grid = sheet.to_python()
    restore_percent_signs(grid, (top, left), stream, sheet.name)
    merges = [
        (range(first[0] - top, last[0] - top + 1), range(first[1] - left, last[1] - left + 1))
        for first, last in ranges
        if 0 <= first[0] - top < sheet.height and 0 <= first[1] - left < sheet.width
    ]
    for rows, columns in merges:  # only downwards at first: a wide title is not a row of names
        if len(columns) < sheet.width:
            _fill_merged_range(grid, rows, columns[:1])
    text_rows = ([format_cell(cell) for cell in cells] for cells in grid)
    sheet_rows = (
        SampleRow([cell.strip() for cell in cells], line, unstripped=cells)
        for line, cells in enumerate(text_rows, top + 1)
    )
    filled = (row for row in sheet_rows if any(row.cells))
    layout = find_layout(list(itertools.islice(filled, SAMPLE_ROWS)), options, notes)
    start = max(0, layout.skip_lines - top)
    for rows, columns in merges:
        if rows.start >= start and len(columns) < sheet.width:
            _fill_merged_range(grid, rows, columns)

    names = layout.header.names
    text = [[format_cell(cell) for cell in cells] for cells in grid[start:]]
    text = [cells if any(cells) else [] for cells in text]  # as an empty line of a text file
    lines = range(top + start + 1, top + len(grid) + 1)
    row_filter = RowFilter(layout, options, notes)
    blocks = row_filter.filter_blocks([RowBlock.from_rows(text, lines, len(names))] if text else [])
    kept = [grid[line - top - 1] for block in blocks for line in block.line_numbers]
    columns_by_name = zip(names, zip(*kept, strict=True), strict=False)
    values = {name: list(map(_convert_cell, cells)) for name, cells in columns_by_name}
    return layout.header, pd.DataFrame(values, dtype=object).infer_objects()


def _load_sheet(
    stream: IO[bytes], sheet_name: str | None, notes: list[str]
) -> tuple[CalamineSheet, list[tuple[tuple[int, int], tuple[int, int]]]]:
    """Return the sheet, and the corners of its merged ranges."""
    check_ods_ranges(stream)
    stream.seek(0)
    book = CalamineWorkbook.from_filelike(stream)
    if sheet_name is None:
        sheet_name = _choose_sheet(book, stream, notes)
    if sheet_name not in book.sheet_names:
        message = f"no sheet {sheet_name!r}. {suggest_option(sheet_name, book.sheet_names)}"
        raise InputError(message, ("data", "sheet"), code="unknown_sheet")
    check_xlsx_range(stream, sheet_name)
    try:
        sheet = book.get_sheet_by_name(sheet_name, load_merged_cells=True)
    except MergedCellsNotSupported:  # OpenDocument
        return book.get_sheet_by_name(sheet_name, load_merged_cells=False), []
    return sheet, sheet.merged_cell_ranges


def _choose_sheet(book: CalamineWorkbook, stream: IO[bytes], notes: list[str]) -> str:
    visible = [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]
    if not visible:
        raise InputError(
            "no sheet is visible. Set `data.sheet` or --sheet", code="no_visible_sheet"
        )
    if len(visible) == 1:
        return visible[0]
    for name in visible:
        check_xlsx_range(stream, name)
    sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in visible)
    sizes = {sheet.name: sheet.height * sheet.width for sheet in sheets}
    tables = [name for name in visible if sizes[name] * MIN_SHEET_SIZE_RATIO >= max(sizes.values())]
    if len(tables) > 1:
        message = f"set `data.sheet` or --sheet to one of {format_list(tables)}"
        raise InputError(message, code="ambiguous_sheet")
    notes.append(f"Selected the largest sheet, {tables[0]!r}.")
    return tables[0]


def _fill_merged_range(grid: list[list[Any]], rows: range, columns: range) -> None:
    """Copy the top left value of a merged range, the only one stored, to its other cells."""
    value = grid[rows.start][columns.start]
    for cells in grid[rows.start : rows.stop]:
        for index in range(columns.start, min(columns.stop, len(cells))):
            cells[index] = value


def _convert_cell(cell: Any) -> float | datetime | str | None:
    if type(cell) in (int, float):
        return float(cell)
    if type(cell) is date:
        return datetime.combine(cell, time())
    if type(cell) is datetime:
        return cell
    return str(cell) if str(cell).strip() else None
