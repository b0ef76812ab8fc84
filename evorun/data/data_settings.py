"""The keys under `data` and `split` in a spec."""

import re
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pandas as pd
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    field_validator,
    model_validator,
)

from evorun.base_settings import Settings
from evorun.data.readers.header_layout import clean_name
from evorun.data.schema.column_formats import ColumnKind, validate_timezone
from evorun.data.schema.target_column import MAX_CLASSES
from evorun.data.time.future_steps import MAX_FORECAST_STEPS
lazy from evorun.data.readers.dialect import normalize_encoding


def _convert_label(value: Any) -> Any:
    """Return a number or boolean as a string: in Python, columns and classes may be either."""
    return str(value) if isinstance(value, int | float) else value


def _convert_holiday_code(value: Any) -> Any:
    """Return a code in upper case. YAML 1.1 reads Norway's code, `NO`, as False."""
    if value is False:
        raise ValueError("expected a country code. For Norway, write 'NO' in quotes")
    return value.strip().upper() if isinstance(value, str) else value


Label = Annotated[str, BeforeValidator(_convert_label)]
ColumnName = Annotated[Label, AfterValidator(clean_name)]
ColumnNames = Annotated[list[ColumnName], Field(min_length=1, max_length=8)]
Season = Annotated[int, Field(ge=2, le=10_000)]
Lag = Annotated[int, Field(ge=1, le=10_000)]
SplitSize = Annotated[float, Field(ge=0)]


