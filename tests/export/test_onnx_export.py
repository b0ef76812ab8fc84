"""ONNX exports, run by onnxruntime in another interpreter and compared with `predict`."""

import re
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import onnx
import pandas as pd
import pytest
from conftest import ROOT, expect_error, run_cli
from export_cases import CASES, LINE, NUMBERS, create_column_case, create_tree_case, fit_schema
from onnx_runtime import INTERPRETER, OnnxRuntime, convert_inputs
from scipy.spatial import KDTree
from threads import limit_to_one_thread  # noqa: F401

import evorun
from evorun.data.schema.column_formats import parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.export import onnx_export
from evorun.export.export_formats import export_model
from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.batching import apply_in_blocks, stack_graphs
from evorun.export.onnx_export.nearest_points import scan_points, search_cells
from evorun.export.onnx_export.serialization import serialize_model
from evorun.export.onnx_export.table_outputs import Output
from evorun.learners.learner import TrainingSet
from evorun.learners.preprocessing import PREPROCESSING_STYLES, fit_preprocessing
from evorun.learners.registry import ALL_FAMILIES, FAMILIES, create_learner
from evorun.losses import LogLoss, Pinball, SquaredError
from evorun.models.count_distribution import CountDistribution
from evorun.models.ensemble import GraphPredictor, MemberSummary
from evorun.models.ensemble_graph import EnsembleNode
from evorun.models.exact_matches import ExactMatches
from evorun.models.expression.estimates import Estimates, NoiseModel
from evorun.models.expression.expression_tree import BIAS, INPUT, KIND, WEIGHT
from evorun.models.expression.operators import CODES
from evorun.models.expression.tree_predictor import FrontTree
from evorun.models.features import nodes
from evorun.models.features.feature_set import EvolvedFeature, FeatureSet
from evorun.models.intervals import Intervals, PiecewiseLinear, ResidualScale
from evorun.models.pipeline import CertainClassModel, FeatureStack, Pipeline, Predecessor
from evorun.models.table_model import TableModel
from evorun.models.target_encoding import TargetEncoder
from evorun.models.transforms import apply_in_order
from evorun.serving.flat_predictor import FlatPredictor
from evorun.storage.codec import TAGS

STORED = ROOT / "tests/stored"
LOSSES = {
    "regression": SquaredError(),
    "quantile": Pinball(quantile=0.8),
    "binary": LogLoss(2),
    "multiclass": LogLoss(3),
}
FAST_SETTINGS = {
    "random_forest": {"n_estimators": 5},
    "extra_trees": {"n_estimators": 5},
    "gradient_boosting": {"n_estimators": 10, "min_samples_leaf": 3},
    "mlp": {"width": 8, "epochs": 3},
}
SEARCH_FAMILIES = ("neural_tree", "edge")  # covered by the formula cases and the stored runs
# Saved classes that occur only in a series model, which is refused as a whole.
SERIES_TAGS = {"series", "direct_strategy", "recursive_strategy", "even_grid", "month_grid"}
SERIES_TAGS |= {"fiscal_year"}
SERIES_TAGS |= {
    tag
    for name in ALL_FAMILIES.keys() - FAMILIES.keys()
    for tag in ALL_FAMILIES[name].saved_classes
}
# Classes and fields that the export does not name: no prediction depends on them, they belong to a
# refused class or to the parsing of text, or the export reads them through a method.
UNREAD_FIELDS = set(
    """
    ColumnProfile FrontTree Header RowHashes Parameter TargetColumn
    ExternalEstimatorModel RawColumns TextSpan TfidfTransform Pipeline.raw_columns
    Column.bigrams Column.direction Column.has_missing Column.thresholds Schema.unused
    ColumnFormat.decimal ColumnFormat.fixed_decimal ColumnFormat.keep_na ColumnFormat.last_year
    ColumnFormat.notation ColumnFormat.pattern ColumnFormat.rejects_utc ColumnFormat.spellings
    ColumnFormat.timezone CategoricalSplits.bitsets CountDistribution.quadratic
    Estimates.parameters Estimates.reduced_chi_squared Estimates.template Estimates.template_formula
    EvolvedFeature.gain Exposure.zero_scale ForestModel.column_count Intervals.first_step
    Intervals.margins MemberSummary.cost MemberSummary.model MemberSummary.settings
    MemberSummary.validation RankNormalize.quantiles TableModel.background TableModel.header
    TableModel.positive TableModel.profiles TableModel.row_hashes TableModel.string_labels
    TableModel.target TreePredictor.fits_quantile TreePredictor.fronts
    """.split()
)


