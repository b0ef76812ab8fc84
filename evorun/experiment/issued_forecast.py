"""Matching of an earlier output of `forecast` to the steps of new rows."""

from typing import Any

import numpy as np
import pandas as pd

from evorun.data.parsers.text_parser import format_cell
from evorun.data.schema.column_formats import match_column_case, parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats
from evorun.data.time.series_calendar import NAME_FORMAT
from evorun.data.time.timeline import Timeline
from evorun.errors import InputError
from evorun.formatting import format_count, format_list
from evorun.models.series_model import SeriesModel
from evorun.tasks.backtest import FORECAST_COLUMNS


def look_up_issued(
    issued: pd.DataFrame,
    model: SeriesModel,
    history: Timeline,
    indices: np.ndarray,
    diagnostics: Diagnostics,
) -> np.ndarray:
    """Return FORECAST_COLUMNS at `indices` of `history`, shape (3, row_count). NaN if absent."""
    calendar = model.calendar
    key_names = ["time", "series"] if calendar.series else ["time"]
    issued = match_column_case(issued, [*key_names, *FORECAST_COLUMNS])
    if missing := [name for name in (*key_names, "prediction") if name not in issued]:
        message = f"the issued forecast lacks {format_list(missing)}, which `forecast` writes"
        raise InputError(message, code="invalid_issued_forecast")
    names = [name for name in FORECAST_COLUMNS if name in issued and issued[name].notna().any()]
    kinds: dict[str, Any] = dict.fromkeys(names, "number")
    values = infer_formats(issued[names], diagnostics, kinds, exact_columns=names)[1]
    keys = _parse_keys(issued[key_names], model)
    is_repeated = keys.duplicated()
    if is_repeated.any() and not (calendar.zone or calendar.has_offsets):  # an hour may repeat
        cells = issued[key_names][is_repeated].iloc[0]
        message = f"the issued forecast has two rows for {format_list(map(format_cell, cells))}"
        raise InputError(message, code="duplicate_times")
    values = values.set_axis(keys)[~is_repeated].reindex(columns=FORECAST_COLUMNS)
    if len(indices):
        rows = pd.DataFrame(calendar.build_key_columns(history, indices))
        values = values.reindex(_parse_keys(rows[key_names], model))
    if not len(indices) or values.prediction.isna().all():
        message = "the issued forecast has no row for the time and series of any labeled row"
        raise InputError(message, code="no_issued_rows")
    if absent_count := values.prediction.isna().sum():
        count = format_count(absent_count, "row")
        diagnostics.notes.append(f"Excluded {count} that the issued forecast lacks.")
    return values.to_numpy(float).T


def _parse_keys(cells: pd.DataFrame, model: SeriesModel) -> pd.MultiIndex:
    """Return the times and the series' names, which are read as in the model's other files."""
    calendar, formats = model.calendar, dict.fromkeys(cells, NAME_FORMAT)
    example = calendar.to_user_times(np.zeros(1, int))
    if example.dtype != "str":  # period codes are compared as text
        formats["time"] = model.formats[str(calendar.time)]
    keys = parse_frame(cells, formats, Diagnostics())
    return pd.MultiIndex.from_arrays([keys[name].to_numpy() for name in keys])