class DataSettings(Settings):
    """The table or series, and the roles of its columns."""

    name: str | None = None
    """A named dataset. `evorun data list` shows them."""
    path: Path | None = None
    """A CSV, TSV, Parquet or Excel file, relative to the spec's directory."""
    sheet: str | None = None
    """The sheet of a workbook."""
    encoding: str | None = None
    """The encoding of a text file, such as `cp932` or `windows-1251`. Default: detected."""
    header: bool | None = None
    """Whether a text file or a sheet starts with column names. Without them, the columns are
    `column 1`, `column 2` and so on."""
    header_rows: Literal[1, 2] | None = None
    """Rows of the header. With 2, the second holds units or the rest of the names; with 1, it is
    data. Default: inferred."""
    target: ColumnName | None = None
    """The column to predict. A named dataset has its own."""
    task: Literal["classification", "regression"] | None = None
    """Default: text, two values, and a few distinct integers that do not look like counts or
    ratings are classes."""
    drop: list[ColumnName] = []
    """Columns to leave out."""
    columns: dict[ColumnName, ColumnKind] = {}
    """Kinds of columns, in place of the inferred ones."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, if the cells do not determine it."""
    date_format: str | None = None
    """A pattern such as `%d/%m/%Y`, for dates that match two patterns."""
    timezone: Annotated[str, AfterValidator(validate_timezone)] | None = None
    """A zone such as `Europe/Berlin`, to which times with an offset are converted. Default: each
    time stays local."""
    missing: list[FiniteFloat | str] | None = None
    """Numbers and words that mean a missing value, such as `[-999, n.d.]`. Default: none, and a
    repeated negative code in the target is an error. `[]` says that such a code is a real value."""
    bins: Annotated[int, Field(ge=2, le=MAX_CLASSES)] | list[float] | None = None
    """Ordered classes from a numeric target: a count of equal widths, or all the edges."""
    positive: Label | None = None
    """Of two classes, the one that precision, recall and F1 are about."""
    weight: ColumnName | None = None
    """A column of row weights, for fitting and for scores."""
    monotone: dict[ColumnName, Literal["increasing", "decreasing"]] = {}
    """Columns of numbers with which the prediction, or the probability of the positive class, may
    only rise or only fall, such as `{income: decreasing}`. It holds for every row and any value."""
    sigma: ColumnName | None = None
    """A column with the target's measurement error, as a standard deviation. Rows are weighted by
    1 / sigma^2, and a formula gets its reduced chi-squared."""
    units: dict[ColumnName, Label] = {}
    """Physical units by column, such as `{length: m, period: s}`. Dimensionally consistent formulas
    are preferred, and the constants are printed with their units."""
    exposure: ColumnName | None = None
    """A column of positive numbers, such as the years insured, to which predictions are
    proportional. It is not a feature. The default metric is then `poisson`."""
    image: Annotated[list[Lag], Field(min_length=2, max_length=2)] | None = None
    """Height and width, where the features are an image's pixels, row by row."""
    test_path: Path | None = None
    """A separate file of test rows."""
    group: ColumnName | None = None
    """Rows of one group never straddle a split."""
    time: ColumnName | ColumnNames | None = None
    """The column that orders the rows in time, or its parts, such as `[year, month]`."""
    series: ColumnName | ColumnNames | None = None
    """The column that identifies each series, or several, such as `[store, item]`."""
    hierarchy: ColumnNames | None = None
    """The columns that identify each series, outermost first, such as `[region, store]`. Forecasts
    are then means that add up, with a row for each aggregate. It implies `series`."""
    resample: str | None = None
    """A pandas frequency, such as `D`, `W` or `MS`."""
    aggregate: Literal["mean", "sum"] = "mean"
    """How `resample` combines numbers. Sums are of whole periods only, and a period without an
    event sums to 0."""
    lags: (
        Annotated[int, Field(ge=1, le=1000)]
        | Annotated[list[Lag], Field(min_length=1, max_length=1000)]
        | Literal["auto"]
        | None
    ) = None
    """The target's past that a model sees: a count, a list, or `auto`. Lag 1 is the last value
    known. Any other series key implies `auto`."""
    steps: Annotated[int, Field(ge=1, le=MAX_FORECAST_STEPS)] | None = None
    """The number of steps to forecast. All of them are trained for and scored. Default: depends on
    the frequency."""
    horizon: Lag = 1
    """Train for, and score at, only this one step ahead."""
    season: Season | Annotated[list[Season], Field(min_length=1, max_length=4)] | None = None
    """Steps in a season, or in each of several, such as `[24, 168]`. Default: inferred from
    the calendar and the data."""
    known_ahead: list[ColumnName] = []
    """Columns that are usable at the target's own time. All others are lagged."""
    holidays: Annotated[str, BeforeValidator(_convert_holiday_code)] | None = None
    """A calendar of public holidays: a country such as `DE`, or a subdivision such as `US-CA`. It
    needs no future rows."""
    static: list[ColumnName] = []
    """Columns with one value per series, such as a category. Series with the same values share
    their effects, and a new series is forecast from them."""
    mask: ColumnName | None = None
    """A column that is 1 or true where the target does not show the demand, as in a stock-out.
    Those values are neither learned from nor scored."""

    _has_table_engine: bool = False  # an engine key, such as `template`, applies only to a table

    @property
    def is_table(self) -> bool:
        """Whether a key rules out inferring a series."""
        return bool(self.exposure or self.sigma or self.units or self._has_table_engine)

    @property
    def ignored_columns(self) -> list[str]:
        """The columns in `drop`, and those of the kind `ignore`."""
        return [*self.drop, *(name for name, kind in self.columns.items() if kind == "ignore")]

    @property
    def time_columns(self) -> list[str]:
        return _as_list(self.time)

    @property
    def series_columns(self) -> list[str]:
        return _as_list(self.series)

    @property
    def seasons(self) -> list[int]:
        return sorted(_as_list(self.season))

    @property
    def time_name(self) -> str | None:
        """The column of the typed table that holds the combined time."""
        return ", ".join(self.time_columns) or None

    @property
    def series_name(self) -> str | None:
        """The column of the typed table that holds each series' combined key."""
        return ", ".join(self.series_columns) or None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        return None if encoding is None else normalize_encoding(encoding)

    @field_validator("bins")
    @classmethod
    def _validate_bins(cls, bins: Any) -> Any:
        if isinstance(bins, list) and (
            not 2 < len(bins) <= MAX_CLASSES or bins != sorted(set(bins))
        ):
            raise ValueError(f"expected 3 to {MAX_CLASSES:,} strictly increasing edges")
        return bins

    @field_validator("resample")
    @classmethod
    def _validate_frequency(cls, value: str | None) -> str | None:
        value = {"M": "MS", "Q": "QS", "Y": "YS", "H": "h"}.get(value or "", value)
        if value is None:
            return None
        with suppress(ValueError):
            offset = pd.tseries.frequencies.to_offset(value)
            if offset.n > 0 and not isinstance(offset, pd.offsets.Nano):  # times are microseconds
                return value
        raise ValueError(f"{value!r} is not a frequency such as 15min, h, D, W, MS, QS or YS")

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.name and self.path:
            raise ValueError("give either `path`, for a file, or `name`, for a named dataset")
        if self.path and not self.target:
            raise ValueError("`target` is missing: name the column to predict")
        if self.bins and self.task == "regression":
            raise ValueError("`bins` makes classes, so the task cannot be regression")
        if self.horizon > 1 and self.steps not in (None, self.horizon):
            raise ValueError("give `steps`, for all steps up to it, or `horizon`, for that one")
        if self.hierarchy:
            if not self.time or not set(self.series_columns) <= set(self.hierarchy):
                raise ValueError("`hierarchy` requires `time`, and must list each `series` column")
            self.hierarchy = _as_list(self.hierarchy)
            self.series = unwrap_single_name(self.hierarchy)
        series_keys = (self.series, self.steps, self.resample, self.season, self.known_ahead)
        if self.static and not self.series:
            raise ValueError("`static` lists attributes of several series, so it requires `series`")
        if any(series_keys) or self.horizon > 1 or self.holidays or self.mask:
            self.lags = self.lags or "auto"
        if self.exposure and (self.bins or self.task == "classification"):
            raise ValueError("`exposure` requires `task: regression`, without `bins`")
        if self.exposure and self.lags:
            raise ValueError("`exposure` applies to a table, not to a series")
        return self


