"""Training cells and new cells, through the batch, single-record and exported readers."""

from datetime import date, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error

from evorun.data.schema.column_formats import ColumnFormat, override_formats, parse_frame
from evorun.data.schema.conventions import check_same_decimal_mark
from evorun.data.schema.date_inference import infer_year_range
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.format_inference import infer_formats
from evorun.data.schema.record_encoding import encode_record
from evorun.export.python_export import extract_parser_source, generate_column_reader

ISO_DATES = ["2023-01-05", "2023-03-20", "2023-11-30"]
TOKYO_TIMES = ["2024-01-20T08:00+09:00", "2024-01-21T17:00+09:00"]
ROME_TIMES = pd.to_datetime(ISO_DATES).tz_localize("Europe/Rome")
MONTHS = pd.date_range("1960", "2023-12", freq="MS")


def infer_column(cells, name="x", **options):
    formats, typed = infer_formats(pd.DataFrame({name: cells}), Diagnostics(), **options)
    return formats[name], typed[name]


def fit_schema(cells):
    formats, typed = infer_formats(pd.DataFrame({"x": cells}), Diagnostics())
    return Schema.from_frame(typed, formats)


def run_exported_reader(schema, columns):
    column = schema.columns[0]
    code = f"result = {generate_column_reader('x', column.format, column.parts)}\n"
    namespace = {"columns": columns}
    exec(extract_parser_source(code) + code, namespace)
    return namespace["result"]


def encode_cell(schema, cell):
    frame = pd.DataFrame({"x": pd.Series([cell], dtype=object)})
    return schema.encode(parse_frame(frame, schema.formats, Diagnostics()))


@pytest.mark.parametrize(
    ("training", "cell", "equivalent"),
    [
        ([True, False], 0, False),
        ([True, False], "1.0", True),
        (["yes", "no", "unknown"], False, "no"),
        (["Y", "N"], "TRUE", "Y"),
        ([0, 1], "True", 1),
        (["0", "1"], "no", 0),
        ([0.05, 0.4], "12%", 0.12),
        ([5, 40], "12%", 12),
        (["5%", "40%"], 12, "12%"),
        ([0.7, 15.0], "<0.5", 0.5),
        (["1 kg", "30 kg"], "≥ 500 g", 0.5),
        (["0:10:00", "2:00:00"], timedelta(hours=1, seconds=5), 3605),
        (["0:10:00", "2:00:00"], np.timedelta64(90, "m"), 5400),
        (pd.to_timedelta([60, 9000], "s"), "1:23:45", 5025),
        (["25:10", "59:30"], "30:00", 1800),
        (["5 days", "9 days"], timedelta(days=6, hours=12), 6.5),
        (TOKYO_TIMES, "2024-01-20T23:00Z", "2024-01-21T08:00+09:00"),
        (ROME_TIMES, "2023-07-01T10:00Z", "2023-07-01 12:00"),
        (ISO_DATES, "22/06/2023", "2023-06-22"),
        (MONTHS.strftime("%d-%b-%y"), "01-Feb-61", "1961-02-01"),
        (MONTHS.strftime("%d-%b-%y"), "01-Feb-24", "2024-02-01"),
        (["1950-03-04", "1990-05-06"], "04-Mar-55", "1955-03-04"),
    ],
)  # fmt: skip
def test_equivalent_cells_have_equal_features(training, cell, equivalent):
    schema = fit_schema(training)
    expected = encode_cell(schema, equivalent)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(encode_cell(schema, cell), expected)
    if (record := encode_record(schema, {"x": cell})) is not None:
        np.testing.assert_array_equal(record, expected)
    exported = run_exported_reader(schema, {"x": [cell, equivalent]})
    assert exported[0] == exported[1]


