import json
import pickle
import re
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
from conftest import (
    QUICK_ENGINES,
    both_engines,
    expect_error,
    make_classification_frame,
    make_regression_frame,
    read_metadata,
)
from sklearn.base import clone
from sklearn.metrics import log_loss

import evorun
from evorun import (
    EDGEClassifier,
    EDGERegressor,
    Leaf,
    NeuralTreeClassifier,
    NeuralTreeRegressor,
    Unit,
)
from evorun.errors import InputError

presets = pytest.mark.parametrize("preset", ["auto", "paper"])
FRAME = make_regression_frame()
X = FRAME[["a", "b", "c"]]
Y = 1000 + 50 * FRAME.y


def build_estimator(kind, preset="auto", is_classifier=False, generations=4, **keys):
    keys |= {"generations": generations, "n_jobs": 1, "random_state": 0}
    if kind == "edge":
        models = QUICK_ENGINES["edge"]["reservoir"]
        return (EDGEClassifier if is_classifier else EDGERegressor)(
            preset, reservoir=models, pool_size=3, **keys
        )
    options = {"population": 24} | ({"operators": []} if preset == "auto" else {})
    return (NeuralTreeClassifier if is_classifier else NeuralTreeRegressor)(
        preset, options=options, **keys
    )


def compute_squared_error(individual, held_out):
    return held_out.weight @ (held_out.y - held_out.prediction) ** 2


def skip_mutation(individual, rng):
    return NotImplemented


@both_engines
@presets
def test_callback_receives_every_generation_and_stops_search(kind, preset):
    records = []

    def record_generation(record, best):
        records.append(record)
        assert len(best) == record["nodes"]
        return record["generation"] == 2

    stopped = build_estimator(kind, preset, callback=record_generation).fit(X, Y)
    expected = build_estimator(kind, preset, generations=2).fit(X, Y)
    assert records == stopped.history_ == expected.history_
    np.testing.assert_array_equal(stopped.predict(X), expected.predict(X))


@pytest.mark.parametrize(("preset", "scale"), [("auto", 1e-9), ("auto", 1e9), ("paper", 1e-9)])
def test_fitness_can_select_worst_member(preset, scale):
    def count_other_members(graph, held_out):
        models = [member.model for _, member in graph.nodes(data="member")]
        return scale * (len(models) + sum(model != "decision_tree" for model in models))

    model = build_estimator("edge", preset, generations=10, fitness=count_other_members).fit(X, Y)
    assert [member.model for member in model.model_.predictor.members] == ["decision_tree"]


def test_constraints_outrank_fitness_of_any_scale():
    model = build_estimator("edge", max_nodes=2, fitness=lambda graph, held_out: -1e9 * len(graph))
    assert len(model.fit(X, Y).model_.predictor.graph) == 2


@pytest.mark.parametrize(("preset", "scale"), [("auto", 1e-9), ("auto", 1e9), ("paper", 1e-9)])
def test_fitness_can_exclude_best_column(preset, scale):
    def score_without_a(tree, held_out):
        use_count = sum(leaf.name.split()[0] == "a" for leaf in tree.leaves())
        return scale * (use_count + compute_squared_error(tree, held_out) / 1e6)

    model = build_estimator("tree", preset, generations=10, fitness=score_without_a).fit(X, Y)
    np.testing.assert_array_equal(model.predict(X), model.predict(X.assign(a=0.0)))


@presets
def test_graph_fitness_uses_validation_rows_and_target_units(preset):
    last = build_estimator("edge", preset, fitness=compute_squared_error).fit(X, Y).history_[-1]
    assert last["best_fitness"] == pytest.approx(last["validation"] ** 2, rel=1e-3)


