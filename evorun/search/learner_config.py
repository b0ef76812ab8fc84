"""A model name with its settings: the unit that a scheduler proposes and a queue fits."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from evorun.learners.learner import EDGES_SETTING
from evorun.models.pipeline import EdgePayload
from evorun.search.features.definitions import validate_features

ROUNDS_SETTING = "n_estimators"
MAX_CONTINUATIONS = 16


@dataclass(frozen=True)
class LearnerConfig:
    model: str
    settings: dict[str, Any] = field(default_factory=dict)
    rows: int | None = None  # fit on a sample of this many
    features: list[dict[str, Any]] = field(default_factory=list)  # evolved; added to its columns
    # Ascending values of `n_estimators`: boosting is fitted to each, and continued from its trees.
    continued_at: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.features and (error := validate_features(self.features)):
            raise ValueError(error)
        if self.continued_at:
            rounds: list[Any] = [0, *self.continued_at, self.settings.get(ROUNDS_SETTING)]
            is_ascending = type(rounds[-1]) is int and all(a < b for a, b in pairwise(rounds))
            if not is_ascending or len(self.continued_at) > MAX_CONTINUATIONS:
                raise ValueError(
                    f"continued_at must be at most {MAX_CONTINUATIONS} ascending round counts "
                    f"below {ROUNDS_SETTING}={rounds[-1]!r}"
                )

    @cached_property
    def key(self) -> str:
        values = [self.model, self.settings, self.rows, *self.features, *self.continued_at]
        return json.dumps(values, sort_keys=True, default=repr)

    @cached_property
    def edges(self) -> list[tuple[LearnerConfig, EdgePayload]]:
        """The `learns_from` predecessors, and what each edge carries."""
        return [
            (LearnerConfig(edge["model"], edge.get("settings", {})), edge.get("carries", "output"))
            for edge in self.settings.get(EDGES_SETTING, [])
        ]

    @property
    def parent(self) -> LearnerConfig | None:
        """The config whose fit this one continues."""
        if not self.continued_at:
            return None
        settings = self.settings | {ROUNDS_SETTING: self.continued_at[-1]}
        return replace(self, settings=settings, continued_at=self.continued_at[:-1])

    @property
    def root(self) -> LearnerConfig:
        """The config that starts this one's fit."""
        return parent.root if (parent := self.parent) else self

    def to_full_fit(self) -> LearnerConfig:
        """Return the config that fits these settings on all rows, from the first round."""
        return replace(self, rows=None, continued_at=[])

    @property
    def families(self) -> set[str]:
        """The families of this model and its predecessors."""
        return {self.model, *(source.model for source, _ in self.edges)}

    def with_edges(self, edges: list[tuple[LearnerConfig, EdgePayload]]) -> LearnerConfig:
        settings = {name: value for name, value in self.settings.items() if name != EDGES_SETTING}
        if edges:
            settings[EDGES_SETTING] = [
                {"model": source.model, "settings": source.settings, "carries": carries}
                for source, carries in edges
            ]
        return replace(self, settings=settings)

    @property
    def json_settings(self) -> dict[str, Any]:
        """The settings as JSON values, with the `repr` of any other object."""
        return json.loads(json.dumps(self.settings, default=repr))
