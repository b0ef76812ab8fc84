from collections import Counter
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
from conftest import make_regression_frame
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB

from evorun import EDGEClassifier, EDGERegressor
from evorun.errors import RunError
from evorun.losses import AbsoluteError, LogLoss, SquaredError, compute_softmax
from evorun.metrics import TargetData
from evorun.models.ensemble_graph import (
    EnsembleNode,
    MemberPredictions,
    compute_influence,
    predict_graph,
    propagate_predictions,
)
from evorun.runtime.search_context import SearchContext
from evorun.search.edge import graph_variation
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import EvaluatedMember, GraphEvaluator, sample_trust_data
from evorun.search.edge.graph_evolution import GraphEvolution, fit_flat_pool
from evorun.search.edge.graph_lineage import infer_origins
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.edge.trust import TrustData, compute_trust_loss, prune_edges, to_trust_parameters
from evorun.search.learner_config import LearnerConfig

MUTATION_NAMES = list(graph_variation.GRAPH_MUTATIONS)


def make_random_graph(rng, space, step_count=12):
    graph = graph_variation.create_random_graph(MUTATION_NAMES, space, rng)
    for _ in range(step_count):
        graph = graph_variation.mutate_graph(
            graph, ["add_node", "add_edge", "split_node"], space, rng
        )
    return graph


def assert_ensemble(graph):
    network = nx.DiGraph(
        [
            (predecessor, index)
            for index, node in enumerate(graph)
            for predecessor in node.predecessors
        ]
    )
    network.add_nodes_from(range(len(graph)))
    assert nx.is_weakly_connected(network) and nx.is_directed_acyclic_graph(network)
    assert [node for node in network if not network.out_degree[node]] == [len(graph) - 1]
    assert all(
        len(node.trust) == len(node.predecessors) + bool(node.predecessors) for node in graph
    )


@pytest.mark.parametrize("seed", range(3))
def test_operators_keep_graph_acyclic_with_one_sink(seed):
    rng, space = np.random.default_rng(seed), graph_variation.GraphSpace(6, 3, 0.1, True)
    a, b = (
        make_random_graph(rng, space),
        graph_variation.create_random_graph(MUTATION_NAMES, space, rng),
    )
    for step in range(200):
        a = graph_variation.mutate_graph(a, MUTATION_NAMES, space, rng)
        a, b = graph_variation.cross_graphs(a, b, space, rng) if step % 5 == 0 else (b, a)
        for graph in (a, b, prune_edges(a, 0.2)):
            assert_ensemble(graph)


def test_node_pools_by_per_class_trust_and_normalizes():
    predictions = [
        MemberPredictions(np.array([[0.8], [0.2]])),
        MemberPredictions(np.array([[0.4], [0.6]])),
    ]
    graph = (EnsembleNode(0), EnsembleNode(1, (0,), ((1.0, 1.0), (2.0, 0.5))))
    np.testing.assert_allclose(
        predict_graph(graph, predictions)[:, 0], np.array([0.4 + 1.6, 0.6 + 0.1]) / 2.7
    )
    pooled = np.array([0.4 * 0.8**2, 0.6 * 0.2**0.5])
    np.testing.assert_allclose(
        predict_graph((graph[0], replace(graph[1], log_pooling=True)), predictions)[:, 0],
        pooled / pooled.sum(),
    )


def test_weighted_average_shortcut_equals_propagation():
    rng = np.random.default_rng(0)
    predictions = [MemberPredictions(rng.dirichlet([1] * 4, 20).T) for _ in range(6)]
    graph = make_random_graph(rng, graph_variation.GraphSpace(6, 4))
    np.testing.assert_allclose(
        predict_graph(graph, predictions), propagate_predictions(graph, predictions)
    )