@presets
def test_tree_fitness_receives_formula_predictions(preset):
    checked = []

    def check_predictions(tree, held_out):
        if len(tree.units()) == 1 and tree.root.function == "linear":
            rows = X.set_index(Y.to_numpy())[~Y.duplicated(keep=False).to_numpy()]
            known = np.isin(held_out.y, rows.index)
            expected = eval(str(tree), {}, dict(rows.loc[held_out.y[known]].items()))
            np.testing.assert_allclose(held_out.prediction[known], expected, rtol=5e-3)
            checked.append(len(held_out.y))
        return compute_squared_error(tree, held_out)

    def make_linear(tree, rng):
        tree.root = Unit("sigma", [Leaf("a", 0.3), Leaf("c", 0.1)], bias=0.3)
        return tree

    build_estimator(
        "tree", preset, generations=1, fitness=check_predictions, mutation=make_linear
    ).fit(X, Y)
    assert set(checked) == {len(X) // 5}


@both_engines
@pytest.mark.parametrize(("preset", "count"), [("auto", 3), ("paper", 2)])
def test_classification_fitness_receives_probabilities(kind, preset, count):
    labels = np.array(["z", "m", "a"])[np.digitize(FRAME.a, [-0.4, 0.4][: count - 1])]
    column_count = count if kind == "edge" else 2

    def compute_cross_entropy(individual, held_out):
        assert held_out.prediction.shape == (len(held_out.y), column_count)
        np.testing.assert_allclose(held_out.prediction.sum(1), 1)
        return -np.log(held_out.prediction[np.arange(len(held_out.y)), held_out.y] + 1e-9).mean()

    model = build_estimator(kind, preset, is_classifier=True, fitness=compute_cross_entropy).fit(
        X, labels
    )
    assert model.score(X, labels) > 0.8
    assert log_loss(labels, model.predict_proba(X)) < 0.5


@presets
def test_mutation_builds_best_tree(preset):
    def make_product(tree, rng):
        product = Unit("pi", [Leaf("a"), Leaf("b")])
        tree.root = Unit("sigma", [Leaf("a"), Leaf("b", 0.1), product], bias=0.1)
        return tree

    def compute_distance(tree, held_out):
        return abs(len(tree) - 6) + abs(len(tree.units()) - 2) + len(str(tree)) / 1e6

    keys = {"fitness": compute_distance} if preset == "paper" else {}
    model = build_estimator("tree", preset, generations=1, mutation=make_product, **keys).fit(X, Y)
    user_operators = {
        name: totals for name, totals in model.lineage_.operators.items() if "own mutation" in name
    }
    assert sum(totals["children"] for totals in user_operators.values()) == 24
    assert model.lineage_.changes[-1]["operator"] in user_operators
    assert re.search(r"\ba\b[^*]* \* \(?b\b", model.formula())


@presets
def test_mutation_builds_best_graph(preset):
    def make_chain(graph, rng):
        child = nx.path_graph("vwxyz", nx.DiGraph)
        for name in child:
            child.nodes[name]["member"] = rng.choice(graph.graph["pool"])
        return child

    def score_path_length(graph, held_out):
        return -nx.dag_longest_path_length(graph)

    model = build_estimator(
        "edge", preset, is_classifier=True, mutation=make_chain, fitness=score_path_length
    )
    model.fit(X, make_classification_frame().y)
    assert [node.predecessors for node in model.model_.predictor.graph] == [
        (),
        (0,),
        (1,),
        (2,),
        (3,),
    ]
    assert model.lineage_.changes[-1]["operator"].endswith("own mutation")


@both_engines
@presets
def test_mutation_can_defer_to_built_in_operators(kind, preset):
    operators = build_estimator(kind, preset, mutation=skip_mutation).fit(X, Y).lineage_.operators
    assert len(operators) > 3 and not any("own mutation" in name for name in operators)


def make_mutation(edit):
    def apply_edit(individual, rng):
        edit(individual)
        return individual

    return apply_edit


@pytest.mark.parametrize(
    ("kind", "edit", "cause"),
    [
        ("edge", lambda graph: graph.clear(), "sink"),
        ("edge", lambda graph: graph.add_edge(0, 0), "acyclic"),
        ("edge", lambda graph: graph.graph["back"].update({(0, 0): 1}), "`cycles`"),
        ("edge", lambda graph: graph.add_edge("new", 0), "'new'"),
        ("edge", lambda graph: graph.add_node(0, confidence=np.nan), "nan"),
        ("edge", lambda graph: graph.add_node(0, log=True), "log=True"),
        ("tree", lambda tree: tree.root.children.append(Leaf("d")), "'d'"),
        ("tree", lambda tree: tree.root.children.append(Leaf("a", np.inf)), ""),
        ("tree", lambda tree: tree.root.children.append("a"), ""),
        ("tree", lambda tree: tree.root.children.append(tree.root), ""),
        ("tree", lambda tree: setattr(tree.root, "function", "sine"), "'sin'"),
    ],
)
def test_invalid_child_is_rejected(kind, edit, cause):
    with pytest.raises(InputError, match=f"'apply_edit'.*{cause}") as excinfo:
        build_estimator(kind, mutation=make_mutation(edit)).fit(X, Y)
    assert excinfo.value.code == "invalid_child"


@pytest.mark.parametrize(
    ("role", "result"), [("mutation", None), ("fitness", np.nan), ("fitness", "1"), ("callback", 7)]
)
def test_invalid_hook_result_is_rejected(role, result):
    def get_result(*_):
        return result

    with pytest.raises(InputError, match=f"'get_result'.*{result!r}") as excinfo:
        build_estimator("tree", **{role: get_result}).fit(X, Y)
    assert excinfo.value.code == "invalid_hook_result"


@both_engines
@pytest.mark.parametrize("role", ["mutation", "fitness", "callback"])
def test_hook_exception_propagates(kind, role):
    with pytest.raises(ZeroDivisionError):
        build_estimator(kind, **{role: lambda *_: 1 / 0}).fit(X, Y)


@both_engines
def test_estimator_with_hooks_is_cloned_pickled_and_saved(kind):
    model = pickle.loads(
        pickle.dumps(
            clone(build_estimator(kind, mutation=skip_mutation, fitness=compute_squared_error))
        )
    )
    model.fit(X, Y).save("saved")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    np.testing.assert_allclose(evorun.load("saved").predict(X), model.predict(X))


@both_engines
def test_run_aborted_by_hook_resumes_with_same_lineage(kind):
    spec = {"data": {"target": "y"}, "engine": QUICK_ENGINES[kind] | {"generations": 5}}
    failing, generations = [], []

    def record_generation(record, best):
        generations.append(record["generation"])
        if record["generation"] in failing:
            raise OSError("full")

    def start_run(out, **keys):
        evorun.run(spec, FRAME, out, jobs=1, fitness=compute_squared_error, **keys)

    start_run("whole", callback=record_generation)
    failing.append(2)
    with pytest.raises(OSError, match="full"):
        start_run("run", callback=record_generation)
    with expect_error("hooks_changed"):
        start_run("run", resume=True)
    failing.clear()
    generations.clear()
    start_run("run", callback=record_generation, resume=True)
    assert generations == [2, 3, 4, 5]
    assert json.dumps(read_metadata()["lineage"]) == json.dumps(read_metadata("whole")["lineage"])
    assert "<code>compute_squared_error</code>" in Path("run/report.html").read_text()


def test_forecast_rejects_hooks():
    spec = {"data": {"target": "y", "steps": 2}, "engine": {"kind": "edge"}}
    with expect_error("hooks_not_supported"):
        evorun.run(spec, FRAME[["y"]], "run", fitness=compute_squared_error)
