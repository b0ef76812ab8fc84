"""Chronos-2 and Chronos-3, which forecast quantiles from a window and its covariates."""

import hashlib
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from evorun.learners.learner import Count
from evorun.learners.pretrained.devices import choose_device, use_torch_threads
from evorun.learners.pretrained.weights import (
    DEPENDENCIES,
    PretrainedLearner,
    Weights,
    translate_errors,
)
from evorun.learners.window_learner import WindowLearner, WindowSet
from evorun.models.forecast.quantile_pooling import QUANTILE_LEVELS
lazy from evorun.models.forecast.window_batch import WindowBatch

BATCH_SERIES = {"cpu": 16, "cuda": 256}  # a batch is padded to its longest window
MAX_CACHED_BATCHES = 16  # one for each thread that may be between two calls
_PIPELINE_LOCK = threading.Lock()  # PyTorch's thread count is global, and one call uses all


@dataclass(frozen=True)
class ChronosModel:
    weights: Weights
    context_length: Count | None = None  # the latest steps that it reads; None: the whole window

    def forecast(self, batch: WindowBatch, step_count: int) -> np.ndarray:
        """Return the medians or the means, as the layout does. 0.2.0 always returned medians."""
        outputs = self._predict_outputs(batch, step_count)
        is_median = batch.layout.predicts_median or self._is_legacy
        return outputs[..., 0] if is_median else outputs[..., 1:].mean(2)

    def forecast_quantiles(self, batch: WindowBatch, step_count: int) -> np.ndarray:
        return self._predict_outputs(batch, step_count)[..., 1:]

    @property
    def _is_legacy(self) -> bool:
        return not self.weights.hashes

    @cached_property
    def _last_outputs(self) -> dict[bytes, np.ndarray]:
        """Oldest first, so that a batch's point forecast and its quantiles share a forward pass."""
        return {}

    def _predict_outputs(self, batch: WindowBatch, step_count: int) -> np.ndarray:
        """Return shape (origin, step, level): the median, then `QUANTILE_LEVELS`."""
        shapes = repr((batch.columns.shape, step_count)).encode()
        key = hashlib.sha256(shapes + batch.values.tobytes() + batch.columns.tobytes()).digest()
        with _PIPELINE_LOCK:
            cache = self._last_outputs
            if key not in cache:
                cache[key] = self._run_pipeline(self._build_inputs(batch, step_count), step_count)
            if len(cache) > MAX_CACHED_BATCHES:
                del cache[next(iter(cache))]
            return cache[key]

    def _run_pipeline(self, inputs: list[dict[str, Any]], step_count: int) -> np.ndarray:
        """Without `cross_learning`, no window sees another, which may hold its future."""
        pipeline = load_pipeline(self.weights)
        order = np.argsort([len(item["target"]) for item in inputs], kind="stable")
        with use_torch_threads(), warnings.catch_warnings(action="ignore", category=UserWarning):
            quantiles, _ = pipeline.predict_quantiles(
                [inputs[index] for index in order],
                step_count,
                [0.5, *QUANTILE_LEVELS],
                batch_size=BATCH_SERIES[choose_device()],
                cross_learning=False,
            )
        return np.array([item.numpy()[0] for item in quantiles], float)[np.argsort(order)]

    def _build_inputs(self, batch: WindowBatch, step_count: int) -> list[dict[str, Any]]:
        width, covariates = batch.values.shape[1], list(self._iter_covariates(batch))
        inputs = []
        for row, values in enumerate(batch.values):
            observed = np.flatnonzero(~np.isnan(values))
            first = max(observed[0], observed[-1] + 1 - (self.context_length or width))
            past, future = {}, {}
            for index, (columns, known_ahead) in enumerate(covariates):
                past[str(index)] = columns[row, first:width]
                if known_ahead:
                    future[str(index)] = columns[row, width : width + step_count]
            inputs.append(
                {"target": values[first:], "past_covariates": past, "future_covariates": future}
            )
        return inputs

    def _iter_covariates(self, batch: WindowBatch) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield each input column, shape (origin, step), and whether it is known ahead.

        Chronos takes a category as one array of strings, so one-hot covariates are merged.
        """
        layout, groups = batch.layout, defaultdict(list)
        for index, item in enumerate(layout.covariates):
            groups[index if self._is_legacy else item.source or item.name].append(index)
        for indices in groups.values():
            main, columns = layout.covariates[indices[0]], batch.columns[:, :, indices]
            if self._is_legacy or not (main.levels or main.source):
                yield columns[:, :, 0], main.known_ahead
                continue
            stds, means = np.take([layout.covariate_stds, layout.covariate_means], indices, 1)
            codes = np.rint(columns * stds + means) @ np.arange(1, len(indices) + 1) + 0.0
            yield codes.astype(str), main.known_ahead


@dataclass(frozen=True)
class ChronosLearner(PretrainedLearner, WindowLearner):
    name = "chronos"
    saved_classes = {"chronos": ChronosModel}
    weights_kind = "forecast"
    dependency = DEPENDENCIES["forecast"]
    prior_trust = 5.0
    max_origins = 1500  # each takes about 20 ms
    fit_rates = {"call": 8.0}
    predict_rates = {"call": 3000.0}

    def fit_windows(self, window_sets: list[WindowSet]) -> list[ChronosModel]:
        return [ChronosModel(self.get_weights())] * len(window_sets)


@lru_cache(1)
def load_pipeline(weights: Weights) -> Any:
    directory = weights.fetch_directory()
    with translate_errors(weights.source):
        from chronos import BaseChronosPipeline
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        return BaseChronosPipeline.from_pretrained(
            str(directory),
            device_map=choose_device(),
            use_safetensors=True,
            trust_remote_code=False,
        )
