from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reproduce
from conftest import ROOT

from evorun.models.expression.expression_tree import (
    PI,
    ExpressionNode,
    make_leaf,
    make_sum,
    to_genome,
)


def test_the_shape_of_the_papers_example_tree():
    def pi(*columns):
        return ExpressionNode(PI, 0, children=tuple(map(make_leaf, columns)))

    tree = make_sum(
        make_sum(make_leaf(2), make_leaf(3)),
        make_sum(make_leaf(4), pi(1, 3, 5)),
        make_leaf(1),
        pi(2, 4, 5),
    )
    expected = {"nodes": 15, "hidden": 4, "layers": 2, "sigma": 3, "pi": 2}
    assert reproduce.describe_tree_shape(to_genome(tree)) == expected


def test_a_trees_errors_are_of_the_scaled_series():
    job = reproduce.Reproduction(Path("tables"), Path("runs"))
    run = reproduce.run_tree(job, "mackey_glass", 3, {"preset": "paper", "generations": 1})
    span = np.ptp(pd.read_csv(run.path / "training.csv").actual)
    errors = (run.predictions.actual - run.predictions.prediction) / span
    assert reproduce.collect_tree_scores(run)["tree"] == pytest.approx(np.mean(errors**2))


def test_a_table_of_graphs_records_its_seed():
    job = reproduce.Reproduction(Path("tables"), Path("runs"), seed=7, repeats=1, rows=300)
    specs = {"parking": ("edge_trees_only", {"data": reproduce.read_data_section("parking")})}
    reproduce.run_graph_table(job, "small", specs, title="Small", note="")
    assert set(pd.read_csv("tables/small.csv").seed) == {7}
    assert "seed: 7" in Path("runs/small-parking-7/spec.yaml").read_text()


def test_the_page_of_claims_is_true_of_the_committed_tables():
    page = reproduce.claims.render_page(reproduce.claims.read_tables(ROOT / "results"))
    assert (ROOT / "results" / "claims.md").read_text(encoding="utf-8") == page, "make claims"
