"""Shapley values of a graph, from those of its members' fits.

A fit is explained in the space in which it is closest to additive: trees exactly, and any other fit
by antithetic permutations of its log odds, which is exact for a linear model. Exact values average
to 0 over the background, so subtracting that average removes the bias of using few background rows.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from evorun.models import transforms as steps
from evorun.models.decision_trees import FlatTrees, TreeEnsemble
from evorun.models.ensemble import GraphPredictor
from evorun.models.ensemble_graph import compute_influence
from evorun.models.pipeline import Pipeline
from evorun.models.probability_link import ProbabilityLink, to_log_odds
from evorun.models.shapley import ShapleyGame
lazy from evorun.models.tree_shapley import TreeShapley

STEP_MICROSECONDS = 0.02  # per split that `TreeShapley` visits
MIN_EVALUATION_MICROSECONDS = 1.5  # to build and transform a mixed row
MAX_OMITTED_TRUST = 0.15  # in total, of members that would exceed their time by the next factor
MAX_OVERRUN_FACTOR = 3.0
MIN_THREAD_ROWS = 50
LEADING_FRACTION = 0.8  # of a member's variation, that its leading players explain
MIN_MERGING_GAIN = 1.5  # in background rows, for which the other players are merged
SELECTING_STEPS = (steps.SelectColumns, steps.FlagMissing, steps.OneHot, steps.Ramps)

type Attribution = Callable[[np.ndarray], np.ndarray]  # encoded rows to (row_count, player_count)


@dataclass(frozen=True)
class GraphShapleyGame:
    """Has the interface of `ShapleyGame`. A row takes about `microseconds` of estimated time."""

    predictor: GraphPredictor
    game: ShapleyGame  # of the whole graph
    microseconds: float
    _outputs: dict[int, OutputAttribution] = field(default_factory=dict)

    @cached_property
    def base(self) -> np.ndarray:
        return self.predictor.predict(self.game.background).mean(0)

    def compute_values(self, x: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
        values = np.empty((len(x), self.game.player_count))
        for index in np.unique(output_indices).tolist():
            if index not in self._outputs:
                self._outputs[index] = OutputAttribution(self, index)
            rows = output_indices == index
            thread_count = min(os.process_cpu_count() or 1, 1 + rows.sum() // MIN_THREAD_ROWS)
            with ThreadPoolExecutor(thread_count) as executor:
                parts = np.array_split(x[rows], thread_count)
                values[rows] = np.vstack(
                    [*executor.map(self._outputs[index].compute_values, parts)]
                )
        return values


class OutputAttribution:
    """Combines the members' values for one output of the graph."""

    def __init__(self, owner: GraphShapleyGame, output_index: int) -> None:
        self.predictor = owner.predictor
        self.game = owner.game
        self.output_index = output_index
        self.trust = compute_influence(owner.predictor.graph)
        self._exact_members: set[int] = set()
        self.attributions = self._plan_members(owner.microseconds)
        background = self.game.background
        self.background_values = {
            m: compute(background) for m, compute in self.attributions.items()
        }
        self.background_outputs = self._predict_outputs(background)
        self.links = {m: link for m in self.attributions if (link := self._fit_link(m))}

    def compute_values(self, x: np.ndarray) -> np.ndarray:
        outputs = self._predict_outputs(x)
        pooled = np.zeros((len(x), self.game.player_count))
        for member, compute_member_values in self.attributions.items():
            values, reference = compute_member_values(x), self.background_values[member]
            if link := self.links.get(member):
                values = link.convert_values(values[:, None] - reference)
            else:  # a regression through each row gives the slope of the calibrated output
                raw_steps = values.sum(1, keepdims=True) - reference.sum(1)
                output_steps = outputs[member][:, None] - self.background_outputs[member]
                squares = np.vecdot(raw_steps, raw_steps)
                slope = np.vecdot(raw_steps, output_steps) / np.where(squares > 0, squares, 1)
                values = slope[:, None] * (values - reference.mean(0))
            pooled += self.trust[member] * values
        return _distribute_remainder(pooled, outputs[-1] - self.background_outputs[-1].mean())

    def _fit_link(self, member: int) -> ProbabilityLink | None:
        """Return None unless the member's values are log odds. A forest's are probabilities."""
        fits = self.predictor.list_pipelines(member)
        if not fits[0].class_count or (
            isinstance(fits[0].predictor, FlatTrees) and member in self._exact_members
        ):
            return None
        scores = np.mean([_predict_fit_scores(fit, self.game.background) for fit in fits], 0)
        starts = scores[:, self.output_index]
        return ProbabilityLink.from_outputs(starts, self.background_outputs[member])

    def _predict_outputs(self, x: np.ndarray) -> np.ndarray:
        """Return each member's output and then the graph's, shape (member_count + 1, row_count)."""
        predictions = self.predictor.predict_members(x)
        outputs = [self.predictor.unscale_output(prediction.values) for prediction in predictions]
        combined = self.predictor.combine_predictions(predictions)
        outputs.append(self.predictor.apply_matches(x, combined))
        return np.array([output[:, self.output_index] for output in outputs])

    def _plan_members(self, microseconds: float) -> dict[int, Attribution]:
        """Divide `microseconds` by trust, and omit slow members that have little."""
        attributions: dict[int, Attribution] = {}
        omitted_trust = 0.0
        members = self.predictor.members
        for member in sorted(self.trust, key=lambda i: self.trust[i] / (1 + members[i].cost)):
            trust, fits = self.trust[member], self.predictor.list_pipelines(member)
            allowance = trust * microseconds
            exact = [self._plan_trees(fit, allowance / len(fits), i) for i, fit in enumerate(fits)]
            parts = [part for part in exact if part]
            if len(parts) < len(fits):
                cost = members[member].cost / len(fits) + MIN_EVALUATION_MICROSECONDS
                pair_count = allowance / (cost * (2 * self.game.player_count + 2))
                is_slow = pair_count * MAX_OVERRUN_FACTOR < 1
                if is_slow and omitted_trust + trust <= MAX_OMITTED_TRUST:
                    omitted_trust += trust
                    continue
                parts = [self._plan_permutations(fits, pair_count, seed=member)]
            else:
                self._exact_members.add(member)
            attributions[member] = partial(_average_parts, parts)
        return attributions

    def _plan_permutations(self, fits: list[Pipeline], pair_count: float, seed: int) -> Attribution:
        """Return a sampled method that costs about `pair_count` pairs of all the players."""
        fits = [fit for fit in fits if self.output_index in (fit.present_classes or [0])] or fits
        players, background = self.game.player_indices, self.game.background
        screening = self._create_games(fits, players, 1, seed)
        screened = screening(background)
        sizes = screened.std(0)
        order = np.argsort(-sizes, kind="stable")
        leading = order[
            : 1 + np.searchsorted(sizes[order].cumsum(), LEADING_FRACTION * sizes.sum())
        ]
        # With few leading players, the others are merged, which pays for more background rows.
        merged_count = int((pair_count - 1) * (len(sizes) + 1) / (len(leading) + 2))
        if min(merged_count, len(background)) <= MIN_MERGING_GAIN * pair_count:
            return self._create_games(fits, players, max(1, int(pair_count)), seed)
        merged_players = np.full(len(sizes) + 1, len(leading))
        merged_players[leading], merged_players[-1] = np.arange(len(leading)), -1
        compute_merged = self._create_games(fits, merged_players[players], merged_count, seed)
        others, merged_mean = order[len(leading) :], compute_merged(background).mean(0)

        def compute_values(x: np.ndarray) -> np.ndarray:
            values, merged = screening(x) - screened.mean(0), compute_merged(x) - merged_mean
            values[:, leading] = merged[:, :-1]
            values[:, others] = _distribute_remainder(values[:, others], merged[:, -1])
            return values

        return compute_values

    def _create_games(
        self, fits: list[Pipeline], player_indices: np.ndarray, pair_count: int, seed: int
    ) -> Attribution:
        """Divide `pair_count` background rows among the fits, with an antithetic pair for each."""
        background = self.game.background[:pair_count]
        games = [
            ShapleyGame(
                partial(_predict_fit_scores, fit),
                background[index :: len(fits)],
                player_indices,
                max_evaluations=0,
                min_pair_count=len(background[index :: len(fits)]),
                seed=(seed, index),
            )
            for index, fit in enumerate(fits[:pair_count])
        ]
        parts: list[Attribution] = [
            partial(_compute_game_values, game, self.output_index) for game in games
        ]
        return partial(_average_parts, parts)

    def _plan_trees(self, fit: Pipeline, microseconds: float, offset: int) -> Attribution | None:
        """Return the exact method, or None unless `fit` is trees over single columns."""
        players = trace_players(fit, self.game.player_indices)
        if players is None or not isinstance(fit.predictor, TreeEnsemble):
            return None
        if fit.present_classes != list(range(fit.class_count)):
            return None
        if (tree_sum := fit.predictor.get_tree_sum(self.output_index)) is None:
            return None

        background = np.roll(fit.compute_features(self.game.background)[0], offset, 0)
        trees = TreeShapley(tree_sum, players, self.game.player_count, background)
        step_count = 1 + trees.compute_values(background, 1)[1] / len(background)
        draw_count = int(np.clip(microseconds / STEP_MICROSECONDS / step_count, 1, len(background)))
        return lambda x: trees.compute_values(fit.compute_features(x)[0], draw_count)[0]


