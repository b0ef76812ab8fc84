"""A graph or a tree as a diagram of boxes and arrows, for the report and for DOT."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evorun.formatting import format_count, format_number
from evorun.models.base_model import Model
from evorun.models.ensemble_graph import Graph
from evorun.models.expression import expression_tree
from evorun.models.expression.expression_tree import INPUT, POWER, SIGMA, ExpressionNode
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.operators import OPERATORS
from evorun.models.series_model import SeriesModel
from evorun.search.edge.reservoir import LearnerConfig

BOX_WIDTH = 176  # pixels
COLUMN_SPACING = 92


class Arrow(NamedTuple):
    tail: int
    head: int
    label: str
    strength: float = 0.1


@dataclass
class Diagram:
    boxes: list[list[str]] = field(default_factory=list)  # lines of text; predecessors come first
    arrows: list[Arrow] = field(default_factory=list)
    back_edges: list[Arrow] = field(default_factory=list)  # ignored by the layout

    @property
    def box_height(self) -> int:
        return 10 + 15 * max(map(len, self.boxes))

    def compute_positions(self) -> list[tuple[float, float]]:
        """Return each box's left edge and vertical center, in columns by distance from the sink."""
        depth = [0] * len(self.boxes)
        for tail, head, _, _ in sorted(self.arrows, key=lambda arrow: -arrow.head):
            depth[tail] = max(depth[tail], depth[head] + 1)
        rows: list[float] = []
        for box in range(len(self.boxes)):
            input_rows = [rows[arrow.tail] for arrow in self.arrows if arrow.head == box]
            occupied = [rows[other] for other in range(box) if depth[other] == depth[box]]
            row = float(np.mean(input_rows)) if input_rows else max(rows, default=-1) + 1
            while any(abs(other - row) < 0.99 for other in occupied):
                row += 0.5
            rows.append(row)
        lefts = (2 + (max(depth) - level) * (BOX_WIDTH + COLUMN_SPACING) for level in depth)
        return list(zip(lefts, ((row + 0.5) * (self.box_height + 8) for row in rows), strict=True))


def build_diagrams(model: Model) -> list[Diagram]:
    """Return the graph, a tree per output, or a forecast's formula in a single box."""
    if not (table_model := model.table_model):
        assert isinstance(model, SeriesModel)
        forecaster = model.forecast_model
        if formula := forecaster.get_formula():
            return [Diagram([[formula], [model.target_name]], [Arrow(0, 1, "")])]
        configs = [LearnerConfig(member.model) for member in forecaster.members]
        return [_build_graph_diagram(forecaster.graph, configs)]
    if predictor := table_model.graph_predictor:
        configs = [LearnerConfig(member.model, member.settings) for member in predictor.members]
        return [_build_graph_diagram(predictor.graph, configs)]
    formulas = table_model.get_formulas()
    pairs = zip(formulas.predictor.roots, formulas.format_output_names(), strict=True)
    return [_build_tree_diagram(formulas, tree, name) for tree, name in pairs]


def _build_graph_diagram(graph: Graph, members: list[LearnerConfig]) -> Diagram:
    """Return a box per node of `graph`, preceded by a box per base model of a stacked member."""
    diagram = Diagram()
    boxes = (np.cumsum([len(members[node.member].edges) + 1 for node in graph]) - 1).tolist()
    for node, box in zip(graph, boxes, strict=True):
        member = members[node.member]
        for source, edge_kind in member.edges:
            diagram.arrows.append(Arrow(len(diagram.boxes), box, edge_kind))
            diagram.boxes.append([source.model])
        text = [f"{node.member + 1}. {member.model}"]
        if node.predecessors:
            self_trust, *input_trusts = np.mean(node.trust, 1) / np.mean(node.trust, 1).sum()
            text.append(f"{'log' if node.log_pooling else 'linear'} pool, self {self_trust:.0%}")
            for index, trust in zip(node.predecessors, input_trusts, strict=True):
                if boxes[index] < box:
                    diagram.arrows.append(Arrow(boxes[index], box, f"{trust:.0%}", trust))
                else:
                    label = f"{trust:.0%} back, {format_count(node.unroll_count, 'lap')}"
                    diagram.back_edges.append(Arrow(boxes[index], box, label, trust))
        diagram.boxes.append(text)
    return diagram


def _build_tree_diagram(formulas: FormulaFormatter, tree: ExpressionNode, name: str) -> Diagram:
    diagram = Diagram()

    def add_node(node: ExpressionNode) -> int:
        inputs = [(add_node(child), child.weight) for child in node.children]
        if node.kind == INPUT:
            diagram.boxes.append([formulas.format_input_name(node.code)])
        else:
            net = "Σ" if node.kind == SIGMA else "Π"
            if node.bias:
                net += f" {'+' if node.bias >= 0 else ''}{format_number(node.bias, 3)}"
            diagram.boxes.append([f"{OPERATORS[node.code].name}({net})" if node.code else net])
        prefix = "^" if node.kind == POWER else ""
        box = len(diagram.boxes) - 1
        for source, weight in inputs:
            diagram.arrows.append(Arrow(source, box, prefix + format_number(weight, 3)))
        return box

    root = add_node(expression_tree.negate_tree(tree) if formulas.is_negated else tree)
    diagram.boxes.append([f"{name} / {formulas.exposure}" if formulas.exposure else name])
    diagram.arrows.append(Arrow(root, root + 1, ""))
    return diagram
