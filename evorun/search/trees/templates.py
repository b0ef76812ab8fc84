"""Formulas with named constants: parsing without `eval`, evaluation, and conversion to trees."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from evorun.formatting import suggest_option
from evorun.models.expression.expression_tree import POWER, ExpressionNode, make_product, make_sum
from evorun.models.expression.operators import CODES, Values

MAX_TEMPLATE_CHARACTERS = 1000
MAX_TEMPLATE_NODES = 200


def _raise_to_power(base: Values, exponent: Values) -> Values:
    """A negative base needs a literal exponent: a tree computes any other through a logarithm."""
    return np.power(np.where(base < 0, np.nan, base) if np.ndim(exponent) else base, exponent)


# A number, a name, or a tuple of an operation and its operands.
type Term = float | str | tuple

TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<function>[^\W\d]\w*(?=\s*\())
    |(?P<name>[^\W\d]\w*|"[^"]+"|'[^']+'|`[^`]+`)
    |(?P<other>[^\s()+\-*/^,])""",
    re.VERBOSE,
)
TARGET_PREFIX = re.compile(r"""\s*(\w+|"[^"]+"|'[^']+'|`[^`]+`)\s*[=~](?!=)""")
TYPOGRAPHIC_SIGNS = str.maketrans({"−": "-", "×": "*", "·": "*"})
BINARY_OPERATIONS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
OPERATIONS: dict[str, Callable[..., Values]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": np.divide, "^": _raise_to_power,
    "exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "atan": np.arctan,
    "abs": np.abs,
}  # fmt: skip
# Functions of one or two terms, in terms of `OPERATIONS`.
FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{name: lambda v, name=name: (name, v) for name in OPERATIONS if name.isalpha()},
    "ln": lambda v: ("log", v),
    "log10": lambda v: ("/", ("log", v), math.log(10)),
    "log2": lambda v: ("/", ("log", v), math.log(2)),
    "sqrt": lambda v: ("^", v, 0.5),
    "arctan": lambda v: ("atan", v),
    "tan": lambda v: ("/", ("sin", v), ("cos", v)),
    "sinh": lambda v: ("*", 0.5, ("-", ("exp", v), ("exp", ("*", -1.0, v)))),
    "cosh": lambda v: ("*", 0.5, ("+", ("exp", v), ("exp", ("*", -1.0, v)))),
    "max": lambda u, v: ("*", 0.5, ("+", ("+", u, v), ("abs", ("-", u, v)))),
    "min": lambda u, v: ("*", 0.5, ("-", ("+", u, v), ("abs", ("-", u, v)))),
}
BINARY_FUNCTIONS = ("max", "min")
NONLINEAR = 2  # any degree above 1


@dataclass(frozen=True)
class Template:
    text: str  # the right-hand side
    root: Term
    target: str | None = None  # the left-hand side, if it was written

    @cached_property
    def names(self) -> list[str]:
        """The columns and constants, in order of first appearance."""
        matches = (match["name"] for match in TOKEN.finditer(self.text))
        return list(dict.fromkeys(_unquote_name(name) for name in matches if name))

    @np.errstate(all="ignore")
    def evaluate(self, values: Mapping[str, Values]) -> Values:
        """Return the output for `values`, which are broadcast. It is NaN outside the domain."""

        def evaluate_term(term: Term) -> Values:
            if isinstance(term, tuple):
                return OPERATIONS[term[0]](*map(evaluate_term, term[1:]))
            return values[term] if isinstance(term, str) else term

        return evaluate_term(self.root)

    def find_linear_names(self, constants: Collection[str]) -> list[str]:
        """Return constants in which the output is jointly linear, preferring the first ones."""
        linear: list[str] = []
        for name in constants:
            if _compute_degree(self.root, {*linear, name}) < NONLINEAR:
                linear.append(name)
        return linear

    @np.errstate(all="ignore")
    def build_tree(self, values: Mapping[str, float | ExpressionNode]) -> ExpressionNode:
        """Return a tree whose structure does not depend on the numbers in `values`."""

        def build_term(term: Term) -> float | ExpressionNode:
            if not isinstance(term, tuple):
                return values[term] if isinstance(term, str) else term
            operands = list(map(build_term, term[1:]))
            if any(isinstance(operand, ExpressionNode) for operand in operands):
                return _build_unit(term[0], *operands)
            return float(OPERATIONS[term[0]](*operands))

        return make_sum(_to_node(build_term(self.root)))

    def substitute_names(self, texts: Mapping[str, str]) -> str:
        """Return `text` with `texts` in place of those names. A negative number is bracketed."""

        def replace_name(match: re.Match[str]) -> str:
            text = texts.get(_unquote_name(match["name"] or ""), match[0])
            return f"({text})" if match["name"] and text.startswith("-") else text

        return TOKEN.sub(replace_name, self.text)


def _unquote_name(token: str) -> str:
    return token[1:-1] if token[:1] in ('"', "'", "`") else token