@pytest.mark.parametrize(
    ("training", "columns", "code"),
    [
        ([1.5, 2.5], {"x": ["far"]}, "invalid_number"),
        ([1.5, 2.5], {"x": [np.inf]}, "invalid_number"),
        ([1.5, 2.5], {"x": [1e35]}, "number_too_large"),
        ([18, 90], {"x": ["yes"]}, "invalid_number"),
        ([18, 90], {"x": [timedelta(hours=1)]}, "invalid_number"),
        ([1000, 9000], {"x": ["12%"]}, "invalid_number"),
        (["5 kg", "7 kg"], {"x": ["5 lb"]}, "invalid_number"),
        (["5%", "40%"], {"x": [0.12]}, "ambiguous_percentage"),
        (["1200.5", "4000"], {"x": ["3.866"], "y": ["9,74"]}, "ambiguous_decimal"),
        (["1200,5", "4000"], {"x": ["3.866", "9.74"]}, "ambiguous_decimal"),
        (ISO_DATES, {"x": ["06/01/2023"]}, "invalid_date"),
        (ISO_DATES, {"x": ["23-06-22"]}, "invalid_date"),
        (ISO_DATES, {"x": [45099]}, "invalid_date"),
        (["13/01/2024", "14/02/2024"], {"x": ["12/25/2024"]}, "invalid_date"),
        (["2024-01-20T08:00+01:00", "2024-07-20T09:00+02:00"], {"x": ["2024-07-20T07:00Z"]},
         "ambiguous_timezone"),
    ],
)  # fmt: skip
def test_unparsable_new_cell_is_rejected(training, columns, code):
    schema = fit_schema(training)
    with expect_error(code, "row 1"):
        parse_frame(pd.DataFrame(columns), schema.formats, Diagnostics())
    assert encode_record(schema, {name: cells[0] for name, cells in columns.items()}) is None
    with pytest.raises(ValueError, match="row 1"):
        run_exported_reader(schema, columns)


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        ([*map(str, range(30)), "n.d."], "invalid_number"),
        ([*range(30), np.inf], "invalid_number"),
        ([*range(30), 9.97e36, 9.97e36], "number_too_large"),
        ([*MONTHS[:30].strftime("%Y-%m-%d"), "2023-02-30"], "invalid_date"),
    ],
)
def test_unparsable_training_cell_requires_data_missing(cells, code):
    with expect_error(code, "row 31", "data.missing"):
        infer_column(cells)
    assert infer_column(cells, missing=[cells[-1]])[1].notna().sum() == 30


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["612 €", "1.800 €", "2.345 €"], [612, 1800, 2345]),
        (["612", "1.800"], [612, 1800]),
        (["1.125", "2", "3.375"], [1.125, 2, 3.375]),
        (["<0.5", ">20", *map(str, range(1, 15))], [0.5, 20, *range(1, 15)]),
        (["1:23:45", "25:00:00", "-0:00:01.5", ""], [5025, 90000, -1.5, np.nan]),
        (["8:30", "17:05", "9:15 PM"], [30600, 61500, 76500]),
        (["59:30", "1:02:10"], [3570, 3730]),
        (["1 day, 0:00:01", "-1 days +23:00:00", "PT1H30M"], [86401, -3600, 5400]),
        ([time(1, 23, 45), None, time(0, 0, 1)], [5025, np.nan, 1]),
        (pd.to_timedelta([1.5, None], "s"), [1.5, np.nan]),
        (["TRUE", "0", "yes", "False", "1"], [1, 0, 1, 0, 1]),
        ([Decimal("612"), Decimal("1.800")], [612, 1.8]),
    ],
)
@pytest.mark.parametrize("copy_count", [1, 40])
def test_training_numbers(cells, expected, copy_count):
    frame = pd.concat([pd.DataFrame({"x": cells})] * copy_count, ignore_index=True)
    formats, typed = infer_formats(frame, Diagnostics())
    np.testing.assert_array_equal(typed.x, expected * copy_count)
    pd.testing.assert_frame_equal(parse_frame(frame, formats, Diagnostics()), typed)


@pytest.mark.parametrize("cells", [["1.799 €", "1.659 €"], ["612", "1.825"]])
def test_ambiguous_point_requires_data_decimal(cells):
    with expect_error("ambiguous_decimal"):
        infer_column(cells)
    assert infer_column(cells, decimal=".")[1][1] < 2 < infer_column(cells, decimal=",")[1][1]


@pytest.mark.parametrize(
    "cells",
    [["<=50K", ">50K"] * 10, [*map(str, range(113800, 113840)), *(f"PC {n}" for n in range(6))]],
)
def test_ranges_and_alphanumeric_codes_are_categories(cells):
    assert infer_column(cells)[0].kind == "category"


@pytest.mark.parametrize(
    ("first", "last", "horizon"),
    [
        (1960, 2023, 10),
        (1949, 1960, 10),
        (1922, 2005, 10),
        (2028, 2030, 10),
        (1995, 2045, 10),
        (1928, 1935, 0),
        (2028, 2057, 50),
        (1928, 2027, 10),
    ],
)
def test_two_digit_year_range(first, last, horizon):
    years = {year % 100 for year in range(first, last + 1)}
    assert infer_year_range(years, 2027, horizon) == (first, last)


