"""A fitted member: transforms, a predictor, and transforms of its output."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Protocol

import numpy as np
from annotated_types import Ge, Le

from evorun.field_annotations import Array, check_indices
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.models.raw_columns import RawColumns
from evorun.models.target_encoding import TargetEncoder
from evorun.models.transforms import ColumnIndices, Transform, apply_in_order, apply_transforms

ClassCount = Annotated[int, Ge(0), Le(1000)]  # 0 for regression
# Every edge passes its predecessor's output as features. `residual` also subtracts that output
# from the target, and `units` adds the values of a neural tree's units.
EdgePayload = Literal["output", "residual", "units"]
ODDS_EPSILON = 0.01  # added to a stacked probability, because a forest's is often 0


class FittedModel(Protocol):
    """The result of a fit: a dataclass that `storage/codec.py` can save."""

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return probabilities, shape (row_count, class_count), or numbers, (row_count, 1)."""


@dataclass(frozen=True)
class Pipeline:
    """Computes `output_transforms(predictor(transforms(features)) + offset)`.

    The features are the encoded `x` and the offset is 0, unless `stack` computes both from `x`, or
    `raw_columns` takes the features from the unencoded rows.
    """

    transforms: list[Transform]
    predictor: FittedModel
    class_count: ClassCount = 0
    present_classes: list[int] = field(default_factory=list)  # those that `predictor` outputs
    output_transforms: list[Transform] = field(default_factory=list)
    stack: FeatureStack | None = None
    raw_columns: RawColumns | None = None

    def validate_fields(self) -> None:
        check_indices(self.present_classes, self.class_count, "a member's class")

    @property
    def needs_raw(self) -> bool:
        return self.raw_columns is not None

    def predict(self, x: np.ndarray, raw: Any = None) -> np.ndarray:
        """`x` holds encoded features, and `raw` the same rows as the user passed them."""
        features, offset = self.compute_features(x, raw)
        output = offset + self.expand_classes(self.predictor.predict(features))
        return apply_in_order(self.output_transforms, output)

    def compute_features(self, x: np.ndarray, raw: Any = None) -> tuple[Any, np.ndarray | float]:
        """Return the input of `predictor`, and the offset to its output."""
        x, offset = self.stack.transform(x) if self.stack else (x, 0.0)
        if self.raw_columns:
            return self.raw_columns.select_columns(raw), offset
        return apply_transforms(self.transforms, x), offset

    def expand_classes(self, output: np.ndarray) -> np.ndarray:
        """Insert a column of zeros for each class that the training rows lacked."""
        if self.present_classes == list(range(self.class_count)):
            return output
        expanded = np.zeros((len(output), self.class_count))
        expanded[:, self.present_classes] = output
        return expanded

    def predict_units(self, x: np.ndarray) -> np.ndarray:
        """Return the values of a neural tree's units. Other predictors have none."""
        if not isinstance(self.predictor, Pipeline | TreePredictor):
            return np.empty((len(x), 0))
        return self.predictor.predict_units(self.compute_features(x)[0])


@dataclass(frozen=True)
class CertainClassModel:
    """The predictor of a member whose training rows had only one class."""

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.ones((len(x), 1))


@dataclass(frozen=True)
class Predecessor:
    pipeline: Pipeline
    payload: EdgePayload
    # Each unit's minimum and maximum in training, to which it is clipped: a unit may have a pole.
    unit_range: Annotated[np.ndarray, Array(float, "2 units")] | None = None

    def compute_features(self, x: np.ndarray, output: np.ndarray) -> np.ndarray:
        """Return `output`, with probabilities as log odds, then any units scaled to [0, 1]."""
        if self.pipeline.class_count:
            log_odds = np.log(output + ODDS_EPSILON) - np.log(1 - output + ODDS_EPSILON)
            output = log_odds[:, 1:] if self.pipeline.class_count == 2 else log_odds
        if self.unit_range is None:
            return output
        low, high = self.unit_range
        units = np.clip(self.pipeline.predict_units(x), low, high)
        return np.hstack([output, (units - low) / np.where(high > low, high - low, 1)])


@dataclass(frozen=True)
class FeatureStack:
    """The dense features, then target encodings, then the predecessors' outputs."""

    dense_indices: ColumnIndices  # every feature except packed text
    encoders: list[TargetEncoder] = field(default_factory=list)
    predecessors: list[Predecessor] = field(default_factory=list)

    @property
    def is_columnwise(self) -> bool:
        """Whether each feature depends on one column of `x`."""
        return not self.predecessors

    def transform(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features, and the offset to the member's output, shape (row_count, 1)."""
        encodings = [encoder.transform(x) for encoder in self.encoders]
        outputs = [predecessor.pipeline.predict(x) for predecessor in self.predecessors]
        return self.join_features(x, encodings, outputs)

    def join_features(
        self, x: np.ndarray, encodings: list[np.ndarray], outputs: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Like `transform`, but from precomputed values, which are out of fold in training."""
        dense = x if len(self.dense_indices) == x.shape[1] else x[:, self.dense_indices]
        blocks, offset = [dense, *encodings], np.zeros((len(x), 1))
        for predecessor, output in zip(self.predecessors, outputs, strict=True):
            blocks.append(predecessor.compute_features(x, output))
            if predecessor.payload == "residual":
                offset = output
        return np.concatenate(blocks, 1, dtype=x.dtype), offset
