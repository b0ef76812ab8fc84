"""The leaderboard: one record for each model that a search tried."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from evorun.models.expression.tree_predictor import TreePredictor
from evorun.runtime.process_pool import TIMEOUT_ERROR
from evorun.runtime.search_context import Record

FILE_NAME = "leaderboard.csv"
TEXT_TYPES = dict.fromkeys(("model", "status", "settings", "features", "limit"), "str")
KEPT = "kept"
REDUNDANT = "dropped: it does not improve the selected model"
TIMED_OUT = "dropped: timed out"
TOO_SLOW = "dropped: too slow for the budget"
POOL_FULL = "dropped: not fitted within pool_size"


@dataclass(frozen=True)
class LeaderboardEntry:
    """A number is NaN where it was not measured."""

    model: str
    validation: float = math.nan  # its own score on validation rows
    trust: float = 0.0  # its fraction of the selected model's output
    status: str = KEPT
    fit_seconds: float = math.nan  # CPU time, over all folds
    predict_microseconds: float = math.nan  # per row of a batch
    rows: float = math.nan  # the most training rows of one fit
    settings: str = "{}"  # JSON
    features: str = ""  # a line "feature: gain" for each evolved feature
    limit: str = ""  # what the budget cut from a pretrained model

    @staticmethod
    def from_failure(failure: Record) -> LeaderboardEntry:
        error = failure["error"]
        status = TIMED_OUT if error == TIMEOUT_ERROR else f"failed: {error}"
        settings = json.dumps(failure["settings"], ensure_ascii=False)
        return LeaderboardEntry(failure["model"], status=status, settings=settings)


def list_front_entries(predictor: TreePredictor) -> list[Record]:
    """Return a record for each formula of each output's Pareto front."""
    return rank_entries(
        LeaderboardEntry(
            "neural_tree",
            math.nan if tree.error is None else tree.error,
            trust=float(tree.is_selected),
            status=KEPT if tree.is_selected else REDUNDANT,
            settings=json.dumps({"output": output, "size": tree.size}),
        )
        for output, front in enumerate(predictor.fronts)
        for tree in front
    )


def rank_entries(entries: Iterable[LeaderboardEntry], lower_is_better: bool = True) -> list[Record]:
    """Return the records by validation score, best first. Those without a score are last."""
    sign = 1 if lower_is_better else -1

    def get_rank(entry: LeaderboardEntry) -> float:
        return math.inf if math.isnan(entry.validation) else sign * entry.validation

    return [asdict(entry) for entry in sorted(entries, key=get_rank)]
