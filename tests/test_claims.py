import claims
import pandas as pd
import pytest

SETS = ["anuran", "parking", "energy", "mnist"]


def make_graph_scores(accuracy, best, worst, recall=0.9):
    """Two equal repeats of each set."""
    scores = {"accuracy": accuracy, "gain_best": best, "gain_worst": worst, "recall": recall}
    once = pd.DataFrame({"data": SETS, "model": "edge", "precision": 0.91, "seed": 0} | scores)
    return pd.concat([once, once], ignore_index=True)


def make_paper_tables():
    trees = pd.DataFrame({"data": claims.RIVER, "preset": "paper", "seed": range(10)})
    trees = trees.assign(hidden=10, layers=3, nodes=25, sigma=8, pi=3, c_max=claims.DEFAULT_C_MAX)
    trees = trees.assign(training=0.0104, tree=0.02, gmdh=0.02, persistence=0.03)
    return {
        "table5": make_graph_scores(0.85, [0.12, -0.08, 0.12, 0.12], [5, 17, 5, 5]),
        "table6": make_graph_scores(0.8, [-1, -1, -1, 0.1], 5, recall=0.8),
        "table7": make_graph_scores(0.8, [1, 1, 1, 4], [10, 27, 10, 49]),
        "table8": make_graph_scores([0.99, 0.88, 0.86, 0.98], 0.1, 5),
        "trees": trees,
        "penalty": pd.concat([trees, trees.assign(c_max=9999, nodes=50, tree=0.05)]),
    }


def list_failed_claims(tables):
    all_claims = claims.list_edge_claims(tables) + claims.list_tree_claims(tables)
    return [claim.statement for claim in all_claims if not claim.holds]


# Some words of a claim, and a change to the papers' own figures that must fail it.
FAILING_CHANGES = [
    ("on mnist reaches", "table8", "data == 'mnist'", {"accuracy": 0.969}),
    ("on anuran reaches", "table8", "data == 'anuran'", {"accuracy": 0.979}),
    ("on energy reaches", "table8", "data == 'energy'", {"accuracy": 0.849}),
    ("on parking reaches", "table8", "data == 'parking'", {"accuracy": 0.869}),
    ("never below", "table8", "index == 0", {"gain_best": -0.01}),
    ("never below", "table7", "index == 0", {"gain_best": -0.01}),
    ("up to 4 ", "table7", "data == 'mnist'", {"gain_best": 2.0}),
    ("up to 4 ", "table7", "data == 'mnist'", {"gain_best": 7.0}),
    ("up to 49", "table7", "data == 'mnist'", {"gain_worst": 25}),
    ("except on parking", "table5", "data == 'parking'", {"gain_best": 0.2}),
    ("except on parking", "table5", "data == 'energy'", {"gain_best": 0.0}),
    ("gains 0.12", "table5", "data == 'energy'", {"gain_best": -0.1}),
    ("about 17", "table5", "data == 'parking'", {"gain_worst": 2}),
    ("except on MNIST", "table6", "data == 'mnist'", {"gain_best": -2.0}),
    ("DGE-5 is above its worst", "table6", "data == 'energy'", {"gain_worst": 0}),
    ("more accurate than DGE-5", "table6", "data == 'energy'", {"accuracy": 0.86}),
    ("bigger gap", "table6", "seed == 0", {"recall": 0.897}),
    ("gain most", "table7", "data == 'anuran'", {"gain_best": 5}),
    ("gain about 1", "table7", "data != 'mnist'", {"gain_best": 0.5}),
    ("27 above", "table7", "data == 'parking'", {"gain_worst": 6}),
    ("than trees alone", "table7", "data == 'energy'", {"accuracy": 0.87}),
    ("less over their best", "table8", "data == 'energy'", {"gain_best": 2.0}),
    ("less over their worst", "table8", "data == 'energy'", {"gain_worst": 11}),
    ("0.0104", "trees", "seed < 6", {"training": 0.011}),
    ("10 hidden units", "trees", "seed >= 0", {"hidden": 0}),
    ("10 hidden units", "trees", "seed >= 0", {"hidden": 16}),
    ("three layers", "trees", "seed >= 0", {"layers": 1}),
    ("Sigma units", "trees", "seed < 3", {"pi": 8}),
    ("relatively well", "trees", "seed < 3", {"persistence": 0.019}),
    ("GMDH", "trees", "seed < 6", {"tree": 0.023}),
    ("keeps trees small", "penalty", "seed < 3", {"nodes": 25}),
    ("generalisation", "penalty", "seed < 3 and c_max > 150", {"tree": 0.01}),
]


def test_the_papers_own_figures_pass_every_rule():
    assert list_failed_claims(make_paper_tables()) == []


@pytest.mark.parametrize(("statement", "name", "rows", "values"), FAILING_CHANGES)
def test_rule_fails_on_contrary_scores(statement, name, rows, values):
    tables = make_paper_tables()
    for column, value in values.items():
        tables[name][column] = tables[name][column].mask(tables[name].eval(rows), value)
    assert any(statement in claim for claim in list_failed_claims(tables))


def test_every_rule_has_a_failing_case():
    tables = make_paper_tables()
    for claim in claims.list_edge_claims(tables) + claims.list_tree_claims(tables):
        assert any(statement in claim.statement for statement, *_ in FAILING_CHANGES), (
            claim.statement
        )


def test_splits_are_called_fresh_only_when_all_are():
    tables = {
        name: scores.assign(seed=claims.FRESH_SEED) for name, scores in make_paper_tables().items()
    }
    assert "fresh splits" in claims.format_splits_note(tables)
    tables["table7"].loc[3, "seed"] = 0
    note = claims.format_splits_note(tables)
    assert "fresh" not in note and "too high: 7." in note
