"""A tree as a Python module that needs only NumPy, with a copy of the cell parsers that it uses."""

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evorun.data.parsers import column_parsers, date_parser, number_parser, text_parser
from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.time.lags import SEASON_DECAY, LagPlan
from evorun.export.formula_outputs import get_formulas
from evorun.models.base_model import Model
from evorun.models.expression.expression_tree import INPUT, MAX_OUTPUT, POWER, SIGMA, ExpressionNode
from evorun.models.expression.operators import OPERATORS
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreePredictor
from evorun.models.series_model import SeriesModel
from evorun.models.table_model import TableModel

PARSER_MODULES = (text_parser, number_parser, date_parser, column_parsers)  # in dependency order
MODULE_DOCSTRING = '''"""A neural tree, exported by evorun. It needs only NumPy.

`predict(columns)` takes a mapping from column name to an array of values.{}
"""

'''
SERIES_DOCSTRING = """
The values are one series in time order, one per step, with NaN if missing. Each result is
predicted from the preceding rows, and is NaN if a required lag is missing."""
HELPER_SOURCE = f"""
def fill_missing(values, fill):
    return np.where(np.isnan(values), fill, values)
def replace_outliers(values, low, high, fill):
    return np.where((values < low) | (values > high), fill, values)
def make_finite(values):
    return np.nan_to_num(values, posinf={MAX_OUTPUT}, neginf=-{MAX_OUTPUT})
def match_levels(cells, levels):
    return np.array([cell in levels for cell in cells], float)
def get_effects(cells, effects):
    return np.array([effects.get(cell, 0.0) for cell in cells])
def average_seasons(*seasons):
    weights = {SEASON_DECAY} ** np.arange(len(seasons))
    total = weights @ np.isfinite(seasons)
    return weights @ np.nan_to_num(seasons) / np.where(total, total, np.nan)
def shift_values(values, lag):
    missing = {{"f": np.nan, "M": np.datetime64("NaT", "us")}}.get(values.dtype.kind)
    return np.concatenate([np.full(lag, missing, values.dtype), values])[: len(values)]
"""


class Definition(NamedTuple):
    """A top-level statement, with the names that it defines and uses."""

    source: str
    defines: set[str]
    uses: set[str]


def convert_model(model: Model) -> str:
    predictor = get_formulas(model).predictor
    table = model.table_model
    assert table
    inputs = _InputGenerator(table, table.input_formats)
    if isinstance(model, SeriesModel):
        inputs = _InputGenerator(table, model.formats, model.lag_plan)
    body = _generate_prediction(predictor, inputs)
    if table.exposure:
        values, name = inputs.generate_column(table.exposure.name), table.exposure.name
        body += [
            f"reject_cells({name!r}, {values}, ~({values} > 0), 'is not a positive exposure')",
            f"result *= {values}",
        ]
    if inputs.lags:
        target = inputs.generate_column(table.target.name)
        if inputs.lags.base_lag:
            body.append(f"result += shift_values({target}, {inputs.lags.base_lag})")
        body += [
            f"for lag in {inputs.lags.required_lags}:",
            f"    result[[v is None or v != v for v in shift_values({target}, lag)]] = np.nan",
        ]
    code = '\n\n@np.errstate(all="ignore")\n'
    code += f"def {'predict_proba' if table.labels else 'predict'}(columns):\n"
    body = [*inputs.statements.values(), *body, "return result"]
    code += "".join(f"    {line}\n" for line in body)
    if labels := table.classes_.tolist():
        choice = f"(predict_proba(columns) * {table.decision or 1!r}).argmax(1)"
        if table.costs and not table.decision:
            choice = f"(predict_proba(columns) @ np.array({table.costs!r})).argmin(1)"
        code += f"\n\nCLASSES = {labels!r}  # in the order of predict_proba's columns\n"
        if len(labels) == 2:
            code += f"POSITIVE_CLASS = {labels[0 if table.positive == 0 else 1]!r}\n"
        code += f"\n\ndef predict(columns):\n    return np.array(CLASSES)[{choice}]\n"
    for operator in OPERATORS[1:]:  # callers precede their callees
        if f"{operator.name}(" in code.replace(f"np.{operator.name}(", ""):
            code += f"\n\ndef {operator.name}(v):\n    return {operator.numpy.format('v')}\n"
    docstring = MODULE_DOCSTRING.format(SERIES_DOCSTRING if inputs.lags else "")
    return docstring + extract_parser_source(code) + code


