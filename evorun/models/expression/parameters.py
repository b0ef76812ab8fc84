"""The names of a formula's constants, and their table."""

import math
import re
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd

from evorun.errors import InputError
from evorun.models.expression.estimates import Parameter
from evorun.models.expression.formulas import FormulaFormatter

# To find where each constant is printed, it is replaced by this number plus its index.
FIRST_MARKER = 7310000.125
MARKER = re.compile(r"731\d{4}\.125")


def name_parameters(formulas: FormulaFormatter) -> tuple[list[str], list[Parameter]]:
    """Return the equations with a name in place of each constant, and the named constants.

    Without a template they are c1, c2 and so on, and their signs are in the equation.
    """
    predictor = formulas.predictor
    if not predictor.estimates:
        raise InputError(
            "this formula has no standard errors: it is from preset `paper`, from evorun 0.2.0 or "
            "earlier, or not the selected formula of its run",
            code="no_standard_errors",
        )
    if (template := predictor.estimates[0].template) is not None:
        equation = f"{formulas.format_output_names()[0]} = {template}"
        return [equation], predictor.estimates[0].parameters
    unnamed: list[Parameter] = []
    trees = []
    for estimates in predictor.estimates:
        genome = np.array(estimates.nodes)
        for index, parameter in zip(estimates.indices, estimates.parameters, strict=True):
            genome[index] = math.copysign(FIRST_MARKER + len(unnamed), parameter.value)
            unnamed.append(parameter)
        trees.append(genome.tolist())
    taken = {formulas.target.name, *formulas.schema.formats}
    names = (name for number in count(1) if (name := f"c{number}") not in taken)
    named = []

    def assign_name(match: re.Match[str]) -> str:
        parameter = unnamed[round(float(match[0]) - FIRST_MARKER)]
        named.append(replace(parameter, name=(name := next(names)), value=abs(parameter.value)))
        return name

    marked = replace(formulas, predictor=replace(predictor, trees=trees))
    return [MARKER.sub(assign_name, line) for line in marked.format_equations()], named


def build_parameter_frame(formulas: FormulaFormatter) -> pd.DataFrame:
    """Return `value` and `standard_error` by name, and `unit` if `data.units` gives any."""
    equations, parameters = name_parameters(formulas)
    errors = [math.inf if p.standard_error is None else p.standard_error for p in parameters]
    frame = pd.DataFrame(
        {"value": [p.value for p in parameters], "standard_error": errors},
        pd.Index([p.name for p in parameters], name="name"),
        dtype=float,
    )
    if any(parameter.unit is not None for parameter in parameters):
        frame["unit"] = [parameter.unit for parameter in parameters]
    frame.attrs["formula"] = "\n".join(equations)
    if (chi_squared := formulas.predictor.estimates[0].reduced_chi_squared) is not None:
        frame.attrs["reduced_chi_squared"] = chi_squared
    return frame
