"""Outputs that are recorded when a model is saved, and verified when it is loaded."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from evorun.models.table_model import TableModel

PROBE_ROW_COUNT = 8
TOLERANCE = 1e-6  # another BLAS or processor sums in another order


@dataclass(frozen=True)
class Probe:
    outputs: list[Any]
    rows: list[list[float | None]] | None = None  # the encoded features given to a table's model


def record_probes(objects: list[Any]) -> list[Probe]:
    """Return a probe for each table model in `objects`, and each object with `compute_probe`."""
    probes = []
    for instance in filter(_is_probed, objects):
        rows = _generate_probe_rows(instance) if isinstance(instance, TableModel) else None
        probes.append(Probe(_compute_outputs(instance, rows).tolist(), rows))
    return probes


def check_probes(objects: list[Any], probes: list[Probe]) -> None:
    tolerance = max(getattr(instance, "probe_tolerance", TOLERANCE) for instance in objects)
    for instance, probe in zip(filter(_is_probed, objects), probes, strict=True):
        actual = _compute_outputs(instance, probe.rows)
        expected = np.array(probe.outputs, float)
        if actual.shape != expected.shape or not np.allclose(
            actual, expected, tolerance, atol=tolerance, equal_nan=True
        ):
            raise ValueError("its outputs for the probe rows differ from the saved ones")


def _is_probed(instance: object) -> bool:
    return isinstance(instance, TableModel) or hasattr(instance, "compute_probe")


def _compute_outputs(instance: Any, rows: list[list[float | None]] | None) -> np.ndarray:
    if rows is None:
        return np.atleast_1d(instance.compute_probe())
    x = np.array(rows, float)
    if x.shape != (PROBE_ROW_COUNT, len(instance.schema.features)):
        raise ValueError("its features do not match the probe rows")
    graph = instance.graph_predictor
    return graph.predict_all(x) if graph else instance.predictor.predict(x)


def _generate_probe_rows(model: TableModel) -> list[list[float | None]]:
    """Return random encoded rows within the training ranges, which disclose no training row."""
    features = model.schema.features
    numeric = np.array(
        [
            feature.column.format.kind == "number" and not (feature.condition or feature.is_key)
            for feature in features
        ]
    )
    low = np.where(numeric, [feature.column.low for feature in features], 0)
    high = np.where(
        numeric,
        [feature.column.high for feature in features],
        [feature.level_count or 2 for feature in features],
    )
    x = low + (high - low) * np.random.default_rng(0).random((PROBE_ROW_COUNT, len(features)))
    center = np.array([feature.column.center for feature in features])
    scale = np.array([feature.column.scale for feature in features])
    rows = np.where(numeric, (x - center) / scale, np.floor(x)).astype(object)
    rows[-1, ::3] = None
    return rows.tolist()
