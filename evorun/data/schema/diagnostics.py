"""Count or reject the cells that have an issue."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from evorun.data.parsers.text_parser import format_cell
from evorun.errors import InputError
from evorun.formatting import format_count, format_list


@dataclass
class Diagnostics:
    """Notes, and counts of cells by issue and column, accumulated over the chunks of a file."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    drift_summaries: dict[str, np.ndarray] = field(default_factory=dict)  # by column name
    drift_notices: list[str] = field(default_factory=list)

    def record_cells(self, issue: str, values: pd.Series, mask: np.ndarray) -> None:
        if count := int(np.count_nonzero(mask)):
            self.counts[issue, str(values.name)] += count
            if (issue, str(values.name)) not in self.examples:
                self.examples[issue, str(values.name)] = describe_first_cell(values, mask)

    def format_notices(self) -> list[str]:
        notices = [*self.drift_notices, *dict.fromkeys(self.notes)]
        for issue in dict.fromkeys(issue for issue, _ in self.counts):
            names = [name for other_issue, name in self.counts if other_issue == issue]
            total = format_count(sum(self.counts[issue, name] for name in names), "value")
            example = self.examples[issue, names[0]]
            notices.append(f"{total} in {format_list(names)} {issue} ({example}).")
        return notices


def describe_first_cell(values: pd.Series, mask: np.ndarray) -> str:
    index = int(mask.argmax())
    row = values.index[index] if values.index.dtype.kind == "i" else index
    return f"first in row {row + 1:,}: {format_cell(values.iloc[index])[:40]!r}"


def reject_values(values: pd.Series, mask: np.ndarray, issue: str, remedy: str, code: str) -> None:
    """Raise an InputError that names the column and the first cell in `mask`, if there is one."""
    if mask.any():
        example = describe_first_cell(values, mask)
        raise InputError(f"{values.name!r} {issue} ({example}). {remedy}", code=code)
