"""Run one peer, in its own environment, on every set for which it has no stored score yet.

Usage: python peers.py PEER [SET...], where PEER is one of PEERS. A set may name a split: `loans/0`.
The set `headline` is those of the README's table, which run again if stored on other hardware.
"""

import sys
import tempfile
import time
from importlib.metadata import version

import laws
import numpy as np
import pandas as pd
from suites import (
    CLASS_TABLES,
    FORMULA_TABLES,
    FORMULA_TUNING_TABLES,
    NUMBER_TABLES,
    SPARSE_TABLES,
    STACKED_TABLES,
    SUITES,
    TEXT_COLUMNS,
    TUNING_TABLES,
    compute_class_scores,
    compute_mse,
    describe_hardware,
    read_origins,
    score_model,
    split_table,
    store_scores,
)

CLASSES = SUITES["classic"] + SUITES["business"]
LIGHTGBM_TABLES = [name for name in CLASS_TABLES + NUMBER_TABLES if name != "reviews"]  # only text


def expand_to_all_classes(probabilities, classes, y):
    frame = pd.DataFrame(np.asarray(probabilities), columns=list(classes))
    return frame.reindex(columns=range(y.max() + 1), fill_value=0.0)


def run_autogluon(name, seed, time_limit=60, **stacking):
    from autogluon.tabular import TabularPredictor

    x, y, x_test, y_test = split_table(name, seed)
    numeric = name in NUMBER_TABLES
    kind = "regression" if numeric else "binary" if y.nunique() == 2 else "multiclass"
    metric = "mean_squared_error" if numeric else "log_loss"
    with tempfile.TemporaryDirectory() as directory:
        model = TabularPredictor("target", kind, metric, path=directory, verbosity=0)
        rows = x.assign(target=y)
        model.fit(rows, presets="best_quality", time_limit=time_limit, num_cpus=2, **stacking)
        if numeric:
            return {"mse": compute_mse(y_test, model.predict(x_test))}
        probabilities = model.predict_proba(x_test)
        return compute_class_scores(
            y_test, expand_to_all_classes(probabilities, probabilities.columns, y)
        )


def run_autogluon_stacked(name, seed):
    return run_autogluon(name, seed, time_limit=240, num_stack_levels=1, dynamic_stacking=False)


def convert_dates(x):
    return x.assign(**{name: x[name].astype("int64") / 1e18 for name in x.select_dtypes("M")})


def run_sparse_linear(name, seed):
    """One-hot ridge, or logistic regression with TF-IDF. Its penalty is cross-validated."""
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    x, y, x_test, y_test = split_table(name, seed)
    text = TEXT_COLUMNS.get(name)
    x, x_test = (convert_dates(part).fillna({text: ""}) for part in (x, x_test))
    numbers = list(x.select_dtypes("number"))
    steps = [
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), numbers),
        (OneHotEncoder(handle_unknown="ignore"), [c for c in x if c not in (*numbers, text)]),
    ]
    if text:
        steps.append((TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), text))
    encoder = make_column_transformer(*steps, sparse_threshold=1)
    if name in NUMBER_TABLES:
        model, grid, scoring = Ridge(), {"alpha": [1, 3, 10, 30, 100]}, "neg_mean_squared_error"
    else:
        model, grid, scoring = LogisticRegression(max_iter=300), {"C": [1, 3, 10]}, "neg_log_loss"
    model = make_pipeline(encoder, GridSearchCV(model, grid, scoring=scoring, cv=3)).fit(x, y)
    return score_model(model, name, x_test, y_test)


def encode_categories(name, x, x_test):
    """Return both parts with shared categories, and without text."""
    both = convert_dates(pd.concat([x, x_test])).drop(columns=TEXT_COLUMNS.get(name, []))
    both = both.astype(dict.fromkeys(both.select_dtypes(exclude="number"), "category"))
    return both[: len(x)], both[len(x) :]