@pytest.mark.parametrize("loss", [LogLoss(3), SquaredError(), AbsoluteError()])
@pytest.mark.parametrize("seed", range(3))
def test_trust_gradients_equal_finite_differences(loss, seed):
    class_count = loss.class_count
    rng = np.random.default_rng(seed)
    predictions = [
        MemberPredictions(
            rng.dirichlet([2] * 3, 40).T.copy() if class_count else rng.normal(size=(1, 40))
        )
        for _ in range(6)
    ]
    target_data = TargetData(
        rng.integers(3, size=40) if class_count else rng.normal(size=40), loss, rng.random(40)
    )
    trust_data = TrustData(predictions, target_data, 400, families=list("aaabbc"))
    graph = make_random_graph(
        rng, graph_variation.GraphSpace(6, class_count or 1, 0.5, class_count > 0)
    )
    parameters = 0.1 + 0.4 * rng.random(to_trust_parameters(graph).shape)
    steps = 1e-6 * np.eye(parameters.size).reshape(-1, *parameters.shape)
    differences = [
        compute_trust_loss(graph, parameters + s, trust_data)[0]
        - compute_trust_loss(graph, parameters - s, trust_data)[0]
        for s in steps
    ]
    np.testing.assert_allclose(
        compute_trust_loss(graph, parameters, trust_data)[1].ravel(),
        np.divide(differences, 2e-6),
        1e-4,
        1e-6,
    )


def test_copies_of_one_family_do_not_outvote_another():
    """All members predict alike, so the penalty alone divides the trust."""
    y = np.arange(60) % 3
    predictions = MemberPredictions(compute_softmax(4 * np.eye(3)[:, y], 0))
    members = [EvaluatedMember(LearnerConfig(m), predictions) for m in ["svm", *["knn"] * 8]]
    trust_data = sample_trust_data(members, TargetData(y, LogLoss(3)), shrinkage=1)
    trust = compute_influence(fit_flat_pool(trust_data, log_pooling=False, evaluation_count=200))
    # Eight members with correlation 0.75 count as 8 / (1 + 7 * 0.75) independent ones.
    assert trust[0] == pytest.approx(1 / (1 + 8 / 6.25), abs=0.02)


def test_reservoir_draws_uniformly_without_enumerating():
    rng = np.random.default_rng(0)
    small = Reservoir([ModelSpace("a", {"x": [1, 2, 3], "y": [1, 2, 3]}), ModelSpace("b")])
    counts = Counter(small.draw_config(rng).key for _ in range(5000))
    assert len(counts) == 10 and all(400 < count < 600 for count in counts.values())
    huge = Reservoir([ModelSpace("a", {name: range(1000) for name in "wxyz"})])
    assert len({huge.draw_config(rng).key for _ in range(100)}) == 100


def test_step_kinds_follow_trust_ratio_or_schedule():
    def list_steps(**settings):
        return "".join(
            EdgeSettings(**settings).get_step_kind(generation)[1] for generation in range(1, 7)
        )

    assert (list_steps(preset="paper"), list_steps(trust_ratio=2), list_steps(trust_ratio=0.5)) == (
        "oooooo",
        "orrorr",
        "ooroor",
    )
    assert list_steps(schedule=["trust", "trust", "topology"]) == "rrorro"


def test_one_node_graph_equals_prefitted_model():
    x, y = load_iris(return_X_y=True)
    classifier = GaussianNB().fit(x[::2], y[::2])
    graph = EDGEClassifier("paper", reservoir=[classifier], max_nodes=1, generations=1).fit(
        x[1::2], y[1::2]
    )
    np.testing.assert_allclose(graph.predict_proba(x), classifier.predict_proba(x), atol=1e-12)
    regressor = LinearRegression().fit(x[:, 1:], x[:, 0])
    graph = EDGERegressor(reservoir=[regressor]).fit(x[:, 1:], x[:, 0])
    np.testing.assert_allclose(graph.predict(x[:, 1:]), regressor.predict(x[:, 1:]))


