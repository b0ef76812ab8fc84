"""Excel exports, recalculated by LibreOffice and compared with `predict`."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.table import Table

from evorun.data.readers.table_reader import TableReader
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.format_inference import infer_formats
from evorun.data.schema.target_column import TargetColumn
from evorun.export.export_formats import export_model
from evorun.models.exposure import Exposure
from evorun.models.expression.expression_tree import make_leaf, make_product, make_sum, to_genome
from evorun.models.expression.operators import OPERATORS
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreeInput, TreePredictor
from evorun.models.table_model import TableModel

pytestmark = pytest.mark.filterwarnings("ignore::evorun.errors.DataNotice")
NUMBERS = [1.5, 2.25, 3.0, 4.5, 6.0, 7.5]


@dataclass(frozen=True)
class Case:
    """One column. `training` is written to a CSV file, and `cells` to the sheet."""

    training: list
    cells: list
    header: str = "x"
    options: dict = field(default_factory=dict)  # of `infer`
    classes: tuple = ()
    positive: int | None = None
    has_operators: bool = False
    is_exposure: bool = False
    term_count: int = 1
    number_format: str | None = None
    model_cells: list | None = None  # what `predict` gets, where it differs from `cells`


def create_level_case(levels, *other_cells):
    cells = [*levels, *other_cells, None, "unseen"]
    return Case(levels, cells, options={"kinds": {"x": "category"}})


CASES = {
    "case": create_level_case(["a", "A", "West", "ΟΔΟΣ", "İzmir"], "WEST", " west ", "b"),
    "codes": create_level_case(["007", "2.50", "0", "x1"], 7, "7", 2.5, 0, 8, "X1"),
    "unicode": create_level_case(["m²", "m3", "½", "Ａ型", "cafe\u0301", "µg"], "m2", "M³", "café"),
    "whitespace": create_level_case(["a\nb", "c  d", "e\xa0f"], "a b", "c\td", "e f"),
    "quotes": create_level_case(['say "hi"', "it's", "a,b;c", "{x}", "z" * 300]),
    "wildcards": create_level_case(["a*", "a?", "ab", "~*", ".*", ">1"], "abc", "*", "#N/A"),
    "boolean_levels": create_level_case(["True", "False"], True, False, 0, 1, "no", "Y"),
    "boolean_numbers": Case([0, 1], [0, 1, True, False, "yes", "No", "1", None]),
    "blanks": Case(NUMBERS, [2, 0, None, " ", "n/a", "#N/A", "2.5"]),
    "missing_code": Case(
        [*NUMBERS, -999, None],
        [2, -999, "-999", "code 9", None],
        options={"missing": [-999, "code 9"]},
    ),
    "outliers": Case([*np.linspace(1, 9, 40), -999, 9999, None], [2, -999, 9999, 1e6, 20, None]),
    "limits": Case([*np.linspace(1, 19, 40), "<0.5", ">20"], [2, "<0.5", ">20", "<=1", "≥ 30"]),
    "unit": Case(["1,200 kg", "3.5 kg", "800 kg"], ["1,500 kg", "2.5 kg", 4]),
    "decimal_comma": Case(["1.800,5 €", "612,25 €", "3,5 €"], ["1.900,5 €", "2,5", "2.25 €", 4.5]),
    "percent": Case(
        ["12%", "30%", "150%"],
        [0.12, 1.5, "30%"],
        number_format="0%",
        model_cells=["12%", "150%", "30%"],
    ),
    "durations": Case(
        ["1:23:45", "0:10:00", "2:00:01"],
        [timedelta(hours=1, seconds=5), timedelta(hours=30), "0:45:10", None],
    ),
    "dates": Case(
        ["2023-01-05 10:00", "2023-06-22 18:30", "2024-03-01 00:00"],
        [datetime(2023, 7, 9, 6, 30), "2024-02-29", "2024-02-28T12:00:00", None],
    ),
    "two_spaces": Case(NUMBERS, [2, 3], header="unit  price"),
    "header_line_break": Case(NUMBERS, [2, 3], header="unit\nprice"),
    "header_syntax": Case(NUMBERS, [2, 3], header="x') + \"a]] [#1"),
    "operators": Case(NUMBERS, [0.3, 2, -1.5], has_operators=True),
    "exposure": Case(NUMBERS, [0.3, 2, "2.5"], is_exposure=True),
    "long_formula": Case(NUMBERS, [2, None], term_count=60),
    "positive_first": Case(NUMBERS, [-20, 2, 90], classes=('b"ad', "good"), positive=0),
    "positive_second": Case(NUMBERS, [-20, 2, 90], classes=("bad", "good"), positive=1),
    "three_classes": Case(NUMBERS, [-20, 2, 90], classes=("p", "q", "r")),
}


def create_model(case, path):
    """Return a model with a distinct weight for every level, feature and missing indicator."""
    pd.DataFrame({case.header: case.training * 5, "y": 0.5}).to_csv(path, index=False)
    source = TableReader(path, header=True)
    formats, typed = infer_formats(source.read_frame().iloc[:, :1], Diagnostics(), **case.options)
    schema = Schema.from_frame(typed, formats)
    assert (schema.columns[0].format.kind == "category") == ("kinds" in case.options)
    inputs = [TreeInput(0, MISSING_LEVEL)]
    for index, feature in enumerate(schema.features):
        inputs += [TreeInput(index, level) for level in range(feature.level_count)] or [
            TreeInput(index, fill_value=3)
        ]
    terms = [make_leaf(code, 0.1 * (code + 1)) for code in range(len(inputs))]
    terms += [make_leaf(1, 0.01 * index) for index in range(1, case.term_count)]
    if case.has_operators:
        terms += [make_sum(make_leaf(1, 0.7), code=code) for code in range(1, len(OPERATORS))]
        terms += [
            make_product(make_leaf(1, power)).with_weight(-0.3) for power in (2, -1, 0.5, 2 / 3)
        ]
    tree_count = 3 if len(case.classes) == 3 else 1
    predictor = TreePredictor(
        inputs,
        [to_genome(make_sum(*terms, bias=0.25 - index)).tolist() for index in range(tree_count)],
        [(-3.0, 5.0) if case.classes else None] * tree_count,
        class_count=len(case.classes),
        in_user_units=True,
    )
    target = TargetColumn("y", list(case.classes))
    model = TableModel(schema, predictor, target, list(typed), header=source.detected_header)
    exposure = Exposure(*next(iter(formats.items()))) if case.is_exposure else None
    return replace(model, positive=case.positive, exposure=exposure)


def add_sheet(workbook, name, case, model):
    """Write the cells and the formulas as a table, in the form in which Excel saves them."""
    formulas = re.split(r"\n(?==)", export_model(model, "excel").removesuffix("\n"))
    assert max(map(len, formulas)) <= 8192
    formulas = [formula.replace("[@[", f"{name}[[#This Row],[") for formula in formulas]
    sheet = workbook.create_sheet(name)
    sheet.append([case.header, *(f"output {index}" for index in range(len(formulas)))])
    for cell in case.cells:
        sheet.append([cell, *formulas])
        if case.number_format:
            sheet.cell(sheet.max_row, 1).number_format = case.number_format
    corner = f"{get_column_letter(sheet.max_column)}{sheet.max_row}"
    sheet.add_table(Table(displayName=name, ref=f"A1:{corner}"))


@pytest.fixture(scope="module")
def recalculated(tmp_path_factory):
    """Each case's model, and the workbook after one conversion."""
    directory = tmp_path_factory.mktemp("excel")
    workbook = openpyxl.Workbook()
    models = {name: create_model(case, directory / f"{name}.csv") for name, case in CASES.items()}
    for name, case in CASES.items():
        add_sheet(workbook, name, case, models[name])
    workbook.save(directory / "cases.xlsx")
    profile = f"-env:UserInstallation={(directory / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", "output"]
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    subprocess.run([*command, "cases.xlsx"], cwd=directory, env=environment, check=True)
    return models, openpyxl.load_workbook(directory / "output/cases.xlsx", data_only=True)


def predict_outputs(model, case):
    rows = pd.DataFrame({model.columns[0]: case.model_cells or case.cells}, dtype=object)
    if not case.classes:
        return rows, model.predict(rows)[:, None]
    probabilities = model.predict_proba(rows)
    return rows, probabilities if case.positive is None else probabilities[:, [case.positive]]


@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_excel_formula_equals_predict(recalculated, name):
    models, workbook = recalculated
    actual = list(workbook[name].iter_rows(min_row=2, min_col=2, values_only=True))
    _, expected = predict_outputs(models[name], CASES[name])
    assert actual == [pytest.approx(tuple(row), rel=1e-9, abs=1e-9) for row in expected.tolist()]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.classes])
def test_python_export_equals_predict(name, tmp_path):
    model = create_model(CASES[name], tmp_path / "training.csv")
    rows, expected = predict_outputs(model, CASES[name])
    module = {}
    exec(export_model(model, "python"), module)
    actual = module["predict"]({column: rows[column].tolist() for column in rows})
    np.testing.assert_allclose(actual, expected[:, 0], rtol=1e-9)
