"""Locate the header in a file's first rows, and derive the column names."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evorun.data.readers.row_classification import (
    NUMBER,
    find_numeric_columns,
    is_data_row,
    is_lower_header,
    is_unit_row,
)
from evorun.errors import InputError
from evorun.formatting import format_count, format_list

MAX_COLUMNS = 20_000
MIN_ROW_NAMES = 10  # fewer first cells without quotes may all differ by chance
MAX_HEADER_OFFSET = 30  # rows of new data that are searched for a header of two rows
SAMPLE_ROWS = 100  # enough to outnumber titles, and quick to split by every delimiter


class SampleRow(NamedTuple):
    cells: list[str]  # stripped, and not all empty
    end_line: int  # one-based
    is_quoted: bool = False  # applies to the first cell
    is_comma_separated: bool = False  # a comma may also be part of a number or a text
    unstripped: Sequence[str] = ()

    @property
    def has_number(self) -> bool:
        return any(map(NUMBER.fullmatch, self.cells))


@dataclass(frozen=True)
class Header:
    """The header of the training file, stored so that new files are read consistently."""

    names: list[str]
    is_present: bool = True  # False: the file had no row of names, and its columns were numbered
    units: list[str] = field(default_factory=list)  # the row below the names, if it held units
    name_row_count: int = 1  # 2: the names were combined from two rows
    encoding: str | None = None  # of a text file that was not Unicode
    spellings: dict[str, str] = field(default_factory=dict)  # name -> header cell, if they differ


@dataclass(frozen=True)
class ReadOptions:
    """What is known about a file before it is read."""

    header: bool | None = None
    trained: Header | None = None
    target: str | None = None
    keep_all_rows: bool = False  # for prediction: no heuristic may skip a row
    header_rows: int | None = None  # `data.header_rows`


@dataclass(frozen=True)
class FileLayout:
    header: Header
    raw_names: list[str]  # as written in the file
    skip_lines: int  # lines before the first row of data
    numeric_indices: list[int]  # the columns that mostly hold numbers or dates
    upper_row: list[str] = field(default_factory=list)  # above `raw_names`, in a two-row header


def has_spanning_name(upper: list[str], lower: list[str]) -> bool:
    """Return True if a name in `upper` precedes an empty cell or itself, above two names."""
    return len(upper) == len(lower) and any(
        name and upper[index + 1] in ("", name) and all(lower[index : index + 2])
        for index, name in enumerate(upper[:-1])
    )


def join_names(upper: list[str], lower: list[str]) -> list[str]:
    """Return "upper lower" for each column. An empty upper cell continues the name on its left."""
    names = []
    group = ""
    for above, below in itertools.zip_longest(upper, lower, fillvalue=""):
        name = above or (group if below else "")
        group = name if below else ""
        names.append(" ".join(dict.fromkeys(filter(None, (name, below)))))
    return names


def fill_empty_names(upper: list[str], lower: list[str]) -> list[str]:
    """Return `lower` with its empty cells taken from `upper`, as in vertically merged cells."""
    return [below or above for above, below in itertools.zip_longest(upper, lower, fillvalue="")]


def _find_duplicates(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if name and count > 1]


def clean_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def build_column_names(header: list[str], remedy: str = "Rename one") -> list[str]:
    if len(header) > MAX_COLUMNS:
        message = f"the table has {len(header):,} columns, but the limit is {MAX_COLUMNS:,}"
        raise InputError(message, code="too_many_columns")
    names = [clean_name(name) or f"unnamed {index + 1}" for index, name in enumerate(header)]
    if duplicates := _find_duplicates(names):
        message = f"two columns have the same name: {format_list(duplicates)}. {remedy}"
        raise InputError(message, code="duplicate_column")
    return names


def map_spellings(names: list[str], cells: list[str]) -> dict[str, str]:
    """Return each name's header cell, where cleaning changed it."""
    pairs = zip(names, cells, strict=True)
    return {name: cell for name, cell in pairs if cell.strip() and cell != name}