def trace_players(fit: Pipeline, player_indices: np.ndarray) -> np.ndarray | None:
    """Return the player of each feature of `fit.predictor`, or None if one reads several."""
    if stack := fit.stack:
        if not stack.is_columnwise:
            return None
        encoded = [[encoder.feature] * encoder.means.shape[1] for encoder in stack.encoders]
        player_indices = player_indices[np.concatenate([stack.dense_indices, *encoded])]
    return _trace_steps(fit.transforms, player_indices)


def _trace_steps(transforms: list[steps.Transform], players: np.ndarray) -> np.ndarray | None:
    for step in transforms:
        if isinstance(step, SELECTING_STEPS):
            players = players[step.indices]
        elif isinstance(step, steps.Concatenate):
            branches = [_trace_steps(branch, players) for branch in step.branches]
            traced = [branch for branch in branches if branch is not None]
            if len(traced) < len(branches):
                return None
            players = np.concatenate(traced)
        elif not isinstance(step, steps.NONDECREASING_STEPS):
            return None
    return players


def _distribute_remainder(values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return `values` with each row's sum equal to `totals`, changed in proportion to magnitude."""
    weights = np.where(values.any(1, keepdims=True), np.abs(values), 1)
    return values + weights * ((totals - values.sum(1)) / weights.sum(1))[:, None]


def _predict_fit_scores(fit: Pipeline, x: np.ndarray) -> np.ndarray:
    return to_log_odds(fit.predict(x)) if fit.class_count else fit.predict(x)


def _compute_game_values(game: ShapleyGame, output_index: int, x: np.ndarray) -> np.ndarray:
    return game.compute_values(x, np.full(len(x), output_index))


def _average_parts(parts: list[Attribution], x: np.ndarray) -> np.ndarray:
    return np.mean([compute_values(x) for compute_values in parts], 0)
