"""A saved model's predictions for new rows, with their labels, weights and groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeGuard

import numpy as np
import pandas as pd

from evorun.data.schema import target_column
from evorun.data.schema.column_formats import check_decimal_marks, match_column_case, require_column
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.format_inference import infer_formats
from evorun.data.splits import Splitter, encode_groups
from evorun.errors import InputError
from evorun.experiment.forecast_evaluation import forecast_rows
from evorun.losses import SquaredError
from evorun.metrics import TargetData, create_loss
from evorun.models.base_model import Model
from evorun.models.prediction import DEFAULT_LEVEL, Prediction
from evorun.models.series_model import SeriesModel
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.formula_training import invert_sigma
from evorun.tasks.sampling_error import Sample, assign_sampling_units
from evorun.tasks.scoring import compute_score, compute_scores

CHANCE_DEVIATIONS = 3  # binomial standard deviations within which matches may be chance
MIN_BLOCKED_TIMES = 30  # fewer distinct times give too few blocks, so rows count as independent

Overlap = Literal["rows", "period", "chance"]


@dataclass(frozen=True)
class SavedModel:
    """A model with its run's spec and test scores. A directory that `save` wrote has neither."""

    model: Model
    name: str
    spec: dict[str, Any] = field(default_factory=dict)
    scores: pd.Series | None = None
    issued: pd.DataFrame | None = None  # a table of `forecast`, scored in place of the model's

    @staticmethod
    def from_path(model: Model, path: Path) -> SavedModel:
        directory = RunDirectory(path.parent if path.name == "model" else path)
        if not (directory.path / "run.json").exists():
            return SavedModel(model, str(path))
        metadata = directory.read_metadata()
        if metadata.status != "finished":
            return SavedModel(model, str(path), metadata.spec)
        scores = directory.read_metrics().iloc[0, 2:].astype(float)
        return SavedModel(model, str(path), metadata.spec, scores)

    def with_issued(self, issued: pd.DataFrame) -> SavedModel:
        if not (is_direct_forecaster(self.model) and self.model.calendar.time):
            message = "an issued forecast requires a model with `data.time` and `data.steps`"
            raise InputError(message, code="unused_key")
        return replace(self, issued=issued)

    @property
    def metric(self) -> str:
        table = self.model.table_model
        default = "poisson" if table and table.exposure else "rmse"
        return self.spec.get("metric") or ("log_loss" if self.model.labels else default)


@dataclass(frozen=True)
class TrainingOverlap:
    """The scored rows that have the features of a training row or, for a series, its period."""

    count: int | None = None  # None if the model cannot tell
    is_estimate: bool = False
    kind: Overlap | None = None  # `chance` if duplicates explain the count

    @staticmethod
    def from_marks(model: Model, marks: np.ndarray) -> TrainingOverlap:
        """Count the result of `Model.mark_training_rows`."""
        if np.isnan(marks).all():
            return TrainingOverlap()
        count, is_estimate = round(np.nanmean(marks) * len(marks)), bool(np.isnan(marks).any())
        if not count:
            return TrainingOverlap(0, is_estimate)
        if model.needs_history or not (model.table_model and model.table_model.row_hashes):
            return TrainingOverlap(count, is_estimate, "period")
        chance = model.table_model.row_hashes.duplicate_fraction
        expected = chance * len(marks)
        is_chance = count <= expected + CHANCE_DEVIATIONS * np.sqrt(expected * (1 - chance))
        return TrainingOverlap(count, is_estimate, "chance" if is_chance else "rows")


