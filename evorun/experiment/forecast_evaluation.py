"""The forecasts that a saved model would have issued for new rows, for `evaluate`.

The origins lie the model's `steps` apart, from the end of its stored history. So each row is
forecast once, and the rows after that end get the forecast that `evorun forecast` gave.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.time.future_steps import find_origins
from evorun.data.time.panel import Origins, Panel
from evorun.data.time.timeline import Timeline, compute_step_keys
from evorun.experiment.issued_forecast import look_up_issued
from evorun.formatting import format_count, format_number
from evorun.models.direct_strategy import DirectStrategy
from evorun.models.forecast.hierarchy import Hierarchy
from evorun.models.forecast.windows import compute_naive_error
from evorun.models.prediction import Prediction
from evorun.models.series_model import SeriesModel
from evorun.tasks.backtest import get_mase_season

# The forecasts' cost is about proportional to these cells. With more, the origins are sampled.
MAX_WINDOW_CELLS = 1_200_000
FIXED_CELLS = 100  # per origin, besides its window and 4 per step ahead


@dataclass(frozen=True)
class RowForecasts:
    """Arrays with an entry per row of `history`, and a last one for an input row without a step."""

    history: Timeline
    prediction: Prediction  # NaN for a row that is not scored
    naive_error: np.ndarray  # the denominator of MASE
    training_marks: np.ndarray  # 1 in the period of the run's data, else 0


def forecast_rows(
    model: SeriesModel,
    rows: pd.DataFrame,
    diagnostics: Diagnostics,
    issued: pd.DataFrame | None = None,
) -> RowForecasts:
    """Forecast the labeled steps of `rows`, or look them up in `issued`, a table of `forecast`."""
    strategy, target, stored = model.strategy, model.target_name, model.stored_timeline
    assert isinstance(strategy, DirectStrategy)
    calendar, history = model.calendar, model.read_history(rows, diagnostics)
    panel, indices = strategy.build_panel(history, target), _find_labeled_rows(history, target)
    ends = stored.find_last_steps(stored.find_last_values(target))
    last_step = find_origins(calendar, ends)[0].min()
    origins, origin_indices = _assign_origins(model, history, indices, last_step)
    output = np.full((4, len(history.steps) + 1), np.nan)
    if issued is not None:
        output[:3, indices] = look_up_issued(issued, model, history, indices, diagnostics)
    elif len(indices):
        is_sampled = _sample_origins(model, panel, origins)
        if not (is_kept := is_sampled[origin_indices]).all():
            note = f"Scored a random {is_kept.sum():,} of the {len(indices):,} rows with a label."
            diagnostics.notes.append(note)
        indices, origins = indices[is_kept], origins[is_sampled]
        origin_indices = (is_sampled.cumsum() - 1)[origin_indices[is_kept]]
        ahead = history.steps[indices] - origins.step[origin_indices]
        names, step_count = history.series_names, model.step_count
        distribution = strategy.forecast_origins(panel, names, origins, step_count)
        forecast = distribution.compute_forecast(model.level)
        columns = np.array([forecast.point, forecast.lower, forecast.upper])
        output[:3, indices] = columns[:, origin_indices, ahead - 1]
        first, last = ahead.min(), ahead.max()
        distance = (f"{first} to " if first < last else "") + format_count(last, "step")
        diagnostics.notes.append(f"The rows were forecast {distance} ahead, as {model.statistic}s.")
    if (is_scored := ~np.isnan(output[0, :-1])).any():
        season = get_mase_season(
            replace(panel, seasons=calendar.axis.seasons, user_seasons=calendar.user_seasons)
        )
        output[3, indices] = compute_naive_error(panel, origins, season)[origin_indices]
        totals = (output[0, :-1][is_scored].sum(), history.frame[target][is_scored].sum())
        point, actual = (format_number(total, 5) for total in totals)
        diagnostics.notes.append(f"The forecasts add up to {point}, and the values to {actual}.")
        if model.has_hierarchy:
            errors = (output[0, :-1] - history.frame[target].to_numpy())[is_scored]
            diagnostics.notes.append(
                _describe_levels(model, history.select_rows(is_scored), errors)
            )
    marks = np.append(history.steps <= last_step, np.nan)
    if calendar.time is None:
        marks[:] = np.nan
    has_interval = not np.isnan(output[1:3, :-1][:, is_scored]).any()
    prediction = Prediction(output[0], None, *output[1 : 3 if has_interval else 1])
    return RowForecasts(history, prediction, output[3], marks)


def _describe_levels(model: SeriesModel, rows: Timeline, errors: np.ndarray) -> str:
    """Return the mean absolute error of each aggregate level, from the `errors` of `rows`."""
    ancestors = Hierarchy.from_names(rows.series_names).ancestors[rows.series]
    labels = ["for the total", *(f"by {name!r}" for name in model.calendar.series_columns[:-1])]
    scores = (pd.Series(errors).groupby([x, rows.steps]).sum().abs().mean() for x in ancestors.T)
    parts = (f"{format_number(mae, 4)} {label}" for mae, label in zip(scores, labels, strict=True))
    return f"The scores are of the innermost level. Summed, mae is {', '.join(parts)}."


def _find_labeled_rows(history: Timeline, target: str) -> np.ndarray:
    """Return the input's rows with a value, and the empty periods after its first, which are 0."""
    assert history.input_indices is not None
    inputs = history.input_indices[history.input_indices >= 0]
    first_indices = np.full(len(history.series_names), len(history.steps))
    np.minimum.at(first_indices, history.series[inputs], inputs)
    is_input = np.arange(len(history.steps)) >= first_indices[history.series]
    return np.flatnonzero(is_input & history.frame[target].notna())


def _assign_origins(
    model: SeriesModel, history: Timeline, indices: np.ndarray, last_step: int
) -> tuple[Origins, np.ndarray]:
    """Return the distinct origins of the rows `indices`, and each row's index among them."""
    assert isinstance(model.strategy, DirectStrategy)
    series, steps = history.series[indices], history.steps[indices]
    starts = steps - model.strategy.horizon
    if model.strategy.horizon == 1:
        starts -= (starts - last_step) % model.step_count
        if not model.has_hierarchy:  # an origin needs a value at or before it
            first_steps = history.steps[history.first_indices][series]
            starts = np.maximum(starts, np.minimum(first_steps, steps - 1))
    keys = compute_step_keys(series, starts)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return Origins(series[first], starts[first]), inverse


def _sample_origins(model: SeriesModel, panel: Panel, origins: Origins) -> np.ndarray:
    """Return a mask of `origins`. A hierarchy's times, or a single time, are kept whole."""
    lengths = origins.step - panel.starts[origins.series]
    cells = lengths.clip(1, model.forecast_model.window_length) + FIXED_CELLS + 4 * model.step_count
    times, units = np.unique(origins.step, return_inverse=True)
    if not model.has_hierarchy and len(times) > 1:
        units = np.arange(len(origins))
    costs = np.bincount(units, cells)
    order = np.random.default_rng(0).permutation(len(costs))
    is_sampled = np.zeros(len(costs), bool)
    is_sampled[order] = costs[order].cumsum() - costs[order] < MAX_WINDOW_CELLS
    return is_sampled[units]
