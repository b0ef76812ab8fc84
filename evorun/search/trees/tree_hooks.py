"""The editable trees that a user's hooks receive, and the calls of those hooks."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.target_column import TargetColumn
from evorun.formatting import suggest_option
from evorun.models.expression.algebra import get_display_pivot, simplify_tree
from evorun.models.expression.expression_tree import (
    INPUT,
    MAX_DEPTH,
    PI,
    POWER,
    SIGMA,
    ExpressionNode,
    make_leaf,
    to_genome,
)
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.notation import Notation
from evorun.models.expression.operators import CODES, FUNCTIONS, OPERATORS
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.runtime.search_context import Record
from evorun.runtime.user_hooks import HeldOut, Hooks
from evorun.search.trees.input_space import InputSpace, TreeTargetScaling
from evorun.search.trees.tree_fitter import TreeData
from evorun.search.trees.tree_population import Individual

UnitKind = Literal["sigma", "pi", "power"]
KINDS: dict[UnitKind, int] = {"sigma": SIGMA, "pi": PI, "power": POWER}
KIND_NAMES = {code: name for name, code in KINDS.items()}
UNIT_FUNCTIONS = {name: CODES[name] for name in ["linear", *FUNCTIONS]}
DIGITS = 4  # of a constant in a formula that is still evolving
NEGLIGIBLE_CENTER = 1e-9  # relative to the column's std; a smaller mean is rounding error


@dataclass(eq=False)
class Leaf:
    """An input, named as in `Tree.inputs`, with the weight of its edge."""

    name: str
    weight: float = 1.0


@dataclass(eq=False)
class Unit:
    """function(bias + net), with the weight of its edge.

    The net of a "sigma" unit is the sum of its weighted children, and that of a "pi" unit their
    product. A "power" unit multiplies them too, with their weights as exponents.
    """

    kind: UnitKind
    children: list[Unit | Leaf]
    function: str = "linear"
    weight: float = 1.0
    bias: float = 0.0


@dataclass(eq=False)
class Tree:
    """A tree on scaled inputs. `len` counts its nodes, and `str` is its formula in your units."""

    root: Unit
    _converter: TreeConverter = field(repr=False)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names that a leaf may have."""
        return self._converter.names

    def units(self) -> list[Unit]:
        """Return the units in breadth-first order."""
        units = [self.root]
        for unit in units:
            units += [child for child in unit.children if isinstance(child, Unit)]
        return units

    def leaves(self) -> list[Leaf]:
        children = (child for unit in self.units() for child in unit.children)
        return [child for child in children if isinstance(child, Leaf)]

    def __len__(self) -> int:
        return 1 + sum(len(unit.children) for unit in self.units())

    def __str__(self) -> str:
        return self._converter.format_tree(self._converter.encode_tree(self))


