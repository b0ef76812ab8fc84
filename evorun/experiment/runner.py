"""Execution of a run: its repeats, locally or on a cluster, and the directory that they fill."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from evorun.errors import InputError, Interrupted, RunError
from evorun.experiment.repeat_results import RepeatCheckpoint, summarize_results, write_results
from evorun.experiment.spec import Spec, flatten_settings
from evorun.experiment.yaml_io import to_yaml
from evorun.formatting import format_list, suggest_option
from evorun.runtime.budget import Budget, compute_min_work_seconds
from evorun.runtime.process_pool import Workers
from evorun.runtime.search_context import (
    POLL_SECONDS,
    Record,
    SearchContext,
    State,
    ignore_value,
)
from evorun.runtime.user_hooks import Hooks
from evorun.storage import model_io
from evorun.storage.checkpoints import suppress_invalid_state
from evorun.storage.fit_cache import FitCache
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.base_task import Task, TaskResult
from evorun.tasks.key_scopes import KeyScope, get_key_scopes
from evorun.tasks.provenance import record_provenance
from evorun.tasks.run_metadata import RunMetadata
from evorun.tasks.table_loader import Table
from evorun.tasks.task_factory import create_task, is_forecast
from evorun.version import get_versions

SAVING_SECONDS = 0.3  # reserved from the first repeat's budget for the model and the report
BUDGET_KEY = "budget.seconds"
PRETRAINED_KEY = "engine.pretrained"
HASHED_KEYS = ("data.path", "data.test_path")  # a file may move, since its content is compared


@dataclass(frozen=True)
class Experiment:
    """A spec and its task."""

    spec: Spec  # with every default resolved
    task: Task
    key_scopes: list[KeyScope]  # a sweep checks those of all its runs together

    @staticmethod
    def from_spec(spec: Spec, table: Table, allow: Iterable[str] = ()) -> Experiment:
        task = create_task(spec, table, allow)
        if unknown := set(spec.expect) - set(task.score_names):
            name = min(unknown)
            message = f"this task has no score {name!r}. {suggest_option(name, task.score_names)}"
            raise InputError(message, ("expect", name), code="unknown_score")
        scopes = get_key_scopes(spec, table.data, is_forecast=is_forecast(spec, table))
        return Experiment(spec.model_copy(update=dict(task.settings)), task, scopes)


@dataclass
class RunOptions:
    jobs: int = 1
    resume: bool = False
    spec_file: Path | None = None  # recorded, so that no output ever replaces it
    hooks: Hooks = field(default_factory=Hooks)
    cluster: Callable[[], Workers] | None = None
    whole_repeats: bool = False  # on a cluster, send each repeat, not each fit
    publish: Callable[[RunDirectory], None] = ignore_value  # adds the tables and the report
    report_progress: Callable[[Record], None] = ignore_value
    announce: Callable[[str], None] = ignore_value
    report_error: Callable[[str], None] = ignore_value  # for a sweep's failed run
    is_stopped: Callable[[], bool] = lambda: False
    start_time: float = field(default_factory=time.monotonic)  # the first budget counts from here


class FinishedRepeat(NamedTuple):
    repeat: int
    outcome: TaskResult
    result: RepeatCheckpoint | None  # None after an interrupt


def run_experiment(experiment: Experiment, path: Path, options: RunOptions) -> RunDirectory:
    directory = RunDirectory(path)
    task = experiment.task
    if options.hooks.get_names() and not task.supports_hooks:
        message = "`mutation`, `fitness` and `callback` do not apply to a forecast"
        raise InputError(message, code="hooks_not_supported")
    metadata = RunMetadata(
        status="running",
        versions=get_versions(),
        data_hash=task.table.digest,
        provenance=record_provenance(task.table),
        spec_file=str(options.spec_file.resolve()) if options.spec_file else None,
        spec=flatten_settings(experiment.spec.model_dump(mode="json")),
        notes=task.notes,
        warnings=task.warnings,
        hooks=options.hooks.get_names(),
    )
    with closing(directory):
        if directory.acquire_directory(options.resume):
            previous = directory.read_metadata()
            is_extension = _has_larger_budget(experiment.spec, previous)
            _check_resumable(previous, experiment, path, is_extension)
            if previous.status == "finished" and not is_extension:
                options.announce(f"{path} has already finished.")
                return directory
            if previous.hooks != metadata.hooks:
                message = f"cannot resume {path}: the hooks have changed"
                raise InputError(message, code="hooks_changed")
            if previous.format < model_io.FORMAT_VERSION:
                options.announce(f"{path} has an older format, so the run restarts.")
                directory.checkpoints.delete_all()
            elif is_extension and experiment.spec.split.folds:  # each fold gets the larger budget
                directory.checkpoints.delete_all()
            elif is_extension:
                directory.checkpoints.extend_searches()
        model_io.check_destination(path / "model")
        directory.write_metadata(metadata)
        try:
            _run_pending_repeats(experiment, directory, metadata, options)
        except BaseException as error:
            final_status = {"status": "failed", "error": str(error)}
            if isinstance(error, Interrupted | KeyboardInterrupt):
                final_status = {"status": "interrupted"}
            with suppress(OSError):
                directory.write_metadata(metadata.model_copy(update=final_status))
                directory.checkpoints.flush_pending()
            raise
        if experiment.spec.budget.seconds:
            directory.checkpoints.delete_results()
        else:
            directory.checkpoints.delete_all()
    return directory


def _has_larger_budget(spec: Spec, previous: RunMetadata) -> bool:
    seconds = previous.spec.get(BUDGET_KEY)
    return isinstance(seconds, int | float) and seconds < (spec.budget.seconds or 0)


def _is_same_pretrained(old: object, new: object) -> bool:
    """A run's `spec.yaml` has its sources as a list, and each hub name with its commit."""
    old_sources, new_sources = (item if isinstance(item, list) else [item] for item in (old, new))
    return len(old_sources) == len(new_sources) and all(
        source in (pinned, str(pinned).partition("@")[0])
        for source, pinned in zip(old_sources, new_sources, strict=True)
    )


