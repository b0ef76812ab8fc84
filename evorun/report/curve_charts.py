"""Charts of a formula of one or two inputs: its curve through the rows, and its residuals."""

import numpy as np
import pandas as pd

from evorun.formatting import format_number
from evorun.models.expression.formulas import quote_name
from evorun.models.table_model import TableModel
from evorun.report.charts import (
    BLUE,
    DARK_GRAY,
    PALETTE,
    Axis,
    Trace,
    create_reference_line,
    render_chart,
)
from evorun.report.rendering import Figure
from evorun.report.text_tables import format_percent

GRID_POINTS = 240
RANGE_MARGIN = 0.15  # of the input's range, by which the curve extends on each side
MAX_CURVES = 12  # of a second input's levels
QUANTILE_CURVES = 3  # of a second input with many values
MIN_LOGARITHMIC_RATIO = 300.0  # of the largest to the smallest value, for a logarithmic axis
MAX_OVERSHOOT = 0.6  # of the target's range; the curve is not drawn further from the rows


def plot_curves(model: TableModel, rows: pd.DataFrame, units: dict[str, str]) -> list[Figure]:
    """Return the curve and the residuals along each numeric input of `rows`, from `points.csv`."""
    indices = model.list_curve_features()
    x = np.full((len(rows), len(model.schema.features)), np.nan)
    x[:, indices] = rows[[f"input {number}" for number in range(1, len(indices) + 1)]]
    is_complete = np.isfinite(x[:, indices]).all(1)
    x, y = x[is_complete], rows.actual.to_numpy(float)[is_complete]
    numeric = [index for index in indices if not model.schema.features[index].level_count]
    numeric.sort(key=lambda index: -len(np.unique(x[:, index])))
    figures = []
    for index in numeric if len(x) else []:
        other = next((k for k in indices if k != index), None)
        figures += CurvePlot(model, x, y, units).plot_along(index, other)
    return figures


class CurvePlot:
    """`x` holds the rows' encoded features, `y` their targets, and `units` each column's unit."""

    def __init__(
        self, model: TableModel, x: np.ndarray, y: np.ndarray, units: dict[str, str]
    ) -> None:
        self.model, self.x, self.y, self.units = model, x, y, units

    def plot_along(self, index: int, other: int | None) -> list[Figure]:
        """Plot against feature `index`, with curves for a few values of feature `other`."""
        model, inputs = self.model, self.x[:, index]
        name, target = model.schema.features[index].column.name, model.target_name
        is_log_x = _spans_decades(inputs)
        is_log_y = _spans_decades(self.y) and (is_log_x or self._has_proportional_noise())
        positions, actual = _scale_values(inputs, is_log_x), _scale_values(self.y, is_log_y)
        margin = RANGE_MARGIN * np.ptp(positions)
        low = positions.min() - margin
        if not is_log_x and inputs.min() >= 0:
            low = max(low, inputs.min() / 2)
        grid = np.linspace(low, positions.max() + margin, GRID_POINTS)
        limits = (
            actual.min() - MAX_OVERSHOOT * np.ptp(actual),
            actual.max() + MAX_OVERSHOOT * np.ptp(actual),
        )
        residuals = actual - _scale_values(model.predictor.predict(self.x)[:, 0], is_log_y)
        curves, dots, errors = [], [], []
        groups = self._split_rows(other)
        for number, (label, value, mask) in enumerate(groups):
            color = BLUE if other is None else PALETTE[number % len(PALETTE)]
            x = np.full((GRID_POINTS, self.x.shape[1]), np.nan)
            x[:, index] = 10**grid if is_log_x else grid
            if other is not None:
                x[:, other] = value
            prediction = model.build_prediction(model.predictor.predict(x), x=x)
            point = _scale_values(prediction.point, is_log_y)
            point = np.where((limits[0] <= point) & (point <= limits[1]), point, np.nan)
            band = None
            if prediction.lower is not None and prediction.upper is not None:
                lower, upper = (
                    _scale_values(b, is_log_y) for b in (prediction.lower, prediction.upper)
                )
                band = np.fmax(lower, limits[0]) + 0 * point, np.fmin(upper, limits[1])
            label = label if len(groups) <= len(PALETTE) else ""
            curves.append(Trace(label, grid, point, color, band=band))
            color = DARK_GRAY if other is None else color
            dots.append(Trace("", positions[mask], actual[mask], color, "dots"))
            errors.append(Trace("", positions[mask], residuals[mask], color, "dots"))
        x_axis = Axis(self._format_label(name, is_log_x))
        y_axis = Axis(self._format_label(target, is_log_y))
        zero = create_reference_line("", (grid[0], grid[-1]), (0, 0))
        caption = f"The band is the {format_percent(model.level, 1)} interval of a new row."
        if other is not None and not model.schema.features[other].level_count:
            caption += " Each row has the color of the nearest curve."
        residual_axis = Axis("log10(actual / formula)" if is_log_y else "actual minus formula")
        return [
            Figure(
                f"{target} against {name}", caption, render_chart(curves + dots, x_axis, y_axis)
            ),
            Figure(
                f"Residuals against {name}",
                "A pattern here means that the form is not exact.",
                render_chart([zero, *errors], x_axis, residual_axis),
            ),
        ]

    def _has_proportional_noise(self) -> bool:
        estimates = self.model.get_tree().estimates
        return bool(estimates and estimates[0].noise and estimates[0].noise.power > 0.5)

    def _split_rows(self, other: int | None) -> list[tuple[str, float, np.ndarray]]:
        """Return the label, the value of feature `other` and the mask of rows of each curve."""
        if other is None:
            return [("", 0.0, np.ones(len(self.y), bool))]
        feature, values = self.model.schema.features[other], self.x[:, other]
        levels = np.unique(values)
        if feature.level_count:
            parts = feature.column.parts
            return [(parts[int(level)], level, values == level) for level in levels[:MAX_CURVES]]
        if len(levels) > len(PALETTE):
            fractions = (np.arange(QUANTILE_CURVES) + 0.5) / QUANTILE_CURVES
            levels = np.unique(np.quantile(values, fractions, method="nearest"))
        nearest = np.abs(values[:, None] - levels).argmin(1)
        name = quote_name(feature.column.name)
        return [(f"{name} {format_number(v, 3)}", v, nearest == k) for k, v in enumerate(levels)]

    def _format_label(self, name: str, is_logarithmic: bool) -> str:
        if unit := self.units.get(name):
            return f"log10({name} / {unit})" if is_logarithmic else f"{name} ({unit})"
        return f"log10({name})" if is_logarithmic else name


def _spans_decades(values: np.ndarray) -> bool:
    return bool(values.min() > 0 and values.max() > MIN_LOGARITHMIC_RATIO * values.min())


def _scale_values(values: np.ndarray, is_logarithmic: bool) -> np.ndarray:
    return np.log10(np.where(values > 0, values, np.nan)) if is_logarithmic else values
