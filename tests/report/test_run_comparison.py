"""Methods compared over several data sets."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import (
    QUICK_ENGINES,
    expect_error,
    make_classification_frame,
    make_regression_frame,
    read_metadata,
    read_scores,
    run_cli,
)

import evorun
from evorun.report.rank_tests import (
    compute_critical_difference,
    compute_ranks,
    describe_significance,
    run_signed_rank_test,
)
from evorun.report.run_comparison import (
    ScoredRun,
    assign_methods,
    compare_methods,
    compare_side_by_side,
    group_by_data_set,
)
from evorun.report.text_tables import to_markdown

# Demšar (2006), table 6: AUC in thousandths. His ranks show that the two 975s were not a tie.
AUC = pd.DataFrame({
    "C4.5": [763, 599, 954, 628, 882, 936, 661, 583, 775, 1000, 940, 619, 972, 957],
    "+m": [768, 591, 971, 661, 888, 931, 668, 583, 838, 1000, 962, 666, 981, 978],
    "+cf": [771, 590, 968, 654, 886, 916, 609, 563, 866, 1000, 965, 614, 975.1, 946],
    "+m+cf": [798, 569, 967, 657, 898, 931, 685, 625, 875, 1000, 962, 669, 975, 970],
})  # fmt: skip


def test_rank_tests_match_demsar_example():
    losses = 1000 - AUC
    ranks = compute_ranks(losses)["mean rank"]
    assert list(ranks) == pytest.approx([3.143, 2.0, 2.893, 1.964], abs=1e-3)
    assert compute_ranks(losses[["C4.5", "+m"]]).loc["+m"].tolist()[1:] == [10, 2, 2]
    assert run_signed_rank_test((AUC["+m"] - AUC["C4.5"]).to_numpy())[0] == 12
    assert compute_critical_difference(4, 14) == pytest.approx(1.25, abs=0.005)
    # His 9.28 has no correction for ties, of which there are three pairs and one of all four.
    corrected = 9.2786 / (1 - (3 * 6 + 60) / (14 * 60))
    output = describe_significance(losses)
    assert f"χ² = {corrected:.2f}" in output and "no pair" in output


def test_significance_requires_six_data_sets_and_ignores_units():
    losses = pd.DataFrame({"a": [1.0, 2, 3, 4, 5, 6], "b": 7.0})
    assert "p = 0.031. The better method is a." in describe_significance(losses)  # 2 / 2**6
    assert "The better method is a." in describe_significance(losses[["b", "a"]])
    assert "Too few data sets" in describe_significance(losses[:5])
    assert "tie on every" in describe_significance(losses.assign(b=losses.a))
    assert describe_significance(losses.assign(c=8.0)).endswith("\na is better than c.")
    losses.loc[6] = [7.1, 7.0]
    assert describe_significance(
        losses.mul([1, 1, 1, 1, 1, 1, 1e6], axis=0)
    ) == describe_significance(losses)


@pytest.mark.parametrize("seed", range(5))
def test_win_counts_match_pairwise_comparison(seed):
    losses = np.random.default_rng(seed).integers(3, size=(7, 4))
    signs = np.sign(losses[:, None, :] - losses[:, :, None])
    wins, ties, defeats = ((signs == sign).sum((0, 2)) for sign in (1, 0, -1))
    ranks = compute_ranks(pd.DataFrame(losses))
    assert ranks[["wins", "ties", "losses"]].to_numpy().T.tolist() == [
        list(wins),
        list(ties - 7),
        list(defeats),
    ]


def create_run(data, kind, metric, values, seed=0, **keys):
    spec = {"data.name": data, "engine.kind": kind, "metric": metric, "seed": seed} | keys
    digest = f"{data} {seed}".encode()
    return ScoredRun(data + kind, spec, pd.DataFrame({metric: values}), [], data, digest)


def format_comparison(*runs):
    sets = group_by_data_set(list(runs))
    return " ".join(to_markdown(compare_methods(sets, assign_methods(sets))).split())


def test_repeats_are_averaged_and_excluded_data_sets_are_reported():
    output = format_comparison(
        create_run("p", "edge", "accuracy", [0.9, 0.5]),
        create_run("p", "tree", "accuracy", [0.8, 0.8]),
        create_run("q", "edge", "rmse", [1.0]),
        create_run("q", "edge", "rmse", [5.0], seed=1),
        create_run("q", "tree", "rmse", [2.0]),
        create_run("q", "tree", "rmse", [2.0], seed=1),
        create_run("lacking", "edge", "rmse", [1.0]),
        create_run("unpaired", "edge", "rmse", [1.0]),
        create_run("unpaired", "tree", "rmse", [2.0], seed=1),
        create_run("unscored", "edge", "roc_auc", [0.9, np.nan]),
        create_run("unscored", "tree", "roc_auc", [0.1, 0.1]),
    )
    assert "| q | rmse | 3 | 2 |" in output and "| engine.kind=tree | 1.00 | 2 | 0 | 0 |" in output
    assert "lacking is excluded from the ranks: it has no score for engine.kind=tree" in output
    assert "unpaired is excluded from the ranks: its runs have different test rows" in output
    assert "unscored is excluded" in output and "2 of 6" in output


@pytest.mark.parametrize(
    ("metric", "key", "values", "is_comparable"),
    [
        ("rmse", "data.sigma", (None, "error"), False),
        ("mase", "data.season", (5, 7), False),
        ("mase", "data.season", (7, [7, 365]), True),
        ("mae", "data.season", (5, 7), True),
    ],
)
def test_scores_on_different_scales_are_not_compared(metric, key, values, is_comparable):
    runs = [create_run("p", "edge", metric, [1.0], **{key: value}) for value in values]
    assert ("excluded from the ranks" not in format_comparison(*runs)) == is_comparable
    notes = compare_side_by_side([replace(run, selection=[1.0]) for run in runs])[-1]
    assert ("Winner" in notes) == ("cannot be compared" not in notes) == is_comparable


def test_different_engine_settings_are_different_methods():
    output = format_comparison(
        create_run("p", "edge", "rmse", [1.0], **{"engine.generations": 5}),
        create_run("p", "tree", "rmse", [2.0]),
        create_run("q", "edge", "rmse", [1.0], **{"engine.generations": 50}),
        create_run("q", "tree", "rmse", [2.0]),
    )
    assert "engine.kind=edge, engine.generations=50" in output and "No data set can" in output


def test_method_name_excludes_data_set_keys():
    def create_runs(data, metric):
        keys = {"engine.cycles": 2, "engine.motifs": True}
        return [
            create_run(data, "edge", metric, [1.0], **keys),
            create_run(data, "edge", metric, [1.0], **dict.fromkeys(keys, 0)),
            create_run(data, "edge", metric, [1.0], **keys, refit=False),
        ]

    method = assign_methods(
        group_by_data_set([*create_runs("p", "rmse"), *create_runs("q", "log_loss")])
    )
    assert sorted(method.values())[::2] == [
        "engine.cycles=0, engine.motifs=0",
        "engine.cycles=2, engine.motifs=true",
        "engine.cycles=2, engine.motifs=true, refit=false",
    ]


def test_sweep_ranks_classification_and_regression_files():
    make_regression_frame(80).rename(columns={"y": "007"}).to_csv("sizes.csv", index=False)
    make_classification_frame(80, seed=1).to_csv("kinds.csv", index=False)
    Path("spec.yaml").write_text(
        f"engine: {QUICK_ENGINES['edge']}\nsweep:\n  engine.preset: [auto, paper]\n  data:\n"
        "    - {path: sizes.csv, target: 007}\n    - {path: kinds.csv, target: y}\n"
    )
    output = run_cli("run", "spec.yaml", "--out", "run", "--jobs", 1).out
    assert output == run_cli("compare", "run").out == Path("run/sweep.md").read_text()
    wins = sum(
        read_scores(f"run/00{auto}").loc["edge", metric]
        < read_scores(f"run/00{auto + 2}").loc["edge", metric]
        for auto, metric in ((1, "rmse"), (2, "log_loss"))
    )
    output = " ".join(output.split())
    assert f"| engine.preset=auto | {2 - wins / 2:.2f} | {wins} | 0 | {2 - wins} |" in output
    assert "sizes.csv: 007 | rmse" in output and "kinds.csv: y | log_loss" in output
    assert "Too few data sets" in output and "excluded" not in output
    assert not read_metadata("run/001")["selection"]
    with expect_error("invalid_sweep_point", "spec.yaml"):
        evorun.run("spec.yaml", data=make_regression_frame())