@pytest.fixture(scope="module")
def runtime():
    if not INTERPRETER:
        pytest.skip("needs EVORUN_ONNX_PYTHON, an interpreter with onnxruntime")
    with OnnxRuntime() as client:
        yield client


def assert_model_matches(runtime, model, rows, content=None):
    content = content or export_model(model, "onnx")
    onnx.checker.check_model(content, full_check=True)
    assert list(runtime.load_model(content)) == list(model.input_formats)
    outputs = runtime.run_model(convert_inputs(rows, model.input_formats))
    if model.labels:
        assert outputs.pop("prediction").tolist() == model.predict(rows).tolist()
        expected = {"probabilities": model.predict_proba(rows)}
    else:
        expected = {"prediction": model.predict(rows)}
        if model.get_margin() is not None:
            expected["lower"], expected["upper"] = model.predict_interval(rows).T
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, rtol=1e-5, atol=1e-12, err_msg=name)


def evaluate_graph(runtime, function, x):
    """Return `function`, which maps a tensor to a tensor, of the matrix `x`."""
    shape = (None, x.shape[1])
    tensor = ops.apply_operator(
        ops.INPUT, width=shape[1], name="x", dtype=np.dtype(float), shape=shape
    )
    output = function(ops.round_to_float32(tensor) if x.dtype == np.float32 else tensor)
    runtime.load_model(serialize_model([tensor], {"y": Output(output, shape=None)}, {}))
    result = runtime.run_model({"x": x.astype(float)})["y"]
    assert result.shape[-1] == output.width
    return result


def assert_step_matches(runtime, step, x, expected):
    """Check the graph of `step` in onnxruntime, and as the server runs it."""
    actual = evaluate_graph(runtime, lambda tensor: ops.convert(step, tensor), x)
    served = FlatPredictor(step, x.shape[1], x.dtype == np.float32).predict(x)
    np.testing.assert_allclose([actual, served], [expected] * 2, rtol=1e-6, atol=1e-9)