def _check_resumable(
    previous: RunMetadata, experiment: Experiment, path: Path, is_extension: bool
) -> None:
    spec, old_settings = experiment.spec, previous.spec
    if is_extension:
        old_settings = old_settings | {BUDGET_KEY: spec.budget.seconds}
    new_settings = flatten_settings(spec.model_dump(mode="json"))
    explicit_settings = flatten_settings(spec.model_dump(mode="json", exclude_defaults=True))
    # A key that was added in a later version is no change while it has its default.
    keys = [key for key in old_settings | explicit_settings if key not in HASHED_KEYS]
    if _is_same_pretrained(old_settings.get(PRETRAINED_KEY), new_settings.get(PRETRAINED_KEY)):
        keys = [key for key in keys if key != PRETRAINED_KEY]
    if changed := [key for key in keys if old_settings.get(key) != new_settings.get(key)]:
        message = f"cannot resume {path}: the spec has changed ({format_list(changed)})"
        raise InputError(message, code="spec_changed")
    is_current = previous.format == model_io.FORMAT_VERSION  # each format has its own digest
    if is_current and previous.data_hash != experiment.task.table.digest:
        raise InputError(f"cannot resume {path}: the data has changed", code="data_changed")


def _run_pending_repeats(
    experiment: Experiment, directory: RunDirectory, metadata: RunMetadata, options: RunOptions
) -> None:
    """Run the repeats that have no checkpointed result, and write the results."""
    is_resumed = directory.checkpoints.path.exists()
    directory.write_file("spec.yaml", to_yaml(experiment.spec.model_dump(mode="json")))
    results = _collect_results(experiment, directory, options)
    if is_resumed:
        with suppress_invalid_state():
            return _write_finished_run(
                experiment.spec, results, directory, metadata=metadata, options=options
            )
        options.announce(f"{directory.checkpoints.path} is invalid, so the run restarts.")
        directory.checkpoints.delete_all()
        results = _collect_results(experiment, directory, options)
    return _write_finished_run(
        experiment.spec, results, directory, metadata=metadata, options=options
    )


def _write_finished_run(
    spec: Spec,
    results: list[RepeatCheckpoint],
    directory: RunDirectory,
    *,
    metadata: RunMetadata,
    options: RunOptions,
) -> None:
    seconds = time.monotonic() - options.start_time
    write_results(spec, results, directory)
    metadata = summarize_results(spec, results, metadata, seconds)
    directory.write_metadata(metadata)
    options.publish(directory)
    directory.write_metadata(metadata.model_copy(update={"status": "finished"}))


def _compute_repeat_seconds(spec: Spec, repeat: int, startup_seconds: float = 0.0) -> float | None:
    """Return the repeat's time limit, or None if it has no budget or is replayed."""
    budget = spec.budget.seconds
    if budget is None or repeat * (spec.split.folds or 1) < len(spec.engine.work or []):
        return None
    remaining = budget - startup_seconds - (SAVING_SECONDS if repeat == 0 else 0)
    return max(remaining, compute_min_work_seconds(budget))


