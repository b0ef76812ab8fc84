import numpy as np
import pytest
from scipy.spatial.distance import cdist

from evorun.learners.learner import TrainingSet
from evorun.learners.neighbors import NeighborsLearner
from evorun.losses import SquaredError


@pytest.mark.parametrize("row_count", [5, 37, 601])
@pytest.mark.parametrize("has_ties", [False, True])
def test_votes_equal_those_from_sorted_distances(row_count, has_ties):
    rng = np.random.default_rng(row_count)
    x, queries = rng.normal(size=(2, row_count, 3)).astype(np.float32).round(0 if has_ties else 3)
    y = rng.normal(size=row_count).astype(np.float32)
    model = NeighborsLearner(n_neighbors=4).fit(TrainingSet(x, y, SquaredError()))
    squares, offset = cdist(queries, x, "sqeuclidean"), model.distance_offset
    radius = np.sort(squares)[:, [4]] * 1.001 + offset / 100
    votes = np.maximum(1 - squares / radius, 0) / (squares + offset)
    expected = votes @ y / votes.sum(1)
    np.testing.assert_allclose(model.predict(queries)[:, 0], expected, atol=1e-6)
