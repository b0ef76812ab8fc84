"""The runs that a spec defines: one, or a sweep. Shared by the command and `evorun.run`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from evorun.experiment import runner, sweep
from evorun.experiment.runner import Experiment
from evorun.experiment.spec_document import SpecDocument
from evorun.runtime.process_pool import start_workers
from evorun.storage.run_directory import RunDirectory, find_latest_run_path, generate_run_path
from evorun.tasks.key_scopes import check_key_scopes
from evorun.tasks.table_budget import check_run_budget
from evorun.tasks.table_loader import read_table
lazy from evorun.runtime.dask_backend import Cluster
lazy from evorun.tasks.forecast_budget import check_forecast_budget


class Plan:
    """The constructor reads the data and validates everything, but trains and writes nothing.

    `frame` replaces the spec's file. `jobs` local workers start while the data is read.
    """

    def __init__(
        self,
        document: SpecDocument,
        allow: Iterable[str] = (),
        *,
        frame: pd.DataFrame | None = None,
        jobs: int = 0,
    ) -> None:
        self._document = document
        spec = document.validate_spec()
        self._modules = spec.engine.worker_modules
        if jobs and self._modules and not spec.data.lags:  # a series is mostly fitted in threads
            start_workers(jobs, self._modules)
        with document.add_error_locations():
            self.points = sweep.expand_sweep(document, allow, frame) if spec.sweep else []
            checked = [point.experiment for point in self.points if point.experiment]
            if not checked:
                check_budget = check_forecast_budget if spec.data.series else check_run_budget
                check_cells = partial(check_budget, spec.budget.seconds, spec)
                table = read_table(spec.data, frame, check_cells)
                checked = [Experiment.from_spec(spec, table, allow)]
            scopes = [scope for experiment in checked for scope in experiment.key_scopes]
            check_key_scopes([scope for scope in scopes if not document.is_recorded(scope.key)])
        self.first_experiment = checked[0]  # of a sweep, the first valid one
        self.warnings = list(
            dict.fromkeys(text for experiment in checked for text in experiment.task.warnings)
        )

    def resolve_directory(self, out: Path | None, resume: bool) -> Path:
        """Return `out`, or else the spec's latest run if `resume`, or else a new path."""
        name = re.sub(r"[^\w.-]", "_", self._document.path.stem)
        return out or (find_latest_run_path(name) if resume else None) or generate_run_path(name)

    def run(
        self, directory: Path, options: runner.RunOptions, scheduler: str | None
    ) -> list[RunDirectory]:
        """Return the directories of the runs that finished."""
        if self._document.path.is_file():
            options = replace(options, spec_file=self._document.path)
        with (
            self._connect_cluster(options, scheduler) as options,
            self._document.add_error_locations(),
        ):
            if self.points:
                return sweep.run_sweep(self.points, directory, options)
            return [runner.run_experiment(self.first_experiment, directory, options)]

    @contextmanager
    def _connect_cluster(
        self, options: runner.RunOptions, scheduler: str | None
    ) -> Iterator[runner.RunOptions]:
        if scheduler is None:
            yield options
            return
        with Cluster(scheduler) as cluster:
            cluster.start_workers(self._modules)
            yield replace(options, cluster=cluster.create_workers)
