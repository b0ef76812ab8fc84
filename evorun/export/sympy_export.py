"""A tree as SymPy expressions."""

from functools import partial

from evorun.export.formula_outputs import describe_probabilities, format_outputs, get_formulas
from evorun.models.base_model import Model
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.notation import SympyNotation


def convert_model(model: Model) -> str:
    """Return one line per output, which `sympy.sympify` parses."""
    formulas = get_formulas(model)
    exposure = formulas.exposure and f"Symbol({formulas.exposure!r})"
    outputs = format_outputs(formulas, SympyNotation(), partial(_format_symbol, formulas), exposure)
    comments = [f"  # {text}" for text in describe_probabilities(formulas)] or [""]
    return "".join(f"{output}{text}\n" for output, text in zip(outputs, comments, strict=True))


def _format_symbol(formulas: FormulaFormatter, code: int) -> str:
    """A number and its indicators use the column's symbol. Other inputs have their printed name."""
    feature = formulas.get_feature(code)
    column = feature.column
    is_indicator = formulas.predictor.inputs[code].level is not None
    if is_indicator or column.format.kind in ("category", "text"):
        return f"Symbol({formulas.format_input_name(code)!r})"
    name = column.name if column.format.kind == "number" else formulas.format_value_name(code)
    symbol = f"Symbol({name!r})"
    if feature.condition:
        return SympyNotation().format_indicator(symbol, *feature.condition)
    if feature.is_limited:
        return SympyNotation().replace_outliers(symbol, column.limits, column.fill)
    return symbol
