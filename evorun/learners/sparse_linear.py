"""A linear model with a coefficient for every category level and every text term."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
lazy from scipy.optimize import Bounds, minimize
lazy from scipy.sparse import csr_array, hstack

from evorun.field_annotations import Array
from evorun.learners.learner import Count, Learner, Positive, ProblemSize, TrainingSet
from evorun.learners.linear import LinearModel
from evorun.learners.monotone import to_weight_bounds, trace_directions
from evorun.learners.preprocessing import fit_preprocessing
from evorun.learners.quantile_regression import fit_quantile
from evorun.learners.tfidf import SparseEntries, TfidfTransform, count_terms
from evorun.losses import LOG_EPSILON, SquaredError
from evorun.models.target_encoding import LevelStatistics, center_targets
from evorun.models.transforms import SelectColumns, Transform, apply_transforms
from evorun.robust_statistics import clip_outliers

# L2 penalties are in rows: each acts like that many observations of a zero coefficient.
NUMBER_PENALTY = 3.0
WORD_PENALTY = 0.7
MAX_TERM_COEFFICIENTS = 400_000  # per text, over all classes; bounds a saved model's size
MAX_LBFGS_ITERATIONS = 60  # later iterations hardly change a prediction
QUANTILE_ITERATIONS = 12  # each is a least-squares fit
TOLERANCE = 1e-6  # the relative gain of a step at which the fit ends


@dataclass(frozen=True)
class SparseColumns:
    """The sparse design matrix: each category's levels, then each text's terms."""

    categories: list[tuple[int, Count]]  # (feature index, level count)
    texts: list[TfidfTransform]

    @property
    def widths(self) -> list[int]:
        return [count for _, count in self.categories] + [len(text.hashes) for text in self.texts]

    def encode_categories(self, x: np.ndarray) -> Iterator[SparseEntries]:
        for feature, _ in self.categories:
            rows = np.flatnonzero(~np.isnan(x[:, feature]))
            yield SparseEntries(rows, x[rows, feature].astype(int), np.ones(len(rows)))


@dataclass(frozen=True)
class SparseLinearModel:
    number_transforms: list[Transform]
    linear: LinearModel  # of the transformed numbers
    columns: SparseColumns
    coefficients: Annotated[np.ndarray, Array(float, "columns outputs")]

    def validate_fields(self) -> None:
        if self.coefficients.shape != (sum(self.columns.widths), len(self.linear.bias)):
            raise ValueError("the coefficients do not match the levels and terms")

    def predict(self, x: np.ndarray) -> np.ndarray:
        texts = [text.transform(x) for text in self.columns.texts]
        blocks = [*self.columns.encode_categories(x), *texts]
        scores = np.zeros((len(x), self.coefficients.shape[1]))
        start = 0
        for block, width in zip(blocks, self.columns.widths, strict=True):
            for output, coefficients in enumerate(self.coefficients[start : start + width].T):
                products = block.values * coefficients[block.columns]
                scores[:, output] += np.bincount(block.rows, products, len(x))
            start += width
        return self.linear.predict(apply_transforms(self.number_transforms, x), scores)


@dataclass(frozen=True)
class SparseLinearLearner(Learner):
    """Each category's penalty is estimated from the variance between its levels."""

    C: Positive = 1.0  # divides every penalty
    gram_penalty: Positive = 10.0  # on character n-grams, over that on words
    ramps: bool = False  # numbers use the `steps` preprocessing, for nonlinear effects

    name = "sparse_linear"
    saved_classes = {"sparse_linear": SparseLinearModel}
    default_preprocessing = "raw"
    accepts_sparse = True
    supports_log_link = True
    supports_monotone = True
    search_space = {
        "C": [0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 10.0, 30.0],
        "gram_penalty": [1.0, 3.0, 10.0, 100.0],
        "ramps": [False, True],
    }
    default_settings = {"C": 1.0, "gram_penalty": 10.0, "ramps": True}
    fit_rates = {"call": 0.02, "cells": 2e-7, "cell_outputs": 1.2e-7, "row_outputs": 3e-6}
    quantile_cost_factor = 6.0
    predict_rates = {"call": 0.2, "columns": 0.12}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        return super().count_work(size) | {
            "cell_outputs": size.cell_count * size.output_count,
            "row_outputs": size.row_count * size.output_count,
        }

    def fit(self, train: TrainingSet) -> SparseLinearModel:
        x, level_counts = train.x, train.level_counts or [0] * train.x.shape[1]
        class_count = train.loss.class_count
        max_terms = MAX_TERM_COEFFICIENTS // (class_count if class_count > 2 else 1)
        categories = [(feature, count) for feature, count in enumerate(level_counts) if count]
        texts, entries = [], []
        for span in train.texts:
            counts = count_terms(x, span)
            texts.append(TfidfTransform.from_counts(span, counts, len(x), max_terms))
            entries.append(texts[-1].compute_tfidf(counts))
        columns = SparseColumns(categories, texts)
        transforms = self._fit_number_transforms(train, level_counts)
        dense = apply_transforms(transforms, x)
        pairs = zip([*columns.encode_categories(x), *entries], columns.widths, strict=True)
        blocks = [csr_array((values, (i, j)), (len(x), width)) for (i, j, values), width in pairs]
        penalties = self._compute_penalties(columns, train, dense.shape[1])
        if train.directions is not None:
            directions = trace_directions(transforms, train.directions)
            train = replace(train, directions=np.pad(directions, (0, sum(columns.widths))))
        solve = _solve_lbfgs if train.loss.target_quantile is None else _solve_quantile
        design = DesignMatrix(dense.astype(float), hstack([csr_array((len(x), 0)), *blocks], "csr"))
        coefficients, bias = solve(design, train, penalties)
        dense_part, sparse_part = np.split(coefficients, [dense.shape[1]])
        linear = LinearModel(dense_part, bias, class_count)
        return SparseLinearModel(transforms, linear, columns, sparse_part.astype(np.float32))

    def _fit_number_transforms(self, train: TrainingSet, levels: list[int]) -> list[Transform]:
        is_number = np.array(levels) == 0
        for text in train.texts:
            is_number[text.flags : text.stop] = False
        select = SelectColumns(np.flatnonzero(is_number))
        x, style = select.transform(train.x), "steps" if self.ramps else "standard"
        return [select, *fit_preprocessing(replace(train, x=x), style, [0] * x.shape[1])]

    def _compute_penalties(
        self, columns: SparseColumns, train: TrainingSet, dense_count: int
    ) -> np.ndarray:
        y = train.y if train.loss.target_quantile is None else clip_outliers(train.y)
        weight = train.get_sample_weight()
        targets = center_targets(train.loss.encode_targets(y), weight)
        penalties = [np.full(dense_count, NUMBER_PENALTY)]
        for feature, count in columns.categories:
            statistics = LevelStatistics.from_codes(train.x[:, feature], count, targets, weight)
            penalties.append(np.full(count, statistics.estimate_prior_weight()))
        for text in columns.texts:
            penalties.append(WORD_PENALTY * np.where(text.is_gram, self.gram_penalty, 1))
        return np.concatenate(penalties) / self.C


