"""Cycles, and the mutation that swaps motifs."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from conftest import (
    QUICK_ENGINES,
    make_regression_frame,
    parse_csv,
    predict_frame,
    run_cli,
    run_spec,
)
from sklearn.datasets import load_iris

import evorun
from evorun.errors import InputError
from evorun.losses import LogLoss, SquaredError
from evorun.metrics import TargetData
from evorun.models.ensemble_graph import (
    EnsembleNode,
    MemberPredictions,
    build_flat_pool,
    compute_influence,
    extract_subgraph,
    predict_graph,
    propagate_predictions,
    validate_graph,
)
from evorun.runtime.search_context import SearchContext
from evorun.search.edge import graph_variation
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.graph_evaluation import EvaluatedMember, GraphEvaluator
from evorun.search.edge.graph_evolution import GraphEvolution
from evorun.search.edge.graph_hooks import GraphConverter
from evorun.search.edge.graph_variation import from_networkx, is_ensemble
from evorun.search.edge.trust import TrustData, compute_trust_loss, prune_edges, to_trust_parameters
from evorun.search.learner_config import LearnerConfig

MUTATION_NAMES = list(graph_variation.GRAPH_MUTATIONS)
NODES = {"a": {"model": "knn"}, "b": {"model": "linear"}, "c": {"model": "decision_tree"}}
RING = {"nodes": NODES, "edges": [["a", "b"], ["b", "c"], ["c", "a"]]}


def make_large_graph(rng, space, names=("add_node", "add_edge", "split_node")):
    graph = graph_variation.create_random_graph(MUTATION_NAMES, space, rng)
    while len(graph) < 7 or (space.cycles and not any(node.unroll_count for node in graph)):
        graph = graph_variation.mutate_graph(graph, names, space, rng)
    return graph


def build_forward_network(graph):
    network = nx.DiGraph(
        (f, index) for index, node in enumerate(graph) for f in node.predecessors if f < index
    )
    network.add_nodes_from(range(len(graph)))
    return network


@pytest.mark.parametrize("unroll_count, expected", [(1, 171 / 256), (2, 2817 / 4096)])
def test_cycle_is_unrolled_unroll_count_times(unroll_count, expected):
    """a = (3 * 1 + b) / 4 and then b = (0 + 3 * a) / 4, from b = 0. One pass gives 9/16."""
    graph = (
        EnsembleNode(0, (1,), ((3.0,), (1.0,)), unroll_count=unroll_count),
        EnsembleNode(1, (0,), ((1.0,), (3.0,))),
    )
    predictions = [MemberPredictions(np.ones((1, 1))), MemberPredictions(np.zeros((1, 1)))]
    assert propagate_predictions(graph, predictions).item() == pytest.approx(expected)
    assert compute_influence(graph) == pytest.approx({0: expected, 1: 1 - expected})


@pytest.mark.parametrize("seed", range(5))
def test_cyclic_graph_equals_unrolled_graph(seed):
    rng = np.random.default_rng(seed)
    graph = make_large_graph(
        rng, graph_variation.GraphSpace(6, 3, 0.5, log_pooling=seed > 1, cycles=1 + seed % 3)
    )
    predictions = [MemberPredictions(rng.dirichlet([2] * 3, 20).T) for _ in range(6)]
    size = len(graph)
    unrolled = [EnsembleNode(node.member) for node in graph]
    for iteration in range(1, 3 + seed % 3):
        for index, node in enumerate(graph):
            predecessors = tuple(
                size * (iteration - (predecessor > index)) + predecessor
                for predecessor in node.predecessors
            )
            unrolled.append(replace(node, predecessors=predecessors, unroll_count=0))
    np.testing.assert_allclose(
        predict_graph(graph, predictions),
        propagate_predictions(tuple(unrolled), predictions),
    )


@pytest.mark.parametrize("loss", [LogLoss(3), SquaredError()])
@pytest.mark.parametrize("seed", range(3))
def test_gradients_through_cycles_equal_finite_differences(loss, seed):
    rng = np.random.default_rng(seed)
    if loss.class_count:
        predictions = [MemberPredictions(rng.dirichlet([2] * 3, 30).T.copy()) for _ in range(6)]
        y = rng.integers(3, size=30)
    else:
        predictions = [MemberPredictions(rng.normal(size=(1, 30))) for _ in range(6)]
        y = rng.normal(size=30)
    trust_data = TrustData(predictions, TargetData(y, loss), 400)
    graph = make_large_graph(
        rng, graph_variation.GraphSpace(6, loss.output_count, 0.5, loss.is_classification, cycles=2)
    )
    trust = 0.1 + 0.4 * rng.random(to_trust_parameters(graph).shape)
    steps = 1e-6 * np.eye(trust.size).reshape(-1, *trust.shape)
    differences = [
        compute_trust_loss(graph, trust + s, trust_data)[0]
        - compute_trust_loss(graph, trust - s, trust_data)[0]
        for s in steps
    ]
    gradient = compute_trust_loss(graph, trust, trust_data)[1].ravel()
    np.testing.assert_allclose(gradient, np.divide(differences, 2e-6), 1e-4, 1e-6)


@pytest.mark.parametrize("seed", range(2))
def test_variation_keeps_one_sink_and_adds_and_removes_cycles(seed):
    rng, space = np.random.default_rng(seed), graph_variation.GraphSpace(6, 2, 0.3, True, cycles=3)
    a, b = make_large_graph(rng, space), make_large_graph(rng, space)
    unroll_count = set()
    for step in range(150):
        a = graph_variation.mutate_graph(a, MUTATION_NAMES, space, rng)
        a, b = graph_variation.cross_graphs(a, b, space, rng) if step % 5 == 0 else (b, a)
        for graph in (a, b, prune_edges(a, 0.2), extract_subgraph(a, len(a) // 2)):
            validate_graph(graph, 6)
            assert is_ensemble(build_forward_network(graph))
            unroll_count.add(max(node.unroll_count for node in graph))
        for index, node in enumerate(a):
            back = {predecessor for predecessor in node.predecessors if predecessor >= index}
            assert back <= nx.descendants(build_forward_network(a), index)
            assert node.unroll_count == (3 if back else 0)
    assert unroll_count == {0, 3}


def test_crossover_preserves_uncut_cycle():
    trust = ((1.0,), (0.25,))
    cyclic = (
        EnsembleNode(0),
        EnsembleNode(1, (0, 2), (*trust, (0.5,)), unroll_count=2),
        EnsembleNode(2, (1,), trust),
    )
    space = graph_variation.GraphSpace(4, 1, cycles=2)
    rng = np.random.default_rng(0)
    children = [
        graph_variation.cross_graphs(cyclic, (EnsembleNode(3),), space, rng)[1] for _ in range(10)
    ]
    assert (
        EnsembleNode(1, (1,), ((1.0,), (0.5,)), unroll_count=2),
        EnsembleNode(2, (0,), trust),
    ) in children


def test_cycle_survives_node_removal_by_user_mutation():
    trust = ((1.0,), (0.25,))
    cyclic = (
        EnsembleNode(0),
        EnsembleNode(1, (0, 2), (*trust, (0.5,)), unroll_count=2),
        EnsembleNode(2, (1,), trust),
    )
    converter = GraphConverter(
        [EvaluatedMember(LearnerConfig("any"), MemberPredictions(np.zeros((1, 1))))] * 3, 1
    )
    network = converter.to_hook_graph(cyclic)
    network.remove_node(0)
    expected = (
        EnsembleNode(1, (1,), ((1.0,), (0.5,)), unroll_count=2),
        EnsembleNode(2, (0,), trust),
    )
    assert (
        converter.from_hook_graph(network, graph_variation.GraphSpace(3, 1, cycles=2)) == expected
    )


def test_swap_motifs_exchanges_nodes_and_trust():
    network = nx.DiGraph()
    network.add_nodes_from(
        (name, {"member": name, "log": False, "confidence": (1.0,)}) for name in range(6)
    )
    chain, fan_in = {(0, 1): 0.1, (1, 2): 0.2}, {(3, 5): 0.4, (4, 5): 0.5}
    for edge, trust in (chain | {(2, 3): 0.3} | fan_in).items():
        network.add_edge(*edge, trust=(trust,))
    parent, space = from_networkx(network), graph_variation.GraphSpace(6, 1)
    results = []
    for seed in range(20):
        graph = graph_variation.mutate_graph(
            parent, ["swap_motifs"], space, np.random.default_rng(seed)
        )
        pairs = ((n, f, t) for n in graph for f, t in zip(n.predecessors, n.trust[1:], strict=True))
        results.append(
            {
                (graph[predecessor].member, node.member): trust
                for node, predecessor, (trust,) in pairs
            }
        )
    assert fan_in | {(5, 0): 0.3} | chain in results


@pytest.mark.parametrize("seed", range(5))
def test_swap_motifs_changes_topology_and_keeps_members(seed):
    rng, space = np.random.default_rng(seed), graph_variation.GraphSpace(40, 1, 0.5)
    for graph in (
        make_large_graph(rng, space, ["add_node", "add_edge"]),
        build_flat_pool(range(4), 1, False),
    ):
        child = graph_variation.mutate_graph(graph, ["swap_motifs"], space, rng)
        assert child != graph and is_ensemble(build_forward_network(child))
        assert Counter(node.member for node in child) == Counter(node.member for node in graph)


def test_evolution_finds_required_cycle_and_resumes():
    """With equal trust, two nodes give 1/2 and 1/2, or with a cycle 5/16 and 11/16."""
    outputs = np.random.default_rng(0).normal(size=(2, 1, 200))
    target_data = TargetData((5 * outputs[0, 0] + 11 * outputs[1, 0]) / 16, SquaredError())
    members = [
        EvaluatedMember(LearnerConfig("any"), MemberPredictions(values)) for values in outputs
    ]

    def evolve_graph(context, **keys):
        settings = EdgeSettings(preset="paper", max_nodes=2, motifs=True, **keys)
        evaluator = GraphEvaluator(members, target_data, "rmse", settings)
        graph = GraphEvolution(evaluator, 0, context, None).run(5, {}, 0)
        return graph, evaluator.compute_loss(graph)

    states = []
    graph, loss = evolve_graph(SearchContext(save_state=states.append), cycles=1)
    assert loss < 1e-6 and evolve_graph(SearchContext())[1] > 0.1
    assert evolve_graph(SearchContext(state=states[-1]), cycles=1)[0] == graph


def test_static_ring_matches_manual_computation():
    x, y = load_iris(return_X_y=True)

    def predict_probabilities(**options):
        model = evorun.EDGEClassifier("paper", options=options, random_state=0, n_jobs=1)
        return model.fit(x, y).predict_proba(x)

    a, b, c = (predict_probabilities(graph={"nodes": {name: node}}) for name, node in NODES.items())
    expected = c
    for _ in range(3):
        expected = (c + (b + (a + expected) / 2) / 2) / 2
    np.testing.assert_allclose(predict_probabilities(graph=RING, cycles=2), expected, atol=1e-6)


@pytest.mark.parametrize(
    "edges, cycles, culprit",
    [
        (RING["edges"], 0, "`cycles`"),
        ([["a", "b"], ["b", "a"]], 1, "'a'.*'c'"),
        ([["a", "a"], ["a", "c"], ["b", "c"]], 1, "'a'"),
    ],
)
def test_invalid_static_graph_is_rejected(edges, cycles, culprit):
    options = {"graph": {"nodes": NODES, "edges": edges}, "cycles": cycles}
    with pytest.raises(InputError, match=culprit):
        evorun.EDGEClassifier(options=options).fit(*load_iris(return_X_y=True))


def test_cyclic_model_is_saved_explained_and_drawn():
    frame = make_regression_frame(80)
    engine = QUICK_ENGINES["edge"] | {"reservoir": None, "graph": RING, "cycles": 2}
    run_spec(frame, engine=engine, refit=False)
    assert max(node.unroll_count for node in evorun.load("run").predictor.graph) == 2
    tested = parse_csv(Path("run/predictions.csv").read_text())
    predicted = predict_frame(frame.iloc[tested.row])[0].prediction
    np.testing.assert_allclose(predicted, tested.prediction, atol=1e-5)
    parts = parse_csv(run_cli("explain", "run", "new.csv").out)
    np.testing.assert_allclose(parts[["base", "a", "b", "c"]].sum(axis=1), predicted, atol=1e-3)
    assert "back, 2 laps" in Path("run/report.html").read_text()
    assert 'back, 2 laps", style=dashed' in run_cli("export", "run", "--to", "dot").out


@pytest.mark.parametrize("unroll_count", [0, -1, 10**9])
def test_saved_cycle_requires_bounded_unroll_count(unroll_count):
    trust = ((1.0,), (1.0,))
    with pytest.raises(ValueError):
        validate_graph(
            (EnsembleNode(0, (1,), trust, unroll_count=unroll_count), EnsembleNode(1, (0,), trust)),
            2,
        )