@dataclass(frozen=True)
class ScoredRows:
    """Every array has one entry per row that was read."""

    saved: SavedModel
    prediction: Prediction
    training_marks: np.ndarray  # as `Model.mark_training_rows` returns them
    y: np.ndarray  # encoded labels; NaN if missing
    sample: Sample
    cells: pd.DataFrame  # unparsed, of the segment, weight, group and time columns
    naive_error: np.ndarray | None = None  # of a forecast: the denominator of MASE

    @property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.y) & ~np.isnan(self.prediction.output[:, 0])

    @property
    def costs(self) -> np.ndarray | None:
        table = self.saved.model.table_model
        return np.array(table.costs) if table and table.costs else None

    def drop_unknown_classes(self, indices: np.ndarray) -> np.ndarray:
        has_classes = bool(self.saved.model.labels)
        return indices[self.y[indices] != target_column.UNKNOWN_CLASS] if has_classes else indices

    def get_target_data(self, indices: np.ndarray) -> TargetData:
        """Return the labels of `indices`, none of which may be missing or an unknown class."""
        model, spec = self.saved.model, self.saved.spec
        event = model.table_model.positive if model.table_model else None
        y = self.y[indices].astype(int if model.labels else float)
        positive = None if spec.get("data.positive") is None else event
        try:
            loss = create_loss(self.saved.metric, y, len(model.labels), spec.get("quantile"))
        except InputError:  # a new label is outside the domain of the run's loss
            loss = SquaredError()
        return TargetData(y, loss, self.sample.weight[indices], positive=positive, event=event)

    def compute_scores(self, indices: np.ndarray) -> dict[str, float]:
        """Return the scores. An unseen class is an error in accuracy, and excluded elsewhere."""
        if not len(known := self.drop_unknown_classes(indices)):
            return {"accuracy": 0.0}
        table, weight = self.saved.model.table_model, self.sample.weight
        scores = compute_scores(
            self.prediction.select_rows(known),
            self.get_target_data(known),
            level=self.saved.spec.get("level") or (table.level if table else DEFAULT_LEVEL),
            is_ordinal=bool(table and table.target.edges),
            costs=self.costs,
        )
        if self.naive_error is not None:
            scaled = known[self.naive_error[known] > 0]
            if weight[scaled].any():
                naive_error = self.naive_error[scaled]
                prediction = self.prediction.select_rows(scaled)
                data = TargetData(self.y[scaled], weight=weight[scaled], naive_error=naive_error)
                scores = {"mase": compute_score(prediction, data, "mase")} | scores
        if len(known) < len(indices) and weight[indices].any():
            scores["accuracy"] *= weight[known].sum() / weight[indices].sum()
        return {name: value for name, value in scores.items() if not name.startswith("gain")}


def score_chunks(
    models: Sequence[SavedModel],
    chunks: Iterable[pd.DataFrame],
    by: str | None,
    diagnostics: Sequence[Diagnostics],
) -> list[ScoredRows]:
    """Predict each chunk with each model, which has its own entry of `diagnostics`.

    The first model parses the labels. The first spec that names a weight, group or time gives it.
    """
    first = models[0]
    weight_name, sigma_name, group_name, time = (
        next(filter(None, (saved.spec.get(f"data.{role}") for saved in models)), None)
        for role in ("weight", "sigma", "group", "time")
    )
    weight_name = weight_name or sigma_name
    time_names = [time] if isinstance(time, str) else time or []
    names = list(dict.fromkeys(filter(None, [by, weight_name, group_name, *time_names])))
    parts: list[list[tuple[Prediction, np.ndarray, np.ndarray | None]]] = [[] for _ in models]
    labels, kept = [], []
    for chunk in chunks:
        rows = match_column_case(chunk, [first.model.target_name, *names])
        if by:
            require_column(rows, by)
        is_labeled = first.model.target_name in rows
        for saved, model_parts, model_diagnostics in zip(models, parts, diagnostics, strict=True):
            model_parts.append(_predict_chunk(saved, rows, model_diagnostics, is_labeled))
        labels.append(_read_labels(first, rows, diagnostics[0]))
        kept.append(rows[[name for name in names if name in rows]])
    y, cells = np.concatenate(labels), pd.concat(kept)
    weight = _read_weights(cells, weight_name, ~np.isnan(y), diagnostics[0])
    if sigma_name and sigma_name == weight_name and sigma_name in cells:
        weight[~np.isnan(y)] = invert_sigma(weight[~np.isnan(y)], sigma_name)
    units = np.arange(len(y))
    if by or len(models) > 1:  # otherwise no interval is computed
        units = _read_units(cells, group_name, time_names, first.spec, diagnostics[0])
    results = []
    for saved, model_parts in zip(models, parts, strict=True):
        predictions, chunk_marks, scales = zip(*model_parts, strict=True)
        prediction, sample = Prediction.from_parts(predictions), Sample(weight, units)
        marks, scale = np.concatenate(chunk_marks), scales[0]  # a series is read as one chunk
        results.append(ScoredRows(saved, prediction, marks, y, sample, cells, scale))
    return results