def generate_training_set(loss, seed=0, missing_fraction=0.0):
    """Columns: two numbers, a rounded number with many ties, and a category of 40 levels."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.normal(size=(200, 3)), rng.integers(40, size=200)])
    x[:, 2] = x[:, 2].round()
    y = 0.8 * x[:, 0] - 0.6 * x[:, 1] * x[:, 2] + x[:, 3] % 3 - 1
    if loss.is_classification:
        y = np.digitize(y, [0] if loss.class_count == 2 else [-0.6, 0.6])
    x[rng.random(x.shape) < missing_fraction] = np.nan
    options = {
        "categorical_indices": [3],
        "splits_rare_levels": True,
        "level_counts": [0, 0, 0, 40],
    }
    return TrainingSet(x, y, loss, seed=seed, **options)


def fit_learner(name, train, **settings):
    return create_learner(name, FAST_SETTINGS.get(name, {}) | settings).fit(train)


def list_saved_classes(annotation, found):
    """Add the dataclasses that `annotation` contains to `found`, recursively."""
    if is_dataclass(annotation) and annotation not in found:
        found.add(annotation)
        for hint in get_type_hints(annotation).values():
            list_saved_classes(hint, found)
    for argument in get_args(annotation):
        list_saved_classes(argument, found)
    return found


@pytest.mark.parametrize("tag", sorted(TAGS.keys() - SERIES_TAGS - {"table"}))
def test_saved_class_has_a_converter_or_a_refusal(tag):
    assert TAGS[tag] in ops.convert.registry


def test_export_reads_each_saved_field():
    """A field that is added to a saved class must be exported, or listed in `UNREAD_FIELDS`."""
    source = "".join(path.read_text() for path in Path(onnx_export.__file__).parent.glob("*.py"))
    attributes = set(re.findall(r"\.(\w+)", source))
    classes = set()
    for tag in TAGS.keys() - SERIES_TAGS:
        list_saved_classes(TAGS[tag], classes)
    unread = {
        f"{cls.__name__}.{field.name}"
        for cls in classes
        for field in fields(cls)
        if field.name not in attributes and cls.__name__ not in UNREAD_FIELDS
    }
    assert not unread - UNREAD_FIELDS, " ".join(sorted(unread - UNREAD_FIELDS))


@pytest.mark.parametrize("name", CASES)
def test_formula_matches_predict(runtime, name):
    model, rows = CASES[name]()
    assert_model_matches(runtime, model, rows)
    x = model.schema.encode(parse_frame(rows, model.schema.formats, Diagnostics()))
    served = FlatPredictor(model.predictor, x.shape[1], is_float32=False).predict(x)
    np.testing.assert_allclose(served, model.predictor.predict(x), rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        (name, task)
        for name, family in FAMILIES.items()
        for task, loss in LOSSES.items()
        if name not in SEARCH_FAMILIES and (loss.is_classification or family.supports_regression)
    ],
)
def test_learner_matches_predict(runtime, name, task):
    accepts_missing = FAMILIES[name].default_preprocessing == "raw" or "tree" in name
    train, new = (
        generate_training_set(LOSSES[task], seed, 0.1 * accepts_missing) for seed in (0, 1)
    )
    model, x = fit_learner(name, train), np.vstack([new.x[:60], train.x[:20]])
    assert_step_matches(runtime, model, x, model.predict(x))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("kernel_ridge", {"shape": "gauss"}),
        ("kernel_ridge", {"shape": "matern"}),
        ("knn", {"n_neighbors": 500, "power": 0.0}),
        ("knn", {"n_neighbors": 2, "power": 8.0}),
        ("decision_tree", {"categorical_features": [3]}),
        ("extra_trees", {"categorical_features": [3]}),
        ("decision_tree", {"min_samples_leaf": 150}),
        ("gradient_boosting", {"l2_regularization": 1e300}),
    ],
)
def test_learner_variant_matches_predict_on_tied_rows(runtime, name, settings):
    train = generate_training_set(LOSSES["binary"])
    train = replace(train, x=train.x.round() % [99, 99, 99, 4])
    model, x = fit_learner(name, train, **settings), np.vstack([train.x[:40], train.x[:20] + 1])
    assert_step_matches(runtime, model, x, model.predict(x))


def test_forest_compares_in_float32(runtime):
    model = fit_learner("decision_tree", generate_training_set(LOSSES["regression"]))
    x = np.repeat(np.append(model.threshold - 1e-12, model.threshold + 1e-12)[:, None], 4, 1)
    assert_step_matches(runtime, model, x, model.predict(x))


@pytest.mark.parametrize("style", PREPROCESSING_STYLES)
def test_preprocessing_matches_transform(runtime, style):
    train, new = (generate_training_set(LOSSES["binary"], seed, 0.1) for seed in (0, 1))
    train.x[:3, 0] = 500
    level_counts, image = ([0] * 4, [2, 2]) if style == "gradients" else (train.level_counts, None)
    transforms = fit_preprocessing(train, style, level_counts, image=image, screen=4)
    x = np.vstack([new.x, new.x * [300, -5, 0, 1], train.x])
    pipeline = Pipeline(transforms, IdentityModel())
    assert_step_matches(runtime, pipeline, x, apply_in_order(transforms, x))


class IdentityModel:
    """A predictor that exposes the output of a pipeline's transforms."""


ops.convert.register(IdentityModel, lambda model, x: x)


def create_feature_set(x):
    rng = np.random.default_rng(0)
    first, second, rounded, level = map(nodes.InputColumn, range(4))
    ratio = nodes.Arithmetic("divide", nodes.Arithmetic("add", first, second, -0.5), rounded)
    keys = [nodes.GroupKey(level, 41), nodes.GroupKey(rounded, 4, np.array([-1.0, 0.0]))]
    lookup = nodes.GroupLookup(keys, np.arange(0, 164, 3), rng.normal(size=(55, 2)), 0.0)
    subspace = nodes.Subspace([first, rounded], *np.array([[0.1, 0], [2, 1], [0.5, 0], [1, 3]]))
    points = np.unique(subspace.compute(x.round(1)), axis=0)
    sums, sizes = rng.normal(size=(len(points), 2)), rng.uniform(1, 2, len(points))
    neighbors = nodes.NeighborMean(subspace, points, sums, sizes, 4)
    product = nodes.Arithmetic("multiply", ratio, level)
    return FeatureSet([EvolvedFeature(node, "", 0.1) for node in (product, lookup, neighbors)])


