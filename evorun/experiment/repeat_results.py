"""The results of repeats, in checkpoints and in the files of a finished run."""

from operator import ge, le
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from evorun.experiment.spec import Spec
from evorun.experiment.yaml_io import to_yaml
from evorun.runtime.search_context import Record, State
from evorun.storage.file_io import to_csv_bytes
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.base_task import Scores
from evorun.tasks.run_metadata import Gain, MissedBound, RepeatMetadata, RunMetadata, Timings

TableName = Annotated[str, Field(pattern=r"^[a-z_]+\.csv$")]
COMPARISONS: dict[Literal["min", "max"], Any] = {"min": ge, "max": le}  # by key under `expect`


class RepeatCheckpoint(BaseModel):
    """A repeat's scores, with each table as CSV bytes."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    metrics: list[dict[str, str | float]] = Field(min_length=1)
    gain: Gain
    history: list[Record]
    failures: list[Record]
    work: list[Any]
    search_seconds: float
    seconds: float
    selection: float | None
    tables: dict[TableName, np.ndarray]
    metadata: RepeatMetadata

    @staticmethod
    def from_scores(scores: Scores, repeat: int, seconds: float) -> RepeatCheckpoint:
        tables = {}
        for name, frame in scores.tables.items():
            numbered = frame.assign(repeat=repeat)[["repeat", *frame.columns]]
            tables[name] = np.frombuffer(to_csv_bytes(numbered, header=repeat == 0), np.uint8)
        changed = {"work": to_jsonable_python(scores.work), "tables": tables, "seconds": seconds}
        return RepeatCheckpoint(**vars(scores) | changed)

    def get_state(self) -> State:
        return self.model_dump(exclude={"tables"}) | self.tables

    @staticmethod
    def from_state(state: State) -> RepeatCheckpoint | None:
        """Return None if `state` is empty or corrupt, so that the repeat runs again."""
        tables = {name: value for name, value in state.items() if name.endswith(".csv")}
        try:
            return RepeatCheckpoint.model_validate(state | {"tables": tables})
        except ValidationError:
            return None


def write_results(spec: Spec, results: list[RepeatCheckpoint], directory: RunDirectory) -> None:
    """Write the CSV files, and the spec with the weights' commits and the work that replay it."""
    values = spec.model_dump(mode="json")
    if spec.engine.kind == "edge" and spec.engine.pretrained:
        loaded = [source for work in results[0].work for source in work["pretrained"]]
        values["engine"]["pretrained"] = spec.engine.list_pinned_sources(loaded)
    if spec.budget.seconds:
        values["engine"]["work"] = [work for result in results for work in result.work]
    directory.write_file("spec.yaml", to_yaml(values))
    for key in ("metrics", "history"):
        directory.write_file(f"{key}.csv", to_csv_bytes(pd.DataFrame(_collect_rows(results, key))))
    for name in results[0].tables:
        lines = (result.tables[name].tobytes() for result in results if name in result.tables)
        directory.write_file(name, b"".join(lines))


def summarize_results(
    spec: Spec, results: list[RepeatCheckpoint], metadata: RunMetadata, seconds: float
) -> RunMetadata:
    """Return `metadata` with the results of a run that took `seconds`."""
    scores = pd.DataFrame(result.metrics[0] for result in results)
    missed = [
        MissedBound(metric=name, value=scores[name].mean(), kind=kind, bound=bound)
        for name, bounds in spec.expect.items()
        for kind, is_met in COMPARISONS.items()
        if (bound := getattr(bounds, kind)) is not None and not is_met(scores[name].mean(), bound)
    ]
    timings = Timings(
        seconds=round(seconds, 2),
        search_seconds=[round(result.search_seconds, 2) for result in results],
        repeat_seconds=[round(result.seconds, 2) for result in results],
    )
    update = {
        "failures": _collect_rows(results, "failures"),
        "missed": missed,
        "gains": [result.gain for result in results],
        "selection": [result.selection for result in results if result.selection is not None],
        "timings": timings,
    }
    return RunMetadata.model_validate(dict(metadata) | dict(results[0].metadata) | update)


def _collect_rows(results: list[RepeatCheckpoint], key: str) -> list[Record]:
    pairs = enumerate(results)
    return [{"repeat": repeat} | row for repeat, result in pairs for row in getattr(result, key)]
