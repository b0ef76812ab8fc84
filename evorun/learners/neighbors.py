"""Nearest neighbors, weighted by distance."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from evorun.field_annotations import Array
from evorun.learners.learner import (
    DISTANCE_STYLES,
    Count,
    Learner,
    Positive,
    Proportion,
    TrainingSet,
)
from evorun.losses import Loss
from evorun.models.distances import as_reference, compute_mean_squared_distance, iter_distances
from evorun.robust_statistics import compute_group_quantiles, get_quantile_window

DISTANCE_OFFSET = 1e-4  # of the mean squared distance; keeps a duplicate's vote finite
EXCLUDED_DISTANCE = 1e30  # a row's squared distance to itself, when it is left out


@dataclass(frozen=True)
class NeighborsModel:
    x: Annotated[np.ndarray, Array(float, "rows columns")]
    targets: Annotated[np.ndarray, Array(float, "rows outputs")]
    weight: Annotated[np.ndarray, Array(float, "rows")]
    distance_offset: Positive
    n_neighbors: Count
    power: float
    quantile: Proportion | None = None  # of the neighbors' targets; None for their mean

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self._predict_by_vote(x.astype(float), self._reference, leave_out=False)

    def predict_leave_one_out(self) -> np.ndarray:
        return self._predict_by_vote(self.x, as_reference(self.x), leave_out=True)

    @cached_property
    def _reference(self) -> np.ndarray:
        return as_reference(self.x.astype(float))

    def _predict_by_vote(self, x: np.ndarray, reference: np.ndarray, leave_out: bool) -> np.ndarray:
        count = min(self.n_neighbors, len(reference) - 1)
        outputs, start, offset = [], 0, self.distance_offset
        for distances in iter_distances(x, reference):
            if leave_out:
                np.fill_diagonal(distances[:, start:], EXCLUDED_DISTANCE)
            row, neighbor, radius = self._find_neighbors(distances, count)
            squares = distances[row, neighbor].astype(float)
            taper = 1 - squares / radius[row]
            votes = taper * (squares + offset) ** (-self.power / 2) * self.weight[neighbor]
            outputs.append(self._aggregate_votes(row, self.targets[neighbor], votes, len(radius)))
            start += len(radius)
        return np.concatenate(outputs)

    def _find_neighbors(self, distances: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
        """Return each (row, neighbor) pair within a row's squared radius, and the radii.

        Votes decay to 0 at the first row beyond the `count` nearest, so ties do not matter.
        """

        def compute_radius(values: np.ndarray) -> np.ndarray:
            return np.partition(values, count, 1)[:, count] * 1.001 + self.distance_offset / 100

        row_count, width = distances.shape
        block_size = max(1, math.isqrt(width // (count + 1)))
        # The blocks' minima bound the radius from above, and are much faster to partition.
        blocks = distances[:, : width - width % block_size].reshape(row_count, block_size, -1)
        radius = compute_radius(blocks.min(1))
        is_candidate = distances < np.minimum(radius, EXCLUDED_DISTANCE / 10)[:, None]
        row, neighbor = np.divmod(np.flatnonzero(is_candidate), width)
        if block_size == 1:
            return row, neighbor, radius
        squares, positions = distances[row, neighbor], np.arange(len(row)) - row.searchsorted(row)
        candidates = np.full((row_count, positions.max() + 1), np.inf, distances.dtype)
        candidates[row, positions] = squares
        radius = compute_radius(candidates)
        is_neighbor = squares < radius[row]
        return row[is_neighbor], neighbor[is_neighbor], radius

    def _aggregate_votes(
        self, row: np.ndarray, targets: np.ndarray, votes: np.ndarray, row_count: int
    ) -> np.ndarray:
        """Return the output per query row. The arrays have one entry per (row, neighbor)."""
        if self.quantile is not None:
            window = get_quantile_window(self.quantile)
            return compute_group_quantiles(row, targets[:, 0], votes, window)[:, None]
        starts = row.searchsorted(np.arange(row_count))
        sums = np.add.reduceat(votes[:, None] * targets, starts)
        return sums / np.add.reduceat(votes, starts)[:, None]


@dataclass(frozen=True)
class NeighborsLearner(Learner):
    n_neighbors: Count = 10
    power: float = 2.0  # votes are proportional to distance ** -power

    name = "knn"
    saved_classes = {"knn": NeighborsModel}
    max_rows = 20_000
    search_space = {
        "prepare": DISTANCE_STYLES,
        "n_neighbors": [2, 4, 8, 16, 32, 64, 128],
        "power": [0.0, 1.0, 2.0, 4.0, 8.0],
    }
    default_settings = {"prepare": "standard", "n_neighbors": 16, "power": 2.0}
    related_families = ("svm", "kernel_ridge")
    fit_rates = {"call": 0.003, "pairs": 1.5e-9, "pair_columns": 2e-11}
    predict_rates = {"rows": 0.002, "cells": 4e-5}

    def fit(self, train: TrainingSet) -> NeighborsModel:
        x = train.x.astype(np.float32)
        return NeighborsModel(
            x=x,
            targets=train.targets.astype(np.float32),
            weight=np.ones(len(x)) if train.weight is None else train.weight + 1e-9,
            distance_offset=DISTANCE_OFFSET * compute_mean_squared_distance(x),
            n_neighbors=self.n_neighbors,
            power=self.power,
            quantile=train.loss.target_quantile,
        )

    def supports_leave_one_out(self, loss: Loss, *, weighted: bool) -> bool:
        return True

    def fit_leave_one_out(self, train: TrainingSet) -> tuple[NeighborsModel, np.ndarray]:
        model = self.fit(train)
        return model, model.predict_leave_one_out()