def score_periods(
    saved: SavedModel, rows: pd.DataFrame, by: str | None, diagnostics: Diagnostics
) -> ScoredRows:
    """Score a resampled forecaster, with an entry per period. `by` may name a time or a key."""
    model = saved.model
    assert isinstance(model, SeriesModel)
    forecasts = forecast_rows(model, rows, diagnostics, saved.issued)
    history, calendar = forecasts.history, model.calendar
    indices = np.flatnonzero(~np.isnan(forecasts.prediction.point))
    cells = pd.DataFrame(calendar.build_key_columns(history, indices))
    cells = cells.rename(columns={"time": calendar.time, "series": calendar.series})
    if by:
        require_column(cells := match_column_case(cells, [by]), by)
    return ScoredRows(
        saved,
        forecasts.prediction.select_rows(indices),
        forecasts.training_marks[indices],
        history.frame[calendar.target].to_numpy(float)[indices],
        Sample(np.ones(len(indices)), np.arange(len(indices))),
        cells,
        forecasts.naive_error[indices],
    )


def is_direct_forecaster(model: Model) -> TypeGuard[SeriesModel]:
    return isinstance(model, SeriesModel) and model.is_direct


def _predict_chunk(
    saved: SavedModel, rows: pd.DataFrame, diagnostics: Diagnostics, is_labeled: bool
) -> tuple[Prediction, np.ndarray, np.ndarray | None]:
    """Return the predictions, the training marks of labeled rows, and a forecast's naive errors."""
    model = saved.model
    if is_direct_forecaster(model):
        forecasts = forecast_rows(model, rows, diagnostics, saved.issued)
        indices = np.asarray(forecasts.history.input_indices)
        prediction = forecasts.prediction.select_rows(indices)
        return prediction, forecasts.training_marks[indices], forecasts.naive_error[indices]
    prediction = model.predict_cells(rows, diagnostics)
    marks = model.mark_training_rows(rows) if is_labeled else None
    return prediction, np.full(len(rows), np.nan) if marks is None else marks, None


def _read_labels(saved: SavedModel, rows: pd.DataFrame, diagnostics: Diagnostics) -> np.ndarray:
    model, table, target = saved.model, saved.model.table_model, saved.model.target_name
    if target not in rows:
        return np.full(len(rows), np.nan)
    if table and table.target.format and not model.needs_history:
        check_decimal_marks(rows, {target: table.target.format})
    values = target_column.mask_missing(rows[target], saved.spec.get("data.missing"))
    return np.where(model.mark_masked_rows(rows), np.nan, model.read_labels(values, diagnostics))


def _read_weights(
    cells: pd.DataFrame, name: str | None, is_labeled: np.ndarray, diagnostics: Diagnostics
) -> np.ndarray:
    if not name or name not in cells:
        if name and is_labeled.any():
            diagnostics.notes.append(f"The weight column {name!r} is absent, so weights are equal.")
        return np.ones(len(cells))
    _, typed = infer_formats(cells[[name]], diagnostics, {name: "number"}, exact_columns=[name])
    if is_labeled.any():
        target_column.check_weights(typed[name][is_labeled])
    return typed[name].to_numpy(float, copy=True)


def _read_units(
    cells: pd.DataFrame,
    group_name: str | None,
    time_names: list[str],
    spec: dict[str, Any],
    diagnostics: Diagnostics,
) -> np.ndarray:
    """Return the independent unit of each row: its group, or else its block of time, or itself."""
    if group_name and group_name in cells:
        keys = infer_formats(cells[[group_name]], Diagnostics(), key_columns=[group_name])[1]
        return encode_groups(keys[group_name])
    if group_name:
        note = f"The group column {group_name!r} is absent, so the intervals may be too narrow."
        diagnostics.notes.append(note)
    rows = np.arange(len(cells))
    if not time_names or not set(time_names) <= set(cells.columns):
        return rows
    infer = partial(infer_formats, date_format=spec.get("data.date_format"))
    try:
        times, is_sortable = infer(cells[time_names], Diagnostics())[1], True
    except InputError:  # ambiguous dates are taken in the file's order
        times, is_sortable = cells[time_names].astype("str"), False
    groups = times.groupby(time_names, sort=is_sortable, observed=True, dropna=False)
    if groups.ngroups < MIN_BLOCKED_TIMES:
        return rows
    horizon = spec.get("data.horizon") or 1
    return assign_sampling_units(Splitter(rows, None, groups.ngroup().to_numpy(), horizon))
