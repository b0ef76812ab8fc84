"""Any model's diagrams in Graphviz's DOT language."""

from evorun.export.diagrams import build_diagrams
from evorun.models.base_model import Model

BACK_EDGE_STYLE = ", style=dashed, constraint=false"
ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def convert_model(model: Model) -> str:
    lines = ["digraph model {", "  rankdir=LR;", "  node [shape=box];"]
    for index, diagram in enumerate(build_diagrams(model)):
        for box, text in enumerate(diagram.boxes):
            lines.append(f"  n{index}_{box} [{_format_label(*text)}];")
        for arrows, style in ((diagram.arrows, ""), (diagram.back_edges, BACK_EDGE_STYLE)):
            for tail, head, label, _ in arrows:
                edge = f"n{index}_{tail} -> n{index}_{head}"
                lines.append(f"  {edge} [{_format_label(label)}{style}];")
    return "\n".join([*lines, "}\n"])


def _format_label(*lines: str) -> str:
    return 'label="' + "\\n".join(line.translate(ESCAPES) for line in lines) + '"'
