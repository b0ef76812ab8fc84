"""Predicts a table model's records. Concurrent single records share one call of the predictor."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from evorun.data.schema.column_formats import parse_frame
from evorun.data.schema.diagnostics import Diagnostics
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.record_encoding import encode_record
from evorun.errors import InputError
from evorun.models.pandas_lock import hold_pandas_lock
from evorun.models.prediction import Prediction
from evorun.models.table_model import TableModel
from evorun.serving.flat_predictor import FlatPredictor
from evorun.serving.request_bodies import Record, attribute_errors, select_fields, to_frame

MAX_BATCH_ROWS = 64  # predicted on the event loop, between two reads of the sockets
# In iterations of the event loop, which take microseconds when it is idle. Requests that are being
# read can then join a batch, and the previous batch's responses are sent before it.
FLUSH_DELAY = 3


class EncodedRecord(NamedTuple):
    x: np.ndarray  # shape (1, feature_count)
    exposure: np.ndarray | None
    result: asyncio.Future[Record]


@dataclass
class TableService:
    model: TableModel

    def __post_init__(self) -> None:
        model = self.model
        self.formats = model.input_formats
        self.classes = model.classes_.tolist()
        self.column_schemas = [replace(model.schema, columns=[c]) for c in model.schema.columns]
        self.pending: list[EncodedRecord] = []
        if not model.needs_raw_rows:
            feature_count = len(model.schema.features)
            self.predictor = FlatPredictor(model.predictor, feature_count, model.schema.is_float32)
            self._load_dependencies()

    def _load_dependencies(self) -> None:
        """Load the kernels and the lazy imports, which would otherwise stall a request."""
        typed = parse_frame(
            to_frame([dict.fromkeys(self.formats)], ()), self.formats, Diagnostics()
        )
        x = self.model.schema.encode(typed, Diagnostics())
        self.model.build_prediction(self.predictor.predict(x), x=x)

    def is_single_record(self, body: Any) -> bool:
        """Return True if `predict_record` accepts `body`."""
        return not self.model.needs_raw_rows and (not isinstance(body, list) or len(body) == 1)

    async def predict_record(self, body: Any) -> dict[str, Any]:
        location = (0,) if isinstance(body, list) else ()
        record = select_fields(body[0] if location else body, self.formats, *location)
        diagnostics = Diagnostics()
        x = encode_record(self.model.schema, record)
        if x is None:
            columns = self.column_schemas
            x = np.hstack([_encode_column(one, record, diagnostics, location) for one in columns])
        loop = asyncio.get_running_loop()
        encoded = EncodedRecord(x, self._read_exposure(record, location), loop.create_future())
        if not self.pending:
            loop.call_soon(self._flush_pending)
        self.pending.append(encoded)
        return {"predictions": [await encoded.result], "notices": diagnostics.format_notices()}

    def predict_body(self, body: Any) -> dict[str, Any]:
        """Predict any number of records, as `evorun predict` does a file."""
        if isinstance(body, list):
            records = [self._select_cells(record, index) for index, record in enumerate(body)]
        else:
            records = [self._select_cells(body)]
        diagnostics = Diagnostics()
        with hold_pandas_lock():
            frame = to_frame(records, self.formats)
            try:
                prediction = self.model.predict_cells(frame, diagnostics)
            except InputError:
                for name, column_format in self.formats.items():  # finds the field at fault
                    with attribute_errors(name):
                        typed = parse_frame(frame, {name: column_format}, Diagnostics())
                        if self.model.exposure and name == self.model.exposure.name:
                            self.model.exposure.read_values(typed)
                raise
        return {
            "predictions": self._to_records(prediction),
            "notices": diagnostics.format_notices(),
        }

    def _select_cells(self, record: Any, *location: int) -> Record:
        cells = select_fields(record, self.formats, *location)
        if self.model.needs_raw_rows:  # a user's pipeline may read columns that the schema dropped
            cells |= select_fields(record, self.model.columns, *location, is_required=False)
        return cells

    def _read_exposure(self, record: Record, location: tuple[int, ...]) -> np.ndarray | None:
        if (exposure := self.model.exposure) is None:
            return None
        if (values := exposure.read_record(record)) is not None:
            return values
        with hold_pandas_lock(), attribute_errors(*location, exposure.name):
            frame, formats = to_frame([record], ()), {exposure.name: exposure.format}
            return exposure.read_values(parse_frame(frame, formats, Diagnostics()))

    def _flush_pending(self, delay: int = FLUSH_DELAY) -> None:
        """Predict a batch, after `delay` more iterations of the event loop."""
        loop = asyncio.get_running_loop()
        if delay:
            loop.call_soon(self._flush_pending, delay - 1)
            return
        batch, self.pending = self.pending[:MAX_BATCH_ROWS], self.pending[MAX_BATCH_ROWS:]
        if self.pending:
            loop.call_soon(self._flush_pending)
        if batch := [record for record in batch if not record.result.cancelled()]:
            self._predict_batch(batch)

    def _predict_batch(self, batch: list[EncodedRecord]) -> None:
        """Set each record's result. If the batch fails, each record is predicted alone."""
        try:
            x = np.concatenate([record.x for record in batch])
            exposures = [record.exposure for record in batch if record.exposure is not None]
            prediction = self.model.build_prediction(self.predictor.predict(x), x=x)
            if exposures:
                prediction = self.model.apply_exposure(prediction, np.concatenate(exposures))
            results = self._to_records(prediction)
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
            for record in batch:
                self._predict_batch([record])
        else:
            for record, result in zip(batch, results, strict=True):
                record.result.set_result(result)

    def _to_records(self, prediction: Prediction) -> list[Record]:
        points = prediction.point.tolist()
        if prediction.probabilities is not None:
            return [
                {
                    "prediction": self.classes[code] if code >= 0 else None,
                    "probabilities": dict(zip(self.model.labels, row, strict=True)),
                }
                for code, row in zip(points, prediction.probabilities.tolist(), strict=True)
            ]
        bounds = (prediction.lower, prediction.upper)
        lower, upper = ([None] * len(points) if side is None else side.tolist() for side in bounds)
        rows = zip(points, lower, upper, strict=True)
        return [{"prediction": point, "lower": low, "upper": high} for point, low, high in rows]


def _encode_column(
    schema: Schema, record: Mapping[str, Any], diagnostics: Diagnostics, location: tuple[int, ...]
) -> np.ndarray:
    """Encode the one column of `schema`. pandas is used only for a notice or an error."""
    if (x := encode_record(schema, record)) is not None:
        return x
    with hold_pandas_lock(), attribute_errors(*location, schema.columns[0].name):
        typed = parse_frame(to_frame([dict(record)], ()), schema.formats, diagnostics)
        return schema.encode(typed, diagnostics)
