"""A tree's outputs as closed-form expressions, for the formats that export a formula."""

from collections.abc import Callable

from evorun.errors import InputError
from evorun.models.base_model import Model
from evorun.models.expression.formulas import FormulaFormatter, quote_name
from evorun.models.expression.notation import Notation
from evorun.models.expression.operators import CODES, OPERATORS
from evorun.models.series_model import SeriesModel


def get_formulas(model: Model) -> FormulaFormatter:
    """Return the formulas of `model`. Raise InputError if it has no self-contained formula."""
    if model.table_model and model.table_model.has_formula:
        return model.get_formulas()
    if isinstance(model, SeriesModel) and model.is_direct and model.forecast_model.get_formula():
        raise InputError(
            "this formula uses evorun's smoothers, so it cannot be exported as code. Use "
            "--to latex, or run one series with `horizon: 1` instead of `steps`",
            code="formula_not_self_contained",
        )
    message = "a graph of models has no formula. Use --to dot, or run `engine: {kind: tree}`"
    raise InputError(message, code="no_formula")


def describe_probabilities(formulas: FormulaFormatter) -> list[str]:
    """Return a one-line name for each output of a classifier, and nothing for a number."""
    name = quote_name(formulas.target.name)
    return [
        " ".join(f"probability({name} is {quote_name(label)})".splitlines())
        for label in formulas.get_output_classes()
    ]


def format_outputs(
    formulas: FormulaFormatter,
    notation: Notation,
    format_input: Callable[[int], str],
    exposure: str | None,
) -> list[str]:
    """Return an expression per output, times `exposure` if that expression is given.

    `format_input` formats an input, given its code.
    """
    predictor = formulas.predictor
    names = {}
    for code in predictor.used_inputs:
        tree_input = predictor.inputs[code]
        names[code] = format_input(code)
        if tree_input.level is None and tree_input.low is not None and tree_input.high is not None:
            names[code] = notation.format_clip(names[code], (tree_input.low, tree_input.high))
    outputs = []
    for index in range(len(predictor.trees)):
        tree, limits = formulas.to_user_units(index)
        text = notation.format_sum(tree, names)
        outputs.append(text if limits is None else notation.format_clip(text, limits))
    if formulas.base:
        return [f"Symbol({formulas.base!r}) + {text}" for text in outputs]
    if not predictor.class_count:
        return [f"{exposure} * ({text})" for text in outputs] if exposure else outputs
    probabilities = [notation.format_call(OPERATORS[CODES["sigmoid"]], text) for text in outputs]
    if len(probabilities) == 1:
        return probabilities
    return [f"{probability} / ({' + '.join(probabilities)})" for probability in probabilities]
