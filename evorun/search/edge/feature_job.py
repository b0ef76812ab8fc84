"""The worker's job that evolves features against a pool's out-of-fold predictions."""

import json

import numpy as np

from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.features.feature_search import search_features
from evorun.search.learner_config import LearnerConfig


def run_feature_job(data: FoldDataset, config: LearnerConfig, predictions: np.ndarray) -> bytes:
    """Return `config.features` and any new ones as JSON, which is also the cache entry."""
    max_seconds = config.settings["max_seconds"]
    table, initial = data.feature_table, config.features
    features = search_features(table, data.folds, predictions, max_seconds, initial)
    return json.dumps(features).encode()