def create_graph(loss, log_pooling):
    """Return a graph with a cycle, stacked and bagged members, features and exact matches."""
    rng, class_count, width = np.random.default_rng(0), loss.class_count, loss.output_count
    classes = list(range(class_count))
    folds = [generate_training_set(loss, seed, 0.1) for seed in range(3)]
    feature_set = create_feature_set(folds[0].x)

    def fit_pipeline(name, train, style="raw", stack=None):
        train = replace(train, x=stack.transform(train.x)[0]) if stack else train
        transforms = fit_preprocessing(train, style, [0] * train.x.shape[1])
        predictor = fit_learner(name, replace(train, x=apply_in_order(transforms, train.x)))
        return Pipeline(transforms, predictor, class_count, classes, stack=stack)

    bagged = [fit_pipeline("mlp", train, "steps") for train in folds]
    if class_count:
        bagged.append(Pipeline([], CertainClassModel(), class_count, [1]))
    edge = Predecessor(bagged[0], "output" if class_count else "residual")
    stack = FeatureStack(np.arange(4), [TargetEncoder(3, rng.normal(size=(40, 2)))], [edge])
    extended = replace(folds[0], x=feature_set.append_columns(folds[0].x))
    fitted = [
        bagged,
        [fit_pipeline("linear", train, "rank", stack) for train in folds],
        [fit_pipeline("gradient_boosting", extended)],
    ]
    calibration = [0.8, 0.1, 0.2, 0.3, -0.2, 0.0] if class_count else [1.1, 0.2, -0.5]
    members = [MemberSummary("", {}, weights, 0, 0) for weights in (calibration, [], calibration)]
    members[2] = replace(members[2], feature_set=0)

    def create_node(member, predecessors, unroll_count=0):
        trust = tuple(map(tuple, rng.random((len(predecessors) + 1, width))))
        return EnsembleNode(member, predecessors, trust, log_pooling, unroll_count)

    graph = (EnsembleNode(0), create_node(1, (0, 2), 2), create_node(2, (0, 1)))
    matches = ExactMatches(folds[0].x[:50], rng.random(50), rng.random((50, width)))
    options = {"smoothing": 0.01} if class_count else {"center": 2.0, "scale": 3.0, "floor": 1.0}
    return GraphPredictor(
        graph, members, fitted=fitted, exact_matches=matches, feature_sets=[feature_set], **options
    )


@pytest.mark.parametrize(
    ("task", "log_pooling"), [("regression", False), ("multiclass", False), ("multiclass", True)]
)
def test_graph_matches_predict(runtime, task, log_pooling):
    graph = create_graph(LOSSES[task], log_pooling)
    x = generate_training_set(LOSSES[task], 0, 0.1).x
    x = np.vstack([x, x.round(1), x[:50] * [1, 1, -1, 1]])  # the last has -0 for 0
    assert_step_matches(runtime, graph, x, graph.predict(x))


def test_features_match_in_float32(runtime):
    x = generate_training_set(LOSSES["binary"], 0, 0.1).x.astype(np.float32)
    feature_set = create_feature_set(x.astype(float))
    assert_step_matches(runtime, feature_set, x, feature_set.append_columns(x))


def test_server_searches_many_points_without_a_scan(runtime):
    rng, x = np.random.default_rng(0), generate_training_set(LOSSES["binary"]).x[:20]
    arrays = {"points": rng.normal(size=(6000, 2)), "sums": rng.normal(size=(6000, 1))}
    node = replace(create_feature_set(x).features[-1].node, sizes=np.ones(6000), **arrays)
    assert_step_matches(runtime, node, x, node.compute(x))
    assert len(FlatPredictor(node, 4, is_float32=False).steps) == 1


def test_smaller_tree_has_no_intervals():
    model = evorun.load(STORED / "format2/formula")
    for size, expected in ((None, ["prediction", "lower", "upper"]), (1, ["prediction"])):
        graph = onnx.load_from_string(export_model(model, "onnx", size=size)).graph
        assert [output.name for output in graph.output] == expected


