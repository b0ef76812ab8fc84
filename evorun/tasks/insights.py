"""Importance, partial dependence, segments, word effects and explanations, on the test rows.

Nothing here feeds back into the model. The work is bounded by the predictor's estimated cost.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from evorun.data.parsers.date_parser import get_date_part
from evorun.data.schema.feature_schema import BATCH_CELLS, Column
from evorun.data.splits import sample_row_indices
from evorun.formatting import format_number
from evorun.metrics import TargetData
from evorun.models.explainer import MIN_EFFECT, Explainer
from evorun.models.prediction import Prediction
from evorun.models.table_model import TableModel
from evorun.tasks.run_metadata import (
    Contribution,
    Effect,
    Insights,
    RowExplanation,
    SegmentErrors,
    WordEffect,
)
from evorun.tasks.segments import Spellings, find_worst_segments, format_segment_value
from evorun.tasks.sensitivity import PartialDependence, estimate_importance

INSIGHTS_BUDGET_FRACTION = 0.05  # of a run's time budget, as estimated prediction cost
MAX_SECONDS = 2.0  # of estimated prediction cost, also without a budget
IMPORTANCE_FRACTION = 0.4  # this and the next two divide that cost
EFFECTS_FRACTION = 0.5
EXPLAINED_FRACTION = 0.1
MAX_EXPLAINED_MICROSECONDS = 100_000
IMPORTANCE_ROW_LIMITS = (128, 2000)  # of the rows between which values are swapped
CURVE_ROW_LIMITS = (32, 2000)  # of the rows that are predicted at each point of a curve
BACKGROUND_CANDIDATE_COUNT = 300
MIN_CURVE_COUNT = 3  # however small the budget
MAX_COLUMNS = 60  # that get an importance
MAX_CURVES = 6  # for the most important columns
CURVE_POINTS = 12
MAX_CURVE_CLASSES = 5
MAX_POPULATION_ROWS = 20_000  # of the test rows, for segments and curves
MAX_TEXT_ROWS = 1000  # in which words are counted
MAX_CANDIDATE_WORDS = 40
DELETIONS_PER_WORD = 8
MAX_WORDS = 20
MAX_CONTRIBUTIONS = 6  # per explained row; the others are summed


@dataclass(frozen=True)
class InsightEstimator:
    model: TableModel
    frame: pd.DataFrame  # parsed test rows
    prediction: Prediction
    target_data: TargetData
    spellings: Spellings
    budget: float | None
    exposure: np.ndarray | None = None  # per row; importance and effects are those of the rate

    def compute_all(self) -> Insights:
        return Insights(
            importance=self.importance,
            importance_error=self._importance_estimate[1],
            effects=self.compute_effects(),
            segments=self._find_segments(),
            words=self._compute_word_effects(),
            explained=self._explain_extreme_rows(),
        )

    def compute_importance(self) -> Insights:
        return Insights(importance=self.importance, importance_error=self._importance_estimate[1])

    @property
    def importance(self) -> dict[str, float]:
        return self._importance_estimate[0]

    @cached_property
    def _importance_estimate(self) -> tuple[dict[str, float], float]:
        """Nonzero permutation importances, as descending fractions, and their error bound."""
        output = self.model.predictor.predict(self._x)
        names = self._screen_columns([column.name for column in self._explainer.columns], output)
        fractions, error = estimate_importance(
            self.model.predictor.predict,
            self._x,
            output,
            [self._explainer.feature_columns == name for name in names],
            prediction_count=self._count_predictions(IMPORTANCE_FRACTION) - len(self._x),
            is_complete=len(self._x) == len(self.frame),
        )
        order = np.argsort(-fractions, kind="stable")
        return {names[index]: float(fractions[index]) for index in order if fractions[index]}, error

    def compute_effects(self) -> list[Effect]:
        """Return the partial dependence of the output on each of the most important columns."""
        row_limit = min(MAX_POPULATION_ROWS, BATCH_CELLS // self.prediction.output.shape[1])
        population = sample_row_indices(len(self.frame), row_limit)
        output = self._predictor_output[population]
        plans = []
        for name, point_rows, row_count in self._allocate_curves(population):
            grid = _map_to_grid(self.frame[name].iloc[population], point_rows)
            dependence = PartialDependence(output, grid, grid[point_rows], len(self.frame))
            plans.append((name, point_rows, dependence, dependence.draw_rows(row_count)))
        if not plans:
            return []
        # Encoded in one call, whose cost on a wide table is mostly per column.
        needed = np.unique(np.concatenate([[*p, *sample.indices] for _, p, _, sample in plans]))
        x = self.model.schema.encode(self.frame.iloc[population[needed]])
        effects = []
        for name, point_rows, dependence, sample in plans:
            points, rows = (x[np.searchsorted(needed, i)] for i in (point_rows, sample.indices))
            variants = np.where(self._explainer.feature_columns == name, points[:, None], rows)
            outputs = self.model.predictor.predict(variants.reshape(-1, x.shape[1]))
            outputs = outputs.reshape(len(points), len(rows), -1)
            curves, error = {}, 0.0
            for index in self._select_outputs(outputs.mean(1)):
                curve, curve_error = dependence.estimate_curve(sample, outputs, index)
                curves[self._get_label(index) or self.model.target_name] = curve.tolist()
                error = max(error, curve_error)
            kind = self.model.schema.formats[name].kind
            values = list(self.frame[name].iloc[population[point_rows]])
            if kind != "number":
                values = [self._format_value(name, value) for value in values]
            effects += [Effect(column=name, kind=kind, values=values, curves=curves, error=error)]
        return effects

    def _allocate_curves(self, population: np.ndarray) -> Iterator[tuple[str, np.ndarray, int]]:
        """Yield each curve's column, its points as indices into `population`, and its sample size.

        A small budget gives fewer curves. Spare predictions are divided by importance.
        """
        columns = {column.name: column for column in self.model.schema.columns}
        names = [name for name in self.importance if columns[name].format.kind != "text"]
        minimum, maximum = CURVE_ROW_LIMITS
        spare_count = self._count_predictions(EFFECTS_FRACTION)
        points: dict[str, np.ndarray] = {}
        for name in names[:MAX_CURVES]:
            values = self.frame[name].iloc[population]
            if columns[name].outliers:  # a code such as -999 is excluded from the grid
                positions = _convert_to_numbers(values)
                low, high = columns[name].limits
                values = values.where((positions >= low) & (positions <= high))
            point_rows = _select_grid_rows(values)
            cost = minimum * len(point_rows)
            if cost > spare_count and len(points) >= MIN_CURVE_COUNT:
                break
            if len(point_rows) > 1:
                points[name] = point_rows
                spare_count -= cost
        total = sum(self.importance[name] * len(rows) for name, rows in points.items())
        for name, point_rows in points.items():
            extra_count = int(max(0, spare_count) * self.importance[name] / total)
            yield name, point_rows, min(maximum, minimum + extra_count)

    def _select_outputs(self, means: np.ndarray) -> list[int]:
        """Return the outputs to draw: the number, the positive class, or those that move most."""
        if len(self.model.labels) > 2:
            return np.argsort(-np.ptp(means, axis=0), kind="stable")[:MAX_CURVE_CLASSES].tolist()
        return [self._select_output(means[0])]

    def _find_segments(self) -> SegmentErrors:
        formats = self.model.schema.formats
        names = [name for name in self.importance | formats if formats[name].kind != "text"]
        indices = sample_row_indices(len(self.frame), MAX_POPULATION_ROWS)
        frame = self.frame[names[:MAX_COLUMNS]].iloc[indices]
        point, target_data = self.prediction.point[indices], self.target_data.select_rows(indices)
        return find_worst_segments(frame, point, target_data, self.spellings)

    def _compute_word_effects(self) -> list[WordEffect]:
        """Return the words whose deletion changes the output most, weighted by frequency."""
        texts = [text for text in self._explainer.text_columns if text.name in self.importance]
        effects: list[WordEffect] = []
        for column in texts:
            effects += self._iter_word_effects(column, MAX_CANDIDATE_WORDS // len(texts))
        effects.sort(key=lambda word: -abs(word.effect) * np.sqrt(word.row_count))
        return effects[:MAX_WORDS]

    def _explain_extreme_rows(self) -> list[RowExplanation]:
        """Return Shapley values for the highest output, the lowest output and the largest error."""
        output = self.prediction.output
        actual = self.target_data.y
        all_indices = np.arange(len(output))
        outputs = self._explainer.get_output_indices(self.prediction)
        totals = output[all_indices, outputs]
        errors = 1 - output[all_indices, actual] if self.model.labels else np.abs(totals - actual)
        reasons: dict[int, Any] = {totals.argmax(): "highest", totals.argmin(): "lowest"}
        reasons[errors.argmax()] = "worst error"
        indices = list(reasons)
        names = list(self.importance)[: 2 * MAX_CONTRIBUTIONS]
        microseconds = min(MAX_EXPLAINED_MICROSECONDS, EXPLAINED_FRACTION * self._microseconds)
        background = self._explainer.select_background(self._x[:BACKGROUND_CANDIDATE_COUNT])
        game = self._explainer.create_game(background, names, microseconds / len(indices))
        x = self.model.schema.encode(self.frame.iloc[indices])
        explanations = []
        contributions = game.compute_values(x, outputs[indices])
        for index, rate_values in zip(indices, contributions, strict=True):
            exposure = 1.0 if self.exposure is None else self.exposure[index]
            values = exposure * rate_values
            largest = np.argsort(-np.abs(values[: len(names)]))[:MAX_CONTRIBUTIONS]
            parts = []
            for i in largest:
                cell = self._format_value(names[i], self.frame[names[i]].iloc[index])
                parts.append(Contribution(column=names[i], value=cell, contribution=values[i]))
            explanation = RowExplanation(
                row=self.frame.index[index],
                reason=reasons[index],
                actual=self._get_label(actual[index]) or float(actual[index]),
                label=self._get_label(outputs[index]),
                base=exposure * game.base[outputs[index]],
                total=totals[index],
                parts=parts,
                rest=np.delete(values, largest).sum(),
            )
            explanations.append(explanation)
        return explanations

    @property
    def _explainer(self) -> Explainer:
        return self.model.explainer

    @cached_property
    def _predictor_output(self) -> np.ndarray:
        output = self.prediction.output
        return output if self.exposure is None else output / self.exposure[:, None]

    @property
    def _microseconds(self) -> float:
        return 1e6 * min(MAX_SECONDS, INSIGHTS_BUDGET_FRACTION * (self.budget or np.inf))

    @cached_property
    def _x(self) -> np.ndarray:
        """Encoded test rows in random order, so that the first ones are a sample too."""
        count = np.clip(self._count_predictions(IMPORTANCE_FRACTION) // 4, *IMPORTANCE_ROW_LIMITS)
        indices = sample_row_indices(len(self.frame), int(count))
        return self.model.schema.encode(self.frame.iloc[indices])

    def _format_value(self, name: str, value: object) -> str:
        """Return `value` as the file spells it. An integer may be a year, so it is not rounded."""
        if isinstance(value, float) and value % 1 > 0:
            return format_number(value, 5)
        return format_segment_value(self.spellings.get(name, {}).get(str(value), value))

    def _select_output(self, output: np.ndarray) -> int:
        """Return the output index of the number, the positive class or the largest entry."""
        return int(self._explainer.get_output_indices(Prediction.from_output(output[None]))[0])

    def _get_label(self, code: int) -> str | None:
        return self.model.labels[code] if self.model.labels else None

    def _count_predictions(self, fraction: float) -> int:
        """Return how many rows `fraction` of the allowed cost predicts, within a memory limit."""
        row_limit = BATCH_CELLS / max(len(self.model.schema.features), len(self.model.labels))
        return int(min(fraction * self._microseconds / self._explainer.row_microseconds, row_limit))

    def _screen_columns(self, names: list[str], output: np.ndarray) -> list[str]:
        """Return the `MAX_COLUMNS` of `names` that correlate most with `output`."""
        if len(names) <= MAX_COLUMNS:
            return names
        dense = self.model.schema.dense_indices
        x = np.nan_to_num(self._x[:, dense])
        covariances = (x - x.mean(0)).T @ (output - output.mean(0))
        correlations = np.abs(covariances).max(1) / (x.std(0) + 1e-30)
        candidates = set(names)
        ranked = dict.fromkeys(self._explainer.feature_columns[dense[np.argsort(-correlations)]])
        return [name for name in ranked if name in candidates][:MAX_COLUMNS]

    def _iter_word_effects(self, column: Column, count: int) -> Iterator[WordEffect]:
        """Yield the effects of the `count` words whose rows have the most extreme mean output."""
        texts = self.frame[column.name]
        output = self._predictor_output
        rows = sample_row_indices(len(texts), MAX_TEXT_ROWS)
        word_rows = defaultdict(list)
        for row, text in zip(rows, texts.iloc[rows].astype(object).fillna(""), strict=True):
            for word in set(column.split_words(text)):
                word_rows[word].append(row)
        centered = output - output[rows].mean(0)
        strength = {
            word: np.abs(centered[indices].sum(0)).max() / np.sqrt(len(indices))
            for word, indices in sorted(word_rows.items())
            if len(indices) > 1
        }
        candidates = sorted(strength, key=lambda word: -strength[word])[:count]
        if not candidates:
            return
        pairs = [(word, row) for word in candidates for row in word_rows[word][:DELETIONS_PER_WORD]]
        words = [word for word, _ in pairs]
        sample = self.frame.iloc[[row for _, row in pairs]]
        x, name = self.model.schema.encode(sample), column.name
        effects = self._explainer.compute_word_effects(x, column, sample[name].tolist(), words)
        for word in candidates:
            mean = effects[np.array(words) == word].mean(0)
            index = self._select_output(mean)
            effect, label, size = mean[index], self._get_label(index), len(word_rows[word])
            if abs(effect) > MIN_EFFECT:
                yield WordEffect(column=name, word=word, row_count=size, effect=effect, label=label)


def _select_grid_rows(values: pd.Series) -> np.ndarray:
    """Return the row indices of the most frequent levels, or of evenly spaced quantiles."""
    present = values.reset_index(drop=True).dropna()
    if isinstance(present.dtype, pd.CategoricalDtype):
        _, first, counts = np.unique(present.array.codes, return_index=True, return_counts=True)
        return present.index[first[np.argsort(-counts, kind="stable")[:CURVE_POINTS]]].to_numpy()
    ordered = present.sort_values()
    if ordered.nunique() > CURVE_POINTS:
        ordered = ordered.iloc[(np.linspace(0.02, 0.98, CURVE_POINTS) * len(ordered)).astype(int)]
    return ordered.drop_duplicates().index.to_numpy()


def _map_to_grid(values: pd.Series, point_rows: np.ndarray) -> np.ndarray:
    """Return `values` as numbers that ascend over `point_rows`, or NaN if off the grid."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes = values.array.codes
        indices = pd.Index(codes[point_rows]).get_indexer(codes)
        return np.where(indices < 0, np.nan, indices)
    return _convert_to_numbers(values)


def _convert_to_numbers(values: pd.Series) -> np.ndarray:
    """Return numbers as floats, and dates as days since 1970."""
    if values.dtype.kind == "M":
        return get_date_part(values.to_numpy("M8[us]"), "days")
    return values.to_numpy(float)
