"""A tree as a SQL expression of a table's columns."""

from evorun.errors import InputError
from evorun.export.formula_outputs import describe_probabilities, get_formulas
from evorun.export.sql_arithmetic import Expression, SqlArithmetic
from evorun.export.sql_dialects import DIALECTS
from evorun.export.sql_inputs import SqlInputs
from evorun.models.base_model import Model
from evorun.models.expression.expression_tree import MAX_OUTPUT
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.table_model import TableModel

MAX_LOG_ODDS = 300.0  # the sigmoid is 0 or 1 within 1e-130 beyond it, and a ratio cannot underflow


def convert_model(model: Model, dialect_name: str) -> str:
    """Return one expression, or for more than two classes a select list of one per class."""
    formulas = get_formulas(model)
    if not isinstance(model, TableModel):
        message = "a SQL expression cannot read a series' lags. Use --to python"
        raise InputError(message, code="unsupported_sql_input")
    dialect = DIALECTS[dialect_name]
    arithmetic, inputs = SqlArithmetic(dialect), SqlInputs(dialect, model.file_header.spellings)
    outputs = _format_outputs(formulas, arithmetic, inputs)
    if exposure := model.exposure:
        value = f"COALESCE({inputs.read_number(exposure.name, exposure.format)}, 0)"
        inputs.rejections[f"{value} <= 0"] = None
        factor = inputs.bound_magnitude(value, exposure.reference, exposure.format)
        outputs = [arithmetic.multiply([(outputs[0], 1), (factor, 1)])]
    texts = [output.text for output in outputs]
    if inputs.rejections:
        condition = "\n  OR ".join(inputs.rejections)
        texts = [f"CASE WHEN {condition}\nTHEN NULL\nELSE {text}\nEND" for text in texts]
    if len(texts) > 1:
        aliases = (dialect.quote_identifier(f"p_{label}") for label in model.labels)
        return ",\n".join(map(" AS ".join, zip(texts, aliases, strict=True))) + "\n"
    return "".join(f"-- {text}\n" for text in describe_probabilities(formulas)) + f"{texts[0]}\n"


def _format_outputs(
    formulas: FormulaFormatter, arithmetic: SqlArithmetic, inputs: SqlInputs
) -> list[Expression]:
    """Return the number, or the probability of each of `formulas.get_output_classes()`."""
    predictor, dialect = formulas.predictor, arithmetic.dialect
    leaves = {
        code: inputs.convert_input(predictor.inputs[code], formulas.get_feature(code))
        for code in predictor.used_inputs
    }
    outputs = []
    for root, limits in zip(predictor.roots, predictor.limits, strict=True):
        output = arithmetic.convert_node(root, leaves)
        low, high = limits or (-MAX_OUTPUT, MAX_OUTPUT)
        if predictor.class_count:
            low, high = (min(max(end, -MAX_LOG_ODDS), MAX_LOG_ODDS) for end in (low, high))
        text = arithmetic.format_clip(f"COALESCE({dialect.replace_nan(output.text)}, 0)", low, high)
        largest = max(arithmetic.create_constant(end).max_digits for end in (low, high))
        outputs.append(Expression(text, min(output.min_digits, largest), largest))
    if not predictor.class_count:
        return [arithmetic.add([arithmetic.scale(outputs[0], predictor.scale)], predictor.center)]
    sign = "" if formulas.is_negated else "-"
    scores = [f"1 / (1 + EXP({sign}{output.text}))" for output in outputs]
    total = f" / ({' + '.join(scores)})" if len(scores) > 1 else ""
    return [Expression(f"({score}{total})", -2 * MAX_LOG_ODDS, 0) for score in scores]
