"""A fitted graph of models."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Protocol

import numpy as np
from annotated_types import Ge, Le

from evorun.field_annotations import check_indices
from evorun.losses import compute_softmax
from evorun.models.ensemble_graph import Graph, MemberPredictions, predict_graph, validate_graph
from evorun.models.exact_matches import ExactMatches
from evorun.models.features.feature_set import FeatureSet
from evorun.models.member_calibration import apply_calibration
from evorun.models.pipeline import Pipeline


class Predictor(Protocol):
    def predict(self, x: np.ndarray, raw: Any = None) -> np.ndarray:
        """Return shape (row_count, width): class probabilities, or one column of numbers.

        `x` holds the encoded features, and `raw` the same rows as the user passed them.
        """


@dataclass(frozen=True)
class MemberSummary:
    """A member of a finished graph."""

    model: str
    settings: dict[str, Any]
    calibration: list[float]
    validation: float  # its own score, by the search's metric
    cost: float  # estimated microseconds to predict one row of a batch
    feature_set: int | None = None  # the index of the set whose columns it also gets


@dataclass(frozen=True)
class _AppendFeatures:
    feature_set: FeatureSet

    def transform(self, x: np.ndarray) -> np.ndarray:
        return self.feature_set.append_columns(x)


@dataclass
class GraphPredictor:
    graph: Graph
    members: list[MemberSummary]
    center: float = 0.0
    scale: float = 1.0
    fitted: list[list[Pipeline]] = field(default_factory=list)  # each member's fits
    floor: float | None = None  # lower bound of predictions
    smoothing: Annotated[float, Ge(0), Le(1)] = 0.0  # weight of the uniform distribution
    exact_matches: ExactMatches | None = None
    feature_sets: list[FeatureSet] = field(default_factory=list)

    def validate_fields(self) -> None:
        if not self.graph or len(self.fitted) != len(self.members) or not all(self.fitted):
            raise ValueError("the graph lacks a node or a member's fit")
        validate_graph(self.graph, len(self.members))
        indices = [member.feature_set for member in self.members if member.feature_set is not None]
        check_indices(indices, len(self.feature_sets), "a member's feature set")

    def predict(self, x: np.ndarray, raw: Any = None) -> np.ndarray:
        return self.apply_matches(x, self.combine_predictions(self.predict_members(x, raw)))

    def apply_matches(self, x: np.ndarray, output: np.ndarray) -> np.ndarray:
        return self.exact_matches.blend_output(x, output) if self.exact_matches else output

    def predict_members(self, x: np.ndarray, raw: Any = None) -> list[MemberPredictions]:
        return self._predict_subset(range(len(self.members)), np.ascontiguousarray(x), raw)

    def list_pipelines(self, member: int) -> list[Pipeline]:
        """Return the fits of `member` as functions of the encoded features alone."""
        if (index := self.members[member].feature_set) is None:
            return self.fitted[member]
        transforms: list[Any] = [_AppendFeatures(self.feature_sets[index])]
        return [
            Pipeline(transforms, fit, fit.class_count, list(range(fit.class_count)))
            for fit in self.fitted[member]
        ]

    def combine_predictions(self, predictions: list[MemberPredictions]) -> np.ndarray:
        return self.unscale_output(predict_graph(self.graph, predictions))

    def unscale_output(self, values: np.ndarray) -> np.ndarray:
        output = values.T.astype(float) * self.scale + self.center
        output += self.smoothing * (1 / output.shape[1] - output)
        return output if self.floor is None else np.maximum(output, self.floor)

    def predict_all(self, x: np.ndarray) -> np.ndarray:
        """Return the graph's output, then each member's, omitting those that need `raw`."""
        indices = [i for i, fits in enumerate(self.fitted) if not any(f.needs_raw for f in fits)]
        predictions = self._predict_subset(indices, x, None)
        is_complete = len(indices) == len(self.members)
        combined = [self.combine_predictions(predictions)] if is_complete else []
        return np.hstack([np.empty((len(x), 0)), *combined, *(p.values.T for p in predictions)])

    def _predict_subset(
        self, members: Iterable[int], x: np.ndarray, raw: Any
    ) -> list[MemberPredictions]:
        inputs: dict[int | None, np.ndarray] = {None: x}
        inputs.update(enumerate(features.append_columns(x) for features in self.feature_sets))
        return [self._predict_member(m, inputs[self.members[m].feature_set], raw) for m in members]

    def _predict_member(self, member: int, x: np.ndarray, raw: Any) -> MemberPredictions:
        """Return the calibrated mean of a member's fits; for classes, the geometric mean."""
        fits = self.fitted[member]
        outputs = np.array([fit.predict(x, raw) for fit in fits])
        if len(fits) > 1 and fits[0].class_count:
            # Each class is averaged over the fits whose training rows contained it.
            has_class = np.zeros((len(fits), 1, fits[0].class_count), bool)
            for row, fit in zip(has_class, fits, strict=True):
                row[0, fit.present_classes] = True
            logs = (np.log(outputs + 1e-30) * has_class).sum(0) / np.maximum(has_class.sum(0), 1)
            mean = compute_softmax(np.where(has_class.any(0), logs, -np.inf))
        else:
            mean = outputs.mean(0)
        return MemberPredictions(apply_calibration(mean.T, self.members[member].calibration))
