"""Parse delimited text into blocks of cells, which remain text so that nothing is rounded."""

import csv
import io
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from evorun.data.parsers.text_parser import is_missing_cell
from evorun.data.readers.dialect import SPACES, detect_delimiter, iter_records
from evorun.data.readers.header_layout import FileLayout, ReadOptions, find_layout
from evorun.data.readers.row_classification import VALUE_PREFIX
from evorun.data.readers.table_body import RowBlock
from evorun.errors import InputError

MAX_CELL_LINES = 1000  # by which a block may grow, to end outside quotes
WIDE_TABLE_COLUMNS = 1000  # wider tables get larger blocks, since each column has a fixed cost


def read_delimited(
    text: IO[str], options: ReadOptions, notes: list[str], *, block_size: int
) -> tuple[FileLayout, Iterator[RowBlock]]:
    """Return the layout of the seekable stream `text`, and the rows below its header."""
    delimiter, rows = detect_delimiter(text, options.trained)
    layout = find_layout(rows, options, notes)
    text.seek(0)
    above = [text.readline() for _ in range(layout.skip_lines)]
    if above:  # an unclosed quote in a title or a name would hide rows too
        opening = "".join("\n" if line.startswith("#") else line for line in above)
        _parse_with_csv(opening, delimiter, rest=io.StringIO(), width=1, line_number=1)
    size = block_size * max(1, len(layout.header.names) // WIDE_TABLE_COLUMNS)
    return layout, _iter_blocks(text, delimiter, layout, size)


def _iter_blocks(
    text: IO[str], delimiter: str, layout: FileLayout, size: int
) -> Iterator[RowBlock]:
    width = len(layout.header.names)
    line_number = layout.skip_lines + 1
    while part := _read_whole_lines(text, size):
        content = part.encode()
        is_padded = _has_leading_spaces(content, delimiter)
        parsed = _parse_with_arrow(content, delimiter, width, line_number, is_padded)
        block, line_number = parsed or _parse_with_csv(part, delimiter, text, width, line_number)
        _reject_merged_rows(block, delimiter, line_number, layout.numeric_indices)
        if is_padded or not parsed:  # the two parsers differ in the leading spaces that they keep
            columns = [pc.ascii_ltrim(column, " ") for column in block.cells.columns]
            block = replace(block, cells=pa.table(columns, block.cells.column_names))
        yield block
    text.close()


def _has_leading_spaces(content: bytes, delimiter: str) -> bool:
    codes = np.frombuffer(content, np.uint8)
    before = codes[np.flatnonzero(codes == ord(" ")) - 1]
    return bool(np.isin(before, list(f'{delimiter}"\n'.encode())).any())


def _read_whole_lines(text: IO[str], size: int) -> str:
    parts = [text.read(size), text.readline()]
    quote_count = sum(part.count('"') for part in parts if '"' in part)
    while quote_count % 2 and parts[-1] and len(parts) < MAX_CELL_LINES:
        parts.append(text.readline())
        quote_count += parts[-1].count('"')
    part = "".join(parts)
    return part + "\n" if part and not part.endswith("\n") else part


def _build_row_regex(delimiter: str, padding: str = "") -> str:
    """Return a regex for a row in which each opening quote is closed at the end of its cell."""
    mark = f"\\x{ord(delimiter):02x}"
    quoted = f'{padding}"(?:[^"]|"")*"{padding}'
    bare = f' *[^" {mark}\\n][^{mark}\\n]*'
    cell = f"(?:{quoted}|{bare}| *)"
    return f"{cell}(?:{mark}{cell})*\\n"


def _is_match(text: bytes | str, pattern: str) -> bool:
    """Match with Arrow's regex engine, which takes linear time."""
    return bool(pc.match_substring_regex(pa.array([text], pa.large_binary()), pattern)[0].as_py())


def _parse_with_arrow(
    content: bytes, delimiter: str, width: int, line_number: int, is_padded: bool
) -> tuple[RowBlock, int] | None:
    """Return the block and the next line number, or None if `content` is not plain CSV."""
    if delimiter == SPACES:
        return None
    names = [str(index) for index in range(width)]
    try:
        cells = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names),
            arrow_csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
            ),
        )
    except pa.ArrowInvalid:  # a row of another width
        return None
    spans = np.ones(len(cells), int)
    ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    line_count = len(ends)
    if line_count > len(cells):
        spans += sum(pc.count_substring(column, "\n").to_numpy() for column in cells.columns)
    # Arrow ignores a quote after a space, and lets an unbalanced one span the lines below.
    is_suspect = is_padded or line_count > len(cells) or "\n" in cells.columns[-1][-1].as_py()
    well_quoted = rf"\A(?:{_build_row_regex(delimiter)})*\z"
    if is_suspect and b'"' in content and not _is_match(content, well_quoted):
        return None
    starts = np.cumsum(spans) - spans
    widths = np.where(np.diff(ends, prepend=-1)[starts] == 1, 0, width)
    return RowBlock(cells, line_number + starts, widths), line_number + line_count


def _parse_with_csv(
    part: str, delimiter: str, rest: IO[str], width: int, line_number: int
) -> tuple[RowBlock, int]:
    """Return the block and the next line number. The last row may continue into `rest`."""
    end = line_number + part.count("\n")
    lines = itertools.chain(io.StringIO(part), iter(rest.readline, ""))
    is_well_quoted = partial(_is_match, pattern=rf"\A{_build_row_regex(delimiter, ' *')}?\z")
    rows: list[list[str]] = []
    starts: list[int] = []
    try:
        for cells, record_lines in iter_records(lines, delimiter):
            spans_lines = len(record_lines) > 1 or (cells and cells[-1].endswith("\n"))
            if spans_lines and not is_well_quoted("".join(record_lines)):
                raise _create_quote_error(line_number)
            rows.append(cells)
            starts.append(line_number)
            line_number += len(record_lines)
            if line_number >= end:
                break
    except csv.Error:
        raise _create_quote_error(line_number) from None
    return RowBlock.from_rows(rows, starts, width), line_number


def _reject_merged_rows(
    block: RowBlock, delimiter: str, end: int, numeric_indices: list[int]
) -> None:
    """Reject two unbalanced quotes that form valid CSV and merge the rows between them."""
    width = block.cells.num_columns
    spanning = np.flatnonzero(np.diff(block.line_numbers, append=end) > 1)

    def is_row(text_line: str) -> bool:
        cells = [cell.strip() for cell in text_line.split(delimiter)]
        values = (cells[index] for index in numeric_indices)
        return len(cells) == width and all(
            VALUE_PREFIX.match(cell) or is_missing_cell(cell) for cell in values
        )

    if not len(spanning) or (width < 3 and not numeric_indices):
        return
    for index in spanning:
        cells = [column[index].as_py() for column in block.cells.columns]
        if not all(map(is_row, delimiter.join(cells).split("\n"))):
            return  # this file has real line breaks in its cells
    raise _create_quote_error(int(block.line_numbers[spanning[0]]))


def _create_quote_error(line_number: int) -> InputError:
    return InputError(
        f"a quote on line {line_number:,} is not closed at the end of its cell. Remove it, or "
        'escape it: the text "Rush order is written """Rush order"',
        code="unclosed_quote",
    )
