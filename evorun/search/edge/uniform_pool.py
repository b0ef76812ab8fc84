"""Draws a pool of configs from the Reservoir without regard to any result."""

import numpy as np

from evorun.runtime.search_context import create_rng
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.edge.reservoir import Reservoir
from evorun.search.learner_config import LearnerConfig

SCHEDULER_STREAM = 1  # spawn key of the random streams that choose configs
MAX_DRAWS_PER_CONFIG = 200  # after which the space is considered exhausted
MAX_POOL_SIZE = 80  # larger pools slow the trust steps for little gain


def draw_uniform_pool(
    reservoir: Reservoir, settings: EdgeSettings, seed: int
) -> list[LearnerConfig]:
    """Return one config per required family, then distinct uniform draws."""
    rng, size = create_rng(seed, SCHEDULER_STREAM), settings.pool_size or MAX_POOL_SIZE
    drawn = draw_required_configs(reservoir, settings, rng)
    for _ in range(MAX_DRAWS_PER_CONFIG * size):
        if len(drawn) < size and (config := reservoir.draw_config(rng)) not in drawn:
            drawn.append(config)
    return drawn


def draw_required_configs(
    reservoir: Reservoir, settings: EdgeSettings, rng: np.random.Generator
) -> list[LearnerConfig]:
    """Return a config per required family: its first initial config, or else a random one."""
    entries = [entry for entry in reservoir.entries if entry.model in settings.require]
    drawn = {entry.model: entry.draw_config(rng) for entry in entries}
    initial = {config.model: config for config in reversed(reservoir.initial_configs)}
    return [initial.get(model, config) for model, config in drawn.items()]
