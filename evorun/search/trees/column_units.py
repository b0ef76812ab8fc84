"""`data.units`, parsed by Pint into vectors of exponents."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
lazy import pint

from evorun.data.schema.feature_schema import Schema
from evorun.errors import InputError
from evorun.models.expression.notation import Notation
from evorun.models.expression.tree_predictor import TreeInput
from evorun.search.trees.dimensions import TOLERANCE, TreeUnits, infer_template_units
from evorun.search.trees.templates import Template

MAX_UNIT_CHARACTERS = 100
MAX_UNIT_EXPONENT = 100
# A power of a number, such as 9**9**9, which Pint would compute with unbounded integers.
# Pint deletes commas, which could hide one.
NUMERIC_POWER = re.compile(r"(?<![^\W\d])\d[\s)]*(\*\*|\^|[⁰¹²³⁴⁵⁶⁷⁸⁹])")


@cache
def _load_registry() -> Any:
    return pint.UnitRegistry()


@dataclass(frozen=True, eq=False)
class ColumnUnits:
    symbols: list[str]  # such as "km" and "s"
    exponents: dict[str, np.ndarray]  # of each symbol, by column
    dimensions: np.ndarray  # of each symbol, shape (len(symbols), base_count)
    target_name: str

    @staticmethod
    def from_texts(texts: Mapping[str, str], target_name: str) -> ColumnUnits:
        registry = _load_registry()
        parsed = {column: _parse_unit(column, text) for column, text in texts.items()}
        names = list(dict.fromkeys(name for unit in parsed.values() for name in unit)) or ["radian"]
        bases = [registry.get_dimensionality(name) for name in names]
        base_names = sorted({name for base in bases for name in base}) or [""]
        exponents = {
            column: np.array([unit.get(name, 0) for name in names], float)
            for column, unit in parsed.items()
        }
        return ColumnUnits(
            [registry.get_symbol(name) for name in names],
            exponents,
            np.array([[base.get(name, 0) for name in base_names] for base in bases], float),
            target_name,
        )

    def get_exponents(self, column: str) -> np.ndarray:
        return self.exponents.get(column, np.full(len(self.symbols), np.nan))

    def to_tree_units(
        self, inputs: Sequence[TreeInput], schema: Schema, *, as_dimensions: bool = False
    ) -> TreeUnits:
        """An indicator is dimensionless, and a column that `data.units` omits is unknown."""
        rows = []
        for tree_input in inputs:
            feature = schema.features[tree_input.feature_index]
            is_indicator = tree_input.level is not None or feature.condition
            exponents = self.get_exponents(feature.column.name)
            rows.append(np.zeros_like(exponents) if is_indicator else exponents)
        basis = self.dimensions if as_dimensions else np.eye(len(self.symbols))
        return TreeUnits(np.array(rows) @ basis, self.get_exponents(self.target_name) @ basis)

    def format_template_units(
        self, template: Template, constants: list[str]
    ) -> dict[str, str | None]:
        """Return each constant's unit, or None where the template does not determine it."""
        columns = {name: self.get_exponents(name) for name in template.names if name != "pi"}
        target = self.get_exponents(self.target_name)
        units, is_certain = infer_template_units(template, constants, columns, target)
        texts = map(self.format_unit, np.where(is_certain[:, None], units, np.nan))
        return dict(zip(constants, texts, strict=True))

    def format_unit(self, exponents: np.ndarray) -> str | None:
        """Return text such as "m / s^2", "" for a pure number, or None for an unknown unit."""
        if np.isnan(exponents).any():
            return None
        numerator: list[str] = []
        denominator: list[str] = []
        for symbol, exponent in zip(self.symbols, exponents.tolist(), strict=True):
            if abs(exponent) > TOLERANCE:
                power = f"{abs(exponent):.3g}"
                side = numerator if exponent > 0 else denominator
                side.append(symbol if power == "1" else f"{symbol}^{power}")
        if denominator:
            return Notation().format_ratio(numerator or ["1"], denominator)
        return Notation().format_product(numerator)


def _parse_unit(column: str, text: str) -> dict[str, float]:
    """Return the exponent of each named unit in `text`."""
    try:
        if len(text) > MAX_UNIT_CHARACTERS or "," in text or NUMERIC_POWER.search(text):
            raise ValueError
        exponents = dict(_load_registry().parse_units_as_container(text, as_delta=False))
        if not all(abs(exponent) <= MAX_UNIT_EXPONENT for exponent in exponents.values()):
            raise ValueError
        return exponents
    except Exception:  # Pint's parser raises errors of many built-in types
        raise InputError(
            f"{text[:MAX_UNIT_CHARACTERS]!r}, the unit of {column!r}, is not one that Pint knows. "
            "Write it like `m`, `km/h`, `kg*m/s^2` or `dimensionless`",
            ("data", "units", column),
            code="invalid_unit",
        ) from None
