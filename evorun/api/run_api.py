"""`evorun.run` and its result, `Run`."""

import html
import os
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from evorun.data.readers.frames import as_frame
from evorun.errors import InputError
from evorun.experiment.plan import Plan
from evorun.experiment.runner import RunOptions
from evorun.experiment.spec_document import SpecDocument, convert_to_builtins
from evorun.formatting import format_number
from evorun.models.base_model import Model, warn_notice
from evorun.report.run_comparison import write_sweep_report
from evorun.report.run_report import write_report
from evorun.report.run_summary import describe_missed_bound
from evorun.runtime.process_pool import resolve_job_count
from evorun.runtime.user_hooks import Callback, Fitness, Hooks, Mutation
from evorun.search.leaderboard import FILE_NAME, TEXT_TYPES
from evorun.storage.model_io import load
from evorun.storage.run_directory import RunDirectory

REPR_MODELS = 7  # with a title, a header and the path, they make ten lines
REPR_METRICS = 4

PathLike = str | os.PathLike[str]


class Run:
    """A finished run. A notebook displays its report.

    Attributes
    ----------
    path : Path
        The run directory.
    metrics, predictions, leaderboard : DataFrame
        The contents of `metrics.csv`, `predictions.csv` and `leaderboard.csv`.
    model : Model
        The saved model, as returned by `evorun.load`.
    notes, missed : list of str
        The decisions made about the data, and the violated bounds under `expect`.
    """

    def __init__(self, directory: RunDirectory, allow: Iterable[str] = ()) -> None:
        self._directory = RunDirectory(directory.path.resolve())
        self._allow = list(allow)
        self.path = self._directory.path
        metadata = directory.read_metadata()
        self.notes = metadata.notes
        self.missed = list(map(describe_missed_bound, metadata.missed))

    @cached_property
    def metrics(self) -> pd.DataFrame:
        return self._directory.read_metrics()

    @cached_property
    def predictions(self) -> pd.DataFrame:
        kinds = {"series": "str"}
        if self.model.labels and self.model.classes_.dtype == object:
            kinds |= {"actual": "str", "prediction": "str"}
        return self._directory.read_table("predictions.csv", dtype=kinds)

    @cached_property
    def leaderboard(self) -> pd.DataFrame:
        return self._directory.read_table(FILE_NAME, dtype=TEXT_TYPES).fillna({"features": ""})

    @cached_property
    def model(self) -> Model:
        return load(self.path, self._allow)

    def __repr__(self) -> str:
        """Summarise the leading test scores, as means over the repeats, in at most ten lines."""
        means = self.metrics.drop(columns="repeat").groupby("model", sort=False).mean()
        spec = self._directory.read_metadata().spec
        names = [name for name in dict.fromkeys([spec["metric"], *means]) if name in means]
        table = means[names[:REPR_METRICS]].head(REPR_MODELS).rename_axis(None)
        scores = table.to_string(float_format=format_number, na_rep="")
        return f"Test scores for {spec['data.target']!r}\n{scores}\nSaved in {self.path}"

    def _repr_html_(self) -> str:
        page = html.escape(self._directory.read_text("report.html"))
        style = "width: 100%; height: 50em; border: 0"
        return f'<iframe sandbox srcdoc="{page}" style="{style}"></iframe>'


def run(
    spec: PathLike | Mapping[str, Any],
    data: Any = None,
    out: PathLike | None = None,
    *,
    jobs: int | None = None,
    resume: bool = False,
    scheduler: str | None = None,
    allow: Iterable[str] = (),
    mutation: Mutation | None = None,
    fitness: Fitness | None = None,
    callback: Callback | None = None,
) -> Run | list[Run]:
    """Train, score and write a run directory, as `evorun run` does.

    Parameters
    ----------
    spec : path or dict
        A YAML file, or the same keys as a dict. A dict's paths are relative to the cwd.
    data : DataFrame, optional
        A pandas, polars or Arrow table that replaces the spec's `data.path`.
    out : path, optional
        The run directory. By default, a new one under `results/runs`.
    jobs : int, optional
        Cores to use. By default, all.
    resume : bool
        Resume the run in `out`, or else this spec's latest run. A larger `budget.seconds`
        continues a finished run.
    scheduler : str, optional
        The address of a Dask scheduler to send work to.
    allow : list of str
        Modules whose estimators the spec may name.
    mutation, fitness, callback : callable, optional
        Search hooks, as for the estimators. Not supported for forecasts or with a `scheduler`.

    Returns
    -------
    Run, or a list of the finished runs of a sweep. Leaks, converted cells and violated `expect`
    bounds are emitted as `DataNotice` warnings.
    """
    start_time = time.monotonic()
    if isinstance(spec, Mapping):
        document = SpecDocument.from_mapping(spec)
    else:
        document = SpecDocument.from_file(Path(spec))
    if isinstance(data, str | os.PathLike):
        raise InputError(
            "`data` must be a frame. For a file, set `data.path`", code="invalid_value"
        )
    allow = [allow] if isinstance(allow, str) else list(allow)
    hooks = Hooks(mutation, fitness, callback)
    if hooks.get_names() and scheduler:
        raise InputError("hooks cannot be used with a `scheduler`", code="hooks_with_scheduler")
    cores = resolve_job_count(convert_to_builtins(jobs))
    frame = None if data is None else as_frame(data)
    plan = Plan(document, allow, frame=frame, jobs=0 if scheduler else cores)
    for text in [*plan.first_experiment.task.table.notices, *plan.warnings]:
        warn_notice(text)
    directory = plan.resolve_directory(None if out is None else Path(out), resume)
    options = RunOptions(
        cores,
        resume,
        hooks=hooks,
        publish=write_report,
        report_error=warn_notice,
        start_time=start_time,
    )
    directories = plan.run(directory, options, scheduler)
    runs = [Run(item, allow) for item in directories]
    for miss in (miss for item in runs for miss in item.missed):
        warn_notice(f"Missed: {miss}.")
    if not plan.points:
        return runs[0]
    write_sweep_report(directory, directories)
    return runs