@cache
def parse_template(text: str) -> Template:
    """Raise ValueError unless `text` is arithmetic on numbers, names and known functions."""
    if len(text) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"a template has at most {MAX_TEMPLATE_CHARACTERS:,} characters")
    prefix = TARGET_PREFIX.match(text)
    text = text[prefix.end() if prefix else 0 :].translate(TYPOGRAPHIC_SIGNS)
    text = re.sub(r"\s*\n\s*", " ", text.strip())
    tokens: dict[str, Term] = {}  # Python's parser sees only these keys, so `lambda` is a name

    def replace_token(match: re.Match[str]) -> str:
        if match["other"]:
            raise ValueError(f"unexpected {match[0]!r}. Put a name with such characters in quotes")
        if match["function"] and match[0] not in FUNCTIONS:
            raise ValueError(
                f"unknown function {match[0]!r}. {suggest_option(match[0], FUNCTIONS)}"
            )
        key = f"t{len(tokens)}"
        tokens[key] = float(match[0]) if match["number"] else _unquote_name(match[0])
        return f" {key} "

    def convert_node(node: ast.expr) -> Term:
        match node:
            case ast.Name(key):
                return tokens[key]
            case ast.UnaryOp(sign, operand):
                term = convert_node(operand)
                return ("*", -1.0, term) if isinstance(sign, ast.USub) else term
            case ast.BinOp(left, symbol, right) if type(symbol) in BINARY_OPERATIONS:
                return BINARY_OPERATIONS[type(symbol)], convert_node(left), convert_node(right)
            case ast.Call(ast.Name(key), arguments, []) if (name := tokens[key]) in FUNCTIONS:
                if len(arguments) != (count := 1 + (name in BINARY_FUNCTIONS)):
                    raise ValueError(f"{name} takes {count} argument(s), got {len(arguments)}")
                return _check_size(FUNCTIONS[str(name)](*map(convert_node, arguments)))
        raise SyntaxError

    try:
        source = TOKEN.sub(replace_token, text).replace("^", "**").strip()
        root = _check_size(convert_node(ast.parse(source, mode="eval").body))
    except SyntaxError, RecursionError, MemoryError:
        raise ValueError(
            f"{text[:80]!r} is not a formula. Check the brackets, and write each product with *"
        ) from None
    return Template(text, root, _unquote_name(prefix[1]) if prefix else None)


def _check_size(term: Term) -> Term:
    def count_nodes(part: Term) -> int:
        return 1 + sum(map(count_nodes, part[1:])) if isinstance(part, tuple) else 1

    if count_nodes(term) > MAX_TEMPLATE_NODES:
        raise ValueError(f"a template has at most {MAX_TEMPLATE_NODES} operations and operands")
    return term


def _compute_degree(term: Term, names: Collection[str]) -> int:
    if not isinstance(term, tuple):
        return int(term in names)
    first, *others = degrees = [_compute_degree(operand, names) for operand in term[1:]]
    if term[0] in ("+", "-"):
        return max(degrees)
    if term[0] == "*":
        return sum(degrees)
    return first if term[0] == "/" and not any(others) else NONLINEAR * any(degrees)


def _to_node(value: float | ExpressionNode) -> ExpressionNode:
    return value if isinstance(value, ExpressionNode) else make_sum(bias=value)


def _to_factor(value: float | ExpressionNode, exponent: float) -> ExpressionNode:
    """A product is wrapped in a sum, because the notations do not print nested products."""
    node = _to_node(value)
    return (make_sum(node) if node.kind == POWER else node).with_weight(exponent)


def _build_unit(name: str, *operands: float | ExpressionNode) -> ExpressionNode:
    """Return the unit of operation `name`. At least one operand is a tree."""
    operation: tuple[Any, ...] = name, *operands
    match operation:
        case "+" | "-", left, right:
            sign = 1.0 if name == "+" else -1.0
            return make_sum(_to_node(left), _to_node(right).with_weight(sign))
        case "*", float(number), ExpressionNode() as node:
            return make_sum(node.with_weight(number))
        case "*", ExpressionNode() as node, float(number):
            return make_sum(node.with_weight(number))
        case "/", ExpressionNode() as node, float(number):
            return make_sum(node.with_weight(float(np.divide(1, number))))
        case "*" | "/", left, right:
            sign = 1.0 if name == "*" else -1.0
            return make_product(_to_factor(left, 1.0), _to_factor(right, sign))
        case "^", base, float(exponent):
            return make_product(_to_factor(base, exponent))
        case "^", base, exponent_node:
            logarithm = float(np.log(base)) if isinstance(base, float) else _build_unit("log", base)
            return _build_unit("exp", _build_unit("*", logarithm, exponent_node))
        case "abs", argument:
            return _build_unit("*", argument, _build_unit("threshold", argument))
    return make_sum(_to_node(operands[0]), code=CODES[name])