@pytest.mark.parametrize("row_count", [0, 1, 301, 1000])
def test_row_blocks_preserve_the_result(runtime, row_count):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(row_count, 2)), rng.normal(size=(2, 2000))

    def compute_sums(block):
        return ops.reduce_columns(abs(block @ weights))

    actual = evaluate_graph(runtime, lambda tensor: apply_in_blocks(compute_sums, tensor), x)
    np.testing.assert_allclose(actual, np.abs(x @ weights).sum(1, keepdims=True))


def test_stacked_neighbor_models_may_have_different_tie_counts(runtime):
    trains = [generate_training_set(LOSSES["binary"], seed) for seed in range(2)]
    trains[1] = replace(trains[1], x=trains[1].x.round())
    fits, x = [fit_learner("knn", train) for train in trains], trains[0].x[:30]

    def convert_mean(x):
        outputs = stack_graphs([ops.convert(fit, x) for fit in fits])
        return ops.reduce_axis(outputs, 0, "ReduceMean")

    expected = np.mean([fit.predict(x) for fit in fits], 0)
    np.testing.assert_allclose(evaluate_graph(runtime, convert_mean, x), expected, atol=1e-6)


def test_stacked_fits_share_their_operators():
    x = ops.apply_operator(ops.INPUT, width=4)
    fits = [fit_learner("mlp", generate_training_set(LOSSES["binary"], seed)) for seed in range(3)]
    outputs = [ops.convert(fit, x) for fit in fits]
    assert len(list(ops.iter_tensors([stack_graphs(outputs)]))) == len(
        list(ops.iter_tensors(outputs[:1]))
    )


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"nonnegative": True, "zero_scale": 3.0, "width_power": 0.5, "reference": 2.0},
        {"counts": CountDistribution(0.3, 0.1, 1.2), "nonnegative": True},
    ],
)
def test_intervals_match_predict(runtime, changes):
    model, rows = CASES["exposure"]()
    rows = pd.concat([rows, rows.assign(a=[-50, -8.9, 90, None], b=[None, -9, 1.5, 9])])
    knots = np.array([1.0, 2.0, 10.0])
    curves = [PiecewiseLinear(index, knots, np.sin(knots + index), 0.3) for index in (-1, 1, -1, 0)]
    scale = ResidualScale(curves[:2], curves[2:])
    intervals = Intervals([2.0] * 999, residual_scale=scale, nonnegative=True, has_many_zeros=True)
    predictor = replace(model.predictor, limits=[(-3.0, 40.0)], in_user_units=True)
    exposure = replace(model.exposure, **changes) if changes else None
    model = replace(model, predictor=predictor, intervals=intervals, exposure=exposure)
    assert_model_matches(runtime, model, rows)


@pytest.mark.parametrize(
    ("name", "degrees_of_freedom", "noise"),
    [
        *((f"operator_{name}", 9, NoiseModel(0.3, 0.5, 0.1)) for name in CODES),
        ("random_1", 9, NoiseModel(0.1, 1.0, 0.1, is_lognormal=True)),
        ("clipped_pole", None, NoiseModel(0.01)),
        ("constant", 9, NoiseModel(0.3)),
    ],
)
def test_uncertain_constants_widen_intervals(runtime, name, degrees_of_freedom, noise):
    model, rows = CASES[name]()
    (genome,) = model.predictor.trees
    indices = [(node, WEIGHT) for node in range(1, len(genome))]
    indices += [(node, BIAS) for node, row in enumerate(genome) if row[KIND] != INPUT]
    factor = np.random.default_rng(0).normal(0, 0.05, (len(indices), 2))
    estimates = Estimates([], genome, indices, factor, noise, degrees_of_freedom)
    rival = np.array(genome)
    rival[0, BIAS] += 3
    fronts = [[FrontTree(rival.tolist(), None, criterion=2.0)]]
    predictor = replace(model.predictor, estimates=[estimates], fronts=fronts, in_user_units=True)
    model = replace(model, predictor=predictor, intervals=Intervals([2.0] * 999))
    assert_model_matches(runtime, model, rows[(rows.abs() < 99).all(axis=1) & (rows.b != 0)])


