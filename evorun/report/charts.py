"""Line and scatter charts as self-contained SVG, with their axes and ticks."""

from dataclasses import dataclass
from html import escape
from typing import Literal

import numpy as np
import pandas as pd

from evorun.data.time.period_codes import PeriodCode
from evorun.formatting import format_number
from evorun.report.text_tables import format_percent

WIDTH = 390  # pixels; fits a phone at nearly full size
HEIGHT = 270
LEFT, RIGHT, BOTTOM = 72, 28, 42  # margins
LINE_HEIGHT = 16
CHARACTER_WIDTH = 8  # approximate, in a wide bold font
MAX_LABEL_LENGTH = 36  # characters
DARK_GRAY, BLUE, ORANGE, GRAY = "#4b5563", "#1d63b8", "#c2570c", "#737b89"
PALETTE = (BLUE, ORANGE, "#15803d", "#7e22ce", DARK_GRAY)
MAX_CONNECTED_STEPS = 3.5  # a line spans a weekend, and breaks at a longer interval
MAX_POINTS = 1000  # per trace
DENSE_POINT_COUNT = 100  # from this count, marks are smaller and translucent
MAX_TICKS = 6
MAX_TIME_TICKS = 5  # their labels are longer
MAX_TIME_CHARACTERS = 36  # of all labels of a time axis; more would overlap
AXIS_PADDING = 0.03  # fraction of the data range, added at each end
YEAR_RANGE = (1500, 2200)  # an axis within this range gets no thousands separator
MAGNITUDE_SUFFIXES = ((1e12, "T"), (1e9, "B"), (1e6, "M"))
# From fine to coarse: a NumPy time unit, its tick multiples and the label's format.
TIME_STEPS = (
    ("s", (1, 5, 15, 30), "%H:%M:%S"),
    ("m", (1, 5, 15, 30), "%H:%M"),
    ("h", (1, 3, 6, 12), "%a %H:%M"),
    ("D", (1, 2, 3, 7, 14), "%d %b %y"),
    ("M", (1, 2, 3, 6), "%b %Y"),
    ("Y", (1, 2, 5, 10, 20, 50, 100, 500, 2000), "%Y"),
)

Ticks = list[tuple[float, str]]


@dataclass(frozen=True)
class Axis:
    label: str
    is_percent: bool = False  # formats fractions as percentages
    included_values: tuple[float, ...] = ()  # extends the range, so that small changes look small


COVERAGE_AXIS = Axis("coverage", is_percent=True, included_values=(0.5, 1))


