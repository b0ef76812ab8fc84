"""Small formula models, each with typed rows, that the ONNX and the SQL export must reproduce."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
from random_trees import sample_tree

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.format_inference import infer_formats
from evorun.data.schema.target_column import TargetColumn
from evorun.models.exposure import Exposure
from evorun.models.expression.expression_tree import (
    PI,
    ExpressionNode,
    make_leaf,
    make_product,
    make_sum,
    to_genome,
)
from evorun.models.expression.operators import CODES
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreeInput, TreePredictor
from evorun.models.table_model import TableModel

NUMBERS = [1.5, 2.25, 3.0, 4.5, 6.0, 7.5]
EXTREMES = [0.0, -1.0, 2.0, 0.37, 800.0, -800.0, 1e25, -1e-20]


def fit_schema(training, **options):
    formats, typed = infer_formats(pd.concat([training] * 5), Diagnostics(), **options)
    return Schema.from_frame(typed, formats, all_levels=True)


def create_model(schema, inputs, trees, classes=(), limits=None, **fields):
    genomes = [to_genome(tree).tolist() for tree in trees]
    predictor = TreePredictor(inputs, genomes, [limits] * len(trees), len(classes))
    target = TargetColumn("y", classes=list(classes))
    return TableModel(schema, predictor, target, list(schema.formats), **fields)


def create_column_case(training, cells, name="x", changes=None, **options):
    """Return a model with a distinct weight for each level, feature and missing indicator."""
    schema = fit_schema(pd.DataFrame({name: training}), **options)
    schema = replace(schema, columns=[replace(schema.columns[0], **changes or {})])
    inputs = []
    for index, feature in enumerate(schema.features):
        inputs.append(TreeInput(index, MISSING_LEVEL))
        if level_count := feature.level_count:
            inputs += [TreeInput(index, level) for level in range(min(level_count, 12))]
            inputs.append(TreeInput(index, effects=np.sqrt(np.arange(level_count) + 2.0)))
        else:
            inputs.append(TreeInput(index, fill_value=3.0))
    tree = make_sum(*(make_leaf(code, 0.1 * 1.3**code) for code in range(len(inputs))))
    return create_model(schema, inputs, [tree]), pd.DataFrame({name: cells})


def create_level_case(levels, *other_cells):
    cells = [*levels, *other_cells, None, "", "NA", "unseen"]
    return create_column_case(levels, cells, kinds={"x": "category"})


def create_date_case(training, cells):
    times = (pd.to_datetime(values, format="ISO8601").as_unit("us") for values in (training, cells))
    return create_column_case(*times)


def create_tree_case(trees, cells=EXTREMES, **options):
    """Return a model of the columns a, b and c, and all pairs of `cells` in a and b."""
    schema = fit_schema(pd.DataFrame(dict.fromkeys("abc", NUMBERS)))
    rows = pd.DataFrame(itertools.product(cells, cells, [1.25]), columns=list("abc"))
    return create_model(schema, list(map(TreeInput, range(3))), trees, **options), rows


def create_scaled_case():
    model, rows = create_tree_case([sample_tree(3)], limits=(-2.0, 2.0))
    inputs = [TreeInput(index, low=1.0, high=8.0, center=-1.0, scale=4.0) for index in range(3)]
    predictor = replace(model.predictor, inputs=inputs, center=100.0, scale=7.0)
    return replace(model, predictor=predictor), rows


def create_exposure_case():
    exposure = Exposure("years", ColumnFormat("number", strict=True))
    model, rows = create_tree_case([make_sum(A, bias=9.0)], [1.0, 2.5], exposure=exposure)
    return model, rows.assign(years=[0.5, 1.0, 2.0, 30.0])


def apply_operator(name, *terms, bias=0.0):
    return make_sum(*terms, bias=bias, code=CODES[name])


A, B, C = map(make_leaf, range(3))
RATIO = make_product(A, B.with_weight(-1.0))
LINE = make_sum(A, B.with_weight(-0.5), bias=0.25)
EXP = apply_operator("exp", A)
LOGISTIC = make_product(EXP, make_sum(EXP, bias=1.0, weight=-1.0))
POWERS = make_product(A.with_weight(15.0), make_sum(B, bias=-2.0, weight=-0.5), C)
PI_UNIT = ExpressionNode(PI, CODES["tanh"], 2.0, 0.1, (A.with_weight(0.3), B.with_weight(-2.0)))
INTEGERS = pd.array([7, 2, -3, None], "Int64")

CASES = {
    "letter_case": lambda: create_level_case(
        ["a", "A", "West", "ΟΔΟΣ", "Ростов-на-Дону"], "wEsT", " west ", "b", " A", "ростов-НА-дону"
    ),
    "numeric_levels": lambda: create_level_case(["007", "2.50", "0", "x1"], "7", "7.0", "2.5", "8"),
    "integer_levels": lambda: create_column_case([7, 2, 5], INTEGERS, kinds={"x": "category"}),
    "unicode": lambda: create_level_case(["m²", "m3", "½", "cafe\u0301"], "m2", "CAFÉ"),
    "whitespace": lambda: create_level_case(["a\nb", "c  d", "e\xa0f"], "a b", "c\td", " E   F"),
    "quotes": lambda: create_level_case(
        ["it's", 'say "hi"', "a\\", "'); --", "a.*", "(?i)[", "%s ?", "\x1b[0m"], "abc"
    ),
    "many_levels": lambda: create_level_case([f"aB{index}c" for index in range(1100)]),
    "booleans": lambda: create_column_case([True, False], pd.array([True, False, None], "boolean")),
    "boolean_words": lambda: create_level_case(["True", "False"], "1", "0", "no", "Y"),
    "boolean_numbers": lambda: create_column_case(
        ["TRUE", "0", "1", "no"], pd.array([True, False, None], "boolean")
    ),
    "column_name": lambda: create_column_case(NUMBERS, [2.0, None], name="a\"b`c' -- [d]"),
    "missing_code": lambda: create_column_case(
        [*NUMBERS, -999.9], [2, -999.9, float(np.float32(-999.9)), None], missing=[-999.9]
    ),
    "outliers": lambda: create_column_case(
        NUMBERS,
        [2, -999, 9999, 20, -50, None],
        changes={"outliers": [-999.0, 9999.0], "thresholds": [-50.0, 50.0], "fill": 4.0},
    ),
    "dates": lambda: create_date_case(
        ["2023-01-05 10:00", "2023-06-22 18:30", "2024-03-01"],
        [
            "2024-02-29 06:30:15.5",
            "1900-03-01",
            "1969-12-31 23:00",
            "2000-02-29",
            "2100-12-31",
            None,
        ],
    ),
    "integer_division": lambda: create_tree_case([make_sum(RATIO)], [1, 2, 7]),
    "division_by_zero": lambda: create_tree_case([make_sum(RATIO, bias=3.0)]),
    "clipped_pole": lambda: create_tree_case([make_sum(RATIO, bias=3.0)], limits=(1.0, 9.0)),
    "logistic_overflow": lambda: create_tree_case(
        [make_sum(LOGISTIC)], [-800.0, 1.0, 500.0, 800.0]
    ),
    "power_overflow": lambda: create_tree_case([make_sum(POWERS, bias=1.0)]),
    "pi_unit": lambda: create_tree_case([make_sum(PI_UNIT)]),
    "constant": lambda: create_tree_case([make_sum(bias=2.5)], [1.0, 2.0]),
    "scaled": create_scaled_case,
    "exposure": create_exposure_case,
    "positive_first": lambda: create_tree_case(
        [LINE], classes=("bad\n--", "good"), positive=0, limits=(-9.0, 7.0), decision=[0.8, 0.2]
    ),
    "positive_second": lambda: create_tree_case([LINE], classes=("0", "1"), limits=(-9.0, 7.0)),
    "three_classes": lambda: create_tree_case(
        [LINE, make_sum(A), make_sum(B)],
        classes=("p", 'q"', "r"),
        limits=(-9.0, 7.0),
        costs=[[0, 1, 9], [2, 0, 1], [5, 1, 0]],
    ),
}
for operator_name in CODES:
    CASES[f"operator_{operator_name}"] = lambda name=operator_name: create_tree_case(
        [make_sum(apply_operator(name, RATIO), bias=3.0)], [0.0, -1.0, 0.37, 800.0]
    )
for tree_seed in range(4):
    CASES[f"random_{tree_seed}"] = lambda seed=tree_seed: create_tree_case(
        [sample_tree(seed)], [0.0, -1.0, 0.7, 1.9, 30.0]
    )
