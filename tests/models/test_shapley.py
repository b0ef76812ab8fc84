from itertools import permutations

import numpy as np
import pytest

from evorun.models import shapley
from evorun.models.shapley import ScreenedShapleyGame, ShapleyGame, select_representatives

RNG = np.random.default_rng(0)
BACKGROUND, ROWS = RNG.normal(size=(8, 6)), RNG.normal(size=(3, 6))
PLAYER_INDICES = np.array([0, 1, 1, 2, 3, -1])
OUTPUT_INDICES = np.zeros(len(ROWS), int)


def predict_pairwise(x):
    return (x[:, 0] * x[:, 3] + np.sin(x[:, 1] * x[:, 2]) + x[:, 4] ** 2)[:, None]


def predict_higher_order(x):
    return predict_pairwise(x) + np.tanh(x[:, :5].sum(1))[:, None]


def compute_reference_values(function, row):
    """Return each player's marginal payoff, averaged over all permutations."""
    values = np.zeros(4)
    for order in permutations(range(4)):
        mixed = BACKGROUND.copy()
        for player in order:
            before = function(mixed).mean()
            mixed[:, player == PLAYER_INDICES] = row[player == PLAYER_INDICES]
            values[player] += (function(mixed).mean() - before) / 24
    return values


@pytest.mark.parametrize(
    ("function", "evaluations", "exact", "tolerance"),
    [
        (predict_higher_order, 1000, True, 1e-12),
        (predict_pairwise, 100, False, 1e-12),
        (predict_higher_order, 100, False, 0.1),
    ],
)
def test_values_follow_the_definition(function, evaluations, exact, tolerance):
    game = ShapleyGame(function, BACKGROUND, PLAYER_INDICES, evaluations)
    values = game.compute_values(ROWS, OUTPUT_INDICES)
    assert game.is_exact == exact
    expected = [compute_reference_values(function, row) for row in ROWS]
    np.testing.assert_allclose(values, expected, atol=tolerance, rtol=0)
    np.testing.assert_allclose(game.base + values.sum(1), function(ROWS)[:, 0], atol=1e-12)


def test_batches_do_not_change_the_values(monkeypatch):
    whole = ShapleyGame(predict_higher_order, BACKGROUND, PLAYER_INDICES, 100).compute_values(
        ROWS, OUTPUT_INDICES
    )
    monkeypatch.setattr(shapley, "BATCH_CELLS", 50)
    np.testing.assert_allclose(
        ShapleyGame(predict_higher_order, BACKGROUND, PLAYER_INDICES, 100).compute_values(
            ROWS, OUTPUT_INDICES
        ),
        whole,
    )


def test_constant_function_has_no_players():
    game = ShapleyGame(lambda x: np.ones((len(x), 1)), BACKGROUND, np.full(6, -1), 100)
    assert game.compute_values(ROWS, OUTPUT_INDICES).shape == (3, 0)
    assert game.base == 1


def test_representatives_match_means():
    x = np.random.default_rng(1).lognormal(size=(500, 5))
    output = x[:, :1] * x[:, 1:2]
    chosen = x[select_representatives(x, output, output)]
    errors = (chosen.mean(0) - x.mean(0)) / x.std(0)
    assert np.abs(errors).max() < 0.5 / np.sqrt(len(chosen))


COLUMN_COUNT = 300


def create_screened_game(seed):
    """Three strong columns, two of them in a product, and many weak ones."""
    rng = np.random.default_rng(seed)
    slopes = rng.normal(0, 0.02, COLUMN_COUNT)
    slopes[[5, 150, 299]] = 0, 0, 3

    def predict(x):
        return (x @ slopes + 2 * x[:, 5] * x[:, 150])[:, None]

    background, x = rng.normal(1, 1, (32, COLUMN_COUNT)), rng.normal(1, 1, (4, COLUMN_COUNT))
    return (
        ScreenedShapleyGame(ShapleyGame(predict, background, np.arange(COLUMN_COUNT), 4096)),
        slopes,
        x,
    )


@pytest.mark.parametrize("seed", range(3))
def test_screened_values_sum_and_approximate_exact_values(seed):
    game, slopes, x = create_screened_game(seed)
    values = game.compute_values(x, np.zeros(4, int))
    np.testing.assert_allclose(values.sum(1) + game.base, game.full_game.function(x)[:, 0])
    background = game.full_game.background
    expected = slopes * (x - background.mean(0))
    for one, other in ((5, 150), (150, 5)):
        moves = (x[:, one, None] - background[:, one]) * (x[:, other, None] + background[:, other])
        expected[:, one] = moves.mean(1)
    np.testing.assert_allclose(values[:, 299], expected[:, 299])
    assert (np.abs(values - expected).max(1) < 0.03 * np.abs(expected).max(1)).all()
    weak = np.delete(np.arange(COLUMN_COUNT), [5, 150, 299])
    assert np.corrcoef(values[:, weak].ravel(), expected[:, weak].ravel())[0, 1] > 0.95


def test_screened_values_are_row_independent():
    game, _, x = create_screened_game(0)
    alone = game.compute_values(x[2:3], np.zeros(1, int))
    np.testing.assert_allclose(alone, game.compute_values(x, np.zeros(4, int))[2:3])
    assert game.compute_values(x[:0], np.zeros(0, int)).shape == (0, COLUMN_COUNT)
