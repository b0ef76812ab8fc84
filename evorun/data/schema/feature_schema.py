"""Encode typed columns as a feature matrix, with parameters fitted on training rows."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from annotated_types import Ge, Le

from evorun.data.parsers.date_parser import DATE_PARTS, get_date_part
from evorun.data.parsers.text_parser import (
    UNSPACED,
    find_levels,
    format_cell,
    split_words,
)
from evorun.data.schema.column_formats import MAX_MAGNITUDE, ColumnFormat
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.text_packing import TextSpan, count_text_cells, pack_texts
from evorun.errors import InputError
from evorun.formatting import format_count, format_list

MAX_LEVELS = 1000  # the most common, unless `all_levels` is set
BATCH_CELLS = 2_000_000  # encoded at once, which bounds memory use
MAX_WORDS = 200
MAX_TEXTS = 20_000  # distinct cells from which the words are chosen
MAX_LEVELS_PER_ROW = 0.9  # a category with more is an ID
RANGE_MARGIN = 0.1  # of the training range, on each side
# float32 has seven digits and overflows at 3e38, and scikit-learn's trees do not split values
# closer than 1e-7. A column within these bounds is not rescaled.
MAX_UNSCALED_OFFSET = 1e4  # the distance from zero, in multiples of the span
UNSCALED_SPANS = (1e-4, 1e15)


@dataclass(frozen=True)
class Column:
    name: str
    format: ColumnFormat
    parts: list[str] = field(default_factory=list)  # levels, words or parts of a date
    has_missing: bool = False
    low: float = 0.0
    high: float = 0.0
    center: float = 0.0  # a number is encoded as (value - center) / scale
    scale: float = 1.0
    packed: int = 0  # how many features hold a text itself, after its words' flags
    bigrams: bool = False  # whether scripts without spaces are tokenized into character n-grams
    # Training values far outside `low` to `high`, in days since 1970 for a date. Each has an
    # indicator feature, which is 1 beyond its threshold. The main feature is then `fill`.
    outliers: list[float] = field(default_factory=list)
    thresholds: list[float] = field(default_factory=list)
    fill: float = 0.0
    # Of a number that is also a category: its training values, the most frequent first. The last
    # feature is then the value's index in `keys`, or NaN.
    keys: list[float] = field(default_factory=list)
    # 1 if the number or the probability of class 1 never falls as the value rises, -1 if it never
    # rises. Such a column has no `outliers` or `keys`, so its one feature preserves the order.
    direction: Annotated[int, Ge(-1), Le(1)] = 0

    def validate_fields(self) -> None:
        if len(self.outliers) != len(self.thresholds):
            raise ValueError("a column needs one threshold for each outlier")

    @cached_property
    def conditions(self) -> list[tuple[str, float]]:
        """The operator and the threshold of each indicator feature."""
        return [(">" if value > self.fill else "<", value) for value in self.thresholds]

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The range outside which the main feature is `fill`."""
        return (
            max((value for value in self.thresholds if value <= self.fill), default=-math.inf),
            min((value for value in self.thresholds if value > self.fill), default=math.inf),
        )

    @cached_property
    def is_identity(self) -> bool:
        """Whether a number within the training range is its own only feature."""
        fmt = self.format
        has_codes = fmt.missing or fmt.missing_words or self.outliers or self.keys
        is_plain = fmt.kind == "number" and fmt.notation != "percent_sign"
        return is_plain and not has_codes and (self.center, self.scale) == (0, 1)

    def encode_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Return the main feature, indicators and key code, shape (feature_count, row_count)."""
        features = self._encode_magnitudes(numbers)
        if not self.keys:
            return features
        sorted_keys, order = self._sorted_keys
        positions = np.minimum(sorted_keys.searchsorted(numbers), len(order) - 1)
        codes = np.where(sorted_keys[positions] == numbers, order[positions], np.nan)
        return np.vstack([features, codes])

    @cached_property
    def _sorted_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """`keys` in ascending order, and the code of each."""
        return np.sort(self.keys), np.argsort(self.keys)

    def _encode_magnitudes(self, numbers: np.ndarray) -> np.ndarray:
        if not self.outliers:
            return self.scale_numbers(numbers)[None]
        numbers = numbers.astype(float)
        indicators = np.array([
            numbers > threshold if operator == ">" else numbers < threshold
            for operator, threshold in self.conditions
        ])  # fmt: skip
        main = self.scale_numbers(np.where(indicators.any(0), self.fill, numbers))
        return np.vstack([main, indicators])

    def encode_times(self, times: np.ndarray) -> np.ndarray:
        """Return the date parts and the indicators, shape (feature_count, row_count)."""
        days, *others = (get_date_part(times, part) for part in self.parts)
        main, *indicators = self.encode_numbers(days)
        return np.array([main, *others, *indicators])

    def split_words(self, text: str | None) -> list[str]:
        return split_words(text, self.bigrams)

    def remove_word(self, text: str, word: str) -> str:
        """Return `text` without `word`, which is one of `split_words(text)`."""
        if not self.bigrams:
            return re.sub(rf"\b{word}\b", "", text)
        if re.match(UNSPACED, word):
            return text.replace(word, " ")
        letter = rf"(?!{UNSPACED})\w"
        return re.sub(rf"(?<!{letter}){word}(?!{letter})", " ", text)

    def scale_numbers(self, numbers: np.ndarray) -> np.ndarray:
        if (self.center, self.scale) == (0, 1):
            return numbers
        scaled = (numbers.astype(float) - self.center) / self.scale
        return np.clip(scaled, -MAX_MAGNITUDE, MAX_MAGNITUDE)

    def is_out_of_range(self, numbers: np.ndarray | float) -> np.ndarray:
        """Return a mask of `numbers` beyond the training range and margin, except `outliers`."""
        margin = RANGE_MARGIN * (self.high - self.low)
        mask = np.asarray((numbers < self.low - margin) | (numbers > self.high + margin))
        return mask & ~np.isin(numbers, self.outliers) if self.outliers else mask

    def encode_keys(self, keys: Sequence[str | None]) -> np.ndarray:
        """Return one row per key: a category's code, or a text's word flags and packed cells."""
        indices = self._part_indices
        if self.format.kind == "category":
            codes = np.array([indices.get(key, -1) for key in keys], int)
            if (codes < 0).any():
                codes = np.array(find_levels(keys, self.parts), int)
            return np.where(codes < 0, np.nan, codes)[:, None]
        flags = np.zeros((len(keys), len(indices)), bool)
        for row, key in enumerate(keys):
            flags[row, [indices[word] for word in self.split_words(key) if word in indices]] = True
        return (
            np.hstack([flags, pack_texts(keys, self.packed, self.bigrams)])
            if self.packed
            else flags
        )

    @cached_property
    def _part_indices(self) -> dict[str | None, int]:
        return {part: index for index, part in enumerate(self.parts)}


@dataclass(frozen=True)
class Feature:
    column: Column
    part: str = ""
    packed: bool = False  # it holds bytes of a text, not a number
    condition: tuple[str, float] | None = None  # of an indicator: `<` or `>`, and a threshold
    is_key: bool = False  # it holds an index in `column.keys`

    @property
    def is_limited(self) -> bool:
        """Whether it is `column.fill` outside `column.limits`."""
        return bool(self.column.outliers) and self.part in ("", "days")

    @property
    def level_count(self) -> int:
        """The number of levels of a category, or 0 for any other feature."""
        if self.is_key:
            return len(self.column.keys)
        return len(self.column.parts) if self.column.format.kind == "category" else 0


@dataclass(frozen=True)
class Schema:
    columns: list[Column]
    unused: dict[str, str]  # column name -> reason
    is_float32: bool = False  # float32 represents every training value

    @staticmethod
    def from_frame(
        frame: pd.DataFrame,
        formats: Mapping[str, ColumnFormat],
        *,
        keep_constant: bool = False,
        all_levels: bool = False,
        pack_texts: bool = False,
    ) -> Schema:
        """Fit the schema to the typed `frame`. Images need `keep_constant`."""
        columns = []
        unused = {}
        max_levels = None if all_levels else MAX_LEVELS
        for name, values in frame.items():
            column = _fit_column(values, formats[name], keep_constant, max_levels, pack_texts)
            if isinstance(column, str):
                unused[name] = column
            else:
                columns.append(column)
        if not columns:
            reasons = " ".join(describe_dropped_columns(unused))
            raise InputError(f"no feature column remains. {reasons}".strip(), code="no_features")
        dtypes = frame.dtypes
        is_float32 = all(dtype.kind in "iuf" and np.can_cast(dtype, np.float32) for dtype in dtypes)
        return Schema(columns, unused, is_float32)

    @property
    def formats(self) -> dict[str, ColumnFormat]:
        return {column.name: column.format for column in self.columns}

    @cached_property
    def features(self) -> list[Feature]:
        features = []
        for column in self.columns:
            parts = column.parts if column.format.kind in ("date", "text") else [""]
            features += [Feature(column, part) for part in parts]
            features += [Feature(column, packed=True)] * column.packed
            features += [
                Feature(column, format_cell(outlier), condition=condition)
                for outlier, condition in zip(column.outliers, column.conditions, strict=True)
            ]
            features += [Feature(column, "key", is_key=True)] if column.keys else []
        return features

    @cached_property
    def dense_indices(self) -> np.ndarray:
        """The indices of the features that are numbers or codes."""
        return np.flatnonzero([not feature.packed for feature in self.features])

    @property
    def directions(self) -> np.ndarray | None:
        """Each feature's `Column.direction`, or None if no column is constrained."""
        directions = np.array([feature.column.direction for feature in self.features])
        return directions if directions.any() else None

    @property
    def text_spans(self) -> list[TextSpan]:
        names = [feature.column.name for feature in self.features]
        spans = []
        for column in self.columns:
            if column.packed:
                flags = names.index(column.name)
                start = flags + len(column.parts)
                spans.append(TextSpan(flags, start, start + column.packed))
        return spans

    def encode(
        self,
        frame: pd.DataFrame,
        diagnostics: Diagnostics | None = None,
        order: Literal["C", "F"] = "F",
    ) -> np.ndarray:
        """Return the features, shape (row_count, feature_count).

        Missing values and unknown levels are NaN. A category is its level's rank by frequency.
        """
        dtype = np.float32 if self.is_float32 else float
        x = np.empty((len(frame), len(self.features)), dtype, order)
        start = 0
        for column in self.columns:
            values = frame[column.name]
            block = encode_column(values, column)
            x[:, start : start + len(block)] = block.T
            start += len(block)
            if diagnostics is not None:
                _record_unseen_values(values, block[0], column, diagnostics)
        return x

    def rescale_for_float32(self) -> Schema:
        """Return a copy that maps each column that float32 cannot resolve to [0, 1]."""
        return replace(self, columns=[_rescale_column(column) for column in self.columns])

    def describe_columns(self, names: Iterable[str] = ()) -> list[str]:
        """Return sentences on how each column is encoded, in the order of `names`."""
        positions = {name: position for position, name in enumerate(names)}
        columns = sorted(self.columns, key=lambda column: positions.get(column.name, 0))
        numbers = [column.name for column in columns if column.format.kind == "number"]
        lines = [f"Numbers: {format_list(numbers, 12)}."] if numbers else []
        for column in columns:
            kind, parts = column.format.kind, column.parts
            words = "words and subwords" if column.packed else format_count(len(parts), "word")
            descriptions = {
                "category": f"a category with {format_count(len(parts), 'level')}",
                "date": f"a date, used as {', '.join(parts)}",
                "text": f"text, used as {words}",
            }
            if kind in descriptions:
                lines.append(f"{column.name!r} is {descriptions[kind]}.")
            elif column.keys:
                levels = format_count(len(column.keys), "level")
                lines.append(f"{column.name!r} is also used as a category, with {levels}.")
        unused = sorted(self.unused.items(), key=lambda item: positions.get(item[0], 0))
        return [*lines, *_describe_indicators(columns), *describe_dropped_columns(dict(unused))]