@pytest.mark.parametrize("dimension_count", [1, 2, 3])
@pytest.mark.parametrize("find_nearest", [scan_points, search_cells])
def test_nearest_points_match_kd_tree(runtime, find_nearest, dimension_count):
    rng = np.random.default_rng(0)
    points = rng.standard_t(2, (1003, dimension_count))
    queries = np.vstack([points[:5], rng.standard_cauchy((60, dimension_count)) * 3])
    search = partial(find_nearest, points=points, count=7)
    for rows in (queries, queries[:1], queries[:0]):
        indices = evaluate_graph(runtime, lambda x: ops.cast(ops.reshape(search(x), -1, 7)), rows)
        np.testing.assert_array_equal(indices, KDTree(points).query(rows, 7)[1])


def test_integer_key_matches_encoding(runtime):
    model, rows = create_column_case(NUMBERS, [7, 2, 3, None], changes={"keys": [2.0, 5.0, 7.0]})
    assert_model_matches(runtime, model, rows)


def test_matched_rows_have_their_own_intervals(runtime):
    graph = create_graph(LOSSES["regression"], False)
    graph.exact_matches = replace(graph.exact_matches, intervals=Intervals([0.5] * 999))
    rows = pd.DataFrame(generate_training_set(LOSSES["regression"], 0, 0.1).x, columns=list("abcd"))
    model, _ = create_tree_case([LINE])
    schema = fit_schema(pd.DataFrame(dict.fromkeys("abcd", NUMBERS)))
    model = TableModel(schema, graph, model.target, list("abcd"), intervals=Intervals([2.0] * 999))
    assert_model_matches(runtime, model, rows)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("graph", "data.csv"),
        ("graph_images", "images.csv"),
        ("format2/graph_images", "images.csv"),
        ("format2/graph_nested", "data.csv"),
    ],
)
def test_command_exports_a_stored_run(runtime, name, data):
    run_cli("export", STORED / name, "--to", "onnx", "-o", "model.onnx")
    content = Path("model.onnx").read_bytes()
    assert_model_matches(runtime, evorun.load(STORED / name), pd.read_csv(STORED / data), content)


@pytest.mark.parametrize(
    ("name", "cell", "fragment"),
    [("x", np.inf, "too large"), ("years", 0.0, "'years'"), ("years", np.nan, "'years'")],
)
def test_value_that_predict_rejects_fails_inference(runtime, name, cell, fragment):
    model, rows = CASES["exposure" if name == "years" else "missing_code"]()
    runtime.load_model(export_model(model, "onnx"))
    with pytest.raises(RuntimeError, match=fragment):
        runtime.run_model(convert_inputs(rows.assign(**{name: cell}), model.input_formats))


def test_date_in_another_unit_fails_inference(runtime):
    model, rows = CASES["dates"]()
    runtime.load_model(export_model(model, "onnx"))
    with pytest.raises(RuntimeError, match="'x' must be in seconds"):
        runtime.run_model({"x": 1000 * convert_inputs(rows, model.input_formats)["x"]})


def test_column_with_the_name_of_an_output_gets_a_suffix(runtime):
    model, rows = create_column_case(NUMBERS, [2.0], name="prediction")
    runtime.load_model(export_model(model, "onnx"))
    outputs = runtime.run_model({"prediction_input": np.array([2.0])})
    np.testing.assert_allclose(outputs["prediction"], model.predict(rows))


def test_formula_may_leave_a_text_column_unused(runtime):
    model, rows = create_tree_case([LINE], [1.0, 2.0])
    notes = [f"order {index} was late" for index in range(6)]
    training = pd.DataFrame(dict.fromkeys("abc", NUMBERS) | {"note": notes})
    model = replace(model, schema=fit_schema(training, kinds={"note": "text"}))
    assert_model_matches(runtime, model, rows.assign(note="late"))
    with expect_error("unsupported_onnx_input", "'note'", "data.columns"):
        export_model(create_column_case(notes, [], "note", kinds={"note": "text"})[0], "onnx")


@pytest.mark.parametrize(
    ("name", "code", "fragment"),
    [
        ("format2/forecast", "unsupported_onnx_model", "evorun serve"),
        ("format2/graph", "unsupported_onnx_input", "data.columns"),
        ("format2/graph_external", "unsupported_onnx_member", "engine.reservoir"),
    ],
)
def test_unsupported_model_is_refused_by_name(name, code, fragment):
    result = run_cli("export", STORED / name, "--to", "onnx", "-o", "model.onnx", status=2)
    assert result.code == code and fragment in result.err
    assert not Path("model.onnx").exists()
