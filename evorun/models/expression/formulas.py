"""Formatting of a tree model's formulas in the names and units of the user's columns."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from evorun.data.schema.feature_schema import Feature, Schema
from evorun.data.schema.target_column import TargetColumn
from evorun.models.expression.algebra import (
    Range,
    get_display_pivot,
    simplify_tree,
    substitute_inputs,
)
from evorun.models.expression.expression_tree import (
    INPUT,
    POWER,
    ExpressionNode,
    make_leaf,
    make_sum,
    negate_tree,
)
from evorun.models.expression.notation import LatexNotation, Notation
from evorun.models.expression.operators import OPERATORS
from evorun.models.expression.tree_predictor import MISSING_LEVEL, TreePredictor

LEGEND_NOTES = {
    "usual": "usual(v) is the recency-weighted mean of v over the past seasons",
    "effect": "effect(v) is the target's mean for that level of v, minus the overall mean. It is "
    "shrunk for a rare level, and 0 for an unseen one. The Python export lists the values",
    "clip": "clip(v, low, high) limits v to [low, high], because v diverges outside the data",
} | {operator.signature[0]: operator.note for operator in OPERATORS if operator.note}
LATEX_ESCAPES = {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}"} | {c: f"\\{c}" for c in "&%$#_{}"}
UNQUOTED_NAME = re.compile(r"[^\W\d]\w*(\[t-\d+\])?|(usual)?\(.*\[t-\d+\]\)")
DIGITS = 5  # of a constant that was not rounded in training
BASE_INPUT = -1  # the input code of `FormulaFormatter.base`


def quote_name(name: str) -> str:
    return name if UNQUOTED_NAME.fullmatch(name) else json.dumps(name, ensure_ascii=False)


def escape_latex(name: str) -> str:
    return r"\text{" + "".join(LATEX_ESCAPES.get(character, character) for character in name) + "}"


def get_function_notes(lines: list[str]) -> list[str]:
    """Return the notes on the uncommon functions that occur in `lines`."""
    text = "\n".join(lines)
    return [note for name, note in LEGEND_NOTES.items() if f"{name}(" in text]


@dataclass(frozen=True)
class FormulaFormatter:
    predictor: TreePredictor
    schema: Schema
    target: TargetColumn
    base: str | None = None  # the lag to which a model of differences adds its output
    positive: int | None = None  # of two classes, the index of the one that the formula is about
    column_order: Sequence[str] = ()  # the user's, in which a product's inputs are printed
    exposure: str | None = None  # the column that multiplies the expression, which is a rate

    @property
    def is_negated(self) -> bool:
        """Whether the formula is minus the stored tree, which gives the log odds of class 1."""
        return self.positive == 0

    def get_output_classes(self) -> list[str]:
        """Return the class of each output: the positive one of two, all of more, or none."""
        classes = self.target.classes
        return [classes[0 if self.is_negated else 1]] if len(classes) == 2 else classes

    def format_equations(self, latex: bool = False) -> list[str]:
        """Return one equation per output."""
        return [
            f"{escape_latex(name) if latex else name} = {self._format_right_side(index, latex)}"
            for index, name in enumerate(self.format_output_names())
        ]

    def _format_right_side(self, output: int, latex: bool) -> str:
        expression = self.format_expression(output, latex)
        if self.exposure is None:
            return expression
        name = quote_name(self.exposure)
        if latex:
            return rf"{escape_latex(name)} \cdot \left({expression}\right)"
        return f"{name} * ({expression})"

    def format_expression(self, output: int = 0, latex: bool = False) -> str:
        estimates = self.predictor.estimates
        if estimates and estimates[output].template_formula and not latex:
            return estimates[output].template_formula or ""
        tree, limits = self.to_user_units(output)
        tree = self._sort_factors(tree)
        notation = (LatexNotation if latex else Notation)(self._count_digits(tree))
        names = {code: self.format_input_name(code) for code in tree.list_inputs()}
        if self.base:
            names[BASE_INPUT] = quote_name(self.base)
        if latex:
            names = {code: escape_latex(name) for code, name in names.items()}
        if limits is None or self.predictor.class_count or not self.predictor.in_user_units:
            terms = [make_leaf(BASE_INPUT), *tree.children] if self.base else list(tree.children)
            return notation.format_sum(tree.with_children(terms), names)
        clipped = notation.format_clip(notation.format_sum(tree, names), limits)
        return f"{names[BASE_INPUT]} + {clipped}" if self.base else clipped

    def format_legend(self) -> list[str]:
        """Return notes on uncommon functions, imputation and clipping."""
        notes = get_function_notes(self.format_equations())
        for code in self.predictor.used_inputs:
            tree_input, feature = self.predictor.inputs[code], self.get_feature(code)
            column, name = feature.column, self.format_input_name(code)
            if tree_input.level is not None or feature.condition:
                continue
            if column.has_missing and column.format.kind in ("number", "date"):
                notation = Notation(self._count_digits(make_leaf(code)))
                fill = notation.format_number(tree_input.fill_value)
                notes.append(f"a missing {name} is imputed as {fill}")
            if feature.is_limited:
                sides = " or ".join(
                    f"{side} {Notation().format_number(limit)}"
                    for side, limit in zip(("below", "above"), column.limits, strict=True)
                    if math.isfinite(limit)
                )
                fill = Notation().format_number(column.fill)
                notes.append(f"outside square brackets, {name} {sides} is replaced by {fill}")
        if not self.predictor.in_user_units:
            return [*notes, "the model also clips its inputs and output near their training range"]
        for code in self.predictor.used_inputs:
            tree_input = self.predictor.inputs[code]
            if tree_input.low is not None and tree_input.high is not None:
                low, high = map(Notation().format_number, (tree_input.low, tree_input.high))
                name = self.format_input_name(code)
                notes.append(f"{name} is clipped to [{low}, {high}], to keep the formula monotone")
        return notes

    def get_feature(self, code: int) -> Feature:
        return self.schema.features[self.predictor.inputs[code].feature_index]

    def format_value_name(self, code: int) -> str:
        """Return the name of the column, or of the part of a date, that input `code` reads."""
        feature = self.get_feature(code)
        name = quote_name(feature.column.name)
        if feature.column.format.kind != "date":
            return name
        return f"{'days' if feature.condition else feature.part}({name})"

    def format_input_name(self, code: int) -> str:
        """Return the input's name. An indicator is a condition in square brackets."""
        level = self.predictor.inputs[code].level
        feature = self.get_feature(code)
        name = self.format_value_name(code)
        if feature.condition:
            operator, threshold = feature.condition
            return f"[{name} {operator} {Notation().format_number(threshold)}]"
        if feature.column.format.kind == "text":
            return f"[{name} has {quote_name(feature.part)}]"
        if level is None:
            return f"effect({name})" if feature.level_count else name
        label = "blank" if level == MISSING_LEVEL else quote_name(feature.column.parts[level])
        return f"[{name} is {label}]"

    def format_output_names(self) -> list[str]:
        name = quote_name(self.target.name)
        labels = self.get_output_classes()
        return [f"log odds({name} is {quote_name(label)})" for label in labels] or [name]

    def to_user_units(self, output: int) -> tuple[ExpressionNode, Range | None]:
        """Return one output's tree in normal form, and its clip limits."""
        predictor = self.predictor
        tree = predictor.roots[output]
        limits = predictor.limits[output]
        if self.is_negated:
            tree = negate_tree(tree)
            limits = None if limits is None else (-limits[1], -limits[0])
        if predictor.in_user_units:
            return tree, limits
        subtrees = {code: predictor.inputs[code].to_subtree(code) for code in tree.list_inputs()}
        tree = substitute_inputs(tree, subtrees).with_weight(predictor.scale)
        tree = make_sum(tree, bias=predictor.center)
        if limits is not None:
            low, high = (predictor.center + predictor.scale * end for end in limits)
            limits = low, high
        return simplify_tree(tree, get_display_pivot), limits

    def _sort_factors(self, node: ExpressionNode) -> ExpressionNode:
        """Return `node` with the input factors of each product in `column_order`."""

        def get_position(factor: ExpressionNode) -> float:
            name = self.get_feature(factor.code).column.name if factor.kind == INPUT else None
            return self.column_order.index(name) if name in self.column_order else math.inf

        children = [self._sort_factors(child) for child in node.children]
        if node.kind == POWER:
            children.sort(key=get_position)
        return node.with_children(children)

    def _count_digits(self, tree: ExpressionNode) -> int | None:
        """Return the digits to print: more where a column's mean is large against its spread."""
        if self.predictor.in_user_units:
            return None
        used = [self.predictor.inputs[code] for code in tree.list_inputs()]
        offsets = [abs(tree_input.center) / tree_input.scale for tree_input in used]
        offsets.append(abs(self.predictor.center) / self.predictor.scale)
        return DIGITS + min(11, int(math.log10(max(1, *offsets))))