def _collect_results(
    experiment: Experiment, directory: RunDirectory, options: RunOptions
) -> list[RepeatCheckpoint]:
    repeats = range(experiment.spec.repeats)
    results = {
        repeat: RepeatCheckpoint.from_state(directory.checkpoints.load_state(f"result-{repeat}"))
        for repeat in repeats
    }
    if not _has_model(directory):
        results[0] = None
    pending_repeats = [repeat for repeat in repeats if results[repeat] is None]
    sends_fits = experiment.task.uses_workers and len(repeats) == 1
    if options.cluster and (options.whole_repeats or not sends_fits):
        finished_repeats = _run_on_cluster(experiment, pending_repeats, options)
    else:
        finished_repeats = _run_locally(experiment, pending_repeats, directory, options)
    for repeat, outcome, result in finished_repeats:
        _save_model(outcome, directory)
        if result is None:
            raise Interrupted
        results[repeat] = result
        directory.checkpoints.save(f"result-{repeat}", result.get_state())
    return [result for result in results.values() if result]


def _has_model(directory: RunDirectory) -> bool:
    try:
        model_io.load_without_estimators(directory.path)
    except InputError:
        return False
    return True


def _save_model(outcome: TaskResult, directory: RunDirectory) -> None:
    """Save the model, unless it is from an interrupted search and worse than the saved one."""
    if outcome.model is None:
        return
    previous_loss = directory.checkpoints.load_state("saved-model").get("validation_loss")
    is_worse = isinstance(previous_loss, float) and previous_loss < outcome.validation_loss
    if outcome.scores is None and is_worse and _has_model(directory):
        return
    model_io.save_model(outcome.model, directory.path / "model")
    directory.checkpoints.save("saved-model", {"validation_loss": float(outcome.validation_loss)})


def _run_locally(
    experiment: Experiment, pending_repeats: list[int], directory: RunDirectory, options: RunOptions
) -> Iterator[FinishedRepeat]:
    cache = FitCache()
    min_work_seconds = compute_min_work_seconds(experiment.spec.budget.seconds or 0)

    def run_from_state(repeat: int, startup_seconds: float, state: State) -> FinishedRepeat:
        seconds = _compute_repeat_seconds(experiment.spec, repeat, startup_seconds)
        elapsed = state.get("elapsed", 0.0)
        context = SearchContext(
            jobs=options.jobs,
            budget=Budget(seconds, elapsed=elapsed, min_work_seconds=min_work_seconds),
            workers=options.cluster() if options.cluster else None,
            cache=cache,
            state=state,
            save_state=partial(directory.checkpoints.save_throttled, f"search-{repeat}"),
            on_progress=lambda record: options.report_progress(record | {"repeat": repeat}),
            notify_user=options.announce,
            is_stopped=options.is_stopped,
            hooks=options.hooks,
        )
        return _run_repeat(experiment.task, repeat, context)

    for repeat in pending_repeats:
        if options.is_stopped():
            raise Interrupted
        is_first = repeat == pending_repeats[0]
        startup_seconds = time.monotonic() - options.start_time if is_first else 0
        search = partial(run_from_state, repeat, startup_seconds)
        yield directory.checkpoints.resume_search(f"search-{repeat}", search, options.announce)


def _run_on_cluster(
    experiment: Experiment, pending_repeats: list[int], options: RunOptions
) -> Iterator[FinishedRepeat]:
    assert options.cluster
    with closing(options.cluster()) as workers:
        table = workers.share_value(experiment.task.table)
        task = copy.copy(experiment.task)
        del task.table  # shared by a sweep's runs, so it is sent separately
        repeat_by_call = {}
        for repeat in pending_repeats:
            seconds = _compute_repeat_seconds(experiment.spec, repeat)
            call_id = workers.submit(_run_remote_repeat, table, task, repeat, seconds)
            repeat_by_call[call_id] = repeat
        while repeat_by_call:
            if options.is_stopped():
                raise Interrupted
            for call_result in workers.collect_results(POLL_SECONDS):
                repeat = repeat_by_call.pop(call_result.call_id)
                if call_result.error:
                    message = f"repeat {repeat + 1} failed on the cluster: {call_result.error}"
                    raise RunError(message, code="cluster_failure")
                if history := call_result.value.result.history:
                    options.report_progress(history[-1] | {"repeat": repeat})
                yield call_result.value


def _run_remote_repeat(
    table: Table, task: Task, repeat: int, seconds: float | None
) -> FinishedRepeat:
    task.table = table
    return _run_repeat(task, repeat, SearchContext(budget=Budget(seconds), cache=FitCache()))


def _run_repeat(task: Task, repeat: int, context: SearchContext) -> FinishedRepeat:
    outcome = task.run(repeat, context)
    if outcome.scores is None:
        return FinishedRepeat(repeat, outcome, None)
    result = RepeatCheckpoint.from_scores(outcome.scores, repeat, context.budget.elapsed_seconds)
    return FinishedRepeat(repeat, outcome, result)
