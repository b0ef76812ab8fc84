"""The Reservoir: the space of learner configurations, and their sampling and mutation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from evorun.learners.learner import EDGES_SETTING, TARGET_SETTING
from evorun.losses import Loss
from evorun.models.pipeline import EdgePayload
from evorun.search.learner_config import ROUNDS_SETTING, LearnerConfig
lazy from evorun.learners.nested_search import NeuralTreeLearner
lazy from evorun.learners.registry import get_family

REFINEMENT_PROBABILITY = 0.25  # per mutation, for a family with `finer` settings
MAX_EDGES = 3  # per member; each costs a fit of its predecessor in every fold
EDGE_REMOVAL_PROBABILITY = 0.25
RESIDUAL_PROBABILITY = 0.8  # in regression, residuals help far more often than outputs


@dataclass(frozen=True)
class ModelSpace:
    """A family's search space. `space` is empty for a fully configured model."""

    model: str
    space: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    finer: Mapping[str, int] = field(default_factory=dict)  # a refinement's step per setting

    @property
    def size(self) -> int:
        return math.prod(map(len, self.space.values()))

    def draw_config(self, rng: np.random.Generator) -> LearnerConfig:
        drawn = {name: axis[int(rng.integers(len(axis)))] for name, axis in self.space.items()}
        return LearnerConfig(self.model, {**self.settings, **drawn})

    def contains_config(self, config: LearnerConfig) -> bool:
        options = [*((name, [value]) for name, value in self.settings.items()), *self.space.items()]
        matches = (n in config.settings and config.settings[n] in values for n, values in options)
        return config.model == self.model and all(matches)

    def shift_settings(self, config: LearnerConfig, steps: Mapping[str, int]) -> LearnerConfig:
        """Move each setting by its number of `steps` in `space`, but not past an end.

        Like a mutant, the result is fitted from the first round.
        """
        values = {n: _shift_value(self.space[n], config.settings[n], s) for n, s in steps.items()}
        return replace(config, settings=config.settings | values, continued_at=[])

    def mutate_config(self, config: LearnerConfig, rng: np.random.Generator) -> LearnerConfig:
        """Return a refinement of `config`, or else change one or two of its settings.

        A number moves to a nearby value, and anything else to any value.
        """
        if self.finer and rng.random() < REFINEMENT_PROBABILITY:
            return self.shift_settings(config, self.finer)
        settings = dict(config.settings)
        names = [name for name, values in self.space.items() if len(values) > 1]
        for index in rng.permutation(len(names))[: 1 + (rng.random() < 0.4)]:
            values = self.space[name := names[index]]
            value_index = int(rng.integers(len(values)))
            if isinstance(settings[name], int | float):
                stride = max(1, len(values) // 10) * int(rng.choice([-2, -1, -1, 1, 1, 2]))
                settings[name] = _shift_value(values, settings[name], stride)
            else:
                settings[name] = values[value_index]
        return replace(config, settings=settings, continued_at=[])


def _shift_value(values: Sequence[Any], value: Any, steps: int) -> Any:
    return values[min(max(values.index(value) + steps, 0), len(values) - 1)]


@dataclass(frozen=True)
class Reservoir:
    entries: list[ModelSpace]
    initial_configs: list[LearnerConfig] = field(default_factory=list)  # fitted first, in order
    pilot_count: int = 0  # leading `initial_configs` that get a small time allowance
    # Per family, the families whose trust predicts its own.
    related: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    mutates_edges: bool = False  # mutations may add and remove `learns_from` edges

    def draw_config(self, rng: np.random.Generator) -> LearnerConfig:
        """Draw uniformly from all combinations of all entries."""
        total = sum(entry.size for entry in self.entries)
        probabilities = [entry.size / total for entry in self.entries]
        return self.entries[int(rng.choice(len(probabilities), p=probabilities))].draw_config(rng)

    def mutate_config(self, config: LearnerConfig, rng: np.random.Generator) -> LearnerConfig:
        entry = self._find_entry(config)
        return entry.mutate_config(config, rng) if entry else self.draw_config(rng)

    def refine_config(self, config: LearnerConfig, step_count: int) -> LearnerConfig:
        """Return a slower and usually better `config`, or a faster one for a negative count."""
        if not (entry := self._find_entry(config)):
            return config
        return entry.shift_settings(config, {n: step_count * s for n, s in entry.finer.items()})

    def continue_config(self, config: LearnerConfig) -> LearnerConfig | None:
        """Return the config that continues the fit of `config`, if the space has more rounds."""
        if not (entry := self._find_entry(config)) or ROUNDS_SETTING not in entry.finer:
            return None
        child = entry.shift_settings(config, {ROUNDS_SETTING: 1})
        continued_at = [*config.continued_at, config.settings[ROUNDS_SETTING]]
        is_longer = child.settings != config.settings
        return replace(child, continued_at=continued_at) if is_longer else None

    def _find_entry(self, config: LearnerConfig) -> ModelSpace | None:
        return next((entry for entry in self.entries if entry.contains_config(config)), None)

    def exclude_models(self, models: Sequence[str]) -> Reservoir:
        entries = [entry for entry in self.entries if entry.model not in models]
        initial = [config for config in self.initial_configs if not config.families & set(models)]
        return replace(self, entries=entries, initial_configs=initial)


def mutate_edges(
    config: LearnerConfig, source: LearnerConfig, loss: Loss, rng: np.random.Generator
) -> LearnerConfig:
    """Remove one `learns_from` edge, or add one from `source`. A new residual replaces the old."""
    edges = list(config.edges)
    if len(edges) >= MAX_EDGES or (edges and rng.random() < EDGE_REMOVAL_PROBABILITY):
        del edges[rng.integers(len(edges))]
        return config.with_edges(edges)
    is_poisson = config.settings.get(TARGET_SETTING) == "poisson"
    if is_poisson or get_family(config.model).accepts_sparse or source.model == config.model:
        return config
    excluded = EDGES_SETTING, TARGET_SETTING
    settings = {name: value for name, value in source.settings.items() if name not in excluded}
    source = replace(source.to_full_fit(), settings=settings, features=[])
    carries: EdgePayload = "units" if source.model == NeuralTreeLearner.name else "output"
    if not loss.is_classification and rng.random() < RESIDUAL_PROBABILITY:
        carries = "residual"
        edges = [edge for edge in edges if edge[1] != "residual"]
    others = [edge for edge in edges if edge[0].model != source.model]
    return config.with_edges([*others, (source, carries)])