class DesignMatrix:
    """Dense columns, then sparse ones. BLAS multiplies the dense part several times faster."""

    def __init__(self, dense: np.ndarray, sparse: csr_array) -> None:
        self.dense, self.sparse = dense, sparse

    def multiply(self, coefficients: np.ndarray) -> np.ndarray:
        width = self.dense.shape[1]
        return self.dense @ coefficients[:width] + self.sparse @ coefficients[width:]

    def multiply_transposed(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([self.dense.T @ values, self.sparse.T @ values])


def _solve_quantile(
    x: DesignMatrix, train: TrainingSet, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    least_squares = replace(train, loss=SquaredError())

    def solve_weighted(weight: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        coefficients, bias = _solve_lbfgs(x, replace(least_squares, weight=weight), penalties)
        return (coefficients, bias), (x.multiply(coefficients) + bias)[:, 0]

    return fit_quantile(train, solve_weighted, QUANTILE_ITERATIONS, weak_penalty=True)


def _solve_lbfgs(
    x: DesignMatrix, train: TrainingSet, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (coefficients, bias), by L-BFGS on centered, preconditioned columns."""
    loss, targets, weight = train.loss, train.targets, train.get_sample_weight()
    is_binary = loss.class_count == 2  # the first class then scores 0
    output_count = 1 if is_binary else loss.output_count
    mean = np.average(targets, 0, weight)
    hessian = (mean * (1 - mean))[-output_count:] if loss.is_classification else np.ones(1)
    penalty = np.append(hessian.max() * penalties, 0)[:, None]
    center = x.multiply_transposed(weight) / weight.sum()
    squares = DesignMatrix(x.dense**2, x.sparse**2).multiply_transposed(weight)
    spread = np.append(squares - weight.sum() * center**2, weight.sum())
    unit = 1 / np.sqrt(hessian * np.maximum(spread, 0)[:, None] + penalty + LOG_EPSILON)

    # L-BFGS stops by the relative gain, which the loss of one extreme target would hide.
    baseline_loss: np.ndarray | float = 0.0
    if loss == SquaredError():
        baseline_loss = loss.compute_loss(clip_outliers(train.y)[:, None], targets)

    def compute_objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = flat.reshape(-1, output_count) * unit  # the coefficients, then the bias
        raw_prediction = x.multiply(parameters[:-1]) + (parameters[-1] - center @ parameters[:-1])
        if is_binary:
            raw_prediction = np.column_stack([np.zeros(len(raw_prediction)), raw_prediction])
        errors = weight[:, None] * loss.compute_gradient(raw_prediction, targets)[:, -output_count:]
        sums = errors.sum(0)
        gradient = np.vstack([x.multiply_transposed(errors) - np.outer(center, sums), sums])
        value = weight @ (loss.compute_loss(raw_prediction, targets) - baseline_loss)
        value += 0.5 * (penalty * parameters**2).sum()
        return value, ((gradient + penalty * parameters) * unit).ravel()

    options = {"maxiter": MAX_LBFGS_ITERATIONS, "ftol": TOLERANCE, "maxcor": 5}
    start = np.zeros(unit.shape)
    if loss.is_classification:
        start[-1] = np.log(mean[-output_count:] + LOG_EPSILON) - np.log(mean[0] + LOG_EPSILON)
    start = (start / unit).ravel()
    bounds = None
    if train.directions is not None:
        bounds = Bounds(*to_weight_bounds(np.append(train.directions, 0)))
    result = minimize(
        compute_objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    parameters = result.x.reshape(-1, output_count) * unit
    return parameters[:-1], parameters[-1] - center @ parameters[:-1]
