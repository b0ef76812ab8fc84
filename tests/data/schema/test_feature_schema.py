import numpy as np
import pandas as pd
import pytest

from evorun.data.schema.column_formats import parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.format_inference import infer_formats
from evorun.data.schema.outliers import add_outlier_indicators
from evorun.data.schema.record_encoding import encode_record
from evorun.errors import InputError


def fit_schema(frame):
    formats, typed = infer_formats(frame, Diagnostics())
    return add_outlier_indicators(
        Schema.from_frame(typed, formats), typed, None
    ).rescale_for_float32(), typed


def test_date_parts_match_pandas():
    seconds = np.random.default_rng(0).integers(-3e9, 3e9, 200)
    times = pd.Series(pd.to_datetime(seconds // 3600, unit="h"))
    schema, typed = fit_schema(times.to_frame("t"))
    days = (times - pd.Timestamp("1970")) / pd.Timedelta("1D")
    parts = [days, times.dt.month, times.dt.day, times.dt.day_of_week, times.dt.hour]
    np.testing.assert_allclose(schema.encode(typed), np.column_stack(parts))


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e30), (0, 1e-30), (-1e80, 1e75)])
def test_float32_resolves_any_offset_and_scale(offset, scale):
    unit_values = np.linspace(0, 1, 101)
    schema, typed = fit_schema(
        pd.DataFrame({"odd": offset + scale * unit_values, "year": 2000 + unit_values})
    )
    x = schema.encode(typed)
    np.testing.assert_allclose(x[:, 0].astype(np.float32), unit_values, atol=1e-6)
    np.testing.assert_array_equal(x[:, 1], 2000 + unit_values)


@pytest.mark.parametrize("search_sees_trend", [False, True])
def test_refit_keeps_the_encoding_of_outliers_that_the_search_saw(search_sees_trend):
    x = np.append(np.linspace(0, 100, 200), [999] * 5)
    formats, typed = infer_formats(pd.DataFrame({"x": x}), Diagnostics())
    schema = Schema.from_frame(typed, formats)
    search_y, refit_y = (x, np.sin(x)) if search_sees_trend else (np.sin(x), x)
    previous = add_outlier_indicators(schema, typed, search_y)
    assert previous.columns[0].outliers == ([] if search_sees_trend else [999])
    assert add_outlier_indicators(schema, typed, refit_y, previous) == previous


def test_reformatted_code_matches_its_level_if_unique():
    schema, _ = fit_schema(pd.DataFrame({"c": ["007"] * 4 + ["01"] * 3 + ["001"] * 2 + ["20.0"]}))
    rows = parse_frame(pd.DataFrame({"c": [7, 1, "01", "20", 20.0]}), schema.formats, Diagnostics())
    np.testing.assert_array_equal(schema.encode(rows)[:, 0], [0, np.nan, 1, 3, 3])


def test_encode_record_matches_frame_encoding():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({
        "price": [f"${price:,.2f}" for price in rng.uniform(0, 5000, 150)],
        "clock": np.append(1.7e9 + rng.random(148), [-999, -999]),
        "town": rng.choice(["Köln", "Oslo", None], 150),
        "day": pd.date_range("2020", periods=150, freq="31h").strftime("%d/%m/%Y %H:%M"),
        "note": [" ".join(rng.choice(["late", "fine", "box", "wet", "ok"], 6)) for _ in range(150)],
    })  # fmt: skip
    schema, _ = fit_schema(frame)
    irregular_cells = [
        None,
        "",
        "?",
        "x",
        -999,
        1e9,
        1e39,
        "12/25/2020",
        "2020-03-01T10:00+02:00",
        "OSLO",
    ]
    fast_path_count = 0
    for record in frame.to_dict("records"):
        record[rng.choice(frame.columns)] = irregular_cells[rng.integers(len(irregular_cells))]
        diagnostics = Diagnostics()
        try:
            typed = parse_frame(pd.DataFrame([record], dtype=object), schema.formats, diagnostics)
        except InputError:
            assert encode_record(schema, record) is None
            continue
        x = schema.encode(typed, diagnostics)
        if (encoded := encode_record(schema, record)) is not None:
            np.testing.assert_array_equal(encoded, x)
            assert not diagnostics.format_notices()
            fast_path_count += 1
    assert 30 < fast_path_count < 120
