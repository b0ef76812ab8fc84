"""Measure what `monotone` costs, against the free graph and a monotone LightGBM.

Usage: python monotone.py [PART ...] [SET ...] [--seconds N] [--seed N], where PART is one of
`monotone`, `free` and `lightgbm`. The whole benchmark takes about three minutes on two cores.
"""

import argparse
import warnings
from importlib.metadata import version
from unittest import mock

import suites
from peers import encode_categories, run_bagged_lightgbm
from suites import CLASS_TABLES, load_table, read_scores, score_model, split_table, store_scores

import evorun

# The increasing and the decreasing columns. For classes, they are about a good credit outcome.
CONSTRAINTS = {
    "heloc": (
        "ExternalRiskEstimate MSinceOldestTradeOpen MSinceMostRecentTradeOpen AverageMInFile "
        "NumSatisfactoryTrades PercentTradesNeverDelq MSinceMostRecentDelq "
        "MSinceMostRecentInqexcl7days",
        "NumTrades60Ever2DerogPubRec NumTrades90Ever2DerogPubRec NumTradesOpeninLast12M "
        "NumInqLast6M NetFractionRevolvingBurden NetFractionInstallBurden "
        "NumBank2NatlTradesWHighUtilization",
    ),
    "credit_data": ("Seniority Income Assets", "Expenses Debt Amount"),
    "insurance": ("age bmi children", ""),
    "saratoga": ("lotSize landValue livingArea bathrooms", "age"),
}
PARTS = ("monotone", "free", "lightgbm")


def get_constraints(name):
    increasing, decreasing = (names.split() for names in CONSTRAINTS[name])
    return dict.fromkeys(increasing, "increasing") | dict.fromkeys(decreasing, "decreasing")


def load_without_leak(name):
    """Restore heloc's missing values. Its copy imputes each class's mean, the only non-integers."""
    frame = load_table(name)
    return frame.mask(frame % 1 != 0) if name == "heloc" else frame


@mock.patch.object(suites, "load_table", load_without_leak)
def measure_part(part, name, seed, seconds):
    x, y, x_test, y_test = split_table(name, seed)
    constraints = get_constraints(name)
    if part == "lightgbm":
        signs = {"increasing": 1, "decreasing": -1, None: 0}
        columns = encode_categories(name, x, x_test)[0]
        directions = [signs[constraints.get(column)] for column in columns]
        return run_bagged_lightgbm(name, seed, monotone_constraints=directions)
    estimator = evorun.EDGEClassifier if name in CLASS_TABLES else evorun.EDGERegressor
    monotone = constraints if part == "monotone" else None
    model = estimator(time_budget=seconds, n_jobs=2, random_state=seed, monotone=monotone)
    return score_model(model.fit(x, y), name, x_test, y_test) | {"budget": seconds}


def print_ratios():
    scores = read_scores("monotone")
    for key in [key for key in scores if key.startswith("monotone/")]:
        metric = "log_loss" if "log_loss" in scores[key] else "mse"
        others = {part: scores.get(key.replace("monotone", part, 1)) for part in PARTS[1:]}
        ratios = [f"{scores[key][metric] / s[metric]:.3f} of {p}" for p, s in others.items() if s]
        print(f"{key}: {scores[key][metric]:.4g},", ", ".join(ratios))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*PARTS, *CONSTRAINTS])
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    versions = f"evorun {evorun.__version__}, LightGBM {version('lightgbm')}"
    for name in [name for name in CONSTRAINTS if name in arguments.names] or CONSTRAINTS:
        for part in [part for part in PARTS if part in arguments.names] or PARTS:
            result = measure_part(part, name, arguments.seed, arguments.seconds)
            store_scores("monotone", versions, f"{part}/{name}/{arguments.seed}", result)
    print_ratios()