def _describe_indicators(columns: list[Column]) -> list[str]:
    if not (affected := [column for column in columns if column.outliers]):
        return []
    first = affected[0]
    example = format_cell(first.outliers[0]) if first.format.kind == "number" else "year 1 or 9999"
    return [
        f"Added an indicator for each outlier in {format_list(column.name for column in affected)} "
        f"(such as {example}). If it is a code for a missing value, list it in `data.missing`."
    ]


def describe_dropped_columns(unused: Mapping[str, str]) -> list[str]:
    """Return one sentence for each reason in `unused`."""
    names = {key: [name for name in unused if unused[name] == key] for key in unused.values()}
    return [f"Dropped as {reason}: {format_list(names[reason], 12)}." for reason in names]


def _fit_column(
    values: pd.Series, fmt: ColumnFormat, keep_constant: bool, max_levels: int | None, pack: bool
) -> Column | str:
    """Return the fitted column, or the reason to drop it."""
    present = values.dropna() if values.hasnans else values
    if not len(present) and not keep_constant:
        return "empty"
    column = Column(str(values.name), fmt, has_missing=len(present) < len(values))
    if fmt.kind == "number":
        low, high = (float(present.min()), float(present.max())) if len(present) else (0.0, 0.0)
        is_kept = low < high or column.has_missing or keep_constant
        return replace(column, low=low, high=high) if is_kept else "constant"
    if fmt.kind == "date":
        times = present.to_numpy("M8[us]")
        parts = [part for part in DATE_PARTS if np.ptp(get_date_part(times, part)) > 0]
        return replace(column, parts=parts) if parts else "constant"
    counts = present.value_counts(sort=False)
    counts = counts[counts > 0]
    if fmt.kind == "text":
        texts = counts.index[:MAX_TEXTS]
        bigrams = bool(texts.str.contains(UNSPACED).any())
        word_counts = Counter(word for key in texts for word in set(split_words(key, bigrams)))
        ranked = sorted((-count, word) for word, count in word_counts.items() if count > 2)
        if not (words := [word for _, word in ranked[:MAX_WORDS]]):
            return "an ID"
        packed = count_text_cells(texts, bigrams) if pack else 0
        return replace(column, parts=words, has_missing=True, packed=packed, bigrams=bigrams)
    if len(present) >= 10 and len(counts) > MAX_LEVELS_PER_ROW * len(present):
        return "an ID"
    ranked = sorted(zip(-counts.to_numpy(), counts.index, strict=True))
    levels = [level for _, level in ranked[:max_levels]]
    return replace(column, parts=levels) if len(levels) + column.has_missing > 1 else "constant"


