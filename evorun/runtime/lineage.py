"""How a search's best individual changed, and which operators changed it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from evorun.runtime.search_context import Record

MAX_CHANGES = 25  # keeps the report's table readable and checkpoints small


@dataclass
class Lineage:
    """JSON data for checkpoints and `run.json`. Its records are replaced, never mutated."""

    changes: list[Record] = field(default_factory=list)  # the first, the last and the largest
    operators: dict[str, Record] = field(default_factory=dict)  # over all the changes
    trust: dict[str, float] = field(default_factory=dict)  # EDGE: by the origin of the members

    def count_children(self, operators: Iterable[str]) -> None:
        """Count one child for each item of `operators`."""
        for operator, child_count in Counter(operators).items():
            self._update_totals(operator, children=child_count)

    def record_best(self, generation: int, operator: str, *, gain: float, **details: Any) -> None:
        """Record a new best individual. `details` includes its `fitness`, `nodes` and `best`."""
        self._update_totals(operator, new_bests=1, gain=gain)
        change = {"generation": generation, "operator": operator, "gain": gain}
        self.changes.append(change | details)
        if len(self.changes) > MAX_CHANGES:
            self.changes.remove(min(self.changes[1:-1], key=lambda change: change["gain"]))

    def get_state(self) -> Record:
        """Return a copy that `Lineage(**state)` restores."""
        return {name: value.copy() for name, value in vars(self).items()}

    def _update_totals(self, operator: str, **amounts: float) -> None:
        totals = self.operators.get(operator, {"children": 0, "new_bests": 0, "gain": 0.0})
        self.operators[operator] = totals | {key: totals[key] + amounts[key] for key in amounts}
