"""Select the data rows below a header, and count the skipped lines."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evorun.data.parsers.text_parser import MISSING_NUMBER_WORDS, is_missing_cell
from evorun.data.readers.header_layout import FileLayout, ReadOptions
from evorun.data.readers.row_classification import VALUE_PREFIX, can_be_header
from evorun.errors import InputError
from evorun.formatting import format_count, format_list

TOTAL_LABEL = re.compile(
    r"((grand )?(totals?|sum|summe|gesamt)|(?P<mean>average|mean)):?", re.IGNORECASE
)
MAX_RELATIVE_ERROR = 0.01  # of a printed total, however many rounded values it sums
MIN_CONCLUSIVE_DIGITS = 3  # a shorter number may equal a column's sum by chance
MAX_TOTAL_ROWS = 3  # a total, a mean and a grand total
MAX_HEADER_CANDIDATES = 20  # rows of a block that are examined as a second table's header
OVERLAP_ROWS = 3  # non-empty rows carried to the next block, to keep a title with its header

CellTest = Callable[[pa.ChunkedArray], pa.ChunkedArray]


@dataclass(frozen=True)
class RowBlock:
    """Consecutive rows as text, truncated or padded to the header's width."""

    cells: pa.Table
    line_numbers: np.ndarray  # one-based, of each row's first line
    widths: np.ndarray  # each row's cell count before padding: 0 for an empty line

    @classmethod
    def from_rows(cls, rows: list[list[str]], line_numbers: Iterable[int], width: int) -> RowBlock:
        widths = [min(len(row), width) if not any(row[width:]) else len(row) for row in rows]
        padded = (row if len(row) == width else (row + [""] * width)[:width] for row in rows)
        columns = [pa.array(column, pa.large_string()) for column in zip(*padded, strict=True)]
        cells = pa.table(columns, names=[str(index) for index in range(width)])
        return cls(cells, np.fromiter(line_numbers, int), np.array(widths))

    @classmethod
    def from_blocks(cls, blocks: list[RowBlock]) -> RowBlock:
        return cls(
            pa.concat_tables([block.cells for block in blocks]),
            np.concatenate([block.line_numbers for block in blocks]),
            np.concatenate([block.widths for block in blocks]),
        )

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> RowBlock:
        cells = self.cells[rows] if isinstance(rows, slice) else self.cells.filter(rows)
        return RowBlock(cells, self.line_numbers[rows], self.widths[rows])

    def get_row(self, index: int) -> list[str]:
        return [column[index].as_py().strip() for column in self.cells.columns]

    def match_rows(
        self, tests: Iterable[tuple[int, CellTest]], mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a mask of the rows in `mask` that pass each (column index, test) pair."""
        mask = np.ones(len(self), bool) if mask is None else mask.copy()
        for index, test in tests:
            if not mask.any():
                break
            cells = self.cells.column(index)
            cells = cells if mask.all() else cells.filter(mask)
            mask[mask] = test(pc.ascii_trim_whitespace(cells)).to_numpy()
        return mask

    def match_row(self, row: list[str], start: int = 0) -> np.ndarray:
        indices = range(start, len(row))
        return self.match_rows((index, partial(pc.equal, row[index])) for index in indices)

    def describe_row(self, index: int) -> str:
        cells = format_list(filter(None, self.get_row(index)), 4)
        return f"line {self.line_numbers[index]:,}" + (f": {cells}" if cells else "")

    @cached_property
    def is_empty(self) -> np.ndarray:
        mask = self._has_empty_tail & (self.widths <= self.cells.num_columns)
        return self.match_rows([(0, partial(pc.equal, ""))], mask)

    @cached_property
    def has_single_cell(self) -> np.ndarray:
        """A mask of the rows with only a first cell: titles, remarks or incomplete data."""
        return self._has_empty_tail & ~self.is_empty & (self.cells.num_columns > 1)

    @cached_property
    def _has_empty_tail(self) -> np.ndarray:
        return self.match_row([""] * self.cells.num_columns, start=1)


def find_totals_start(block: RowBlock, numeric_indices: list[int]) -> int:
    """Return the number of rows that precede the trailing totals."""
    end = len(block)
    while end > max(2, len(block) - MAX_TOTAL_ROWS) and match_total_label(block.get_row(end - 1)):
        end -= 1
    while end < len(block) and not _has_final_total(block[: end + 1], numeric_indices):
        end += 1
    return end


def match_total_label(row: list[str]) -> re.Match[str] | None:
    return TOTAL_LABEL.fullmatch(next(filter(None, row), ""))


def _has_final_total(block: RowBlock, numeric_indices: list[int]) -> bool:
    """Return True if the last row has a unique label such as "Total", followed by aggregates."""
    row = block.get_row(-1)
    if not (label := match_total_label(row)):
        return False
    (label_index, word), *others = [(index, cell) for index, cell in enumerate(row) if cell]
    if block.match_rows([(label_index, partial(pc.equal, word))]).sum() > 1:
        return False
    if not all(re.search(r"\d", cell) or is_missing_cell(cell) for _, cell in others):
        return False
    if label_index in numeric_indices:
        return True
    is_mean = bool(label["mean"])
    cells = {index: cell for index, cell in others if not is_missing_cell(cell)}
    columns = block.cells.columns
    matching = [cells[index] for index in cells if _is_aggregate(columns[index], is_mean)]
    if len(matching) == len(cells):
        return bool(matching)
    # The other cells of a row of totals may be ratios or means.
    digit_counts = (len(re.sub(r"\D", "", cell).lstrip("0")) for cell in matching)
    has_majority = 2 * len(matching) > len(cells)
    return has_majority or (not is_mean and max(digit_counts, default=0) >= MIN_CONCLUSIVE_DIGITS)


def _is_aggregate(column: pa.ChunkedArray, is_mean: bool) -> bool:
    """Return True if the last cell is the mean or sum of the others, up to their rounding."""
    text = column.to_pandas()
    for mark in ".,":
        digits = text.str.replace(rf"[^\d{mark}-]", "", regex=True).str.replace(",", ".")
        numbers = pd.to_numeric(digits, errors="coerce")
        above = numbers.iloc[:-1].dropna()
        if np.count_nonzero(above) < 2:
            continue
        exact = above.mean() if is_mean else above.sum()
        half_unit = 0.5 * 10.0 ** -len(digits.iloc[-1].partition(".")[2])
        sum_tolerance = min(half_unit * len(column), MAX_RELATIVE_ERROR * abs(exact))
        tolerance = half_unit if is_mean else max(half_unit, sum_tolerance)
        if np.isclose(numbers.iloc[-1], exact, rtol=1e-9, atol=tolerance):
            return True
    return False


@dataclass
class RowFilter:
    """Selects a file's data rows. Notes are appended once all blocks are consumed."""

    layout: FileLayout
    options: ReadOptions
    notes: list[str]
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return len(self.layout.header.names)

    def filter_blocks(self, blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
        """Yield the data rows. Detecting totals needs all rows, which then form one block."""
        if self.options.keep_all_rows:
            yield from self._iter_data_blocks(blocks)
        elif data_blocks := list(self._iter_data_blocks(blocks)):
            yield self._remove_totals(RowBlock.from_blocks(data_blocks))
        for reason, count in self.counts.items():
            lines = format_count(count, "line")
            self.notes.append(f"Skipped {lines} {reason} (first at {self.examples[reason]}).")

    def _iter_data_blocks(self, blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
        pending: RowBlock | None = None
        for block in blocks:
            if pending is not None:
                filled = np.flatnonzero(~pending.is_empty)[-OVERLAP_ROWS:]
                cut = int(filled[0]) if len(filled) else 0
                yield self._remove_non_data_rows(pending[:cut])
                block = RowBlock.from_blocks([pending[cut:], block])
            self._reject_second_table(block)
            pending = block
        if pending is not None:
            last = self._remove_non_data_rows(self._strip_empty_rows(pending))
            if self.options.keep_all_rows:
                self._report_kept_total(last, "may hold totals")
            yield last

    def _match_comments(self, block: RowBlock) -> np.ndarray:
        mask = (block.widths != self.width) | (self.width == 1)
        pattern = "^```" if self.width == 1 else "^(# |#$|```)"
        return block.match_rows([(0, partial(pc.match_substring_regex, pattern=pattern))], mask)

    def _match_repeated_header(self, block: RowBlock) -> np.ndarray:
        raw_names = self.layout.raw_names
        # Data can equal names that are numbers, or the name of a single column of words.
        has_word = any(name and not VALUE_PREFIX.match(name) for name in raw_names)
        if not has_word or (self.width == 1 and self.options.keep_all_rows):
            return np.zeros(len(block), bool)
        return block.match_row(raw_names)

    def _reject_second_table(self, block: RowBlock) -> None:
        """Detect the same names below a title or reordered, and new names after an empty line."""
        repeated = self._match_repeated_header(block)
        others = ~(block.is_empty | block.has_single_cell | repeated)
        is_empty = block.widths == 0 if self.options.keep_all_rows else block.is_empty
        titles = block.has_single_cell & ~self._match_comments(block)
        if self.width == 2 or self.options.keep_all_rows:  # it may be a row with missing values
            titles &= (block.widths == 1) | _shift_mask(is_empty)
        titled = np.zeros(len(block), bool)
        titled[~is_empty] = _shift_mask(titles[~is_empty])
        starts = (repeated & titled) | (others & self._match_reordered_header(block))
        candidates = others & _shift_mask(is_empty | titles) & (self.width > 1)
        candidates = self._match_word_rows(block, candidates)
        candidates |= others & _shift_mask(titles & _shift_mask(is_empty))
        for index in np.flatnonzero(candidates)[:MAX_HEADER_CANDIDATES]:
            starts[index] |= _is_new_header(block, index)
        if starts.any():
            index = int(starts.argmax())
            message = f"a second table starts at {block.describe_row(index)}"
            raise InputError(f"{message}. Use one file per table", code="second_table")

    def _match_reordered_header(self, block: RowBlock) -> np.ndarray:
        raw_names = self.layout.raw_names
        if not self.layout.numeric_indices or any(map(VALUE_PREFIX.match, raw_names)):
            return np.zeros(len(block), bool)
        is_name = partial(pc.is_in, value_set=pa.array(raw_names, pa.large_string()))
        return block.match_rows((index, is_name) for index in range(self.width))

    def _match_word_rows(self, block: RowBlock, mask: np.ndarray) -> np.ndarray:
        """Return the rows in `mask` that have no number, and a word in a numeric column."""
        numeric = self.layout.numeric_indices
        indices = dict.fromkeys([*numeric, *range(self.width)])
        mask = block.match_rows(((index, _is_not_value) for index in indices), mask)
        return mask & ~block.match_rows(((index, _is_missing) for index in numeric), mask)

    def _strip_empty_rows(self, block: RowBlock) -> RowBlock:
        """Remove the rows of bare delimiters that spreadsheets save below a table."""
        has_content = block.widths > 0
        if self.width > 1 and not (is_empty := block.is_empty).all():
            has_content = ~is_empty
        end = len(block) - int(has_content[::-1].argmax()) if has_content.any() else 0
        self._record_skipped_rows("without values", block[end:], block.widths[end:] == self.width)
        return block[:end]

    def _remove_non_data_rows(self, block: RowBlock) -> RowBlock:
        """In a single column, an empty line is a missing value."""
        if not len(block):
            return block
        is_empty = block.is_empty & (self.width > 1)
        keep = np.ones(len(block), bool)
        masks = {"without values": is_empty & (block.widths < self.width)}
        masks["of comments"] = self._match_comments(block)
        masks["with a repeated header"] = self._match_repeated_header(block)
        if self.layout.upper_row:
            masks["with a repeated header"] |= block.match_row(self.layout.upper_row)
        if not self.options.keep_all_rows:
            masks["without values"] = is_empty
            masks["with a single cell"] = self._match_remarks(block)
            if self.layout.header.units:
                masks["with repeated units"] = block.match_row(self.layout.header.units)
        for reason, mask in masks.items():
            self._record_skipped_rows(reason, block, mask & keep)
            keep &= ~mask
        is_ragged = keep & (np.maximum(block.widths, 1) != self.width)
        if is_ragged.any():
            index = int(is_ragged.argmax())
            raise InputError(
                f"expected {format_count(self.width, 'cell')}, got {block.widths[index]:,} in "
                f"{block.describe_row(index)}. Each column needs a name and a cell in every row, "
                "and text that contains the delimiter needs quotes",
                code="wrong_cell_count",
            )
        return block if keep.all() else block[keep]

    def _match_remarks(self, block: RowBlock) -> np.ndarray:
        """Return a mask of single-cell remarks, which a spreadsheet may pad with delimiters."""
        is_single = block.has_single_cell
        # A bare value or class is a truncated row, which is an error.
        remarks = block.match_rows([(0, _has_word)], is_single & (block.widths == 1))
        if remarks.any() and self.layout.header.names[0] == self.options.target:
            labels = block[~is_single].cells.column(0).unique()
            remarks &= ~block.match_rows([(0, partial(pc.is_in, value_set=labels))], remarks)
        if 0 in self.layout.numeric_indices:
            remarks |= block.match_rows([(0, _is_not_value)], is_single)
        return remarks

    def _remove_totals(self, block: RowBlock) -> RowBlock:
        end = find_totals_start(block, self.layout.numeric_indices)
        self._record_skipped_rows("of totals", block[end:], np.ones(len(block) - end, bool))
        if end == len(block):
            self._report_kept_total(block, "is labeled as a total but is not the sum of the rows")
        return block[:end]

    def _report_kept_total(self, block: RowBlock, issue: str) -> None:
        if len(block) and (label := match_total_label(block.get_row(-1))) and not label["mean"]:
            line = block.line_numbers[-1]
            self.notes.append(f"Line {line:,} {issue}. It is kept: delete it if it is a total.")

    def _record_skipped_rows(self, reason: str, block: RowBlock, mask: np.ndarray) -> None:
        if mask.any():
            self.counts[reason] += int(mask.sum())
            self.examples.setdefault(reason, block.describe_row(int(mask.argmax())))


def _shift_mask(mask: np.ndarray) -> np.ndarray:
    return np.concatenate([[False], mask])[:-1]


def _is_new_header(block: RowBlock, row_index: int) -> bool:
    """Return True for a row of names, none of which occurs above in its column as a level does."""
    row, above = block.get_row(row_index), block[:row_index]
    tests = ((index, partial(pc.equal, cell)) for index, cell in enumerate(row) if cell)
    return can_be_header(row) and not any(above.match_rows([test]).any() for test in tests)


def _is_not_value(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.invert(pc.match_substring_regex(cells, r"^[^\pL\pN]{0,3}\d"))


def _has_word(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Match every cell but numbers and dates in digits, such as 1e5 and 2024-01-01T10:00Z."""
    return pc.invert(pc.match_substring_regex(cells, r"^[^\pL\pN]{0,3}\d([^\pL]|[eETZ])*$"))


def _is_missing(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.is_in(pc.utf8_lower(cells), pa.array(sorted(MISSING_NUMBER_WORDS), pa.large_string()))
