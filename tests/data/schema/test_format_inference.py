import numpy as np
import pandas as pd
import pytest
from conftest import expect_error

from evorun.data.schema.column_formats import ColumnFormat, parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats


def infer_column(cells, **options):
    """Return the inferred format, values and notices, after checking that parsing agrees."""
    frame, diagnostics = pd.DataFrame({"x": cells}), Diagnostics()
    formats, typed = infer_formats(frame, diagnostics, **options)
    pd.testing.assert_frame_equal(parse_frame(frame, formats, Diagnostics()), typed)
    return formats["x"], typed.x, " ".join(diagnostics.format_notices())


@pytest.mark.parametrize("copies", [1, 100])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "12,000", "7"], [1234.5, 12000, 7]),
        (["1.234,5", "12.000", "7"], [1234.5, 12000, 7]),
        (["576 895,90", "1\u00a0200,125"], [576895.9, 1200.125]),
        (["$1,200.50", "($3.10)", "-$4"], [1200.5, -3.1, -4]),
        (["\u22125", "6-", "1 234"], [-5, -6, 1234]),
        (["5 kg", "6.5 kg", "n/a"], [5, 6.5, np.nan]),
        (["12%", "1e-3%", "#DIV/0!"], [12, 0.001, np.nan]),
        (["950", "1.2k", "15k"], [950, 1200, 15000]),
        (["950K", "1.2M", "2m"], [950e3, 1.2e6, 2e6]),
        (["$950", "$1.2k", "$3k"], [950, 1200, 3000]),
        (["950 views", "1.2K views"], [950, 1200]),
        (["1.8m", "1.75", "190 cm", "2m"], [1.8, 1.75, 1.9, 2]),
        (["300 K", "280 K"], [300, 280]),
        (["500 g", "1.2 kg", "2 kg"], [0.5, 1.2, 2]),
        (["15%", "0.12", "30%"], [0.15, 0.12, 0.3]),
        (["15%", 0.12, "30%"], [0.15, 0.12, 0.3]),
        (["1.5e30", "2.5e30", "9e29"], [1.5e30, 2.5e30, 9e29]),
        ([1.074, "2,5", "3.000"], [1.074, 2.5, 3000]),
    ],
)
def test_formatted_numbers(cells, expected, copies):
    values = infer_column(cells * copies)[1]
    np.testing.assert_array_equal(values, expected * copies)


def test_magnitude_in_last_row_is_parsed():
    assert infer_column([*map(str, range(5000)), "6k"])[1].iloc[-1] == 6000


def test_number_without_unit_gives_a_note():
    assert "'kg'" in infer_column(["950", "1.2 kg", "3 kg"])[2]


def test_ambiguous_comma_requires_data_decimal():
    cells = ["1,234", "2,500", "3,125"]
    with expect_error("ambiguous_decimal"):
        infer_column(cells)
    assert infer_column(cells, decimal=",")[1].tolist() == [1.234, 2.5, 3.125]


def test_parse_frame_uses_the_stored_decimal_mark():
    formats = {"km": ColumnFormat("number", ",")}
    assert (
        parse_frame(pd.DataFrame({"km": ["5.000"], "v": ["2.1"]}), formats, Diagnostics()).km[0]
        == 5000
    )
    assert parse_frame(
        pd.DataFrame({"km": ["5.000", "2.5"]}), formats, Diagnostics()
    ).km.tolist() == [5000, 2.5]


def test_date_pattern_is_inferred_if_unique():
    def parse_first_date(*dates, date_format=None):
        return str(infer_column(dates, date_format=date_format)[1][0].date())

    assert parse_first_date("03/04/16", "13/04/16") == "2016-04-03"
    assert parse_first_date("03/04/16", "03/14/16") == "2016-03-04"
    assert parse_first_date("03/04/16", "13/04/16 10:30", "14/04/16 9:05 PM") == "2016-04-03"
    assert parse_first_date("03/04/16", "05/04/16", date_format="%d/%m/%y") == "2016-04-03"
    assert parse_first_date("2019-W02", "2019-W03", date_format="%Y-W%W") == "2019-01-14"
    with expect_error("ambiguous_date"):
        parse_first_date("03/04/16", "05/04/16")


def test_date_with_other_pattern_is_counted():
    diagnostics = Diagnostics()
    actual = parse_frame(
        pd.DataFrame({"d": ["12/25/2024"]}),
        {"d": ColumnFormat("date", pattern="%d/%m/%Y")},
        diagnostics,
    )
    assert actual.d[0] == pd.Timestamp("2024-12-25") and diagnostics.counts.total() == 1


@pytest.mark.parametrize("pattern", ["%Y-%Q", "%d/%d/%Y", "dd/mm/yyyy", "%Y-%", "%V", "%s"])
def test_invalid_date_format_is_rejected(pattern):
    with expect_error("invalid_date_format"):
        infer_column(["2024-01-02"], date_format=pattern)


def test_only_declared_codes_are_missing():
    cells = [*np.linspace(0, 50, 100), -999, -999]
    assert infer_column(cells)[1].tolist() == cells
    assert infer_column(cells, missing=[-999])[1].isna().sum() == 2
    assert infer_column(cells, missing=[-999], exact_columns=["x"])[1].min() == -999
    assert infer_column(cells, missing=[0])[1].isna().tolist() == [True] + [False] * 101
    assert infer_column(np.float32([1, -999.9]), missing=[-999.9])[1].isna().tolist() == [
        False,
        True,
    ]


def test_key_columns_keep_na_levels():
    values = infer_column(["NA", "EU", "null", ""], key_columns=["x"])[1]
    assert values.isna().tolist() == [False, False, False, True]


@pytest.mark.parametrize("dtype", ["str", "Int64", object])
def test_long_codes_remain_distinct(dtype):
    ids = [1234567890123456789, 1234567890123456790, None] * 5
    column_format, values, _ = infer_column(pd.Series(ids, dtype=object).astype(dtype))
    assert column_format.kind == "category" and values[:2].tolist() == [
        str(code) for code in ids[:2]
    ]


def test_declared_words_are_missing():
    column_format, values, notices = infer_column(
        ["1", "N.D.", "2", " n.d.", "-1"], missing=["n.d.", "-1"]
    )
    assert column_format.kind == "number" and values.dropna().tolist() == [1, 2] and not notices
    assert infer_column(["red", "Unknown"], missing=["unknown"])[1].isna().tolist() == [False, True]


@pytest.mark.parametrize("code", ["9999-12-31", "9999-12-31T23:59:59Z", "0001-01-01T00:00+09:00"])
def test_first_and_last_calendar_years_are_missing_only_if_declared(code):
    cells = ["2024-01-02T10:00Z", "2024-03-04", code]
    assert infer_column(cells, timezone="Asia/Tokyo")[1].dt.year[2] == int(code[:4])
    assert infer_column(cells, missing=[code])[1].isna().tolist() == [False, False, True]