def get_common_width(rows: list[SampleRow]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def remove_comments(rows: list[SampleRow]) -> list[SampleRow]:
    return [row for row in rows if not row.cells[0].startswith("#")] or rows


def find_trained_header(rows: list[SampleRow], trained: Header | None) -> tuple[int, int]:
    """Return the index of the first row that holds the trained names, and how many it holds."""
    known = {_get_name_key(name) for name in trained.names} if trained else set()
    if not known or not rows:
        return 0, 0
    counts = [len(known.intersection(map(_get_name_key, row.cells))) for row in rows]
    # Not the maximum: if names are numbers, a data row may match more than the header.
    index = next((index for index, count in enumerate(counts) if 2 * count > max(counts)), 0)
    if not trained or (not trained.is_present and counts[index] < len(rows[index].cells)):
        return 0, 0
    return index, counts[index]


def find_layout(rows: list[SampleRow], options: ReadOptions, notes: list[str]) -> FileLayout:
    if not rows:
        raise InputError("the file is empty", code="empty_file")
    trained = options.trained
    index, match_count = find_trained_header(rows, trained)
    if not match_count and (options.header is False or (trained and not trained.is_present)):
        return _build_headerless_layout(rows, options, notes)
    if not match_count:
        index = _find_header_index(rows)
    if trained:
        two_rows = _match_two_row_header(rows, trained, match_count)
    else:
        two_rows = _detect_two_row_header(rows, index, options.header_rows)
    if two_rows:
        return _build_two_row_layout(rows, *two_rows, trained, notes)
    below = rows[index + 1 :]
    raw_names = _align_names(rows[index], remove_comments(below))
    body = [row.cells for row in below if len(row.cells) == len(raw_names)]
    if options.header is None and not trained and is_data_row(raw_names, body):
        raise InputError(
            f"line {rows[index].end_line:,} ({format_list(raw_names, 3)}) resembles data, not "
            "column names. Set `data.header` to false (--no-header) or true",
            ("data", "header"),
            code="ambiguous_header",
        )
    _record_skipped_lines(index, notes)
    hint = "" if trained else ", or set `data.header_rows` (--header-rows) to 2"
    names = _restore_numeric_names(build_column_names(raw_names, f"Rename one{hint}"), trained)
    unstripped = {cell.strip(): cell for cell in rows[index].unstripped}
    spellings = map_spellings(names, [unstripped.get(cell, cell) for cell in raw_names])
    units = []
    if body and body[0] is below[0].cells and _should_skip_units(names, body, options, notes):
        units = body.pop(0)
    header = Header(names, units=units, spellings=spellings)
    skip_lines = (below[0] if units else rows[index]).end_line
    return FileLayout(header, raw_names, skip_lines, find_numeric_columns(body))


def _record_skipped_lines(count: int, notes: list[str]) -> None:
    if count:
        notes.append(f"Skipped {format_count(count, 'line')} above the table.")


def _detect_two_row_header(
    rows: list[SampleRow], index: int, header_rows: int | None
) -> tuple[int, list[str]] | None:
    """Return the upper row's index and the names, if `rows[index]` is half of a two-row header."""
    if header_rows == 1:
        return None
    names = rows[index].cells
    is_adjacent = index and rows[index - 1].end_line + 1 == rows[index].end_line
    above = rows[index - 1].cells if is_adjacent else []
    below = rows[index + 1].cells if index + 1 < len(rows) else []
    body = [row.cells for row in rows[index + 2 :] if len(row.cells) == len(names)]
    if has_spanning_name(names, below) and is_lower_header(below, body):
        return index, join_names(names, below)
    if any(above[1:]) and has_spanning_name(above, names) and not _is_comment(rows[index - 1]):
        if _find_duplicates(names):
            return index - 1, join_names(above, names)
        if header_rows == 2 or fill_empty_names(above, names) != names:
            return index - 1, fill_empty_names(above, names)
    if header_rows == 2 and (_find_duplicates(names) or has_spanning_name(names, below)):
        return index, join_names(names, below)
    return None


def _match_two_row_header(
    rows: list[SampleRow], trained: Header, single_row_matches: int
) -> tuple[int, list[str]] | None:
    """Return the upper index and names of the two rows with more trained names than any one row."""
    if trained.name_row_count == 1:
        return None
    known = set(map(_get_name_key, trained.names))
    candidates = [
        (index, combine(upper.cells, lower.cells))
        for index, (upper, lower) in enumerate(itertools.pairwise(rows[:MAX_HEADER_OFFSET]))
        for combine in (join_names, fill_empty_names)
    ]
    counts = [len(known.intersection(map(_get_name_key, names))) for _, names in candidates]
    if max(counts, default=0) <= single_row_matches:
        return None
    return candidates[counts.index(max(counts))]


def _build_two_row_layout(
    rows: list[SampleRow], index: int, names: list[str], trained: Header | None, notes: list[str]
) -> FileLayout:
    if index + 1 == len(rows):
        raise InputError("the file has a header but no rows", code="no_rows")
    upper, lower, *below = rows[index:]
    _record_skipped_lines(index, notes)
    lines = f"{upper.end_line:,} and {lower.end_line:,}"
    notes.append(f"Combined lines {lines} into one header: {format_list(names, 4)}.")
    header = Header(_restore_numeric_names(build_column_names(names), trained), name_row_count=2)
    upper_row, raw_names = ((row.cells + [""] * len(names))[: len(names)] for row in (upper, lower))
    body = [row.cells for row in below if len(row.cells) == len(names)]
    return FileLayout(header, raw_names, lower.end_line, find_numeric_columns(body), upper_row)


def _get_name_key(name: str) -> str | float:
    """Return the key by which names are compared. A spreadsheet saves the name 401.0 as 401."""
    if re.fullmatch(r"-?(0|[1-9]\d{0,8})(\.\d+)?", name):
        return float(name)
    return clean_name(name).casefold()


def _restore_numeric_names(names: list[str], trained: Header | None) -> list[str]:
    """Return `names` with each numeric name spelled as in training."""
    if trained is None:
        return names
    absent = {_get_name_key(name): name for name in set(trained.names) - set(names)}
    numeric = {name for name in names if NUMBER.fullmatch(name)} - set(trained.names)
    return [absent.pop(_get_name_key(name), name) if name in numeric else name for name in names]


def _build_headerless_layout(
    rows: list[SampleRow], options: ReadOptions, notes: list[str]
) -> FileLayout:
    width = get_common_width(remove_comments(rows))
    index = _skip_comments(rows, width)
    skips_titles = width > 1 and not options.keep_all_rows
    for row in rows[index:-1]:
        if not _is_comment(row) and not (skips_titles and len(row.cells) == 1):
            break
        index += 1
    _record_skipped_lines(index, notes)
    names = build_column_names([f"column {index + 1}" for index in range(width)])
    if options.trained and width != len(options.trained.names):
        names = [name for name in options.trained.names if name != options.target]
        if width != len(names):
            raise InputError(
                f"the file has {format_count(width, 'column')}, but the training file had "
                f"{len(options.trained.names)} and no header. Use the same columns, with or "
                "without the target, or add a header such as `column 1,column 2`",
                code="wrong_column_count",
            )
    body = [row.cells for row in rows[index:] if len(row.cells) == width]
    skip_lines = rows[index - 1].end_line if index else 0
    return FileLayout(Header(names, is_present=False), [], skip_lines, find_numeric_columns(body))


def _skip_comments(rows: list[SampleRow], width: int) -> int:
    """Return the index of the first row after the leading comments. The last may be the header."""
    for index, (row, below) in enumerate(itertools.pairwise(rows)):
        first = row.cells[0]
        if not first.startswith(("#", "sep=", "```")):
            return index
        fits = len(row.cells) == width or (first == "#" and len(row.cells) == width + 1)
        if fits and first.startswith("#") and not _is_comment(below):
            if not _is_followed_by_header(rows, index):
                return index
    return len(rows) - 1


def _skip_preamble(rows: list[SampleRow], width: int) -> int:
    """Return the index of a header after lines such as `Station,Oslo` and an empty line, or 0."""
    index = next((index for index, row in enumerate(rows) if len(row.cells) >= width), 0)
    has_empty_line = index > 0 and rows[index].end_line > rows[index - 1].end_line + 1
    return index if has_empty_line and _is_followed_by_header(rows, index - 1) else 0


def _is_comment(row: SampleRow) -> bool:
    return row.cells[0] == "#" or row.cells[0].startswith("# ")


def _is_followed_by_header(rows: list[SampleRow], index: int) -> bool:
    """Return True if the row after `index` has no number, and a later row has one."""
    return not rows[index + 1].has_number and any(row.has_number for row in rows[index + 2 :])


def _find_header_index(rows: list[SampleRow]) -> int:
    """Return the first row that names most columns, unless a fuller row of names follows it."""
    width = get_common_width(remove_comments(rows))
    filled_counts = [sum(map(bool, row.cells)) for row in rows]
    has_number = [row.has_number for row in rows]
    start = max(_skip_comments(rows, width), _skip_preamble(rows, width))
    max_filled = max(filled_counts[start:])
    for index in range(start, len(rows) - 1):
        first = rows[index].cells[0]
        if width == 1:
            is_title = " " in first and has_number[index + 1 : index + 4] == [False, True, True]
        else:
            # The first column often has no name: it holds the names of the rows.
            count = filled_counts[index] + (not first or rows[index].is_quoted)
            can_be_title = has_number[index] or not has_number[index + 1] or count == 1
            has_fuller = filled_counts[index + 1] > count and _is_followed_by_header(rows, index)
            is_title = (can_be_title and 2 * count <= max_filled) or has_fuller
        if not is_title:
            return index
    return len(rows) - 1 if len(rows[-1].cells) > len(rows[start].cells) else start


def _align_names(header: SampleRow, below: list[SampleRow]) -> list[str]:
    """Return one cell of `header` for each column of the rows `below`."""
    names = header.cells
    width = get_common_width(below)
    if names[0] == "#" and len(names) == width + 1:  # as NumPy's savetxt writes it
        return names[1:]
    if not names[-1] and not any(names[width:]) and width > 1:
        return names[:width]
    if width == len(names) + 1 and _has_row_names(below, width):
        return ["", *names]
    return names


def _has_row_names(rows: list[SampleRow], width: int) -> bool:
    """Return True if each row starts with a name that has no header cell, as R writes it."""
    full = [row for row in rows if len(row.cells) == width]
    labels = [row.cells[0] for row in full]
    if len(set(labels)) < len(labels) or not any(row.cells[-1] for row in full):
        return False
    if all(row.is_quoted for row in full):
        return True
    return len(full) == len(rows) >= MIN_ROW_NAMES and not rows[0].is_comma_separated


def _should_skip_units(
    names: list[str], body: list[list[str]], options: ReadOptions, notes: list[str]
) -> bool:
    row = body[0]
    is_confirmed = options.trained is not None and _is_trained_unit_row(names, row, options.trained)
    if options.header_rows and not options.trained:
        is_confirmed = options.header_rows == 2
    target_index = names.index(options.target) if options.target in names else None
    is_inferred = options.header_rows != 1 and is_unit_row(row, body[1:], target_index)
    if not is_confirmed and not is_inferred:
        return False
    cells = format_list(row, 4)
    if options.keep_all_rows and not is_confirmed:
        notes.append(f"The first row ({cells}) may hold units. Training had none, so it is kept.")
        return False
    remedy = "" if is_confirmed else " If it is data, set `data.header_rows` to 1."
    notes.append(f"Skipped the unit row below the header: {cells}.{remedy}")
    return True


def _is_trained_unit_row(names: list[str], row: list[str], trained: Header) -> bool:
    units = dict(zip(map(_get_name_key, trained.names), trained.units, strict=False))
    cells = dict(zip(map(_get_name_key, names), row, strict=True))
    shared = units.keys() & cells.keys()
    return any(units[key] for key in shared) and all(cells[key] == units[key] for key in shared)