def test_two_digit_years_span_the_posix_pivot():
    assert infer_column(MONTHS.strftime("%d-%b-%y"))[1].tolist() == MONTHS.tolist()


@pytest.mark.parametrize(
    ("training", "cells", "options", "expected"),
    [
        (ISO_DATES, ["06/01/2023"], {"date_format": "%d/%m/%Y"}, pd.Timestamp(2023, 1, 6)),
        (ISO_DATES, [45099.5], {"date_format": "excel"}, pd.Timestamp(2023, 6, 22, 12)),
        ([1.5, 4000], ["3.866", "9,74"], {"decimal": ","}, 3866),
        ([1.5, 4000], ["3.866", "9,74"], {"decimal": "."}, 3.866),
    ],
)
def test_override_resolves_ambiguous_cell(training, cells, options, expected):
    schema = override_formats(fit_schema(training), **options)
    assert parse_frame(pd.DataFrame({"x": cells}), schema.formats, Diagnostics()).x[0] == expected


def test_test_file_with_other_decimal_mark_is_rejected_only_if_ambiguous():
    training = pd.DataFrame({"x": ["1200.5"], "y": ["8.25"]})
    check_same_decimal_mark(training, pd.DataFrame({"x": ["3866"], "y": ["9,74"]}))
    with expect_error("ambiguous_decimal"):
        check_same_decimal_mark(training, pd.DataFrame({"x": ["3.866"], "y": ["9,74"]}))


def test_mixed_date_formats_are_parsed_unless_their_field_orders_conflict():
    days = pd.date_range("2023", periods=90)
    day_first = list(days[:60].strftime("%d/%m/%Y"))
    assert infer_column([*day_first, *days[60:].strftime("%d %b %Y")])[1].tolist() == days.tolist()
    with expect_error("invalid_date"):
        infer_column([*day_first, *days[60:].strftime("%m/%d/%Y")])


def test_excel_date_format_applies_to_date_columns_only():
    frame = pd.DataFrame({"Order date": [45099, 44932], "price": [45099, 44932]})
    typed = infer_formats(frame, Diagnostics(), date_format="excel")[1]
    assert typed.iloc[0].tolist() == [pd.Timestamp(2023, 6, 22), 45099]


def test_format_of_0_2_0_reads_workbook_percentage_as_fraction():
    assert (
        parse_frame(pd.DataFrame({"x": ["12%"]}), {"x": ColumnFormat("number")}, Diagnostics()).x[0]
        == 0.12
    )


def test_format_of_0_2_0_keeps_bounds_and_words_missing():
    frame = pd.DataFrame({"x": ["<0.5", "far", "2"]})
    np.testing.assert_array_equal(
        parse_frame(frame, {"x": ColumnFormat("number")}, Diagnostics()).x, [np.nan, np.nan, 2]
    )


@pytest.mark.parametrize("dtype_backend", ["numpy_nullable", "pyarrow", None])
def test_native_columns_equal_their_text(dtype_backend, tmp_path):
    frame = pd.DataFrame({
        "flag": [True, False, None],
        "count": pd.array([1, None, 30], "Int64"),
        "amount": [Decimal("1.25"), Decimal("2.50"), None],
        "single": np.float32([0.5, 1.25, 3]),
        "colour": pd.Categorical(["red", None, "blue"]),
        "day": [date(2024, 1, 2), None, date(2024, 3, 4)],
        "instant": pd.date_range("2024", periods=3, freq="7h", tz="Asia/Tokyo"),
        "elapsed": pd.to_timedelta([61, None, 90061], "s"),
        "clock": [time(8, 30), time(17, 5, 1), None],
    })  # fmt: skip
    frame.to_csv(tmp_path / "table.csv", index=False)
    text = pd.read_csv(tmp_path / "table.csv", dtype="str", keep_default_na=False)
    if dtype_backend:
        frame.to_parquet(tmp_path / "table.parquet")
        frame = pd.read_parquet(tmp_path / "table.parquet", dtype_backend=dtype_backend)
    text_formats, expected = infer_formats(text, Diagnostics())
    formats, typed = infer_formats(frame, Diagnostics())
    for actual in (
        typed,
        parse_frame(frame, text_formats, Diagnostics()),
        parse_frame(text, formats, Diagnostics()),
    ):
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
