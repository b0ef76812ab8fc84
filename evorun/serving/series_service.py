"""Forecasts with a series model, from its stored history and the records of a request."""

from dataclasses import dataclass
from typing import Annotated, Any

import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from evorun.data.schema.diagnostics import Diagnostics
from evorun.errors import InputError
from evorun.models.forecast.sampling import HIERARCHY_PATH_RANGE
from evorun.models.forecast_options import MAX_PATH_COUNT, ForecastOptions
from evorun.models.pandas_lock import hold_pandas_lock
from evorun.models.series_model import SeriesModel
from evorun.serving.request_bodies import Record, attribute_errors, select_fields, to_frame

MAX_FORECAST_VALUES = 3_000_000  # per request: series, times steps, times numeric columns
PATH_CELLS_PER_VALUE = 10  # of sample paths, which take as long as one value of a response

Probability = Annotated[float, Field(gt=0, lt=1)]


class ForecastRequest(BaseModel):
    """The arguments of `forecast`. A list of records is short for `history`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    steps: Annotated[int, Field(ge=1)] | None = None
    history: list[Any] | None = None
    future: list[Any] | None = None
    level: Probability | None = None
    quantiles: list[Probability] | None = None
    sum: bool = False
    paths: Annotated[int, Field(ge=1, le=MAX_PATH_COUNT)] | None = None


@dataclass
class SeriesService:
    model: SeriesModel

    @property
    def field_names(self) -> list[str]:
        """The columns that a record of `history` or `future` may have."""
        return list(dict.fromkeys([*self.model.file_header.names, *self.model.formats]))

    def predict_body(self, body: Any) -> dict[str, Any]:
        request = _validate_request({"history": body} if isinstance(body, list) else body)
        diagnostics = Diagnostics()
        with hold_pandas_lock():
            history = self._read_records(request.history, "history")
            future = self._read_records(request.future, "future")
            options = ForecastOptions.from_arguments(request.quantiles, request.sum, request.paths)
            steps = request.steps or self.model.step_count
            self._check_size(steps, options, history)
            try:
                table = self.model.forecast_cells(
                    steps, history, future, diagnostics, request.level, options
                )
            except InputError as error:
                with attribute_errors("history"):
                    self.model.get_recent_history(history)
                fields = [name for name in ForecastRequest.model_fields if name in error.code]
                raise InputError(str(error), tuple(fields[:1]), code=error.code) from None
            return {"predictions": self._to_records(table), "notices": diagnostics.format_notices()}

    def _read_records(self, records: list[Any] | None, field: str) -> pd.DataFrame | None:
        if records is None:
            return None
        if not records:
            message = f"{field!r} has no records. Omit it, or add some"
            raise InputError(message, (field,), code="invalid_field")
        names = self.field_names
        cells = [
            select_fields(record, names, field, index, is_required=False)
            for index, record in enumerate(records)
        ]
        return to_frame(cells, names)

    def _check_size(
        self, steps: int, options: ForecastOptions, history: pd.DataFrame | None
    ) -> None:
        series_count = len(self.model.history.series_names)
        if history is not None:
            calendar = self.model.calendar
            keys = history.filter(calendar.series_columns or [calendar.series or ""])
            series_count = max(series_count, len(keys.drop_duplicates()) if keys.shape[1] else 1)
        column_count = len(options.column_names)
        if self.model.has_hierarchy:  # its intervals need sample paths, which cost less than output
            column_count += HIERARCHY_PATH_RANGE[0] // PATH_CELLS_PER_VALUE
        if series_count * steps * column_count > MAX_FORECAST_VALUES:
            raise InputError(
                f"steps={steps} and {column_count:,} values per step for {series_count:,} "
                f"series exceed {MAX_FORECAST_VALUES:,} values. Use `evorun forecast`",
                ("paths" if options.path_count else "steps",),
                code="forecast_too_large",
            )

    def _to_records(self, table: pd.DataFrame) -> list[Record]:
        """Return the rows, with a classifier's probabilities in one field as for a table."""
        labels = self.model.labels
        names = [f"p_{label}" for label in labels]
        if labels:
            table["prediction"] = table["prediction"].cat.rename_categories(self.model.classes_)
        cells = table.drop(columns=names).astype(object)
        records = cells.where(cells.notna(), None).to_dict("records")
        for record, row in zip(
            records, table[names].to_numpy().tolist() if labels else (), strict=False
        ):
            record["probabilities"] = dict(zip(labels, row, strict=True))
        return records


def _validate_request(body: Any) -> ForecastRequest:
    if not isinstance(body, dict):
        message = f"the body must be an object or a list of records, not {body!r:.40}"
        raise InputError(message, code="invalid_record")
    try:
        return ForecastRequest.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"]
        if first["type"] == "extra_forbidden":
            problem = f"unknown field. Use {', '.join(ForecastRequest.model_fields)}"
        message = f"{first['loc'][0]!r:.60}: {problem}"
        raise InputError(message, first["loc"], code="invalid_field") from None
