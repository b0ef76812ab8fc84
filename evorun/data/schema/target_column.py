"""The target column: numbers, classes, or numbers binned into ordered classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import pairwise

import numpy as np
import pandas as pd

from evorun.data.parsers.number_parser import is_missing_code
from evorun.data.parsers.text_parser import (
    MISSING_NUMBER_WORDS,
    PLAIN_NUMBER,
    find_levels,
    format_cell,
    parse_boolean,
    to_category_key,
)
from evorun.data.schema.column_formats import ColumnFormat, parse_column
from evorun.data.schema.converters import (
    factorize_text,
    mask_missing_words,
    to_categories,
    to_numbers,
)
from evorun.data.schema.diagnostics import Diagnostics, describe_first_cell, reject_values
from evorun.data.schema.format_inference import (
    MAX_SCALED_MAGNITUDE,
    apply_missing_codes,
    infer_number_format,
    split_missing,
)
from evorun.data.schema.identifiers import split_camel_case
from evorun.data.schema.outliers import find_outliers, is_sentinel
from evorun.errors import InputError
from evorun.formatting import format_count, format_list

MAX_CLASSES = 1000
MAX_CLASS_CODES = 12  # more distinct integers are inferred to be numbers
MIN_ROWS_PER_CLASS = 5  # and so are integers with fewer rows each, on average
MIN_NUMBERS_PER_PLACEHOLDER = 12  # distinct values; with fewer, the labels are classes: 1, 2, 3+
MIN_CODE_GAP = 20  # from a target's only negative value to the next value, in median spacings
UNKNOWN_CLASS = -1
ClassKeys = tuple[np.ndarray, pd.Series, pd.Series]  # row codes, distinct cells, their class keys
SHORT_CODE = r"[A-Z]{2,5}"
CLASS_WORDS = {
    "class", "label", "type", "category", "cat", "kind", "code", "id", "digit", "species",
    "cluster", "segment", "group", "region", "status", "choice", "variety",
}  # fmt: skip
AMOUNT_WORDS = {
    "count", "counts", "cnt", "n", "num", "qty", "quantity", "total", "rating", "stars", "score",
    "visits", "claims", "orders", "units", "goals", "children", "days", "years",
}  # fmt: skip
MIN_ORDERED_LEVELS = 5  # any three classes, and many sets of four, are ordered by chance
# Bounds on `_compute_trend_fraction`:
MIN_ORDERED_TREND = 0.85  # above this, the values are amounts
MAX_UNORDERED_TREND = 0.5  # below this, they are classes; random codes have 1 / (level_count - 1)
MIN_F_STATISTIC = 5  # for a feature to separate the levels
MAX_HISTOGRAM_NOISE = 1.5  # in the square root of a count, two standard deviations of a difference
MAX_TREND_ROWS = 5000
MAX_TREND_FEATURES = 200


def is_count_target(name: str, values: np.ndarray, features: pd.DataFrame | None) -> bool:
    """Return True if a few integers are counts or ratings, and False if they are class codes.

    The evidence is `name`, then whether `features` follow their order, then the histogram.
    """
    words = re.findall("[a-z]+", split_camel_case(name).lower())
    if words and words[-1] in CLASS_WORDS and not AMOUNT_WORDS.intersection(words[:1]):
        return False
    if AMOUNT_WORDS.intersection(words):
        return True
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(levels) <= 3 or levels[2] - levels[0] > 2:
        return False
    trend = None if features is None else _compute_trend_fraction(values, features)
    if trend is not None and trend < MAX_UNORDERED_TREND:
        return False
    if trend is not None and trend > MIN_ORDERED_TREND and len(levels) >= MIN_ORDERED_LEVELS:
        return True
    if counts.min() > counts.max() / 3:  # classes are often balanced, and counts never are
        return False
    if len(levels) < MIN_ORDERED_LEVELS:
        return _has_one_peak(counts)
    # Zeros are often in excess, and the last value may stand for "or more".
    return _has_one_peak(counts[1:]) or (levels[0] == 0 and _has_one_peak(counts[:-1]))


def _has_one_peak(counts: np.ndarray) -> bool:
    roots = np.sqrt(counts)
    peak = int(roots.argmax())
    rises = (slope - np.minimum.accumulate(slope) for slope in (roots[peak:], roots[peak::-1]))
    return all(rise.max() <= MAX_HISTOGRAM_NOISE for rise in rises)


def _compute_trend_fraction(values: np.ndarray, features: pd.DataFrame) -> float | None:
    """Return the fraction of the between-level variance of feature ranks that is a linear trend.

    Return None if no feature separates the levels.
    """
    row_indices = np.flatnonzero(~np.isnan(values))
    row_indices = row_indices[:: 1 + len(row_indices) // MAX_TREND_ROWS]
    numbers = features.select_dtypes("number").sort_index(axis=1)
    ranks = numbers.iloc[row_indices, :: 1 + numbers.shape[1] // MAX_TREND_FEATURES].rank(pct=True)
    z = ((ranks - ranks.mean()) / ranks.std(ddof=0)).fillna(0).to_numpy(float)
    _, codes, sizes = np.unique(values[row_indices], return_inverse=True, return_counts=True)
    if len(sizes) < 3:
        return None
    sums = np.eye(len(sizes))[codes].T @ z
    between = (sums**2 / sizes[:, None]).sum(0)
    noise = (len(row_indices) - between) / (len(row_indices) - len(sizes))
    is_significant = between > MIN_F_STATISTIC * (len(sizes) - 1) * noise
    if not is_significant.any():
        return None
    order = pd.Series(codes).rank().to_numpy()
    order = order - order.mean()
    trend = (order @ z) ** 2 / (order @ order)
    departure = np.maximum(between - trend - (len(sizes) - 2) * noise, 0)
    return float(trend[is_significant].sum() / (trend + departure)[is_significant].sum())


@dataclass(frozen=True)
class TargetColumn:
    name: str
    classes: list[str] = field(default_factory=list)  # spelled as in the data; none for numbers
    edges: list[float] = field(default_factory=list)  # of ordered classes
    format: ColumnFormat | None = field(default=None, compare=False)  # if it was read from cells
    # The numbers of `data.missing`. In a model of 0.2.0, `format.missing` may hold guessed ones.
    missing: tuple[float, ...] = field(default=(), compare=False)

    def with_bins(self, bins: int | list[float], training_values: np.ndarray) -> TargetColumn:
        """Return a copy with ordered classes. A count gives equal widths, excluding outliers."""
        if isinstance(bins, int):
            is_inlier = ~np.isin(training_values, find_outliers(training_values).values)
            inliers = training_values[is_inlier]
            bins = np.linspace(inliers.min(), inliers.max(), bins + 1).tolist()
        for digits in range(4, 18):  # the fewest that keep the edges distinct
            labels = [format_cell(float(f"{edge:.{digits}g}")) for edge in bins]
            if len(set(labels)) == len(bins):
                break
        classes = [f"({low}, {high}]" for low, high in pairwise(labels)]
        return replace(self, classes=classes, edges=list(map(float, bins)))

    def encode_values(self, values: pd.Series) -> np.ndarray:
        """Return the numbers or class indices to fit. The outer bins are unbounded."""
        if self.classes and not self.edges:
            return pd.Index(self.classes).get_indexer(values.astype("str"))
        return self._apply_bins(values.to_numpy(float))

    def _apply_bins(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges[1:-1], numbers) if self.edges else numbers

    def parse_labels(self, values: pd.Series, diagnostics: Diagnostics) -> np.ndarray:
        """Parse and encode new cells as in training, with NaN for missing values."""
        if self.classes and not self.edges:
            return self._parse_classes(values, diagnostics)
        fmt = self.format or ColumnFormat("number")
        fmt = replace(fmt, missing=self.missing, max_magnitude=MAX_SCALED_MAGNITUDE)
        numbers = parse_column(values, fmt, diagnostics).astype(float)
        return np.where(np.isnan(numbers), np.nan, self._apply_bins(numbers))

    def _parse_classes(self, values: pd.Series, diagnostics: Diagnostics) -> np.ndarray:
        words = self.format.missing_words if self.format else ()
        codes, text = factorize_text(mask_missing_words(values, words))
        levels = [to_category_key(name, ".", keep_na=True) or name for name in self.classes]
        keys = [to_category_key(cell, ".", keep_na=True) for cell in text]
        indices = np.array(find_levels(keys, levels))
        is_missing = is_missing_code(to_numbers(text).values, self.missing)
        is_missing |= to_categories(text).isna()
        if all(PLAIN_NUMBER.fullmatch(level) for level in levels):
            is_missing |= text.str.lower().isin(MISSING_NUMBER_WORDS).to_numpy()
        labels = np.where(is_missing & (indices == UNKNOWN_CLASS), np.nan, indices)[codes]
        issue = "had a class that training lacked: wrong in accuracy, excluded from other scores"
        diagnostics.record_cells(issue, values, labels == UNKNOWN_CLASS)
        return labels


def check_weights(weight: pd.Series) -> None:
    is_invalid = ~(weight >= 0).to_numpy()
    if is_invalid.any() or not weight.any():
        example = describe_first_cell(weight, is_invalid)
        message = f"weights must be present, non-negative and not all zero ({example})"
        raise InputError(message, ("data", "weight"), code="invalid_weight")


def infer_target(
    values: pd.Series,
    task: str | None,
    decimal: str | None,
    notes: list[str],
    *,
    missing: Sequence[float | str] | None = None,
    features: pd.DataFrame | None = None,
    training_count: int | None = None,
) -> tuple[TargetColumn, ColumnFormat, pd.Series]:
    """Return the target, its format and its typed values, which are missing where a row has none.

    `missing` is `data.missing`. The typed `features` and the first `training_count` rows decide
    between counts and class codes.
    """
    name = str(values.name)
    codes, words = split_missing(missing)
    values = mask_missing_words(values, words)
    inferred = infer_number_format(values, decimal, notes, forced=task == "regression")
    label_format = ColumnFormat("category", missing=tuple(codes), missing_words=words)
    has_words = inferred and task == "classification" and inferred[1].is_invalid.any()
    if not inferred or has_words or (task != "regression" and np.isnan(inferred[1].values).all()):
        if task is None:
            _reject_placeholders(values, decimal)
        return _build_classes(values, _compute_label_keys(values, decimal), label_format, notes)

    fmt, numbers = inferred
    fmt = apply_missing_codes(replace(fmt, missing_words=words), numbers, codes)
    typed = np.where(is_missing_code(numbers.values, codes), np.nan, numbers.values.astype(float))
    _reject_invalid_targets(values, numbers.is_invalid | (np.abs(typed) > fmt.max_magnitude))
    if missing is None and task != "classification":
        _reject_missing_codes(values, typed)
    is_numeric = task == "regression" or (task is None and ":" in fmt.notation)
    if is_numeric or (not task and _is_numeric(name, typed[:training_count], features, notes)):
        target = TargetColumn(name, format=fmt, missing=fmt.missing)
        return target, fmt, pd.Series(typed, values.index, float, name)
    return _build_classes(values, _compute_number_keys(values, typed), label_format, notes)


def mask_missing(values: pd.Series, missing: Sequence[float | str] | None) -> pd.Series:
    """Return `values` with NaN for each number and word that `data.missing` lists."""
    codes, words = split_missing(missing)
    values = mask_missing_words(values, words)
    return values.mask(is_missing_code(to_numbers(values).values, codes)) if codes else values


def describe_outliers(values: pd.Series) -> list[str]:
    """Return a warning that names the most extreme outlier of a numeric target, if it has one."""
    numbers = values.to_numpy(float)
    if not (outliers := find_outliers(numbers).values):
        return []
    median = np.nanmedian(numbers)
    extreme = max(outliers, key=lambda value: abs(value - median))
    rows = format_count(int(np.isin(numbers, outliers).sum()), "row")
    example = describe_first_cell(values, numbers == extreme)
    return [
        f"{values.name!r} has an outlier in {rows} (the most extreme is {example}). Outliers are "
        "kept, and can dominate the fit and the scores. Correct an error, or list a code in "
        "`data.missing`."
    ]


def _reject_invalid_targets(values: pd.Series, is_invalid: np.ndarray) -> None:
    if is_invalid.any():
        example = format_cell(values.iloc[is_invalid.argmax()]).strip()[:40]
        issue = "is the target, and has a cell that is not a valid number"
        remedy = (
            f"For a missing value, set `data.missing` to [{example!r}]. For classes, set "
            "`data.task: classification`"
        )
        reject_values(values, is_invalid, issue, remedy, "invalid_target_value")


def _reject_placeholders(values: pd.Series, decimal: str | None) -> None:
    """Raise an error if the labels are numbers but for placeholders, such as `***` or `n.d.`."""
    codes, text = factorize_text(values)
    numbers = to_numbers(text, decimal)
    others = text[numbers.is_invalid]
    number_count = len(np.unique(numbers.values[~np.isnan(numbers.values)]))
    only_symbols = number_count >= 2 and not others.str.contains(r"[^!-/:-@\[-`{-~ …]").any()
    few_words = number_count > MIN_NUMBERS_PER_PLACEHOLDER * len(others)
    if len(others) and (only_symbols or few_words):
        _reject_invalid_targets(values, numbers.is_invalid[codes])


def _reject_missing_codes(values: pd.Series, numbers: np.ndarray) -> None:
    """Raise an error for a repeated negative code, such as -999, which may or may not be real."""
    negatives = np.unique(numbers[numbers < 0])
    candidates = find_outliers(numbers).codes if len(negatives) else []
    is_gapped = len(negatives) == 1 and _has_gap_above_minimum(numbers)
    if is_gapped or (all(map(is_sentinel, negatives)) and (numbers >= 0).any()):
        candidates = negatives.tolist()
    for code in candidates:
        matches = numbers == code
        if code < 0 and matches.sum() > 1 and (is_sentinel(code) or len(negatives) == 1):
            text, rows = format_cell(code), format_count(matches.sum(), "row")
            issue = f"is {text} in {rows}, which may be a code for a missing target"
            remedy = f"Set `data.missing` to [{text}] to skip them, or to [] if the value is real"
            reject_values(values, matches, issue, remedy, "ambiguous_missing_code")


def _has_gap_above_minimum(numbers: np.ndarray) -> bool:
    """Return True if the minimum is far below the other values, such as -1 among 20 to 90."""
    spacings = np.diff(np.unique(numbers[~np.isnan(numbers)]))
    return len(spacings) > MAX_CLASS_CODES and spacings[0] > MIN_CODE_GAP * np.median(spacings)


def _is_numeric(
    name: str, values: np.ndarray, features: pd.DataFrame | None, notes: list[str]
) -> bool:
    present = values[~np.isnan(values)]
    level_count = len(np.unique(present))
    if level_count <= 2:
        return False
    max_level_count = min(MAX_CLASS_CODES, len(present) / MIN_ROWS_PER_CLASS)
    if (present % 1 != 0).any() or level_count > max_level_count:
        return True
    is_count = is_count_target(name, values, features)
    meaning = "counts or ratings" if is_count else "class codes"
    remedy = f"Otherwise set `data.task: {'classification' if is_count else 'regression'}`"
    notes.append(f"Inferred that the {level_count} integers in {name!r} are {meaning}. {remedy}.")
    return is_count


def _compute_number_keys(values: pd.Series, row_numbers: np.ndarray) -> ClassKeys:
    codes, text = factorize_text(values)
    numbers = np.full(len(text), np.nan)
    numbers[codes] = row_numbers
    keys: list[Decimal | None] = []
    for cell, number in zip(text.tolist(), numbers.tolist(), strict=True):
        exact = cell if cell.removeprefix("-").isdecimal() else repr(number)
        keys.append(None if np.isnan(number) else Decimal(exact))
    return codes, text, pd.Series(keys, dtype=object)


def _compute_label_keys(values: pd.Series, decimal: str | None) -> ClassKeys:
    codes, text = factorize_text(values)
    key = pd.Series(to_categories(text, decimal or ".").astype(object))
    labels = text[key.notna()]
    booleans = labels.map(parse_boolean)
    # Merge the spellings of booleans, unless single letters such as F, N, T may be codes.
    is_boolean = booleans.notna().all() and booleans.nunique() == 2
    if key.nunique() > 2 and is_boolean and not labels.str.fullmatch("[A-Za-z]").any():
        key = key.groupby(booleans).transform("min")
    # `NA` is a name where there would be just one class without it, and among codes such as `EU`.
    if key.nunique() < 2 or labels.str.fullmatch(SHORT_CODE).all():
        key[text == "NA"] = to_category_key("NA", keep_na=True)
    return codes, text, key


def _build_classes(
    values: pd.Series, keyed: ClassKeys, fmt: ColumnFormat, notes: list[str]
) -> tuple[TargetColumn, ColumnFormat, pd.Series]:
    """Name each class by its most common spelling."""
    name = str(values.name)
    codes, text, key = keyed
    if fmt.missing:
        key = key.mask(is_missing_code(to_numbers(text).values, fmt.missing))
    table = pd.DataFrame({"text": text, "key": key, "rows": np.bincount(codes, None, len(text))})
    classes = table.dropna().sort_values("rows", ascending=False, kind="stable")
    classes = classes.drop_duplicates("key")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"the target {name!r} has {len(classes):,} distinct values, but the limit is "
            f"{MAX_CLASSES:,} classes. It starts with {format_list(values.head(3))}",
            code="too_many_classes",
        )
    classes = classes.sort_values("key")
    if variants := sorted(set(text[key.notna()]) - set(classes.text)):
        notes.append(f"Merged {format_list(variants)} in {name!r} into equivalent classes.")
    labels = pd.Categorical.from_codes(pd.Index(classes.key).get_indexer(key)[codes], classes.text)
    typed = pd.Series(labels, values.index, name=name)
    target = TargetColumn(name, classes.text.tolist(), format=fmt, missing=fmt.missing)
    return target, ColumnFormat("category"), typed
