"""The leaderboard of a forecast's members."""

import json
import math
from collections.abc import Iterable, Sequence

import numpy as np

from evorun.models.ensemble_graph import compute_influence
from evorun.models.forecast.forecast_model import ForecastModel
from evorun.runtime.search_context import Record
from evorun.search.forecast.member_fitting import ValidatedMember
from evorun.search.forecast.origin_sample import OriginSample
from evorun.search.leaderboard import KEPT, REDUNDANT, LeaderboardEntry, rank_entries
from evorun.search.learner_config import LearnerConfig


def build_leaderboard(
    model: ForecastModel,
    members: Sequence[ValidatedMember] = (),
    rows: OriginSample | None = None,
    failures: Iterable[Record] = (),
) -> list[Record]:
    """Return a record for each of the `members` validated on `rows`, and of those of `model`.

    `validation` is the mean absolute error in window units. Prediction times are estimates.
    """
    entries = {}
    influence = compute_influence(model.graph)
    for index, kept in enumerate(model.members):
        config = LearnerConfig(kept.model, kept.settings)
        error = math.nan if kept.validation is None else kept.validation
        entries[config.key] = _create_entry(config, error, kept.cost, influence.get(index, 0.0))
    for validated in members:
        config = LearnerConfig(validated.member.model, validated.member.settings)
        error = float(np.abs(rows.target - validated.forecasts).mean()) if rows else math.nan
        trust = entries[config.key].trust if config.key in entries else None
        entries[config.key] = _create_entry(
            config, error, validated.member.cost, trust, validated.seconds
        )
    return rank_entries([*entries.values(), *map(LeaderboardEntry.from_failure, failures)])


def _create_entry(
    config: LearnerConfig, error: float, cost: float, trust: float | None, seconds: float = math.nan
) -> LeaderboardEntry:
    """`trust` is None for a member that the model does not use."""
    return LeaderboardEntry(
        config.model,
        error,
        trust=trust or 0.0,
        status=REDUNDANT if trust is None else KEPT,
        fit_seconds=seconds,
        predict_microseconds=cost,
        settings=json.dumps(config.json_settings, ensure_ascii=False),
    )
