"""Formatted scores, tables and paragraphs, and their Markdown."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evorun.formatting import format_number

METRICS_IN_TARGET_UNITS = (
    "",
    "mse",
    "rmse",
    "mae",
    "interval_score",
    "pinball",
    "poisson",
    "tweedie",
    "cost",
)


def format_percent(fraction: float, decimals: int = 0) -> str:
    """Return `fraction` as a percentage, with up to 4 decimals if it would round to 0 or 100."""
    while 0 < min(abs(fraction), abs(1 - fraction)) <= 0.005 / 10**decimals and decimals < 4:
        decimals += 1
    return format_number(round(100 * fraction, decimals), 9) + "%"


def format_score(value: float, metric: str = "") -> str:
    """Return `value` in the precision of `metric`, or "" for NaN."""
    if math.isnan(value):
        return ""
    if metric.startswith("gain"):
        return f"{value:+,.2f}" if round(value, 2) else "0.00"
    has_units = metric in METRICS_IN_TARGET_UNITS
    return format_number(value) if has_units or abs(value) >= 1000 else f"{value:z.4f}"


def format_mean_and_std(values: pd.Series | np.ndarray, metric: str) -> str:
    """Return the mean of `values`, with ± their standard deviation if several are not NaN."""
    scores = np.asarray(values, float)
    scores = scores[~np.isnan(scores)]
    if len(scores) < 2:
        return format_score(scores[0], metric) if len(scores) else ""
    with np.errstate(invalid="ignore", over="ignore"):
        mean, deviation = scores.mean(), scores.std(ddof=1) if np.any(scores != scores[0]) else 0.0
    return f"{format_score(mean, metric)} ± {format_score(deviation, metric).lstrip('+')}"


Cells = list[list[str]]  # the first row is the header

# Only what CommonMark or GitHub would interpret is escaped, so that piped output stays readable.
INLINE_SYNTAX = re.compile(
    r"""
    [`|~<] | \\(?![^\W_])                # a backslash is literal before a letter or digit
    | (?<!\ )\* | \*(?!\ )               # `a * b` is not emphasis
    | (?<![^\W_])_ | _(?![^\W_])         # nor is `log_loss`
    | (?<=\])[(:]                        # links, images and their definitions
    | :(?=//) | (?<=www)\.               # autolinks
    | &(?=\#?\w+;)                       # entities
    | \$(?=.*\$)                         # math
    """,
    re.VERBOSE,
)
LINE_START_SYNTAX = re.compile(r"^( *)(\d+(?=[.)](?: |$))|(?=[-+*#>=]))", re.MULTILINE)
# Matches a message's `key` as `code`, except inside a quoted name or label.
CODE_SPAN = re.compile(r"""(?<!\w)(?:'.*?'|".*?")(?!\w)|(?P<code>(?<![`\\])`[^`<\n]+`(?!`))""")


@dataclass(frozen=True)
class TextTable:
    cells: Cells
    text_column_count: int = 1  # leading columns, aligned left; the rest are aligned right


Block = TextTable | str


def build_score_cells(metrics: pd.DataFrame) -> Cells:
    """Return a row per metric that has a value, and a column per model."""
    columns = metrics.iloc[:, 2:]
    masks = {model: (metrics.model == model).to_numpy() for model in metrics.model.unique()}
    rows = [
        [name, *(format_mean_and_std(scores[mask], name) for mask in masks.values())]
        for name, scores in zip(columns, columns.to_numpy(float).T, strict=True)
        if not np.isnan(scores).all()
    ]
    return [["metric", *masks], *rows]


def to_markdown(blocks: Iterable[Block]) -> str:
    """Return Markdown that renders every cell and paragraph as its literal text."""
    return "\n".join(
        format_markdown_table(block.cells, block.text_column_count, _escape_cell)
        if isinstance(block, TextTable)
        else _escape_paragraph(block) + "\n"
        for block in blocks
    )


def _escape_inline(text: str) -> str:
    # Some renderers ignore a backslash before `<`, and all of them read the entity.
    return INLINE_SYNTAX.sub(lambda match: "&lt;" if match[0] == "<" else f"\\{match[0]}", text)


def _escape_cell(text: str) -> str:
    return _escape_inline(" ".join(text.splitlines()))


def _escape_paragraph(text: str) -> str:
    """Escape `text`, except for the code spans that name keys and commands."""
    parts = []
    start = 0
    for match in CODE_SPAN.finditer(text):
        if match["code"]:
            parts += [_escape_inline(text[start : match.start()]), match["code"]]
            start = match.end()
    return LINE_START_SYNTAX.sub(r"\2\\", "".join(parts) + _escape_inline(text[start:]))


def _escape_delimiters(cell: str) -> str:
    return re.sub(r"([|<])", r"\\\1", cell)


def format_markdown_table(
    cells: Cells, text_column_count: int = 1, escape: Callable[[str], str] = _escape_delimiters
) -> str:
    """Return `cells` as an aligned table. The default `escape` keeps inline markup."""
    columns = []
    for index, column in enumerate(zip(*cells, strict=True)):
        header, *body = texts = list(map(escape, column))
        width = max(3, *map(len, texts))
        pad, end = (str.ljust, "-") if index < text_column_count else (str.rjust, ":")
        columns.append([pad(text, width) for text in (header, end.rjust(width, "-"), *body)])
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns, strict=True))
