"""Comparison of runs: side by side on one data set, or as ranked methods over several."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from evorun.errors import InputError
from evorun.formatting import format_list
from evorun.metrics import get_metric
from evorun.report.rank_tests import compute_ranks, describe_significance
from evorun.report.text_tables import (
    Block,
    TextTable,
    format_mean_and_std,
    format_score,
    to_markdown,
)
from evorun.storage.file_io import CorruptFileError
from evorun.storage.run_directory import RunDirectory

ROW_KEYS = ("repeat", "row", "actual", "time", "series", "step")  # in predictions.csv
# Runs that differ in these keys have incomparable scores.
SCORING_KEYS = ("data.weight", "data.sigma", "data.positive", "data.horizon", "quantile")
MAX_SETTING_LENGTH = 40  # characters of a setting in a table
SOURCE_KEYS = ("data.name", "data.path", "data.sheet", "data.target")
PRESET_KEYS = ["engine.kind", "engine.preset"]  # these determine many other keys' defaults
REPEAT_KEYS = ("seed", "repeats")  # runs that differ only in these are repeats of one method
TIE_DIGITS = 12  # scores equal to this many digits tie, regardless of summation order
COMPARED_METRICS = ("accuracy", "log_loss", "rmse", "mae")
MIN_LEAD_STANDARD_ERRORS = 2  # a smaller lead is reported as not significant


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """The parts of a finished run that a comparison needs."""

    name: str
    spec: dict[str, Any]  # by dotted keys
    scores: pd.DataFrame  # of the engine's model, a row per repeat
    selection: list[float]
    data_hash: str
    test_digest: bytes

    @staticmethod
    def from_directory(directory: RunDirectory, name: str) -> ScoredRun:
        metadata = directory.read_metadata()
        if metadata.status != "finished":
            message = f"{directory.path} has no scores: its status is {metadata.status!r}"
            raise InputError(message, code="run_not_finished")
        metrics = directory.read_metrics()
        return ScoredRun(
            name=name,
            spec=metadata.spec,
            scores=metrics[metrics.model == metadata.spec["engine.kind"]],
            selection=metadata.selection,
            data_hash=metadata.data_hash or str(directory.path),
            test_digest=_hash_test_rows(directory),
        )

    def format_metric(self, metric: str) -> str:
        return format_mean_and_std(self.scores[metric], metric) if metric in self.scores else ""

    def serialize_setting(self, key: str) -> str:
        """Return the value of `key` as JSON, which is hashable."""
        return json.dumps(self.spec.get(key))

    def format_setting(self, key: str) -> str:
        value = self.spec[key]
        text = value if isinstance(value, str) else json.dumps(value)
        return text if len(text) <= MAX_SETTING_LENGTH else "…" + text[1 - MAX_SETTING_LENGTH :]


def _hash_test_rows(directory: RunDirectory) -> bytes:
    """Return a digest of the test rows' identities and targets."""
    rows = directory.read_table("predictions.csv", usecols=lambda key: key in ROW_KEYS, dtype="str")
    if "actual" not in rows:
        raise CorruptFileError(directory.path / "predictions.csv", "it has no `actual` column")
    return hashlib.sha256(pd.util.hash_pandas_object(rows, index=False).to_numpy()).digest()


Groups = dict[str, list[ScoredRun]]  # by data set or method name


def group_by_data_set(runs: list[ScoredRun]) -> Groups:
    """Group the runs that share a source, a data hash or their test rows."""
    first_runs: dict[object, ScoredRun] = {}
    sets: dict[ScoredRun, list[ScoredRun]] = {}
    for run in runs:
        identifiers: list[object] = [run.data_hash, run.test_digest]
        if run.spec.get("data.name") or run.spec.get("data.path"):
            identifiers.append(tuple(map(run.serialize_setting, SOURCE_KEYS)))
        first = next((first_runs[key] for key in identifiers if key in first_runs), run)
        first_runs |= dict.fromkeys(identifiers, first)
        sets.setdefault(first, []).append(run)
    return _map_groups(map(_format_source, sets), sets.values())