def generate_column_reader(
    name: str, column_format: ColumnFormat, levels: Sequence[str] = ()
) -> str:
    """Return an expression that parses column `name`. `levels` are those of a category."""
    fields = vars(column_format)
    options = {"name": name, "missing": list(column_format.missing), "strict": fields["strict"]}
    if column_format.kind == "number":
        reader = "read_numbers"
        options |= {key: fields[key] for key in ("decimal", "unit", "notation") if fields[key]}
        options["largest"] = column_format.max_magnitude
    elif column_format.kind == "date":
        reader = "read_dates"
        options |= {key: fields[key] for key in ("pattern", "last_year", "rejects_utc")}
        options["zone"] = column_format.timezone
    else:
        reader = "read_categories"
        options = {"decimal": column_format.decimal, "names": column_format.keep_na}
        options["levels"] = list(levels) if column_format.kind == "category" else []
    cells = f"find_column(columns, {name!r})"
    if column_format.checks_decimal:
        cells = f"find_number_column(columns, {name!r}, {column_format.decimal or '.'!r})"
    if column_format.missing_words:
        cells = f"[mask_missing_word(cell, {column_format.missing_words!r}) for cell in {cells}]"
    return f"{reader}({cells}, {', '.join(f'{key}={value!r}' for key, value in options.items())})"


def extract_parser_source(code: str) -> str:
    """Return the imports, parsers and helpers that `code` uses, transitively."""
    imports, definitions = _collect_definitions()
    needed, previous = _collect_names(ast.parse(code)) | {"np"}, None
    while needed != previous:
        used = [definition for definition in definitions if definition.defines & needed]
        needed, previous = needed.union(*(definition.uses for definition in used)), needed
    lines = {line for name, line in imports if name in needed}
    header = sorted(lines, key=lambda line: ("numpy" in line, line.startswith("from"), line))
    return "\n\n\n".join(["\n".join(header), *(definition.source for definition in used)]) + "\n"


def _collect_definitions() -> tuple[list[tuple[str, str]], list[Definition]]:
    """Return each external import as (name, statement), and the functions and constants."""
    imports, definitions = [], []
    for source in (*map(inspect.getsource, PARSER_MODULES), HELPER_SOURCE):
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
                for alias in [] if start.startswith("from evorun") else node.names:
                    imports += [(alias.asname or alias.name, f"{start}import {ast.unparse(alias)}")]
            elif isinstance(node, ast.FunctionDef | ast.Assign):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                text = "\n".join(source.splitlines()[first - 1 : node.end_lineno])
                names = {node.name} if hasattr(node, "name") else _collect_names(node.targets[0])
                definitions.append(Definition(text, names, _collect_names(node)))
    return imports, definitions


def _collect_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _generate_prediction(predictor: TreePredictor, inputs: _InputGenerator) -> list[str]:
    """Return the statements that compute `result` from the columns."""
    body = ["row_count = len(columns[next(iter(columns))])"]
    for code in predictor.used_inputs:
        tree_input = predictor.inputs[code]
        values = inputs.generate_input(code)
        if tree_input.level is None and tree_input.low is not None:
            values = f"np.clip({values}, {tree_input.low!r}, {tree_input.high!r})"
        if (tree_input.center, tree_input.scale) != (0, 1):
            values = f"({values} - {tree_input.center!r}) / {tree_input.scale!r}"
        body.append(f"x{code} = {values}")
    outputs = []
    for tree, limits in zip(predictor.roots, predictor.limits, strict=True):
        output = f"make_finite({_generate_node(tree, body)} + np.zeros(row_count))"
        outputs.append(f"np.clip({output}, {limits[0]!r}, {limits[1]!r})" if limits else output)
    if not predictor.class_count:
        scaling = f" * {predictor.scale!r} + {predictor.center!r}"
        return [*body, f"result = {outputs[0]}{'' if predictor.in_user_units else scaling}"]
    body.append(f"logits = np.column_stack([{', '.join(outputs)}])")
    if predictor.class_count == 2:
        body.append("logits = np.column_stack([-logits, logits])")
    body.append("scores = 1 / (1 + np.exp(-logits))")
    return [*body, "result = scores / scores.sum(1, keepdims=True)"]