def run_lightgbm(name, seed):
    """With its defaults, and its own handling of categories. It cannot read text."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    x, y, x_test, y_test = split_table(name, seed)
    x, x_test = encode_categories(name, x, x_test)
    model = (LGBMRegressor if name in NUMBER_TABLES else LGBMClassifier)(verbosity=-1, n_jobs=1)
    return score_model(model.fit(x, y), name, x_test, y_test)


def run_bagged_lightgbm(name, seed, **parameters):
    """The mean of five fold models, each stopped early on its fold, with fixed settings."""
    import lightgbm
    from sklearn.model_selection import KFold, StratifiedKFold

    x, y, x_test, y_test = split_table(name, seed)
    x, x_test = encode_categories(name, x, x_test)
    numeric = name in NUMBER_TABLES
    estimator = lightgbm.LGBMRegressor if numeric else lightgbm.LGBMClassifier
    settings = {"learning_rate": 0.06, "num_leaves": 64 if len(x) > 10_000 else 24, "n_jobs": 1}
    settings |= parameters
    outputs = []
    folds = (KFold if numeric else StratifiedKFold)(5, shuffle=True, random_state=seed)
    for train, held_out in folds.split(x, y):
        model = estimator(n_estimators=1000, verbosity=-1, early_stopping_round=30, **settings)
        model.fit(x.iloc[train], y.iloc[train], eval_X=x.iloc[held_out], eval_y=y.iloc[held_out])
        outputs.append(model.predict(x_test) if numeric else model.predict_proba(x_test))
    output = np.mean(outputs, 0)
    return {"mse": compute_mse(y_test, output)} if numeric else compute_class_scores(y_test, output)


def run_release(name, seed):
    """An earlier release of evorun, at 15 s."""
    import evorun

    x, y, x_test, y_test = split_table(name, seed)
    estimator = evorun.EDGEClassifier if name in CLASS_TABLES else evorun.EDGERegressor
    model = estimator(time_budget=15, n_jobs=2, random_state=seed).fit(x, y)
    return score_model(model, name, x_test, y_test)


def run_flaml(name, seed):
    from flaml import AutoML

    x, y, x_test, y_test = split_table(name, seed)
    model = AutoML(task="classification", metric="log_loss", n_jobs=2, seed=seed, verbose=0)
    model.fit(x, y, time_budget=30)
    return compute_class_scores(
        y_test, expand_to_all_classes(model.predict_proba(x_test), model.classes_, y)
    )


def run_tpot(name, seed):
    from tpot import TPOTClassifier

    x, y, x_test, y_test = split_table(name, seed)
    # TPOT takes numbers only.
    both = pd.get_dummies(pd.concat([x, x_test]), dtype=float)
    both = both.fillna(both[: len(x)].median()).to_numpy()
    model = TPOTClassifier(
        scorers=["neg_log_loss"],
        cv=5,
        max_time_mins=0.5,
        max_eval_time_mins=0.25,
        n_jobs=2,
        random_state=seed,
        verbose=0,
    )
    model.fit(both[: len(x)], y.to_numpy())
    return compute_class_scores(
        y_test, expand_to_all_classes(model.predict_proba(both[len(x) :]), model.classes_, y)
    )


def run_operon(name, seed):
    """With evorun's operators. Columns are scaled and not centred, which would hide a law."""
    from pyoperon.sklearn import SymbolicRegressor

    is_law = name not in FORMULA_TABLES
    if is_srsd := name in laws.load_srsd():
        parts = laws.generate_srsd_case(name)
    else:
        parts = laws.generate_case(name) if is_law else split_table(name, seed)
    x, y, x_test, y_test = (np.array(part, float) for part in parts)
    scale = np.where(x.std(0) > 0, x.std(0), 1.0)
    if is_srsd:  # targets range from 1e-60 to 1e60, and Operon computes in float32
        y, y_test = y / np.median(np.abs(y[y != 0])), y_test / np.median(np.abs(y[y != 0]))
    model = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,exp,log,sqrt,square,sin,cos,tanh,constant,variable",
        max_time=10,
        n_threads=2,
        max_length=50,
        optimizer_iterations=5,
        generations=10**6,
        max_evaluations=10**12,
        epsilon=1e-12,
        random_state=seed,
    ).fit(x / scale, y / y.std())
    prediction = model.predict(x_test / scale).astype(float) * y.std()
    # A row outside the formula's domain gets the mean, so that it does not void the whole score.
    prediction = np.where(np.isfinite(prediction), prediction, y.mean())
    weights = int(model.model_.CoefficientsCount)
    if is_srsd:
        error = laws.compute_relative_error(y_test, prediction)
        return {"is_recovered": error < laws.MAX_RELATIVE_ERROR, "error": error, "weights": weights}
    if is_law:
        return {
            "unexplained": laws.compute_unexplained_variance(y_test, prediction),
            "weights": weights,
        }
    return {"mse": compute_mse(y_test, prediction), "weights": weights}


def list_operon_laws():
    suites = laws.load_suites()
    names = [*suites["confirmation"], *suites["other fields"]]
    return [f"{name}/{condition}" for name in names for condition in ("clean", "noisy")]


PEERS = {
    "autogluon": (run_autogluon, "autogluon.tabular", CLASS_TABLES + NUMBER_TABLES, 2),
    "autogluon_stacked": (run_autogluon_stacked, "autogluon.tabular", STACKED_TABLES, 1),
    "sparse_linear": (run_sparse_linear, "scikit-learn", SPARSE_TABLES, 2),
    "lightgbm": (run_lightgbm, "lightgbm", SPARSE_TABLES, 2),
    "bagged_lightgbm": (run_bagged_lightgbm, "lightgbm", LIGHTGBM_TABLES, 2),
    "evorun_0_1": (run_release, "evorun", CLASS_TABLES + NUMBER_TABLES, 2),
    "evorun_0_2": (run_release, "evorun", CLASS_TABLES + NUMBER_TABLES, 2),
    "flaml": (run_flaml, "flaml", CLASSES, 1),
    "tpot": (run_tpot, "tpot", CLASSES, 1),
    "operon": (run_operon, "pyoperon", FORMULA_TABLES, 2),
    "operon_srsd": (run_operon, "pyoperon", list(laws.load_srsd()), 1),
    "operon_laws": (run_operon, "pyoperon", list_operon_laws(), 1),
}

if __name__ == "__main__":
    peer, *chosen = sys.argv[1:]
    run, package, names, seeds = PEERS[peer]
    origins = read_origins(peer)
    if chosen == ["headline"]:
        tuning = FORMULA_TUNING_TABLES if peer == "operon" else TUNING_TABLES
        chosen = [name for name in names if name not in tuning]
        origins = {key: o for key, o in origins.items() if o[1] == describe_hardware()}
    for requested in chosen or names:
        name, _, only = requested.partition("/") if requested not in names else (requested, "", "")
        for seed in [int(only)] if only else range(seeds):
            if (key := f"{name}/{seed}") in origins:
                continue
            began, used = time.perf_counter(), time.process_time()
            try:
                scores = run(name, seed)
            except Exception as error:  # a peer that fails on a set is a result too
                scores = {"failed": type(error).__name__}
                print(error, file=sys.stderr)
            scores["seconds"] = round(time.perf_counter() - began, 1)
            scores["cpu_seconds"] = round(time.process_time() - used, 1)
            store_scores(peer, version(package), key, scores)
            print(peer, key, str(scores)[:120], flush=True)