def assign_methods(sets: Groups) -> dict[ScoredRun, str]:
    """Return each run's method, named by the keys that distinguish it.

    Keys outside `engine` count only if they differ within a data set, since each data set has its
    own columns, metric and split.
    """
    runs = [run for group in sets.values() for run in group]
    all_keys = dict.fromkeys(key for run in runs for key in run.spec if key not in REPEAT_KEYS)
    engine_keys = [key for key in all_keys if key.startswith("engine.")]
    partitions = [part for group in sets.values() for part in _group_by_keys(group, engine_keys)]
    other_keys = []
    for key in all_keys:
        if any(_find_varying_keys(group, [key]) for group in partitions):
            other_keys.append(key)
            partitions = [part for group in partitions for part in _group_by_keys(group, [key])]
    preset_keys = _find_varying_keys(runs, PRESET_KEYS)
    groups, names = [], []
    for same_preset in _group_by_keys(runs, PRESET_KEYS):
        keys = [*preset_keys, *_find_varying_keys(same_preset, engine_keys), *other_keys]
        for group in _group_by_keys(same_preset, keys):
            settings = (f"{k}={group[0].format_setting(k)}" for k in keys if k in group[0].spec)
            groups.append(group)
            names.append(", ".join(settings))
    return {run: name for name, group in _map_groups(names, groups).items() for run in group}


def compare_methods(sets: Groups, method: dict[ScoredRun, str]) -> list[Block]:
    names = list(dict.fromkeys(method.values()))
    cells = [["data set", "metric", *names]]
    notes = ["Test scores, as the mean over each set's repeats."]
    losses = {}
    for name, runs in sets.items():
        metric = runs[0].spec["metric"]
        by_method = {label: [run for run in runs if method[run] == label] for label in names}
        scores = pd.Series([_compute_mean_score(by_method[key], metric) for key in names], names)
        cells.append([name, metric, *(format_score(score, metric) for score in scores)])
        if reason := _find_exclusion_reason(by_method, scores):
            notes.append(f"{name} is excluded from the ranks: {reason}.")
        else:
            losses[name] = scores if get_metric(metric).lower_is_better else 1 - scores
    if mixed := [name for name in losses if _find_varying_keys(sets[name], ["metric"])]:
        notes.append(f"On {format_list(mixed)}, not every method optimized the metric shown.")
    blocks: list[Block] = [TextTable(cells, text_column_count=2), "\n".join(notes)]
    if not losses:
        return [*blocks, "No data set can be ranked."]
    table = pd.DataFrame(losses).T
    ranks = compute_ranks(table).sort_values("mean rank", kind="stable")
    rows = [[name, f"{rank:.2f}", *map(str, counts)] for name, rank, *counts in ranks.itertuples()]
    return [*blocks, TextTable([["method", *ranks.columns], *rows]), describe_significance(table)]


def _compute_mean_score(runs: list[ScoredRun], metric: str) -> float:
    """Return the mean over all repeats, or NaN if any lacks `metric`."""
    if not runs:
        return float("nan")
    scores = pd.concat([run.scores.reindex(columns=[metric]) for run in runs])[metric]
    return float(f"{scores.mean(skipna=False):.{TIE_DIGITS}g}")


def _find_exclusion_reason(by_method: Groups, scores: pd.Series) -> str | None:
    """Return why a data set's `scores` cannot be ranked, or None."""
    if unscored := list(scores.index[scores.isna()]):
        return f"it has no score for {' or '.join(unscored)}"
    if len({tuple(sorted(run.test_digest for run in group)) for group in by_method.values()}) > 1:
        return "its runs have different test rows. Use the same `split`, `seed` and `repeats`"
    runs = [run for group in by_method.values() for run in group]
    difference = _find_scoring_difference(runs)
    return f"its runs differ in {difference}" if difference else None


def _find_scoring_difference(runs: list[ScoredRun]) -> str | None:
    """Describe a key that gives the scores of `runs` different meanings, if there is one."""
    if keys := _find_varying_keys(runs, SCORING_KEYS):
        return keys[0]
    shortest_seasons = {np.min(run.spec.get("data.season") or 0) for run in runs}
    if len(shortest_seasons) > 1 and any(run.spec["metric"] == "mase" for run in runs):
        return "data.season, which sets the scale of mase. Use `metric: mae`"
    return None


def _find_varying_keys(runs: list[ScoredRun], keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len(_group_by_keys(runs, [key])) > 1]