@pytest.mark.slow
def test_default_outperforms_linear_model():
    frame = make_regression_frame(600)
    x, y = frame[["a", "b", "c"]], frame.a * frame.b > 0
    model = EDGEClassifier(n_jobs=1, random_state=0, pool_size=9).fit(x[:400], y[:400])
    assert model.score(x[400:], y[400:]) > 0.88
    assert (cross_val_predict(LogisticRegression(), x, y) == y).mean() < 0.7


@pytest.mark.parametrize("metric", ["log_loss", "accuracy", "f1"])
@pytest.mark.parametrize("seed", range(3))
def test_final_graph_is_no_worse_than_its_best_node(metric, seed):
    rng = np.random.default_rng(seed)
    target_data = TargetData(rng.integers(3, size=200), LogLoss(3))
    probabilities = [
        compute_softmax(skill * np.eye(3)[target_data.y].T + rng.normal(size=(3, 200)), 0)
        for skill in 3 * rng.random(6) ** 3
    ]
    members = [
        EvaluatedMember(LearnerConfig("any"), MemberPredictions(np.ascontiguousarray(values)))
        for values in probabilities
    ]
    evaluator = GraphEvaluator(members, target_data, metric, EdgeSettings())
    graph = GraphEvolution(evaluator, seed, SearchContext(), None).run(4, {}, 0)
    assert evaluator.compute_loss(graph) <= min(
        evaluator.compute_loss((EnsembleNode(node.member),)) for node in graph
    )


@pytest.mark.slow
def test_graph_satisfies_constraints():
    x, y = load_iris(return_X_y=True)

    def fit_members(**options):
        options["folds"] = 2
        model = EDGEClassifier(n_jobs=1, random_state=0, pool_size=6, options=options).fit(x, y)
        return model.model_.predictor.members

    assert len(fit_members(max_nodes=2)) <= 2
    assert "random_forest" not in {member.model for member in fit_members()}
    assert "random_forest" in {member.model for member in fit_members(require=["random_forest"])}
    assert not {"linear", "discriminant"} & {
        v.model for v in fit_members(forbid=["linear", "discriminant"])
    }
    assert sum(member.cost for member in fit_members(max_cost=0.5)) <= 0.5
    with pytest.raises(RunError) as excinfo:
        fit_members(max_cost=1e-6)
    assert excinfo.value.code == "infeasible_constraints"


def test_static_graph_keeps_topology_and_members():
    x, y = load_iris(return_X_y=True)
    nodes = {"a": {"model": "knn"}, "b": {"model": "linear"}, "c": {"model": "discriminant"}}
    options = {"graph": {"nodes": nodes, "edges": [["a", "b"], ["b", "c"]]}}
    chain = EDGEClassifier("paper", options=options, n_jobs=1, random_state=0).fit(x, y)
    a, b, c = (
        EDGEClassifier(
            "paper", options={"graph": {"nodes": {name: node}}}, n_jobs=1, random_state=0
        )
        .fit(x, y)
        .predict_proba(x)
        for name, node in nodes.items()
    )
    assert [node.predecessors for node in chain.model_.predictor.graph] == [(), (0,), (1,)]
    np.testing.assert_allclose(chain.predict_proba(x), ((a + b) / 2 + c) / 2, atol=1e-6)


def test_separable_classes_keep_nonzero_probability():
    x, y = load_iris(return_X_y=True)
    model = EDGEClassifier(reservoir=["discriminant"], n_jobs=1, random_state=0).fit(
        x[:100], y[:100]
    )
    assert 1e-3 < model.predict_proba(x).min() < 0.01


def test_member_origins_are_inferred():
    linear, knn = LearnerConfig("linear"), LearnerConfig("knn", {"k": 5})
    stacked = knn.with_edges([(linear, "residual")])
    members = {
        "opening model": LearnerConfig("knn", {"k": 5}, rows=500),
        "more rows": knn,
        "learns_from edge": stacked,
        "mutated settings": LearnerConfig("knn", stacked.settings | {"k": 7}),
    }
    assert infer_origins([linear, *members.values()], [linear, knn]) == ["opening model", *members]