@dataclass
class _InputGenerator:
    """Generates expressions for a tree's inputs. Users' names appear only in string literals."""

    model: TableModel
    formats: dict[str, ColumnFormat]  # of the source columns
    lags: LagPlan | None = None
    statements: dict[str, str] = field(default_factory=dict)  # that parse each column

    def generate_column(self, name: str) -> str:
        levels = {column.name: column.parts for column in self.model.schema.columns}.get(name, [])
        read = generate_column_reader(name, self.formats[name], levels)
        self.statements.setdefault(name, f"c{len(self.statements)} = {read}")
        return f"c{list(self.statements).index(name)}"

    def generate_values(self, name: str) -> str:
        if self.lags is None:
            return self.generate_column(name)
        term = next(term for term in self.lags.terms if term.name == name)
        values = self.generate_column(term.column)
        template = f"shift_values({values}, {{}})"
        lags = [template.format(term.lag + shift) for shift in term.shifts]
        if term.minus_lag is not None:
            subtracted = (template.format(term.minus_lag + shift) for shift in term.shifts)
            lags = list(map(" - ".join, zip(lags, subtracted, strict=True)))
        return f"average_seasons({', '.join(lags)})" if term.season else f"({lags[0]})"

    def generate_input(self, code: int) -> str:
        tree_input = self.model.get_tree().inputs[code]
        feature = self.model.schema.features[tree_input.feature_index]
        kind = feature.column.format.kind
        values = self.generate_values(feature.column.name)
        levels = feature.column.parts
        if tree_input.effects is not None:
            effects = dict(zip(levels, tree_input.effects.tolist(), strict=True))
            return f"get_effects({values}, {effects!r})"
        if kind == "category":
            if tree_input.level is None or tree_input.level == MISSING_LEVEL:
                return f"1 - match_levels({values}, {levels!r})"
            return f"match_levels({values}, {[levels[tree_input.level]]!r})"
        if kind == "text":
            values = f"has_word({values}, {feature.part!r}, {feature.column.bigrams})"
        if kind == "date":
            values = f"get_date_part({values}, {'days' if feature.condition else feature.part!r})"
        if feature.condition:
            operator, threshold = feature.condition
            return f"1.0 * ({values} {operator} {threshold!r})"
        if feature.is_limited:
            low, high = (repr(limit).replace("inf", "np.inf") for limit in feature.column.limits)
            values = f"replace_outliers({values}, {low}, {high}, {feature.column.fill!r})"
        if tree_input.level is not None:
            return f"1.0 * np.isnan({values})"
        return f"fill_missing({values}, {tree_input.fill_value!r})"


def _generate_node(node: ExpressionNode, body: list[str]) -> str:
    """Append the statements that compute `node` to `body`, and return its variable's name."""
    if node.kind == INPUT:
        return f"x{node.code}"
    parts = []
    for child in node.children:
        value = _generate_node(child, body)
        if child.weight == 1:
            parts.append(value)
        elif node.kind != POWER:
            parts.append(f"({child.weight!r} * {value})")
        else:
            base = f"np.abs({value})" if child.weight % 1 else value
            parts.append(f"{base} ** {child.weight!r}")
    net = (" + ".join(parts) or "0") if node.kind == SIGMA else (" * ".join(parts) or "1")
    if node.bias:
        net += f" + {node.bias!r}"
    name = f"u{len(body)}"
    body.append(f"{name} = {OPERATORS[node.code].name}({net})" if node.code else f"{name} = {net}")
    return name