def _group_by_keys(runs: list[ScoredRun], keys: list[str]) -> list[list[ScoredRun]]:
    groups: dict[tuple[str, ...], list[ScoredRun]] = {}
    for run in runs:
        groups.setdefault(tuple(map(run.serialize_setting, keys)), []).append(run)
    return list(groups.values())


def _format_source(run: ScoredRun) -> str:
    name, path, sheet, target = map(run.spec.get, SOURCE_KEYS)
    parts = [name or PurePath(str(path or "")).name, sheet, target]
    return ": ".join(str(part) for part in parts if part)


def _map_groups(names: Iterable[str], groups: Iterable[list[ScoredRun]]) -> Groups:
    """Map `names` to `groups`. A duplicate name is qualified with its first run's name."""
    pairs = list(zip(names, groups, strict=True))
    counts = Counter(name for name, _ in pairs)
    return {f"{name} ({runs[0].name})" if counts[name] > 1 else name: runs for name, runs in pairs}


def compare_runs(directories: list[RunDirectory]) -> list[Block]:
    """Rank the methods if they meet on several data sets, and else list a row per run."""
    names = [directory.path.name for directory in directories]
    if len(set(names)) < len(names):
        names = [str(directory.path) for directory in directories]
    runs = list(map(ScoredRun.from_directory, directories, names, strict=True))
    sets = group_by_data_set(runs)
    if len(sets) > 1:
        method = assign_methods(sets)
        if any(len({method[run] for run in group}) > 1 for group in sets.values()):
            return compare_methods(sets, method)
    return compare_side_by_side(runs)


def write_sweep_report(path: Path, directories: list[RunDirectory]) -> list[Block]:
    """Write `sweep.md` for the finished runs in `directories`, and return its blocks."""
    if not directories:
        return []
    blocks = compare_runs(directories)
    RunDirectory(path).write_file("sweep.md", to_markdown(blocks))
    return blocks


def compare_side_by_side(runs: list[ScoredRun]) -> list[Block]:
    shared = [key for key in runs[0].spec if all(key in run.spec for run in runs)]
    keys = _find_varying_keys(runs, shared)
    columns = {"run": [run.name for run in runs]}
    columns |= {key: [run.format_setting(key) for run in runs] for key in keys}
    columns["n"] = [str(len(run.scores)) for run in runs]
    if has_selection := all(len(run.selection) == len(run.scores) for run in runs):
        selections = ((pd.Series(run.selection), run.spec["metric"]) for run in runs)
        columns["selection"] = [format_mean_and_std(*selection) for selection in selections]
    for metric in (*(run.spec["metric"] for run in runs), *COMPARED_METRICS):
        if any(metric in run.scores for run in runs):
            columns[metric] = [run.format_metric(metric) for run in runs]
    notes = ["Test scores, as mean ± standard deviation over n repeats."]
    if "1" in columns["n"]:
        notes.append("With one repeat, a small difference may be noise. Set `repeats`.")
    test_set = runs[0].test_digest, len(runs[0].scores)
    if others := [run.name for run in runs if (run.test_digest, len(run.scores)) != test_set]:
        notes.append(
            f"These scores cannot be compared: {others[0]} and {runs[0].name} have different test "
            "rows. Use the same data, `split`, `seed` and `repeats`."
        )
    elif difference := _find_scoring_difference(runs):
        notes.append(f"These scores cannot be compared: the runs differ in {difference}.")
    elif has_selection and len(runs) > 1:
        notes.append(_describe_winner(runs, keys))
    cells = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    return [TextTable(cells, text_column_count=1 + len(keys)), "\n".join(notes)]


def _describe_winner(runs: list[ScoredRun], varying_keys: list[str]) -> str:
    if conflicts := [key for key in varying_keys if key in ("metric", "split.selection")]:
        return f"No winner: the runs differ in {conflicts[0]}."
    metric = runs[0].spec["metric"]
    scores = np.array([run.selection for run in runs])
    losses = scores if get_metric(metric).lower_is_better else -scores
    best, second = np.argsort(losses.mean(1), kind="stable")[:2]
    lead = pd.Series(losses[second] - losses[best])
    text = f"Winner by {metric} on the selection rows: {runs[best].name}."
    if len(lead) > 1 and not lead.mean() > MIN_LEAD_STANDARD_ERRORS * lead.sem():
        text += f" Its lead over {runs[second].name} is not significant."
    return text
