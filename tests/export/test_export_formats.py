import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sympy
from conftest import (
    ALL_OPERATOR_ENGINES,
    ROOT,
    make_classification_frame,
    make_regression_frame,
    read_scores,
    run_cli,
    run_spec,
)
from export_cases import CASES

import evorun
from evorun.models.expression.operators import OPERATORS

SMALL_ENGINE = {"kind": "tree", "generations": 3}


def predict_with_python(columns):
    run_cli("export", "run", "--to", "python", "-o", "exported.py")
    assert "import evorun" not in (source := open("exported.py").read()) and "pandas" not in source  # noqa: PTH123
    return runpy.run_path("exported.py")["predict"](columns)


def predict_with_sympy(rows, *options):
    expression = sympy.sympify(run_cli("export", "run", "--to", "sympy", *options).out)
    function = sympy.lambdify(
        [sympy.Symbol(name) for name in rows], expression, "math", dummify=True
    )
    return [function(*row) for row in rows.to_numpy().tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_export_and_formula_match_predict_at_extreme_scales(preset):
    frame = make_regression_frame(300)
    frame = frame.assign(
        a=1e6 + frame.a, b=1e-6 * frame.b, c=frame.c.round(), y=1e4 + 0.001 * frame.y
    )
    output = run_spec(
        frame, engine={"kind": "tree", "preset": preset, "generations": 8}, refit=False
    ).out
    model, columns = evorun.load("run"), {name: frame[name].to_numpy() for name in "abc"}
    extrapolated = {name: values * 1000 for name, values in columns.items()}
    for inputs in (columns, extrapolated):
        np.testing.assert_allclose(predict_with_python(inputs), model.predict(inputs), rtol=1e-9)
    rows = pd.read_csv("run/predictions.csv").row
    errors = predict_with_python(columns)[rows] - frame.y[rows]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(read_scores().rmse["tree"], rel=1e-6)
    names = {operator.name: operator.function for operator in OPERATORS} | {
        "sqrt": np.sqrt,
        "clip": np.clip,
        "max": np.maximum,
    }
    printed = eval(
        re.search(r"^y = (.*)", output, re.MULTILINE)[1].replace("^", "**"), names | columns
    )
    tolerance = {"auto": 1e-7, "paper": 1e-3}[preset]
    assert np.median(np.abs(printed - model.predict(columns))) < tolerance * frame.y.std()
    for inputs in (columns, extrapolated):
        rows = pd.DataFrame(inputs)[:20]
        np.testing.assert_allclose(predict_with_sympy(rows), model.predict(rows), rtol=1e-9)


def test_export_parses_categories_dates_text_and_missing_values():
    rng, frame = np.random.default_rng(0), make_classification_frame(400)
    frame["color"] = rng.choice(["Red", "blue", "it's"], 400)
    frame["day"] = (
        days := pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=400), "D")
    ).strftime("%d/%m/%Y")
    frame["note"] = [
        f"order {i} was {word} today" for i, word in enumerate(rng.choice(["late", "fine"], 400))
    ]
    signal = (
        frame.a + 2 * (frame.color == "Red") + days.month / 3 + 2 * frame.note.str.contains("late")
    )
    frame["y"] = pd.qcut(signal, 3, ["low", "mid", "high"])
    frame.loc[::9, "a"] = np.nan
    output = run_spec(frame, engine=ALL_OPERATOR_ENGINES["tree"]).out
    assert "[color is" in output and "month(day)" in output and "[note has" in output
    np.testing.assert_array_equal(
        predict_with_python(dict(frame.items())), evorun.load("run").predict(frame)
    )


def test_names_are_escaped_and_size_selects_another_tree():
    names = ["E", "x') + exit('", "a]] [#1"]
    x = pd.DataFrame(np.random.default_rng(0).uniform(1, 3, (200, 3)), columns=names)
    frame = x.assign(y=5 * x.E + x[names[1]] / x[names[2]])
    output = run_spec(frame, engine={"kind": "tree", "generations": 12}).out
    assert "(chosen)" in output and "left-out RMSE" in output
    for actual in (predict_with_sympy(x), predict_with_python(dict(x.items()))):
        np.testing.assert_allclose(actual, frame.y, rtol=1e-9)
    assert np.std(predict_with_sympy(x, "--size", 2) - frame.y) > 0.1
    assert len(set(predict_with_sympy(x, "--size", 1))) == 1


@pytest.mark.parametrize("positive", ["bad", "good"])
def test_formula_and_exports_predict_the_positive_class(positive):
    frame = make_regression_frame(300).drop(columns="y")
    y = np.where(frame.a + np.random.default_rng(1).normal(0, 0.7, 300) > 0.3, "bad", "good")
    output = run_spec(frame.assign(y=y), data={"positive": positive}, engine=SMALL_ENGINE).out
    model = evorun.load("run")
    expected = model.predict_proba(frame)[:, model.labels.index(positive)]
    name, formula = model.formula().split(" = ")
    assert name == f"log odds(y is {positive})"
    assert model.formula() in output
    functions = {operator.name: operator.function for operator in OPERATORS} | {"clip": np.clip}
    log_odds = eval(formula.replace("^", "**"), functions | dict(frame.items()))
    np.testing.assert_allclose(1 / (1 + np.exp(-log_odds)), expected, atol=1e-9)
    np.testing.assert_allclose(predict_with_sympy(frame), expected, atol=1e-9)
    for format_name in ("sympy", "excel", "latex", "dot"):
        assert f"y is {positive}" in run_cli("export", "run", "--to", format_name).out
    assert f"POSITIVE_CLASS = {positive!r}" in run_cli("export", "run", "--to", "python").out
    assert f"formula for {name}" in Path("run/report.html").read_text()


def test_exports_reproduce_outlier_indicators():
    frame = make_regression_frame(300)
    frame["y"] = 2 * frame.a + frame.b
    frame.loc[::10, ["a", "y"]] = np.column_stack([np.full(30, -999.0), frame.b[::10] + 7])
    output = run_spec(frame, engine=SMALL_ENGINE).out
    assert "[a < " in output and "a below" in output
    rows = frame.drop(columns="y")
    expected = evorun.load("run").predict(rows)
    np.testing.assert_allclose(predict_with_sympy(rows), expected, atol=1e-9)
    np.testing.assert_allclose(predict_with_python(dict(rows.items())), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "options", "code"),
    [
        ("graph", ["--to", "latex"], "no_formula"),
        ("graph", ["--to", "dot", "--size", 3], "no_formula"),
        ("format2/forecast", ["--to", "python"], "no_formula"),
        ("format2/forecast", ["--to", "dot", "--size", 3], "no_front"),
        ("series", ["--to", "excel"], "unsupported_excel_input"),
    ],
)
def test_unsupported_export_is_rejected(name, options, code):
    assert run_cli("export", ROOT / "tests/stored" / name, *options, status=2).code == code


def test_code_exports_multiply_by_the_exposure():
    model, rows = CASES["exposure"]()
    expected = (rows.a + 9) * rows.years
    module = {}
    exec(evorun.export_model(model, "python"), module)
    np.testing.assert_allclose(module["predict"](dict(rows.items())), expected)
    with pytest.raises(ValueError, match="'years'"):
        module["predict"](dict(rows.assign(years=0.0).items()))
    expression = sympy.sympify(evorun.export_model(model, "sympy"))
    actual = [float(expression.subs(record)) for record in rows.to_dict("records")]
    np.testing.assert_allclose(actual, expected)
    assert all("years" in evorun.export_model(model, name) for name in ("latex", "dot"))
