"""Writes the stored runs of the current format: `python tests/write_stored_runs.py [NAME ...]`.

Run it before a format is released, and never afterwards: the runs then stand for those of users.
`commands.json` in each run lists commands by the file that holds their expected output.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import yaml
from conftest import ROOT
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from stored_runs import run_stored_command
from tiny_checkpoints import write_chronos, write_tabicl
from tiny_encoder import write_encoder

import evorun
from evorun.search.forecast import pretrained_pooling
from evorun.storage.model_io import FORMAT_VERSION

DESTINATION = ROOT / "tests" / "stored" / f"format{FORMAT_VERSION}"
# Large, and never read by evorun. The tests render them again.
OMITTED_FILES = ("report.html", "*.svg")
INPUT_ROW_COUNT = 16  # the last rows of a run's data, which `predict` gets
FUTURE_DAYS = 4
SMALL_BOOSTING = {"n_estimators": 6, "max_leaf_nodes": 4, "min_samples_leaf": 5}
MONTHLY_DATA = {"path": "months.csv", "target": "y", "steps": 3}
SMALL_TREE = {"generations": 2, "max_nodes": 9}


def make_mixed_table(rng, row_count=150):
    frame = pd.DataFrame({"size": rng.normal(20, 4, row_count).round(1)})
    frame["b"] = rng.normal(size=row_count).round(2)
    frame["shop"] = rng.choice(["North", "South", "Öst", "West"], row_count)
    frame["when"] = np.datetime64("2023-01-01") + rng.integers(365, size=row_count)
    words = rng.integers(12, size=(row_count, 6))
    frame["note"] = [" ".join(f"w{index}" for index in row) for row in words]
    signal = frame["size"] / 2 + frame.b**2 + 2 * (frame.shop == "North") + (words % 2).sum(1)
    frame["y"] = (signal + rng.normal(size=row_count) * np.exp(frame.b)).round(2)
    frame["grade"] = pd.qcut(frame.y, 3, ["low", "middle", "high"])
    frame["years"] = rng.uniform(0.2, 2, row_count).round(2)
    frame["claims"] = rng.poisson(frame.years * frame["size"] / 10)
    frame["sold"] = np.where(frame.y > frame.y.median(), "yes", "no")
    frame["city"] = [f"c{index % 45}" for index in range(row_count)]  # too many to one-hot encode
    return frame.assign(b=frame.b.mask(rng.random(row_count) < 0.1))


def make_feature_table(rng, row_count=700):
    """The target has a ratio, an effect for each pair of levels, and a wave over a plane."""
    frame = pd.DataFrame(rng.uniform(1, 3, (row_count, 4)).round(2), columns=[*"abuv"])
    shops, items = rng.integers(6, size=(2, row_count))
    y = 3 * np.sin(5 * frame.a / frame.b) + 2 * np.sin(4 * frame.u) * np.sin(4 * frame.v)
    y += rng.normal(0, 1.5, (6, 6))[shops, items]
    letters = np.array([*"ABCDEF"])
    return frame.assign(shop=letters[shops], item=letters[items], y=y.round(1))


def make_repeated_table(rng, distinct_count=50):
    frame = pd.DataFrame(rng.normal(size=(distinct_count, 3)).round(3), columns=[*"abc"])
    frame["y"] = (frame.a + rng.normal(size=distinct_count)).round(2)
    return frame.sample(3 * distinct_count, replace=True, random_state=rng)


def make_image_table(rng, row_count=60):
    """One scanner has all rows of the rare class, so a fold is trained on a single class."""
    frame = pd.DataFrame(rng.integers(5, size=(row_count, 16))).add_prefix("p")
    frame["scanner"] = np.arange(row_count) % 6
    frame["y"] = np.where(frame.scanner == 0, "lined", "plain")
    frame.loc[frame.scanner == 0, "p4":"p7"] += 9
    return frame


def make_enzyme_table(rng, row_count=40):
    frame = pd.DataFrame({"conc": np.geomspace(0.02, 2, row_count).round(3)})
    frame["state"] = np.resize(["treated", "untreated"], row_count)
    rate = np.where(frame.state == "treated", 210, 160) * frame.conc / (0.06 + frame.conc)
    return frame.assign(error=4.0, rate=rng.normal(rate, 4).round(1))


def make_sales_table(rng, day_count=90):
    """Daily sales over a holiday season. The item `bolt` is intermittent."""
    days = pd.date_range("2023-10-20", periods=day_count + FUTURE_DAYS)
    parts = []
    for store, item, level in (("A", "nut", 40), ("A", "bolt", 0.4), ("B", "nut", 25)):
        promo, price = rng.random(len(days)) < 0.15, rng.uniform(2, 4, len(days)).round(1)
        mean = level * (1 + 0.3 * (days.weekday == 5)) * (1 + promo) * (3 / price)
        mean *= np.where(days.strftime("%m-%d").isin(["12-25", "12-26", "01-01"]), 0.3, 1)
        columns = {"day": days, "store": store, "item": item, "aisle": item[0], "price": price}
        columns |= {"promo": 1 * promo, "out": 1 * (rng.random(len(days)) < 0.02)}
        parts.append(pd.DataFrame(columns | {"y": rng.poisson(mean)}))
    return pd.concat(parts).sort_values("day", kind="stable")


def make_monthly_table(rng, row_count=60):
    months = np.arange(row_count)
    y = 50 + months / 3 + 8 * np.sin(months * np.pi / 6) + rng.normal(size=row_count)
    frame = pd.DataFrame({"year": 2015 + months // 12, "month": months % 12 + 1, "y": y.round(1)})
    return frame.assign(period=[f"{2015 + index // 12}-M{index % 12 + 1:02}" for index in months])


def make_fiscal_table(rng, row_count=40):
    seasons = [f"{year}/{(year + 1) % 100:02}" for year in range(1950, 1950 + row_count)]
    return pd.DataFrame({"season": seasons, "y": (50 + rng.random(row_count).cumsum()).round(1)})


def make_reading_table(rng, row_count=240):
    times = pd.date_range("2024-01-01", periods=row_count, freq="8h")
    return pd.DataFrame({"time": times, "y": rng.normal(10 + times.weekday).round(1)})


TABLE_MAKERS = {
    "mixed": make_mixed_table,
    "features": make_feature_table,
    "repeated": make_repeated_table,
    "images": make_image_table,
    "enzyme": make_enzyme_table,
    "sales": make_sales_table,
    "months": make_monthly_table,
    "fiscal": make_fiscal_table,
    "readings": make_reading_table,
}


def select_mixed(target, *features, **keys):
    """Return the `data` of a spec that predicts `target` from `features` of the mixed table."""
    names = ["size", "b", "shop", "when", "note", "y", "grade", "years", "claims", "sold", "city"]
    dropped = [name for name in names if name not in (target, *features)]
    kinds = {
        name: kind for name, kind in (("note", "text"), ("city", "category")) if name in features
    }
    return {"path": "mixed.csv", "target": target, "drop": dropped, "columns": kinds} | keys


def build_graph_engine(*members, **keys):
    """Return an engine whose static graph pools all `members`, as (model, settings) pairs."""
    nodes = {f"n{i}": {"model": model, "settings": s} for i, (model, s) in enumerate(members)}
    *sources, sink = nodes
    graph = {"nodes": nodes, "edges": [[source, sink] for source in sources]}
    return {"kind": "edge", "graph": graph, "generations": 1} | keys


SPECS = {
    "graph_classes": {
        "data": select_mixed("grade", "size", "b", "shop", "when", "note"),
        "engine": build_graph_engine(
            ("knn", {"prepare": "relevance", "screen": 3}),
            ("svm", {"prepare": "range", "screen": 3}),
            ("mlp", {"width": 4, "layers": 1, "epochs": 3, "prepare": "steps", "screen": 3}),
            ("random_forest", {"n_estimators": 3, "max_depth": 3, "prepare": "raw"}),
            ("sparse_linear", {}),
            ("linear", {"prepare": "rank", "screen": 3}),
            ("discriminant", {"prepare": "whiten", "screen": 3}),
            ("gradient_boosting", SMALL_BOOSTING | {"prepare": "pairs"}),
            folds=1,
        ),
        "costs": {"high": {"low": 5}},
    },
    "graph_numbers": {
        "data": select_mixed("y", "size", "b", "shop"),
        "engine": build_graph_engine(
            ("gaussian_process", {}),
            ("single_index", {}),
            ("decision_tree", {"max_depth": 3, "prepare": "raw", "categorical_features": [1]}),
            ("edge", {"pool_size": 1, "generations": 1}),
            ("sklearn.linear_model.Ridge", {}),
            (
                "gradient_boosting",
                SMALL_BOOSTING
                | {
                    "learns_from": [
                        {"model": "linear", "carries": "residual"},
                        {"model": "neural_tree", "settings": SMALL_TREE, "carries": "units"},
                    ]
                },
            ),
            folds=2,
        ),
    },
    "graph_features": {
        "data": {"path": "features.csv", "target": "y"},
        "engine": {
            "kind": "edge",
            "reservoir": ["linear", {"model": "gradient_boosting", "settings": SMALL_BOOSTING}],
            "pool_size": 6,
            "generations": 1,
            "max_nodes": 2,
        },
    },
    "graph_repeats": {
        "data": {"path": "repeated.csv", "target": "y"},
        "engine": build_graph_engine(("linear", {})),
    },
    "graph_exposure": {
        "data": select_mixed(
            "claims", "size", "city", "years", exposure="years", monotone={"size": "increasing"}
        ),
        "engine": build_graph_engine(
            ("linear", {}), ("gradient_boosting", SMALL_BOOSTING), folds=2
        ),
    },
    "graph_images": {
        "data": {"path": "images.csv", "target": "y", "image": [4, 4], "group": "scanner"},
        "engine": build_graph_engine(
            ("linear", {"prepare": "gradients"}), ("gradient_boosting", SMALL_BOOSTING), folds=2
        ),
        "refit": False,
    },
    "graph_text_encoder": {
        "data": select_mixed("sold", "size", "note"),
        "engine": build_graph_engine(("text_linear", {}), folds=1, pretrained="weights/encoder"),
    },
    "graph_tabicl": {
        "data": select_mixed("sold", "size", "b"),
        "engine": build_graph_engine(("tabicl", {}), folds=1, pretrained="weights/tabicl"),
    },
    "formula_template": {
        "data": {
            "path": "enzyme.csv",
            "target": "rate",
            "sigma": "error",
            "units": {"conc": "mol/l", "rate": "1/s"},
        },
        "engine": {
            "kind": "tree",
            "generations": 2,
            "template": "Vmax * conc / (K + conc)",
            "per_group": {"state": ["Vmax"]},
        },
    },
    "formula_classes": {  # a budget makes it keep its checkpoint
        "data": select_mixed("sold", "size", "b", "shop", monotone={"size": "increasing"}),
        "engine": {"kind": "tree", "generations": 3, "operators": []},
        "budget": {"seconds": 600},
    },
    "lags_paper": {
        "data": {"path": "readings.csv", "target": "y", "time": "time", "resample": "D", "lags": 3},
        "engine": {"kind": "tree", "preset": "paper", "population": 10, "generations": 2},
    },
    "forecast_hierarchy": {
        "data": {
            "path": "sales.csv",
            "target": "y",
            "time": "day",
            "hierarchy": ["store", "item"],
            "steps": FUTURE_DAYS,
            "known_ahead": ["price", "promo"],
            "holidays": "DE",
            "static": ["aisle"],
            "mask": "out",
        },
        "engine": build_graph_engine(
            ("smoothing", {}), ("linear", {}), ("gradient_boosting", SMALL_BOOSTING)
        ),
    },
    "forecast_chronos": {
        "data": MONTHLY_DATA | {"time": ["year", "month"], "drop": ["period"]},
        "engine": {
            "kind": "edge",
            "pool_size": 2,
            "generations": 1,
            "pretrained": "weights/chronos",
        },
    },
    "forecast_months": {
        "data": MONTHLY_DATA | {"time": "period", "drop": ["year", "month"]},
        "engine": build_graph_engine(("seasonal_naive", {}), ("autoregression", {})),
    },
    "forecast_fiscal": {
        "data": {"path": "fiscal.csv", "target": "y", "time": "season", "steps": 3},
        "engine": {"kind": "tree", "generations": 2},
    },
}


def write_inputs():
    for name, make_table in TABLE_MAKERS.items():
        frame = make_table(np.random.default_rng(0))
        if name == "sales":
            is_future = frame.day > frame.day.max() - pd.Timedelta(days=FUTURE_DAYS)
            frame[is_future].drop(columns=["out", "y"]).to_csv("sales_future.csv", index=False)
            frame = frame[~is_future]
        frame.to_csv(f"{name}.csv", index=False)
    write_encoder(Path("weights/encoder"))
    write_tabicl("weights/tabicl", max_classes=4)
    write_chronos("weights/chronos", version=2)


def write_run(name):
    data = SPECS[name]["data"]
    spec_path = Path(f"{name}.yaml")
    spec_path.write_text(yaml.safe_dump(SPECS[name], sort_keys=False))
    # Random weights would get no trust, and so would not be saved.
    with patch.object(pretrained_pooling, "fit_weight", return_value=0.5):
        evorun.run(spec_path, out=name, jobs=1, allow=["sklearn"])
    commands = {}
    if "time" in data:
        future = ["--future", "sales_future.csv"] if "known_ahead" in data else []
        commands["expected_forecast.csv"] = ["forecast", name, "--quantiles", "0.8", *future]
    write_expected_outputs(name, data["path"], commands)


def write_estimator(name):
    """Save a model whose member reads the unencoded columns. No spec can name such a member."""
    frame = pd.read_csv("mixed.csv")
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), ["size"])), Ridge())
    arguments = {"pool_size": 1, "generations": 1, "random_state": 0, "n_jobs": 1}
    estimator = evorun.EDGERegressor("paper", reservoir=[pipeline], **arguments)
    estimator.fit(frame[["size", "shop"]], frame.y).save(f"{name}/model")
    write_expected_outputs(name, "mixed.csv", {})


def write_expected_outputs(name, data_path, commands):
    header, *rows = Path(data_path).read_text().splitlines(keepends=True)
    Path(name, "input.csv").write_text("".join([header, *rows[-INPUT_ROW_COUNT:]]))
    commands = commands | {"expected.csv": ["predict", name, f"{name}/input.csv"]}
    for file_name, arguments in commands.items():
        Path(name, file_name).write_text(run_stored_command(Path.cwd(), arguments))
    Path(name, "commands.json").write_text(json.dumps(commands) + "\n")


def remove_machine_paths(directory):
    """Make paths relative to their run. A model finds its weights by `EVORUN_WEIGHTS`."""
    for path in (path for path in directory.rglob("*") if path.is_file()):
        content = path.read_bytes()
        if path.suffix in (".json", ".yaml", ".html", ".md", ".csv"):
            replacement = b"/absent" if path.name == "model.json" else b".."
            content = content.replace(bytes(directory), replacement)
            path.write_bytes(content)
        for prefix in (directory, ROOT, sys.prefix):
            assert str(prefix).encode() not in content, f"{path} names {prefix}"


def main(names):
    """Without `names`, replace the whole directory."""
    with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
        write_inputs()
        for name in names or [*SPECS, "estimator_pipeline"]:
            print(name, flush=True)
            (write_run if name in SPECS else write_estimator)(name)
        remove_machine_paths(Path.cwd())
        for path in [DESTINATION / name for name in names] or [DESTINATION]:
            shutil.rmtree(path, ignore_errors=True)
        ignored = shutil.ignore_patterns(*OMITTED_FILES, *(f"{name}.yaml" for name in SPECS))
        shutil.copytree(Path.cwd(), DESTINATION, ignore=ignored, dirs_exist_ok=True)


if __name__ == "__main__":
    main(sys.argv[1:])
