"""Splits a table into folds as `split` specifies, and reports the rows that no split uses."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from evorun.data.data_settings import SplitSettings
from evorun.data.parsers.text_parser import format_cell
from evorun.data.schema import converters
from evorun.data.schema.column_formats import parse_times
from evorun.data.schema.target_column import TargetColumn
from evorun.data.splits import Splitter, encode_groups, rank_times
from evorun.data.time.lags import LagPlan
from evorun.errors import InputError
from evorun.formatting import format_count
from evorun.metrics import TargetData, create_loss
from evorun.models.trainer_protocol import Dataset
from evorun.runtime.search_context import create_rng
from evorun.tasks.column_roles import retype_features, screen_features
from evorun.tasks.decision_settings import create_policy, find_class_code, infer_positive_class
from evorun.tasks.exposure_training import convert_to_rates
from evorun.tasks.formula_training import check_unit_names, compute_row_weights
from evorun.tasks.monotone_settings import resolve_directions
from evorun.tasks.table_loader import Table
from evorun.tasks.task_settings import TaskSettings


@dataclass(frozen=True)
class Partition:
    """Row indices into the table."""

    labeled: np.ndarray  # rows with a target, before `split.end`
    train: np.ndarray
    test: np.ndarray
    selection: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    notes: list[str] = field(default_factory=list)  # about excluded rows


def resolve_split(split: SplitSettings, table: Table, test_fraction: float | None) -> SplitSettings:
    """Return `split` with its defaults filled in, validated against `table`."""
    data, kind, key = table.data, split.kind, ("split", "kind")
    has_time = bool(data.time or data.lags)
    if kind is None and has_time:
        kind = "time"
    elif kind is None:
        kind = "group" if data.group or table.training_duplicates.is_excessive else "random"
    if kind == "time" and not has_time:
        raise InputError("a time split requires `data.time`", key, code="missing_time")
    if kind != "time" and data.lags:
        message = f"a {kind} split would leak test values into the lags. Use `kind: time`"
        raise InputError(message, key, code="series_without_time_split")
    if kind == "random" and data.group:
        message = (
            f"a random split would put rows of one {data.group!r} on both sides. Remove "
            "`split.kind` to split by group, or remove `data.group`"
        )
        raise InputError(message, key, code="group_in_random_split")
    if kind == "group" and not data.group and not table.duplicates.count:
        raise InputError("a group split requires `data.group`", key, code="missing_group")
    update: dict[str, object] = {"kind": kind}
    for name in ("test", "validation", "end"):
        if isinstance(size := getattr(split, name), str) and (kind != "time" or not data.time):
            if not size.isdecimal() or not int(size):
                message = f"{size!r} is not a size, and a time requires a split on `data.time`"
                raise InputError(message, ("split", name), code="invalid_split_size")
            update[name] = int(size)
    if split.folds:
        _validate_folds(split, table)
    elif split.test is None:
        update["test"] = test_fraction
    return split.model_copy(update=update)


def _validate_folds(split: SplitSettings, table: Table) -> None:
    conflicts = {
        "`split.test`": split.test is not None,
        "`data.test_path`": table.test_file_row_count,
        "a count as `data.bins`; give the bin edges": isinstance(table.data.bins, int),
        "a time as `split.validation`; give a size": isinstance(split.validation, str),
    }
    for description, is_set in conflicts.items():
        if is_set:
            message = f"`split.folds` cannot be combined with {description}"
            raise InputError(message, ("split", "folds"), code="conflicting_split_keys")


@dataclass(frozen=True)
class TableSplitter:
    table: Table
    split: SplitSettings  # resolved

    def create_splitter(self) -> Splitter:
        table, data = self.table, self.table.data
        groups = times = None
        if data.group:
            groups = encode_groups(table.frame[data.group])
        elif self.split.kind == "group":
            groups = table.duplicates.group_codes
        if self.split.kind == "time":
            times = table.timeline.steps if table.timeline else rank_times(self._times)
        return Splitter(np.zeros(len(table.frame), int), groups, times, data.horizon)

    def get_labeled_indices(self) -> np.ndarray:
        has_target = self.table.frame[self.table.target.name].notna()
        return np.flatnonzero(has_target & self.get_end_mask())

    def split_folds(self, splitter: Splitter, rng: np.random.Generator) -> list[Partition]:
        """Remove the selection rows first, so that no fold tests on them."""
        base = self.split_selection(self._create_unsplit_partition(), splitter, rng)
        fold_count, indices = self.split.folds or 0, base.train
        folds = splitter.select_rows(indices).split_folds(fold_count, rng)
        if len(folds) < fold_count:
            units = {"time": "times in the later half", "group": "groups"}
            message = f"too few {units.get(self.split.kind or '', 'rows')} for {fold_count} folds"
            raise InputError(message, ("split", "folds"), code="too_few_rows")
        return [replace(base, train=indices[train], test=indices[test]) for train, test in folds]

    def split_test(self, splitter: Splitter, rng: np.random.Generator) -> Partition:
        base, file_count = self._create_unsplit_partition(), self.table.test_file_row_count
        labeled = base.labeled
        if file_count and not self.table.timeline:
            return self._split_by_file(splitter, labeled)
        if file_count:
            assert splitter.times is not None
            start = np.sort(splitter.times)[-file_count]
            train, test = splitter.select_rows(labeled).split_at_time(start)
        else:
            count = self.count_rows(self.split.test or 0, labeled, len(labeled), "test")
            train, test = splitter.select_rows(labeled).split_holdout(count, rng)
        notes = base.notes + self._describe_purged_rows(
            len(labeled) - len(train) - len(test), "test"
        )
        return replace(base, train=labeled[train], test=labeled[test], notes=notes)

    def split_selection(
        self, base: Partition, splitter: Splitter, rng: np.random.Generator
    ) -> Partition:
        """Return `base` with the selection rows, if any, moved out of the training rows."""
        if not self.split.selection:
            return base
        indices = base.train
        count = self.count_rows(self.split.selection, indices, len(base.labeled), "selection")
        train, selection = splitter.select_rows(indices).split_holdout(count, rng)
        purged_count = len(indices) - len(train) - len(selection)
        notes = base.notes + self._describe_purged_rows(purged_count, "selection")
        return replace(base, train=indices[train], selection=indices[selection], notes=notes)

    def count_validation_rows(self, partition: Partition) -> int | None:
        """Return the size of `split.validation`, or None to let the engine choose."""
        if not (size := self.split.validation):
            return None if size is None else 0
        return self.count_rows(size, partition.train, len(self.get_labeled_indices()), "validation")

    def _split_by_file(self, splitter: Splitter, labeled: np.ndarray) -> Partition:
        is_test = labeled >= len(splitter) - self.table.test_file_row_count
        train, test = labeled[~is_test], labeled[is_test]
        if self.table.data.group and splitter.groups is not None:
            if np.isin(splitter.groups[test], splitter.groups[train]).any():
                message = f"the training and test files share groups of {self.table.data.group!r}"
                raise InputError(message, ("data", "test_path"), code="group_in_both_files")
        return Partition(labeled, train, test)

    def _create_unsplit_partition(self) -> Partition:
        labeled, late_count = self.get_labeled_indices(), (~self.get_end_mask()).sum()
        note = f"Excluded {format_count(late_count, 'row')} at or after `split.end`."
        return Partition(labeled, labeled, labeled[:0], notes=[note] if late_count else [])

    def _describe_purged_rows(self, row_count: int, part: str) -> list[str]:
        """Return a note on the rows that a time split assigns to neither side."""
        data = self.table.data
        reasons = []
        if data.group:
            reasons.append(
                f"their {data.group!r} also has {part} rows, and a group never straddles a split "
                f"(to predict the future of known groups, remove `group`)"
            )
        if data.horizon > 1:
            reasons.append(f"their target lies after the origin of the first {part} forecast")
        rows = format_count(row_count, "earlier row")
        return [f"Excluded {rows} from training: {', or '.join(reasons)}."] if row_count else []

    def count_rows(self, size: float | str, indices: np.ndarray, total_count: int, key: str) -> int:
        """Return how many of `indices` are held out by `size`: a fraction, count or start time."""
        if isinstance(size, str):
            count = int((self._times.to_numpy()[indices] >= self._parse_time(size, key)).sum())
            max_count = len(indices) - 1
        else:
            count = round(size) if size >= 1 or not size else max(1, round(size * total_count))
            max_count = len(indices) - 2
        if not 0 < count <= max_count:
            message = (
                f"split.{key}={format_cell(size)} leaves no {'training' if count else key} rows"
            )
            raise InputError(message, ("split", key), code="empty_split")
        return count

    def get_end_mask(self) -> np.ndarray:
        """Return a mask of the rows before `split.end`. A count keeps the earliest whole steps."""
        end, timeline = self.split.end, self.table.timeline
        row_count = len(self.table.frame)
        if isinstance(end, str):
            return self._times.to_numpy() < self._parse_time(end, "end")
        if end is None or end >= row_count:
            return np.ones(row_count, bool)
        positions = timeline.steps if timeline else np.arange(row_count)
        return positions < np.partition(positions, end)[end]

    @property
    def _times(self) -> pd.Series:
        return self.table.frame[self.table.data.time_name]

    def _parse_time(self, text: str, key: str) -> np.generic:
        column_format = self.table.formats[str(self._times.name)]
        cell = pd.Series([text])
        columns = self.table.calendar.time_columns
        if columns and columns.is_code(text):
            parsed = columns.parse_times(cell.to_frame(self._times.name))
        elif column_format.kind == "date":
            parsed = parse_times(cell, replace(column_format, timezone=None)).local
        else:
            parsed = converters.to_numbers(cell).values
        if pd.isna(parsed[0]):
            message = f"{text!r} does not parse as a time of the data. Write dates as 2024-01-31"
            raise InputError(message, ("split", key), code="invalid_split_time")
        return parsed[0]


@dataclass(frozen=True)
class TableFold:
    dataset: Dataset  # all rows; its target is `actual - offset`, per unit of any exposure
    target: TargetColumn
    partition: Partition
    actual: np.ndarray
    offset: np.ndarray  # the base value, if the model predicts differences
    lags: LagPlan | None = None
    warnings: list[str] = field(default_factory=list)  # about the features in `dataset`

    def get_target_data(self, row_indices: np.ndarray) -> TargetData:
        """Return the target on its original scale, for scoring."""
        target_data = self.dataset.target_data.select_rows(row_indices)
        if exposure := self.dataset.exposure:
            target_data = replace(target_data, weight=exposure.select_rows(row_indices).weight)
        return replace(target_data, y=self.actual[row_indices])

    def get_exposure(self, row_indices: np.ndarray) -> np.ndarray | None:
        return None if self.dataset.exposure is None else self.dataset.exposure.values[row_indices]

    def restore_output(self, output: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Return a predictor's `output` for `row_indices` on the target's original scale."""
        if (exposure := self.get_exposure(row_indices)) is not None:
            output = output * exposure[:, None]
        return output + self.offset[row_indices, None]