def _rescale_column(column: Column) -> Column:
    span = column.high - column.low
    min_span, max_span = UNSCALED_SPANS
    is_resolved = min_span <= span <= max_span and abs(column.low) <= MAX_UNSCALED_OFFSET * span
    if column.format.kind != "number" or is_resolved or not span:
        return column
    return replace(column, center=column.low, scale=span)


def encode_column(values: pd.Series, column: Column) -> np.ndarray:
    """Return the features of `column`, shape (feature_count, row_count)."""
    if column.format.kind == "number":
        return column.encode_numbers(values.to_numpy())
    if column.format.kind == "date":
        return column.encode_times(values.to_numpy("M8[us]"))
    used_codes, codes = np.unique(values.array.codes, return_inverse=True)
    missing_key = [None] if len(used_codes) and used_codes[0] < 0 else []
    keys = missing_key + values.array.categories.take(used_codes[used_codes >= 0]).tolist()
    return column.encode_keys(keys)[codes].T


def _record_unseen_values(
    values: pd.Series, encoded: np.ndarray, column: Column, diagnostics: Diagnostics
) -> None:
    is_missing = np.asarray(values.array.isna())
    is_unseen = np.where(is_missing, not column.has_missing, np.isnan(encoded))
    issue = "did not occur in training, as a level or as a missing value, and counted as unknown"
    diagnostics.record_cells(issue, values, is_unseen)
    if column.format.kind == "number":
        mask = column.is_out_of_range(values.to_numpy(float))
        diagnostics.record_cells("lay outside the training range", values, mask)