class AxisScale:
    """A linear map from the range of `values` to the range `pixels`."""

    def __init__(self, axis: Axis, values: np.ndarray, pixels: tuple[int, int]) -> None:
        self.axis = axis
        self.pixels = pixels
        self.dtype_kind = values.dtype.kind
        self.low, self.high = _compute_range(np.append(_to_floats(values), axis.included_values))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        start, end = self.pixels
        return start + (_to_floats(values) - self.low) / (self.high - self.low) * (end - start)

    def get_ticks(self) -> Ticks:
        """Return the pixel position and the label of each tick."""
        ticks = self._get_time_ticks() if self.dtype_kind == "M" else self._get_numeric_ticks()
        return [(float(self(np.array(value))), label) for value, label in ticks]

    def _get_numeric_ticks(self) -> Ticks:
        span = self.high - self.low
        power = 10 ** np.floor(np.log10(span / MAX_TICKS))
        step = next(power * size for size in (1, 2, 5, 10) if span / (power * size) <= MAX_TICKS)
        if self.dtype_kind in "iu":
            step = max(step, 1)
        values = step * np.arange(np.ceil(self.low / step), np.floor(self.high / step) + 1)
        return [(value, self._format_label(value, step)) for value in values]

    def _format_label(self, value: float, step: float) -> str:
        if self.axis.is_percent:
            return format_percent(value, 6)
        largest = max(abs(self.low), abs(self.high))
        digits = int(np.log10(max(1, largest / step))) + 2
        for size, suffix in MAGNITUDE_SUFFIXES:
            if value and size <= largest < 1000 * size:
                return format_number(value / size, digits) + suffix
        text = format_number(value, digits)
        is_year = YEAR_RANGE[0] < self.low < self.high < YEAR_RANGE[1]
        return text.replace(",", "") if is_year else text

    def _get_time_ticks(self) -> Ticks:
        ends = np.array([self.low, self.high]).astype("M8[s]")
        for unit, multiples, time_format in TIME_STEPS:
            first, last = ends.astype(f"M8[{unit}]").astype(int)
            origin = -1970 if unit == "Y" else 0  # NumPy counts from 1970
            label_length = len(pd.Timestamp(0).strftime(time_format))
            for multiple in multiples:
                counts = range(first + 1 + (origin - first - 1) % multiple, last + 1, multiple)
                if len(counts) <= min(MAX_TIME_TICKS, MAX_TIME_CHARACTERS // label_length):
                    times = np.array(counts, int).astype(f"M8[{unit}]").astype("M8[s]")
                    labels = pd.DatetimeIndex(times).strftime(time_format)
                    return list(zip(times.astype(float), labels, strict=True))
        return []


def _to_floats(values: np.ndarray) -> np.ndarray:
    """Return `values` as floats, with times in seconds since 1970."""
    if values.dtype.kind == "M":
        return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return values.astype(float)


def _compute_range(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0, 0)
    margin = max(AXIS_PADDING * (high - low), 1e-9 * abs(high))
    if high == low:
        margin = AXIS_PADDING * abs(high) or 1
    return low - margin, high + margin


@dataclass(frozen=True)
class Trace:
    label: str  # an empty label has no legend entry
    x: np.ndarray  # numbers or times
    y: np.ndarray  # NaN breaks a line
    color: str = BLUE
    style: Literal["line", "dots", "dashes"] = "line"
    band: tuple[np.ndarray, np.ndarray] | None = None


def create_reference_line(label: str, x: tuple[float, float], y: tuple[float, float]) -> Trace:
    return Trace(label, np.array(x), np.array(y), GRAY, "dashes")


def render_chart(traces: list[Trace], x_axis: Axis, y_axis: Axis) -> str:
    legend, top = _render_legend(traces)
    x_values = np.concatenate([trace.x for trace in traces])
    y_values = np.concatenate([np.ravel([trace.y, *(trace.band or ())]) for trace in traces])
    x_scale = AxisScale(x_axis, x_values, (LEFT, WIDTH - RIGHT))
    y_scale = AxisScale(y_axis, y_values, (HEIGHT - BOTTOM, top))
    parts = [
        *_render_axes(x_scale, y_scale),
        *(_render_band(trace, x_scale, y_scale) for trace in traces),
        *(_render_marks(trace, x_scale, y_scale) for trace in traces),
        *legend,
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{escape(y_axis.label)} by {escape(x_axis.label)}" '
        f'font-family="sans-serif" font-size="13" text-anchor="middle" fill="{DARK_GRAY}">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _render_text(x: float, y: float, text: str, attributes: str = "") -> str:
    if len(text) > MAX_LABEL_LENGTH:
        text = text[: MAX_LABEL_LENGTH - 1] + "…"
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'


def _render_legend(traces: list[Trace]) -> tuple[list[str], int]:
    """Return the legend's SVG elements and its height in pixels."""
    parts, x, y = [], LEFT, LINE_HEIGHT
    for trace in (trace for trace in traces if trace.label):
        width = CHARACTER_WIDTH * min(len(trace.label), MAX_LABEL_LENGTH)
        if x > LEFT and x + width > WIDTH:
            x, y = LEFT, y + LINE_HEIGHT
        style = f'text-anchor="start" fill="{trace.color}" font-weight="600"'
        parts.append(_render_text(x, y, trace.label, style))
        x += width + 2 * CHARACTER_WIDTH
    return parts, y + LINE_HEIGHT // 2


def _render_axes(x_scale: AxisScale, y_scale: AxisScale) -> list[str]:
    baseline = HEIGHT - BOTTOM + LINE_HEIGHT
    parts = [_render_text(x, baseline, label) for x, label in x_scale.get_ticks()]
    for y, label in y_scale.get_ticks():
        parts.append(f'<path d="M{LEFT} {y:.0f}H{WIDTH - RIGHT}" stroke="#e5e7eb"/>')
        parts.append(_render_text(LEFT - 4, y + 4, label, 'text-anchor="end"'))
    return [
        *parts,
        _render_text(sum(x_scale.pixels) / 2, HEIGHT - 6, x_scale.axis.label),
        _render_text(-sum(y_scale.pixels) / 2, 11, y_scale.axis.label, 'transform="rotate(-90)"'),
    ]


def _render_band(trace: Trace, x_scale: AxisScale, y_scale: AxisScale) -> str:
    """Return a polygon per contiguous part of `trace.band`. A single point gets an outline."""
    if trace.band is None:
        return ""
    lower, upper = trace.band
    is_finite, polygons = np.isfinite(lower + upper), []
    for segment in np.split(np.arange(len(is_finite)), np.flatnonzero(~is_finite)):
        indices = segment[is_finite[segment]]
        x = x_scale(trace.x[np.append(indices, indices[::-1])])
        y = y_scale(np.append(lower[indices], upper[indices[::-1]]))
        style = f'fill="{trace.color}" opacity=".15"'
        if len(indices) == 1:
            style += f' stroke="{trace.color}" stroke-width="7"'
        if points := " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True)):
            polygons.append(f'<polygon points="{points}" {style}/>')
    return "".join(polygons)


def _render_marks(trace: Trace, x_scale: AxisScale, y_scale: AxisScale) -> str:
    """Return `trace` as one path, in which a dot is a zero-length line with round caps."""
    is_finite = np.isfinite(trace.y)
    is_connected = np.append(False, is_finite[:-1]) & (trace.style != "dots")
    xs, ys = x_scale(trace.x[is_finite]), y_scale(trace.y[is_finite])
    templates = np.where(is_connected[is_finite], "L{:.1f} {:.1f}", "M{:.1f} {:.1f}h0")
    path = "".join(map(str.format, templates, xs, ys, strict=True))
    is_dense = len(is_finite) >= DENSE_POINT_COUNT
    stroke = {
        "line": f'stroke-width="{1.4 if is_dense else 2}"',
        "dashes": 'stroke-dasharray="4 4"',
        "dots": 'stroke-width="3" opacity=".6"' if is_dense else 'stroke-width="7"',
    }[trace.style if len(is_finite) > 1 else "dots"]
    return (
        f'<path d="{path}" fill="none" stroke="{trace.color}" {stroke} '
        'stroke-linecap="round" stroke-linejoin="round"/>'
    )


def downsample_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Return at most `MAX_POINTS` evenly spaced rows."""
    return rows.iloc[:: max(1, -(-len(rows) // MAX_POINTS))]


def parse_positions(times: pd.Series) -> np.ndarray:
    """Parse the times of an output file into numbers or naive local datetimes."""
    text = times.astype("str")
    if code := PeriodCode.from_text(text.drop_duplicates()):
        return code.parse_codes(text)
    if (numbers := pd.to_numeric(text, errors="coerce")).notna().all():
        return numbers.to_numpy()
    local_times = text.str.replace(r"(?<=:\d\d)[-+]\d\d:\d\d$", "", regex=True)
    return pd.to_datetime(local_times, format="ISO8601", errors="coerce").to_numpy("M8[us]")


def insert_line_breaks(x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Insert a row of NaN wherever consecutive values of the sorted `x` are far apart."""
    intervals = np.diff(x).astype(float)
    limit = MAX_CONNECTED_STEPS * np.median(intervals) if len(intervals) else 0
    indices = 1 + np.flatnonzero(intervals > limit)
    return np.insert(x, indices, x[indices]), np.insert(values, indices, np.nan, 0)
