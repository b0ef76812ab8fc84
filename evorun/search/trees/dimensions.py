"""Dimensional analysis. A unit is a vector of exponents, over unit symbols or base dimensions."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evorun.models.expression.algebra import get_factors
from evorun.models.expression.expression_tree import (
    BIAS,
    INPUT,
    POWER,
    SIGMA,
    WEIGHT,
    ExpressionNode,
)
from evorun.models.expression.operators import AT_LEAST_ONE, LINEAR, LOG
from evorun.search.trees.templates import Template, Term

TOLERANCE = 1e-6  # on an exponent
MAX_GROUP_INPUTS = 8  # with more, only the first ones are combined
MAX_GROUP_FACTORS = 4
MAX_MONOMIALS = 12
GROUP_EXPONENTS = (1, -1, 2, -2, 0.5, -0.5, 3, -3)
type Monomial = dict[int, float]  # the exponent of each input code


def _to_key(unit: np.ndarray) -> tuple[float, ...] | None:
    """Return a key that a unit shares with its inverse, or None for no unit or an unknown one."""
    exponents = unit.round(4).tolist()
    if not sum(map(abs, exponents)) > 0:
        return None
    return max(tuple(exponents), tuple(-exponent for exponent in exponents))


@dataclass(frozen=True, eq=False)
class TreeUnits:
    """The units of a tree's inputs, by code, and of its output. An unknown unit is NaN."""

    inputs: np.ndarray  # shape (input_count, base_count)
    target: np.ndarray

    def infer_constant_units(self, tree: ExpressionNode) -> dict[tuple[int, int], np.ndarray]:
        """Return the unit that each coefficient and bias needs, by its (node, field) index.

        A nested sum has the unit of its first term with a coefficient of 1.
        """
        units, counter, no_unit = {}, itertools.count(), np.zeros_like(self.target)

        def visit_node(node: ExpressionNode) -> tuple[int, np.ndarray]:
            index = next(counter)
            if node.kind == INPUT:
                return index, self.inputs[node.code]
            parts = [(child.weight, *visit_node(child)) for child in node.children]
            if node.kind == POWER:
                return index, sum((exponent * unit for exponent, _, unit in parts), no_unit)
            required = self.target if index == 0 else no_unit
            if index and node.code in (LINEAR, LOG, AT_LEAST_ONE) and abs(node.bias) != 1:
                required = next((unit for weight, _, unit in parts if abs(weight) == 1), no_unit)
            units.update({(child, WEIGHT): required - unit for _, child, unit in parts})
            if node.bias:
                units[index, BIAS] = required
            return index, required if node.code == LINEAR else no_unit

        visit_node(tree)
        return units

    def count_dimensional_constants(self, tree: ExpressionNode) -> int:
        """Count the new dimensions that the constants supply, and the logarithms that hide one.

        A constant with the dimension of a column or its inverse is a scale, and is not counted.
        """
        units = {_to_key(unit) for unit in self.infer_constant_units(tree).values()}
        count = len(units - self._scale_keys - {None})
        for node in tree.list_nodes():
            is_logarithm = node.kind == SIGMA and node.code == LOG
            if is_logarithm and len(node.children) == 1 and not node.bias:
                factors = [f for f in get_factors(node.children[0]) if f.kind == INPUT]
                factor_units = (factor.weight * self.inputs[factor.code] for factor in factors)
                count += _to_key(sum(factor_units, np.zeros(len(self.target)))) is not None
        return count

    @cached_property
    def _scale_keys(self) -> set[tuple[float, ...] | None]:
        return set(map(_to_key, [self.target, *self.inputs]))

    def find_monomials(self, codes: Sequence[int], unit: np.ndarray) -> list[Monomial]:
        """Return the simplest products of powers of the inputs `codes` that have `unit`."""
        codes = [code for code in codes if np.isfinite(self.inputs[code]).all()][:MAX_GROUP_INPUTS]
        monomials: list[Monomial] = []
        for size in range(1, MAX_GROUP_FACTORS + 1):
            exponents = np.array(list(itertools.product(GROUP_EXPONENTS, repeat=size)))
            complexities = np.abs(np.log2(np.abs(exponents))).sum(1)
            exponents = exponents[np.argsort(complexities, stable=True)]
            for subset in itertools.combinations(codes, size):
                if any(known.keys() <= set(subset) for known in monomials):
                    continue
                errors = np.abs(exponents @ self.inputs[list(subset)] - unit).sum(1)
                if (is_match := errors < TOLERANCE).any():
                    simplest = exponents[is_match.argmax()].tolist()
                    monomials.append(dict(zip(subset, simplest, strict=True)))
        return monomials[:MAX_MONOMIALS]


@dataclass(frozen=True)
class DimensionalPrior:
    """What the search takes from `data.units`."""

    units: TreeUnits  # over base dimensions
    codes: list[int]  # the uncentered inputs

    @cached_property
    def groups(self) -> list[Monomial]:
        """Dimensionless products of the inputs: Buckingham's groups."""
        return self.units.find_monomials(self.codes, np.zeros_like(self.units.target))

    @cached_property
    def scales(self) -> list[Monomial]:
        """Products of the inputs that have the dimension of the target."""
        return self.units.find_monomials(self.codes, self.units.target)


def infer_template_units(
    template: Template, constants: list[str], columns: Mapping[str, np.ndarray], target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each constant's unit, shape (len(constants), len(target)), and if it is determined.

    A term's unit is linear in those of the constants, and each sum and function gives an equation.
    """
    count = len(constants)
    no_unit = np.zeros(count + len(target))  # the coefficients of the constants' units, then a unit
    equations: list[np.ndarray] = []

    def visit_term(term: Term) -> np.ndarray | None:
        """Return None for a unit that depends on the value of a constant, as that of x^b does."""
        if not isinstance(term, tuple):
            if term in constants:
                return np.eye(len(no_unit))[constants.index(str(term))]
            return np.append(no_unit[:count], columns[str(term)]) if term in columns else no_unit
        name, *operands = term
        first, *_ = units = [visit_term(operand) for operand in operands]
        known = [unit for unit in units if unit is not None]
        if name in ("+", "-"):
            equations.extend(known[0] - unit for unit in known[1:])
            return known[0] if known else None
        if name in ("*", "/"):
            return known[0] + (1 if name == "*" else -1) * known[1] if len(known) == 2 else None
        if name == "abs":
            return first
        if name == "^":
            exponent = Template("", operands[1])
            try:
                return None if first is None else first * float(exponent.evaluate({}))
            except KeyError:
                equations.extend(known)
                return no_unit if first is not None and first[:count].any() else None
        equations.extend(known)
        return no_unit

    if (output := visit_term(template.root)) is not None:
        equations.append(output - np.append(no_unit[:count], target))
    system = np.reshape(equations, (-1, len(no_unit)))
    system = system[system[:, :count].any(1) & np.isfinite(system).all(1)]
    inverse = np.linalg.pinv(system[:, :count])
    units = -inverse @ system[:, count:]
    is_violated = np.abs(system[:, :count] @ units + system[:, count:]).sum(1) > TOLERANCE
    is_determined = np.abs(np.diag(inverse @ system[:, :count]) - 1) < TOLERANCE
    return units, is_determined & ~system[is_violated, :count].any(0)