@dataclass(frozen=True)
class TreeConverter:
    """Converts between the search's `ExpressionNode` and the user's `Tree`."""

    schema: Schema
    space: InputSpace
    scaling: TreeTargetScaling
    has_powers: bool

    @cached_property
    def names(self) -> tuple[str, ...]:
        uncentered = set(self.space.uncentered)
        return tuple(
            self._format_name(code) + (" (uncentred)" if code in uncentered else "")
            for code in range(len(self.space.inputs))
        )

    def format_tree(self, tree: ExpressionNode) -> str:
        inputs = list(self.space.inputs)
        for code in tree.list_inputs():  # print a centered column as x, not as (x + 2e-17)
            if abs(inputs[code].center) < NEGLIGIBLE_CENTER * inputs[code].scale:
                inputs[code] = replace(inputs[code], center=0.0)
        try:
            tree = replace(self.space, inputs=inputs).to_user_units(tree)
            tree = simplify_tree(self.scaling.to_user_units(tree), get_display_pivot)
        except ArithmeticError:
            return "(its constants overflow in the data's units)"
        offset = self.space.centered_count
        names = {code: self._format_name(offset + code) for code in tree.list_inputs()}
        return Notation(DIGITS).format_sum(tree, names)

    def decode_tree(self, tree: ExpressionNode) -> Tree:
        return Tree(self._decode_unit(tree), self)

    def encode_tree(self, tree: Tree) -> ExpressionNode:
        """Raise ValueError for a tree that the search could not run."""
        if not isinstance(tree.root, Unit):
            raise ValueError(f"`root` must be a Unit, not {tree.root!r}")
        root = self._encode_node(tree.root, 0)
        if not np.isfinite(to_genome(root)).all():
            raise ValueError("every `weight` and `bias` must be finite")
        return root

    def _decode_unit(self, node: ExpressionNode) -> Unit:
        children = [
            Leaf(self.names[child.code], child.weight)
            if child.kind == INPUT
            else self._decode_unit(child)
            for child in node.children
        ]
        function = OPERATORS[node.code].name
        return Unit(KIND_NAMES[node.kind], children, function, weight=node.weight, bias=node.bias)

    def _encode_node(self, node: Unit | Leaf, depth: int) -> ExpressionNode:
        if depth > MAX_DEPTH:
            raise ValueError(f"the tree has a cycle, or is over {MAX_DEPTH} layers deep")
        match node:
            case Leaf(name, weight):
                return make_leaf(_get_code("input", name, self._codes), float(weight))
            case Unit(kind, children, function, weight, bias):
                if kind == "power" and not self.has_powers:
                    raise ValueError("preset `paper` allows only the kinds 'sigma' and 'pi'")
                return ExpressionNode(
                    kind=_get_code("kind", kind, KINDS),
                    code=_get_code("function", function, UNIT_FUNCTIONS),
                    weight=float(weight),
                    bias=float(bias),
                    children=tuple(self._encode_node(child, depth + 1) for child in children),
                )
        raise ValueError(f"a child must be a Unit or a Leaf, not {node!r}")

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.names)}

    def _format_name(self, code: int) -> str:
        predictor = TreePredictor(self.space.inputs, [], [])
        return FormulaFormatter(predictor, self.schema, TargetColumn("")).format_input_name(code)


def _get_code(subject: str, name: str, codes: dict) -> int:
    if name not in codes:
        raise ValueError(f"unknown {subject} {str(name)!r}. {suggest_option(name, codes)}")
    return codes[name]


@dataclass(frozen=True)
class TreeHooks:
    user_hooks: Hooks[Tree]
    converter: TreeConverter
    train: TreeData
    validation: TreeData  # the rows that the user's fitness scores
    target: np.ndarray  # their target, in user units

    def mutate_tree(self, tree: ExpressionNode, rng: np.random.Generator) -> ExpressionNode | None:
        """Return None to fall back to the built-in mutations."""
        parent = self.converter.decode_tree(tree)
        return self.user_hooks.apply_mutation(parent, rng, self.converter.encode_tree)

    def score_individual(self, individual: Individual, output: int) -> Individual:
        """Apply the user's fitness. A tree that overflows keeps its infinite fitness."""
        if individual.loss == math.inf:
            return individual
        data, scaling = self.validation, self.converter.scaling
        raw_prediction = data.predict_clipped(individual.tree, self.train)
        if data.loss.is_classification:
            y = data.y[:, output].astype(int)
            prediction = 1 / (1 + np.exp(np.column_stack([raw_prediction, -raw_prediction])))
        else:
            y = self.target
            prediction = scaling.center + scaling.scale * data.invert_link(raw_prediction)
        weight = data.weight if data.weight.any() else np.ones(len(data))
        held_out = HeldOut(y, prediction, weight / weight.sum())
        tree = self.converter.decode_tree(individual.tree)
        return replace(individual, fitness=self.user_hooks.compute_fitness(tree, held_out))

    def should_stop(self, record: Record, best: list[Individual]) -> bool:
        """Call the user's callback. `best` has one tree per output."""
        trees = [self.converter.decode_tree(individual.tree) for individual in best]
        return self.user_hooks.should_stop(record, trees if len(trees) > 1 else trees[0])