def _as_list[T](value: T | list[T] | None) -> list[T]:
    if value is None:
        return []
    return list(dict.fromkeys(value)) if isinstance(value, list) else [value]


def unwrap_single_name(names: list[str]) -> str | list[str]:
    """Return `names` as a spec would hold them: a string if there is only one."""
    return names[0] if len(names) == 1 else names


class SplitSettings(Settings):
    """How rows are held out. A size is a fraction of all rows, or a row count."""

    kind: Literal["random", "group", "time"] | None = None
    """Default: `time` for `data.time` or `data.lags`, `group` for `data.group` or where many
    rows are repeated, else `random`, stratified by class."""
    test: SplitSize | str | None = None
    """A size, or the time at which the test part starts. Default: 0.2, or EDGE's paper's 0.1."""
    validation: SplitSize | str | None = None
    """One validation part, as a size or a starting time. Default: the engine chooses."""
    selection: SplitSize | None = None
    """A size that neither search nor test uses, on which a sweep selects its best run. Default:
    0.15 in a sweep, else none."""
    end: Annotated[int, Field(ge=1)] | str | None = None
    """Use only this many first rows, or only those before this time."""
    folds: int | None = Field(default=None, ge=2, le=100)
    """In place of `test`: test every row once, in this many folds, which share a repeat's budget.
    In time, the later half is cut into blocks, and each is predicted from all rows before it."""
    fixed: bool = False
    """Repeats keep the first one's split and models, and differ only in their evolution."""

    @field_validator("test", "validation", mode="before")
    @classmethod
    def _convert_quoted_fraction(cls, value: Any) -> Any:
        """Convert a quoted fraction to a size. A quoted integer may be a year, so it stays text."""
        is_fraction = isinstance(value, str) and re.fullmatch(r"\s*0?\.[0-9]+\s*", value)
        return float(value) if is_fraction else value

    @field_validator("test", "validation", "end", mode="before")
    @classmethod
    def _convert_date(cls, value: Any) -> Any:
        """Convert a date object, from Python or `yaml.safe_load`, to ISO text."""
        return value.isoformat() if isinstance(value, date) else value