def create_folds(
    table: Table, settings: TaskSettings, repeat: int, partition: Partition | None = None
) -> list[TableFold]:
    """Return the folds of `repeat`, or the one of `partition`, with the columns as features."""
    data, split, target = table.data, settings.split, table.target
    rng = create_rng(settings.seed, 0 if split.fixed else repeat, 1)
    table_splitter = TableSplitter(table, split)
    check_unit_names(data, [*table.frame, *data.drop])
    values = table.frame[target.name]
    splitter = table_splitter.create_splitter()
    # Equal-width bins would depend on test rows, so only given edges stratify the test split.
    if isinstance(data.bins, list):
        target = target.with_bins(data.bins, values.to_numpy())
    if target.classes:
        splitter = replace(splitter, strata=target.encode_values(values).clip(0))
    if partition:
        partitions = [partition]
    elif split.folds:
        partitions = table_splitter.split_folds(splitter, rng)
    else:
        partitions = [table_splitter.split_test(splitter, rng)]
    if data.bins:
        target = target.with_bins(data.bins, values.to_numpy()[partitions[0].train])
        splitter = replace(splitter, strata=target.encode_values(values))
    if not split.folds:
        partitions = [table_splitter.split_selection(partitions[0], splitter, rng)]

    assert settings.metric
    actual = target.encode_values(values)
    labeled = partitions[0].labeled
    training_y = actual[labeled if split.folds else partitions[0].train]
    weight = table.frame[data.weight].to_numpy(float) if data.weight else None
    target_data = TargetData(
        actual,
        create_loss(settings.metric, actual[labeled], len(target.classes), settings.quantile),
        weight=compute_row_weights(table.frame, data, weight),
        positive=_find_positive_code(data.positive, target.classes),
        event=infer_positive_class(settings, target.classes, training_y),
    )
    flags_rare = settings.engine.task_policy.flags_rare_class
    dataset = Dataset(
        table.frame[table.features],
        table.formats,
        target_data,
        splitter=splitter,
        metric=settings.metric,
        image=data.image,
        directions=resolve_directions(settings, table.features, target.classes, target_data),
        decision_policy=create_policy(settings, target.classes, target_data, flags_rare=flags_rare),
    )
    dataset = convert_to_rates(dataset, table.frame, data.exposure)
    offset = np.zeros_like(actual)
    folds = [TableFold(dataset, target, partition, actual, offset) for partition in partitions]
    return folds if data.lags else [_infer_features(fold, table) for fold in folds]


def _infer_features(fold: TableFold, table: Table) -> TableFold:
    """Return `fold` with the formats and the ID columns inferred from its training rows."""
    train, data = fold.partition.train, table.data
    cells, has_classes = table.retypable_cells, bool(fold.target.classes)
    frame, formats = retype_features(fold.dataset.frame, table.formats, cells, data, train)
    screening = screen_features(frame.iloc[train], formats, fold.actual[train], data, has_classes)
    partition = replace(fold.partition, notes=[*screening.notes, *fold.partition.notes])
    dataset = replace(fold.dataset, frame=frame.drop(columns=screening.dropped), formats=formats)
    return replace(fold, dataset=dataset, partition=partition, warnings=screening.warnings)


def _find_positive_code(label: str | None, classes: list[str]) -> int | None:
    if label is None:
        return None
    key = ("data", "positive")
    if len(classes) != 2:
        message = f"`positive` requires two classes, got {len(classes)}"
        raise InputError(message, key, code="not_binary")
    return find_class_code(label, classes, key)
