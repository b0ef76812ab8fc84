"""A fitted model of a table: schema, predictor, decision rule and intervals."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd

from evorun.data.readers.header_layout import Header
from evorun.data.schema import drift
from evorun.data.schema.column_formats import ColumnFormat, parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import BATCH_CELLS, Schema
from evorun.data.schema.record_encoding import encode_record
from evorun.data.schema.target_column import TargetColumn
from evorun.data.splits import sample_row_indices
from evorun.errors import InputError
from evorun.field_annotations import Array
from evorun.formatting import format_count, format_list
from evorun.models.base_model import Model, as_record, parse_labels
from evorun.models.ensemble import GraphPredictor, Predictor
from evorun.models.explainer import Explainer
from evorun.models.exposure import Exposure
from evorun.models.expression.formulas import FormulaFormatter
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.models.intervals import Intervals
from evorun.models.pandas_lock import release_pandas_lock
from evorun.models.prediction import DEFAULT_LEVEL, Prediction
from evorun.models.row_hashes import RowHashes, hash_rows, select_hashed_columns

BACKGROUND_CANDIDATE_ROWS = 500


@dataclass(frozen=True)
class TableModel(Model):
    schema: Schema
    predictor: Predictor
    target: TargetColumn
    columns: list[str]  # all training columns, in order
    decision: list[float] | None = None  # class weights; None for the most probable class
    intervals: Intervals | None = None
    level: float = DEFAULT_LEVEL
    header: Header | None = None  # of the training file
    positive: int | None = None  # index of the positive class, if binary
    costs: list[list[float]] | None = None  # by actual class, then by predicted class
    profiles: list[drift.ColumnProfile] = field(default_factory=list)  # per schema column
    background: Annotated[np.ndarray, Array(float, "rows features")] | None = None  # encoded
    row_hashes: RowHashes | None = None  # of the training rows; None in a model of evorun 0.2.0
    string_labels: bool = False  # `classes_` holds strings, even if they parse as numbers
    exposure: Exposure | None = None  # if set, `predictor` and `intervals` are those of a rate

    def validate_fields(self) -> None:
        class_count, feature_count = len(self.labels), len(self.schema.features)
        scale = self.intervals.residual_scale if self.intervals else None
        shape = (1, feature_count) if self.background is None else self.background.shape
        validity = {
            "profiles": len(self.profiles) in (0, len(self.schema.columns)),
            "background": shape[0] > 0 and shape[1] == feature_count,
            "decision": self.decision is None or len(self.decision) == class_count,
            "costs": self.costs is None or np.shape(self.costs) == (class_count, class_count),
            "positive": self.positive in (None, 0, 1),
            "exposure": not self.exposure or not class_count,
            "intervals": scale is None or scale.is_valid(feature_count),
        }
        for name, is_valid in validity.items():
            if not is_valid:
                raise ValueError(f"the field {name!r} does not match the columns or the classes")

    @property
    def threshold(self) -> float | None:
        """The probability above which the positive class is predicted. None unless binary."""
        if len(self.labels) != 2:
            return None
        weights = self.decision or [1, 1]
        return round(weights[1 if self.positive == 0 else 0] / sum(weights), 12)

    @property
    def monotone(self) -> dict[str, str]:
        """The constrained columns' effects on the number, or on the positive class."""
        sign = -1 if self.positive == 0 else 1
        return {
            column.name: "increasing" if column.direction == sign else "decreasing"
            for column in self.schema.columns
            if column.direction
        }

    @property
    def labels(self) -> list[str]:
        return self.target.classes

    @cached_property
    def classes_(self) -> np.ndarray:
        return np.array(self.labels, object) if self.string_labels else parse_labels(self.labels)

    def _describe_fields(self) -> list[str]:
        predictor = "formula"
        if graph := self.graph_predictor:
            families = format_list(dict.fromkeys(member.model for member in graph.members))
            predictor = f"graph of {format_count(len(graph.graph), 'node')}: {families}"
        return [f"columns: {format_list(self.input_formats)}", f"predictor: {predictor}"]

    @property
    def target_name(self) -> str:
        return self.target.name

    @property
    def file_header(self) -> Header:
        return self.header or Header(self.columns)

    @property
    def input_formats(self) -> dict[str, ColumnFormat]:
        """The columns that a prediction reads: the features and the exposure."""
        exposure = {self.exposure.name: self.exposure.format} if self.exposure else {}
        return self.schema.formats | exposure

    def get_legend(self) -> list[str]:
        return self.get_formulas().format_legend()

    @property
    def array_columns(self) -> list[str]:
        return self.columns

    @property
    def table_model(self) -> TableModel:

        return self

    @property
    def graph_predictor(self) -> GraphPredictor | None:
        return self.predictor if isinstance(self.predictor, GraphPredictor) else None

    @property
    def has_formula(self) -> bool:
        return isinstance(self.predictor, TreePredictor)

    def get_tree(self) -> TreePredictor:
        if not isinstance(self.predictor, TreePredictor):
            raise InputError("an EDGE model has no formula. Use the tree engine", code="no_formula")
        return self.predictor

    def get_margin(self, level: float | None = None) -> float | None:
        """Return the conformal margin, or None if the model has no intervals at `level`."""
        if self.intervals is None:
            return None
        return self.intervals.get_margin(self.level if level is None else level)

    def predict_cells(
        self,
        frame: pd.DataFrame,
        diagnostics: Diagnostics,
        level: float | None = None,
        raw_rows: Any = None,
    ) -> Prediction:
        original = raw_rows if isinstance(raw_rows, pd.DataFrame | np.ndarray) else frame
        typed = parse_frame(frame, self.input_formats, diagnostics)
        return self.predict_typed(typed, diagnostics, original, level=level)

    def _predict_rows(self, rows: Any, level: float | None = None) -> Prediction:
        """Encode a single record without pandas, whose overhead exceeds the prediction time."""
        record = None if self.needs_raw_rows else as_record(rows)
        x = None if record is None else encode_record(self.schema, record)
        exposure = self.exposure.read_record(record) if self.exposure and record else None
        if x is None or (self.exposure and exposure is None):
            return super()._predict_rows(rows, level)
        prediction = self.build_prediction(self.predictor.predict(x), level, x=x)
        return self.apply_exposure(prediction, exposure, level)

    @cached_property
    def needs_raw_rows(self) -> bool:
        """Whether a member is a user's pipeline, which reads the unparsed input."""
        members = self.graph_predictor.fitted if self.graph_predictor else []
        return any(fit.needs_raw for fits in members for fit in fits)

    def read_labels(self, values: pd.Series, diagnostics: Diagnostics) -> np.ndarray:
        return self.target.parse_labels(values, diagnostics)

    def detect_drift(self, diagnostics: Diagnostics) -> list[drift.ColumnShift] | None:
        if not diagnostics.drift_summaries:
            return None
        return drift.detect_shifts(self.schema.columns, self.profiles, diagnostics)

    def mark_training_rows(self, frame: pd.DataFrame) -> np.ndarray | None:
        if self.row_hashes is None:
            return None
        formats = {column.name: column.format for column in select_hashed_columns(self.schema)}
        typed = parse_frame(frame, formats, Diagnostics())
        return self.row_hashes.mark_matches(hash_rows(typed, self.schema))

    def with_training_profile(
        self, typed: pd.DataFrame, row_indices: np.ndarray | None = None
    ) -> TableModel:
        """Return a copy with drift profiles, row hashes and a synthetic Shapley background.

        `row_indices` selects the training rows of `typed` (default: all). No row is stored.
        """
        hashes = hash_rows(typed, self.schema)
        if row_indices is not None:
            hashes = hashes[row_indices]
            sample = sample_row_indices(len(row_indices), drift.DRIFT_SAMPLE_ROWS)
            typed = typed.iloc[row_indices[sample]]
        profiles = drift.fit_profiles(self.schema.columns, typed)
        model = replace(self, profiles=profiles, row_hashes=RowHashes.from_hashes(hashes))
        if self.needs_raw_rows:
            return model
        background = self.explainer.synthesize_background(self._encode_sample(typed))
        return replace(model, background=background)

    def with_background(self, frame: pd.DataFrame, diagnostics: Diagnostics) -> TableModel:
        if not len(frame):
            raise InputError("background has no rows", code="empty_background")
        self._check_explainable()
        x = self._encode_sample(parse_frame(frame, self.schema.formats, diagnostics))
        return replace(self, background=self.explainer.select_background(x))

    def _check_explainable(self) -> None:
        if self.needs_raw_rows:
            message = "explain does not support a member that reads raw columns, such as a Pipeline"
            raise InputError(message, code="not_explainable")

    def _encode_sample(self, typed: pd.DataFrame) -> np.ndarray:
        size = min(BACKGROUND_CANDIDATE_ROWS, self._batch_size)
        return self.schema.encode(typed.iloc[sample_row_indices(len(typed), size)])

    @cached_property
    def explainer(self) -> Explainer:
        columns = self.schema.columns
        if self.has_formula:
            tree, features = self.get_tree(), self.schema.features
            indices = (tree.inputs[code].feature_index for code in tree.used_inputs)
            names = {features[index].column.name for index in indices}
            columns = [column for column in columns if column.name in names]
        members = self.graph_predictor.members if self.graph_predictor else []
        row_microseconds = 1 + sum(member.cost for member in members)
        return Explainer(self.schema, self.predictor, self.positive, columns, row_microseconds)

    def explain_cells(
        self, frame: pd.DataFrame, diagnostics: Diagnostics, *, words: bool = False
    ) -> Iterator[pd.DataFrame]:
        self._check_explainable()
        if self.background is None:
            raise InputError(
                "this model from evorun 0.1.0 has no background rows. Pass some, such as the "
                "training data, as `background` (--background FILE)",
                code="missing_background",
            )
        typed = parse_frame(frame, self.input_formats, diagnostics)
        prediction = self.build_prediction(self.predict_output(typed, diagnostics))
        predicted = prediction.to_frame(self.labels)["prediction"].set_axis(frame.index)
        outputs = self.explainer.get_output_indices(prediction)
        tables = self.explainer.iter_tables(
            typed, predicted, outputs, background=self.background, names=self.columns, words=words
        )
        yield from self.exposure.scale_explanations(tables, typed) if self.exposure else tables

    def formula(self) -> str:
        return "\n".join(self.get_formulas().format_equations())

    def list_curve_features(self) -> list[int]:
        """Return the one or two features of a formula that can be drawn as a curve, or none."""
        if not self.has_formula or self.labels or self.exposure:
            return []
        tree, features = self.get_tree(), self.schema.features
        indices = sorted({tree.inputs[code].feature_index for code in tree.used_inputs})
        kinds = ["" if features[k].part else features[k].column.format.kind for k in indices]
        is_curve = sorted(kinds) in (["number"], ["number", "number"], ["category", "number"])
        return indices if is_curve else []

    def get_formulas(self, base: str | None = None) -> FormulaFormatter:
        return FormulaFormatter(
            self.get_tree(),
            self.schema,
            self.target,
            base,
            self.positive,
            self.columns,
            exposure=self.exposure.name if self.exposure else None,
        )

    def predict_typed(
        self,
        typed: pd.DataFrame,
        diagnostics: Diagnostics | None = None,
        raw_rows: Any = None,
        *,
        level: float | None = None,
    ) -> Prediction:
        """Predict a parsed frame. `raw_rows` is passed to users' pipelines."""
        exposure = self.exposure.read_values(typed) if self.exposure else None
        outputs = self._iter_outputs(typed, diagnostics, raw_rows)
        parts = [self.build_prediction(y, level, x=x) for x, y in outputs]
        return self.apply_exposure(Prediction.from_parts(parts), exposure, level)

    def apply_exposure(
        self, prediction: Prediction, exposure: np.ndarray | None, level: float | None = None
    ) -> Prediction:
        """Scale the result of `build_prediction` by each row's `exposure`, if the model has one."""
        if self.exposure is None or exposure is None:
            return prediction
        return self.exposure.scale_prediction(prediction, exposure, level or self.level)

    def predict_output(self, typed: pd.DataFrame, diagnostics: Diagnostics | None) -> np.ndarray:
        return np.concatenate([output for _, output in self._iter_outputs(typed, diagnostics)])

    def _iter_outputs(
        self, typed: pd.DataFrame, diagnostics: Diagnostics | None, raw_rows: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the encoded features and the predictor's output, per batch."""
        if diagnostics is not None:
            drift.update_drift(self.schema.columns, self.profiles, typed, diagnostics)
        if not len(typed):
            yield np.empty((0, len(self.schema.features))), np.empty((0, max(1, len(self.labels))))
        raw_rows = getattr(raw_rows, "iloc", raw_rows)
        start = 0
        for x in self.iter_batches(typed, diagnostics):
            rows = slice(start, start + len(x))
            raw_batch = None if raw_rows is None else raw_rows[rows]
            with release_pandas_lock():
                output = self.predictor.predict(x, raw_batch)
            yield x, np.asarray(output, float)
            start = rows.stop

    def iter_batches(
        self, typed: pd.DataFrame, diagnostics: Diagnostics | None = None
    ) -> Iterator[np.ndarray]:
        for start in range(0, len(typed), self._batch_size):
            yield self.schema.encode(typed.iloc[start : start + self._batch_size], diagnostics)

    @property
    def _batch_size(self) -> int:
        return max(64, min(32_768, BATCH_CELLS // len(self.schema.features)))

    def build_prediction(
        self,
        output: np.ndarray,
        level: float | None = None,
        width_factor: np.ndarray | float = 1.0,
        *,
        x: np.ndarray | None = None,
    ) -> Prediction:
        """Apply the decision rule or the intervals, scaled by `width_factor`, to `output`.

        Row-dependent intervals are omitted unless `x` holds the encoded features.
        """
        if self.labels:
            decision = self.decision or self.costs
            return Prediction.from_output(output, None if decision is None else np.array(decision))
        point = output[:, 0]
        intervals = self.intervals
        if intervals is None or (margin := self.get_margin(level)) is None:
            return Prediction(point)
        half_widths = np.full((2, len(point)), margin * width_factor)
        if intervals.residual_scale:
            if x is None:
                return Prediction(point)
            half_widths *= intervals.residual_scale.predict_widths(x, point)
        if self.has_formula:
            half_widths = self.get_tree().adjust_half_widths(x, point, half_widths)
        if x is not None and (graph := self.graph_predictor) and graph.exact_matches:
            half_widths = graph.exact_matches.replace_half_widths(
                x, half_widths, level or self.level
            )
        return Prediction(point, None, *intervals.compute_bounds(point, half_widths))
