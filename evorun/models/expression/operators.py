"""The functions that a unit may apply to its net input: one row of `OPERATORS` each.

NumPy calls `function` and `derivative` on arrays, and the search compiles them for float32. They
vectorize if they use only this module's elementary functions and constants.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Values = Any  # an array, or one number in compiled code

# A Python float would turn compiled arithmetic into double precision.
ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)
TWO = np.float32(2)
TINY = 1e-150  # replaces zero in a logarithm


def exp(v: Values) -> Values:
    return np.exp(v)


def exp_negative(v: Values) -> Values:
    """Return exp(-v), for v >= 0."""
    return np.exp(-v)


def log(v: Values) -> Values:
    """Return log(abs(v)), which is never NaN."""
    return np.log(np.maximum(np.abs(v), TINY))


def sin(v: Values) -> Values:
    return np.sin(v)


def cos(v: Values) -> Values:
    return np.cos(v)


def tanh(v: Values) -> Values:
    return np.tanh(v)


def step(v: Values) -> Values:
    return np.where(v > 0, 1.0, -1.0)


def power(base: Values, exponent: float) -> Values:
    """Return base ** exponent. A fractional exponent uses abs(base), so it is never NaN."""
    if exponent == 1:
        return base
    return np.power(base if exponent % 1 == 0 else np.abs(base), exponent)


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable[[Values], Values]
    derivative: Callable[[Values, Values], Values]  # takes the net input and the output
    numpy: str  # `numpy`, `sympy`, `excel`: export templates; {0} is the net input
    sympy: str
    excel: str
    display: tuple[str, str] | None = None  # the printed name and arguments, if they differ
    note: str = ""  # the legend's explanation of an uncommon name
    domain_min: float = -math.inf  # exclusive lower bound of the net input
    parity: int = 0  # 1 if even, -1 if odd
    extrema: tuple[float, float] | None = None  # one extremum, and the distance to the next

    @property
    def signature(self) -> tuple[str, str]:
        return self.display or (self.name, "{0}")

    @property
    def is_periodic(self) -> bool:
        return self.extrema is not None and self.extrema[1] < math.inf

    def compute_range(self, low: float, high: float) -> tuple[float, float]:
        """Return the minimum and maximum of `function` on [low, high]."""
        points = [low, high]
        if self.extrema is not None:
            first, spacing = self.extrema
            if self.is_periodic:
                first += spacing * math.ceil((low - first) / spacing)
            points += [point for point in (first, first + spacing) if low <= point <= high]
        values = self.function(np.array(points)).tolist()
        return min(values), max(values)


# Saved trees store indices into this table, so append new rows at the end.
OPERATORS = (
    Operator(
        "linear",
        function=lambda v: v,
        derivative=lambda v, y: ONE,
        numpy="{0}",
        sympy="{0}",
        excel="{0}",
    ),
    Operator(
        "sigmoid",
        function=lambda v: HALF + HALF * tanh(HALF * v),
        derivative=lambda v, y: y * (ONE - y),
        numpy="0.5 + 0.5 * np.tanh(0.5 * {0})",
        sympy="(0.5 + 0.5 * tanh(0.5 * ({0})))",
        excel="(0.5 + 0.5 * TANH(0.5 * ({0})))",
        note="sigmoid(v) = 1 / (1 + exp(-v))",
    ),
    Operator(
        "threshold",
        function=lambda v: step(v),
        derivative=lambda v, y: ZERO,
        numpy="np.where({0} > 0, 1.0, -1.0)",
        sympy="Piecewise((1, {0} > 0), (-1, True))",
        excel="IF({0} > 0, 1, -1)",
        note="threshold(v) = 1 if v > 0, else -1",
    ),
    Operator(
        "tanh",
        function=lambda v: tanh(v),
        derivative=lambda v, y: ONE - y * y,
        numpy="np.tanh({0})",
        sympy="tanh({0})",
        excel="TANH({0})",
        parity=-1,
    ),
    Operator(
        "bell",
        function=lambda v: exp_negative(v * v),
        derivative=lambda v, y: -TWO * v * y,
        numpy="np.exp(-{0} * {0})",
        sympy="exp(-({0})**2)",
        excel="EXP(-POWER({0}, 2))",
        note="bell(v) = exp(-v^2)",
        parity=1,
        extrema=(0.0, math.inf),
    ),
    Operator(
        "exp",
        function=lambda v: exp(v),
        derivative=lambda v, y: y,
        numpy="np.exp({0})",
        sympy="exp({0})",
        excel="EXP({0})",
    ),
    Operator(
        "log",
        function=lambda v: log(v),
        derivative=lambda v, y: ONE / v,
        numpy=f"np.log(np.maximum(np.abs({{0}}), {TINY}))",
        sympy="log(Abs({0}))",
        excel="LN(ABS({0}))",
        domain_min=0.0,
    ),
    Operator(
        "sin",
        function=lambda v: sin(v),
        derivative=lambda v, y: cos(v),
        numpy="np.sin({0})",
        sympy="sin({0})",
        excel="SIN({0})",
        parity=-1,
        extrema=(math.pi / 2, math.pi),
    ),
    Operator(
        "cos",
        function=lambda v: cos(v),
        derivative=lambda v, y: -sin(v),
        numpy="np.cos({0})",
        sympy="cos({0})",
        excel="COS({0})",
        parity=1,
        extrema=(0.0, math.pi),
    ),
    Operator(
        "at_least_one",
        function=lambda v: np.maximum(v, ONE),
        derivative=lambda v, y: HALF + HALF * step(v - ONE),
        numpy="np.maximum({0}, 1.0)",
        sympy="Max({0}, 1)",
        excel="MAX({0}, 1)",
        display=("max", "{0}, 1"),
        note="max(v, 1) bounds a divisor away from zero outside the training range",
    ),
    Operator(
        "atan",
        function=lambda v: np.arctan(v),
        derivative=lambda v, y: ONE / (ONE + v * v),
        numpy="np.arctan({0})",
        sympy="atan({0})",
        excel="ATAN({0})",
        parity=-1,
    ),
)
CODES = {operator.name: code for code, operator in enumerate(OPERATORS)}
LINEAR = CODES["linear"]
EXP = CODES["exp"]
LOG = CODES["log"]
AT_LEAST_ONE = CODES["at_least_one"]  # a guard; the search never samples it
ATAN = CODES["atan"]  # only a template uses it
FUNCTIONS = [name for name, code in CODES.items() if code not in (LINEAR, AT_LEAST_ONE, ATAN)]
