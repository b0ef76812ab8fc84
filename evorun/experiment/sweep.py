"""A sweep: a run for every combination of some keys' values."""

import itertools
import json
import math
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from evorun.errors import InputError, RunError
from evorun.experiment.runner import Experiment, RunOptions, run_experiment
from evorun.experiment.spec import Spec
from evorun.experiment.spec_document import SpecDocument
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.key_scopes import reset_unused_keys
from evorun.tasks.table_loader import Table, read_table

MAX_POINTS = 1000
DEFAULT_SELECTION_FRACTION = 0.15  # of the rows, on which the best run is selected
# A sweep of these keys ranks its methods, and selects no single run.
DATASET_KEYS = {"data", "data.name"}
MAX_CONCURRENT_POINTS = 16  # on a cluster


@dataclass
class SweepPoint:
    name: str
    changes: dict[str, Any]
    experiment: Experiment | None = None
    error: str | None = None

    def __str__(self) -> str:
        changes = (f"{key}={json.dumps(value)}" for key, value in self.changes.items())
        return f"{self.name} ({', '.join(changes)})"


def expand_sweep(
    document: SpecDocument, allow: Iterable[str], frame: pd.DataFrame | None
) -> list[SweepPoint]:
    """Return every point, validated. An invalid one records its error, unless all are invalid."""
    sweep = document.validate_spec().sweep
    if (size := math.prod(map(len, sweep.values()))) > MAX_POINTS:
        raise InputError(
            f"{document.get_location(('sweep',))}: the sweep has {size:,} runs, and the "
            f"limit is {MAX_POINTS:,}",
            code="limit_exceeded",
        )
    tables: dict[str, Table] = {}  # both by the keys under `data`
    test_sizes: dict[str, float | str | None] = {}

    def build_experiment(spec: Spec) -> Experiment:
        if frame is not None and spec.data.path and sweep.keys() & {"data", "data.path"}:
            message = "give either a frame or a sweep of files, not both"
            raise InputError(message, ("sweep",), code="invalid_argument")
        if spec.split.selection is None and not sweep.keys() & DATASET_KEYS:
            spec.split.selection = DEFAULT_SELECTION_FRACTION
        data = spec.data.model_dump_json()
        if data not in tables:
            tables[data] = read_table(spec.data, frame)
        point_experiment = Experiment.from_spec(spec, tables[data], allow)
        size = test_sizes.setdefault(data, point_experiment.spec.split.test)
        is_split_swept = any(key.startswith("split") for key in sweep)
        if point_experiment.spec.split.test == size or is_split_swept:
            return point_experiment
        spec.split.test = size  # the presets' defaults differ, and the runs need the same rows
        return Experiment.from_spec(spec, tables[data], allow)

    points = []
    for number, values in enumerate(itertools.product(*sweep.values()), 1):
        point = SweepPoint(f"{number:03}", dict(zip(sweep, values, strict=True)))
        points.append(point)
        try:
            point_document = document.with_sweep_values(point.changes)
            with point_document.add_error_locations():
                point_experiment = build_experiment(point_document.validate_spec())
            # A key may apply to other points only. This run's spec.yaml must be valid by itself.
            point.experiment = replace(
                point_experiment,
                spec=reset_unused_keys(point_experiment.spec, point_experiment.key_scopes),
            )
        except InputError as error:
            point.error = str(error)
    if all(point.error for point in points):
        raise InputError(points[0].error or "", code="invalid_sweep_point")
    return points


def run_sweep(points: list[SweepPoint], path: Path, options: RunOptions) -> list[RunDirectory]:
    """Return the finished runs. A failed point records its `error`, and the others continue."""

    def run_point(point: SweepPoint) -> RunDirectory | None:
        if point.experiment is None:
            return None
        options.announce(f"Run {point}")
        try:
            return run_experiment(
                point.experiment,
                path / point.name,
                replace(options, whole_repeats=True, start_time=time.monotonic()),
            )
        except (RunError, InputError) as error:
            point.error = str(error)
            options.report_error(f"run {point}: {error}")
            return None

    directory, listing = RunDirectory(path), {point.name: point.changes for point in points}
    with closing(directory):
        if (
            directory.acquire_directory(options.resume, "sweep.json")
            and directory.read_sweep() != listing
        ):
            raise InputError(f"cannot resume {path}: the sweep has changed", code="spec_changed")
        directory.write_file("sweep.json", json.dumps(listing, indent=1))
        for point in points:
            if point.error:
                options.report_error(f"run {point}: {point.error}")
        with ThreadPoolExecutor(MAX_CONCURRENT_POINTS) as threads:
            return list(filter(None, (threads.map if options.cluster else map)(run_point, points)))
