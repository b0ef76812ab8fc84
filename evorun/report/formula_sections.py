"""A formula's constants with their standard errors, and its noise model."""

from evorun.formatting import format_count, format_number
from evorun.models.expression.estimates import Parameter, count_digits
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.parameters import name_parameters
from evorun.report.text_tables import Block, Cells, TextTable

MAX_TERMINAL_PARAMETERS = 12
MAX_PRINTED_DIGITS = 10
EXACT_RELATIVE_ERROR = 1e-6  # a formula whose errors are all smaller needs no table in a terminal


def build_parameter_section(formulas: FormulaFormatter) -> dict[str, list] | None:
    """Return the `equations` with named constants, their `cells`, and `notes` on the noise."""
    if not formulas.predictor.estimates:
        return None
    equations, parameters = name_parameters(formulas)
    has_units = any(parameter.unit for parameter in parameters)
    cells: Cells = [["constant", "value", "standard error", *["unit"] * has_units]]
    for parameter in parameters:
        unit = "?" if parameter.unit is None else parameter.unit
        cells.append([parameter.name or "", *_format_estimate(parameter), *[unit] * has_units])
    return {"equations": equations, "cells": cells, "notes": _describe_noise(formulas)}


def build_terminal_parameters(formulas: FormulaFormatter) -> list[Block]:
    """Return the constants' table, unless it is long or the formula is exact."""
    if not (section := build_parameter_section(formulas)):
        return []
    parameters = [p for estimates in formulas.predictor.estimates for p in estimates.parameters]
    is_exact = all(
        p.standard_error is not None and p.standard_error < EXACT_RELATIVE_ERROR * abs(p.value)
        for p in parameters
    )
    is_long = len(parameters) > MAX_TERMINAL_PARAMETERS or len(section["equations"]) > 1
    is_hidden = is_long or (is_exact and not any(p.unit for p in parameters))
    blocks: list[Block] = ["\n".join(section["notes"])] if section["notes"] else []
    if parameters and (formulas.predictor.estimates[0].template or not is_hidden):
        blocks = [*section["equations"], TextTable(section["cells"], 1), *blocks]
    return blocks


def _format_estimate(parameter: Parameter) -> list[str]:
    value, error = parameter.value, parameter.standard_error
    digits = min(count_digits(value, error), MAX_PRINTED_DIGITS)
    if error is not None and error < abs(value) * 10.0**-MAX_PRINTED_DIGITS:  # rounding error
        return [_format_digits(value, digits), "0"]
    return [
        _format_digits(value, digits),
        "undetermined" if error is None else _format_digits(error, 2),
    ]


def _format_digits(value: float, digits: int) -> str:
    """Format with trailing zeros, which are significant."""
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if not -5 < int(exponent) < 7:
        return f"{mantissa}e{exponent}"
    return f"{float(f'{mantissa}e{exponent}'):.{max(digits - 1 - int(exponent), 0)}f}"


def _describe_noise(formulas: FormulaFormatter) -> list[str]:
    estimates = formulas.predictor.estimates[0]
    noise, degrees = estimates.noise, estimates.degrees_of_freedom
    suffix = f", with {format_count(degrees, 'degree')} of freedom." if degrees else "."
    if (chi_squared := estimates.reduced_chi_squared) is not None:
        notes = [f"The reduced chi-squared is {format_number(chi_squared, 3)}{suffix}"]
        if chi_squared > 1:
            notes.append("The standard errors are multiplied by its square root.")
        return notes
    if noise is None or degrees is None:
        return []
    if noise.is_lognormal:
        deviation = format_number(noise.scale, 2)
        return [f"The noise is proportional: ±{deviation} in the natural logarithm{suffix}"]
    if noise.power:
        return [f"The noise follows the row weights{suffix}"]
    return [
        f"The noise is additive: ±{format_number(noise.scale, 3)} (one standard deviation){suffix}"
    ]
