"""`data.exposure`, against a Poisson GLM with an offset and against known distributions."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK_ENGINES, expect_error, read_metadata, run_cli
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_poisson_deviance
from sklearn.pipeline import make_pipeline

import evorun
from evorun.data.data_settings import DataSettings
from evorun.experiment.exposure_suggestion import find_exposure_column
from evorun.metrics import METRICS, TargetData, create_loss
from evorun.models.count_distribution import CountDistribution
from evorun.tasks.table_loader import read_table

pytestmark = pytest.mark.filterwarnings("ignore::evorun.errors.DataNotice")


def create_policies(row_count, seed):
    """Return claim counts, mostly 0. Young drivers have both higher rates and shorter exposures."""
    rng = np.random.default_rng(seed)
    age, area = rng.uniform(18, 80, row_count).round(), rng.choice(["north", "south"], row_count)
    years = (rng.uniform(0.05, 1, row_count) * age / 50).round(3)
    mean = years * np.exp(0.3 - 0.03 * age + 0.6 * (area == "south"))
    return pd.DataFrame({"age": age, "area": area, "years": years, "y": rng.poisson(mean)})


def predict_offset_glm(train, test):
    def build_design(frame):
        return np.column_stack([np.ones(len(frame)), frame.age / 50, frame.area == "south"])

    design, coefficients = build_design(train), np.zeros(3)
    for _ in range(20):
        mean = train.years.to_numpy() * np.exp(design @ coefficients)
        coefficients += np.linalg.solve(design.T * mean @ design, design.T @ (train.y - mean))
    return test.years.to_numpy() * np.exp(build_design(test) @ coefficients)


def create_regressor(**parameters):
    defaults = {"generations": 1, "exposure": "years", "n_jobs": 1, "random_state": 0}
    return evorun.NeuralTreeRegressor(**defaults | parameters)


ENGINES = QUICK_ENGINES | {"edge": {"kind": "edge", "pool_size": 2, "reservoir": ["linear"]}}
POLICIES, NEW_POLICIES = create_policies(1500, seed=0), create_policies(4000, seed=1)


@pytest.fixture(scope="module", params=["edge", "tree"])
def run_path(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exposure")
    POLICIES.to_csv(directory / "policies.csv", index=False)
    data = {"path": str(directory / "policies.csv"), "target": "y", "exposure": "years"}
    spec = {"data": data, "engine": ENGINES[request.param]}
    evorun.run(spec, out=directory / "run", jobs=1)
    return directory / "run"


@pytest.mark.parametrize("metric", ["poisson", "tweedie", "gamma", "mse", "mae", "mape", "pinball"])
def test_weighted_rate_has_the_error_of_the_offset(metric):
    y, rate, exposure = np.random.default_rng(0).gamma(2, size=(3, 50))
    loss = create_loss(metric, y, quantile=0.8 if metric == "pinball" else None)
    assert type(loss) is METRICS[metric].loss_class
    weight = exposure**loss.scale_power
    rate_error = TargetData(y / exposure, loss, weight).compute_score(metric, rate[:, None])
    error = TargetData(y, loss).compute_score(metric, (rate * exposure)[:, None])
    assert rate_error * weight.mean() == pytest.approx(error)


def test_predictions_are_proportional_and_match_the_glm(run_path):
    model = evorun.load(run_path)
    predicted = model.predict(NEW_POLICIES)
    scaled = model.predict(NEW_POLICIES.assign(years=NEW_POLICIES.years * 1000))
    np.testing.assert_allclose(scaled, 1000 * predicted, 1e-6)
    assert model.predict(NEW_POLICIES.iloc[0].to_dict())[0] == pytest.approx(predicted[0])
    expected = predict_offset_glm(POLICIES, NEW_POLICIES)
    assert np.abs(predicted - expected).sum() < 0.1 * expected.sum()
    scores = evorun.evaluate(model, NEW_POLICIES).scores.new
    assert scores["poisson"] == pytest.approx(mean_poisson_deviance(NEW_POLICIES.y, predicted))
    assert not model.has_formula or model.formula().startswith("y = years * (")


def test_baselines_have_the_offset(run_path):
    table = pd.read_csv(run_path / "predictions.csv")
    test, train = POLICIES.iloc[table.row], POLICIES.drop(index=table.row)
    predictions = {
        "mean": test.years * train.y.sum() / train.years.sum(),
        "linear": predict_offset_glm(train, test),
        read_metadata(run_path)["spec"]["engine.kind"]: table.prediction,
    }
    scores = pd.read_csv(run_path / "metrics.csv").set_index("model").poisson
    for name, predicted in predictions.items():
        assert scores[name] == pytest.approx(mean_poisson_deviance(test.y, predicted), 1e-3)


def test_contributions_sum_to_the_prediction(run_path):
    table = evorun.load(run_path).explain(NEW_POLICIES[:5])
    np.testing.assert_allclose(table.iloc[:, 1:].sum(axis=1), table.prediction, 1e-5)
    assert not table.years.any()
    for row in read_metadata(run_path)["explained"]:
        parts = sum(part["contribution"] for part in row["parts"])
        assert row["base"] + parts + row["rest"] == pytest.approx(row["total"], 1e-4)


def test_intervals_of_counts_follow_the_exposure(run_path):
    model = evorun.load(run_path)
    lower, upper = model.predict_interval(NEW_POLICIES).T
    assert not lower.any() and 0.94 < np.mean(NEW_POLICIES.y <= upper) < 0.995
    fleet = {"age": 40, "area": "north", "years": 100.0}
    lower, upper = model.predict_interval(fleet)[0]
    mean = 100 * np.exp(0.3 - 0.03 * 40)
    assert mean / 3 < lower < mean < upper < 2 * mean and not lower % 1 and not upper % 1


def test_report_has_totals_and_provenance(run_path):
    table, metadata = pd.read_csv(run_path / "predictions.csv"), read_metadata(run_path)
    totals = metadata["actual_expected"]
    for segments in ([totals["total"]], totals["deciles"], totals["factors"]["age"]):
        sums = pd.DataFrame(segments)[["rows", "actual", "expected"]].sum()
        np.testing.assert_allclose(sums, [300, table.actual.sum(), table.prediction.sum()], 1e-5)
    south = table[POLICIES.area[table.row].to_numpy() == "south"]
    assert totals["factors"]["area"][1]["actual"] == pytest.approx(south.actual.sum())
    deciles = pd.DataFrame(totals["deciles"])
    assert (deciles.expected / deciles["size"]).is_monotonic_increasing
    page = (run_path / "report.html").read_text()
    assert page.index("Actual against expected") < page.index("Actual against predicted")
    assert hashlib.sha256((run_path.parent / "policies.csv").read_bytes()).hexdigest() in page
    assert metadata["provenance"]["started"][:10] in page and "proportional to &#39;years" in page


@pytest.mark.parametrize(("value", "issue"), [(0, "zero"), (-1, "negative"), (np.nan, "missing")])
def test_invalid_exposure_is_rejected(run_path, value, issue):
    frame = POLICIES[:50].copy()
    frame.loc[7, "years"] = value
    with expect_error(f"{issue}_exposure", "years", "row 8"):
        evorun.load(run_path).predict(frame)
    with expect_error(f"{issue}_exposure"):
        evorun.load(run_path).predict(frame.loc[7].to_dict())
    with expect_error(f"{issue}_exposure", "years", "row 8"):
        create_regressor().fit(frame.drop(columns="y"), frame.y)


def test_table_without_features_is_rejected_with_its_rate():
    with pytest.raises(evorun.errors.InputError) as excinfo:
        create_regressor().fit(POLICIES[["years"]], POLICIES.y)
    assert excinfo.value.code == "no_features"
    assert f"{POLICIES.y.sum() / POLICIES.years.sum():.4g}" in str(excinfo.value)


def test_unsupported_combinations_are_rejected():
    X, y = POLICIES[["age", "years"]], POLICIES.y
    with expect_error("invalid_metric"):
        create_regressor(metric="rmsle").fit(X, y)
    with expect_error("unused_key"):
        evorun.NeuralTreeClassifier(exposure="years").fit(X, y > 0)
    with expect_error("exposure_with_raw_member"):
        evorun.EDGERegressor(exposure="years", reservoir=[make_pipeline(Ridge())], n_jobs=1).fit(
            X, y
        )


@pytest.mark.parametrize("metric", ["gamma", "tweedie"])
def test_intervals_of_amounts_cover_short_and_long_exposures(metric):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=6000), "years": np.exp(rng.uniform(0, 4, 6000))})
    events = frame.years if metric == "gamma" else rng.poisson(frame.years / 4)
    y = rng.gamma(2 * events, np.exp(0.3 * frame.x))
    fitted = create_regressor(metric=metric).fit(frame[:3000], y[:3000])
    lower, upper = fitted.predict_interval(frame[3000:]).T
    is_covered = pd.Series((lower <= y[3000:]) & (y[3000:] <= upper))
    coverage = is_covered.groupby(pd.qcut(frame.years[3000:].to_numpy(), 3)).mean()
    assert coverage.between(0.83, 0.96).all() and lower.min() >= 0


def test_count_quantiles_match_scipy():
    counts, mean = CountDistribution(0.5, 0.02), np.geomspace(1e-3, 1e11, 400)
    odds = 0.5 + 0.02 * mean
    expected = stats.nbinom.ppf([[0.05], [0.95]], mean / odds, 1 / (1 + odds))
    actual = np.array(counts.compute_quantiles(mean, 0.9))
    np.testing.assert_array_equal(actual[expected < 100], expected[expected < 100])
    np.testing.assert_allclose(actual, expected, 0.01)


def test_count_distribution_recovers_the_dispersion():
    rng = np.random.default_rng(0)
    mean = np.exp(rng.uniform(-1, 6, 5000))
    odds = 2 + 0.05 * mean
    y = rng.negative_binomial(mean / odds, 1 / (1 + odds))
    counts = CountDistribution.from_counts(y, mean, np.full(5000, 1 / 5000))
    assert (counts.linear, counts.quadratic) == pytest.approx((2, 0.05), 0.15)


@pytest.mark.parametrize(
    ("names", "expected"),
    [({"years": "EarnedExposure"}, "EarnedExposure"), ({"years": "z", "age": "years"}, None)],
)
def test_exposure_is_found_by_name_and_proportionality(names, expected):
    table = read_table(DataSettings(target="y"), POLICIES.rename(columns=names))
    assert find_exposure_column(table) == expected


def test_init_suggests_the_exposure():
    frame = POLICIES.assign(y=np.random.default_rng(0).poisson(5 * POLICIES.years))
    frame.to_csv("claims.csv", index=False)
    run_cli("init", "claims.csv", "--target", "y")
    assert "# exposure: years" in Path("claims.yaml").read_text()
