import numpy as np
import pandas as pd
import pytest

from evorun.data.schema.column_formats import parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.drift import detect_shifts, fit_profiles, update_drift
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.format_inference import infer_formats


def create_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    days = pd.to_timedelta(np.random.default_rng(seed + 1).integers(0, 300, row_count), "D")
    return pd.DataFrame({
        "weight": rng.normal(70, 12, row_count),
        "income": rng.lognormal(10, 1.2, row_count),
        "change": rng.normal(0, 1, row_count),
        "claims": rng.lognormal(5, 1, row_count) * (rng.random(row_count) < 0.2),
        "month": rng.integers(1, 13, row_count),
        "patchy": np.where(rng.random(row_count) < 0.4, np.nan, rng.random(row_count)),
        "region": rng.choice(["north", "south", "east"], row_count, p=[0.6, 0.3, 0.1]),
        "shop": [f"shop{code}" for code in rng.zipf(1.5, row_count)],
        "day": pd.Timestamp(2000 + seed, 1, 1) + days,
    })  # fmt: skip


def detect_drift(training, *chunks):
    """Return the changes that `evaluate` reports, and the notices of `predict`."""
    formats, typed = infer_formats(training, Diagnostics())
    schema = Schema.from_frame(typed, formats)
    profiles, diagnostics = fit_profiles(schema.columns, typed), Diagnostics()
    for chunk in chunks:
        update_drift(
            schema.columns, profiles, parse_frame(chunk, schema.formats, Diagnostics()), diagnostics
        )
    changes = detect_shifts(schema.columns, profiles, diagnostics)
    return {shift.column: shift.change for shift in changes}, diagnostics.drift_notices


@pytest.mark.parametrize(("trained", "new"), [(60, 3000), (1000, 6), (1000, 40), (300, 300)])
def test_same_distribution_reports_no_drift(trained, new):
    assert not any(
        detect_drift(create_rows(trained, seed), create_rows(new, seed + 50))[0]
        for seed in range(4)
    )


@pytest.mark.parametrize(
    ("column", "altered", "change"),
    [
        ("weight", lambda values: values * 2.2, "range"),
        ("income", lambda values: values / 1000, "range"),
        ("change", lambda values: values / 100, "range"),
        ("claims", lambda values: values * 100, "range"),
        ("patchy", lambda values: np.nan, "missing"),
        ("day", lambda values: None, "missing"),
        ("region", lambda values: values.str[0], "levels"),
        ("shop", lambda values: "new " + values, "levels"),
    ],
)
def test_altered_column_is_reported(column, altered, change):
    new = create_rows(100, 1)
    new[column] = altered(new[column])
    changes, notices = detect_drift(create_rows(1000, 0), new)
    assert changes == {column: change}
    assert len(notices) == 1 and notices[0].startswith(repr(column))


def test_subpopulation_gives_no_predict_notice():
    changes, notices = detect_drift(
        create_rows(1000, 0), create_rows(200, 1).assign(month=1, region="east")
    )
    assert changes == {"month": "distribution", "region": "distribution"}
    assert not notices


def test_drift_accumulates_over_chunks():
    new = create_rows(600, 1).sort_values("patchy", na_position="first")
    assert detect_drift(create_rows(1000, 0), new[:200])[1]
    assert detect_drift(create_rows(1000, 0), new[:200], new[200:]) == ({}, [])
