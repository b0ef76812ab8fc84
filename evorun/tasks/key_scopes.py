"""The conditions under which spec keys have an effect. Setting a key outside them is an error."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evorun.data.data_settings import DataSettings
from evorun.data.readers.table_reader import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from evorun.errors import InputError, Key
from evorun.search.trees.tree_settings import TASK_POLICIES
from evorun.tasks.task_settings import TaskSettings

DEFAULT_TEST_FRACTIONS = (0.1, 0.2)  # of any preset; a run's spec.yaml records its own
TOPOLOGY_KEYS = (
    "population", "elite", "fresh", "tournament", "crossover_rate", "mutations", "motifs",
    "min_trust",
)  # fmt: skip


@dataclass(frozen=True)
class KeyScope:
    """Whether one key applies to one run."""

    key: Key
    applies: bool
    condition: str  # completes the sentence "it applies only ..."
    is_set: bool  # to a value other than its default; a run's spec.yaml lists every default


def get_key_scopes(
    settings: TaskSettings, data: DataSettings, *, is_forecast: bool = False
) -> list[KeyScope]:
    """Return the scope of each conditional key of `settings`.

    `data` is `settings.data` with the inferred task and a named set's defaults filled in.
    """
    engine = settings.engine
    paths = (settings.data.path, settings.data.test_path)
    file_types = {_get_file_type(path) for path in paths if path}
    has_layout = bool(file_types - {"parquet"})
    has_classes = data.task == "classification"
    is_numeric_table = not (has_classes or data.lags)
    is_auto_tree = engine.kind == "tree" and engine.preset == "auto"
    rules: list[tuple[str, Sequence[str], bool, str]] = [
        ("data", ["sheet"], "workbook" in file_types, "to a workbook"),
        ("data", ["encoding"], "text" in file_types, "to a text file"),
        ("data", ["header", "header_rows"], has_layout, "to a text file or a workbook"),
        ("data", ["aggregate"], bool(data.resample), "together with `data.resample`"),
        ("data", ["exposure"], not has_classes, "to a target of numbers"),
        ("data", ["positive"], has_classes, "to a target of classes"),
        ("data", ["hierarchy"], is_forecast, "to a forecast of numbers under preset `auto`"),
        ("data", ["sigma"], is_numeric_table, "to a table with a target of numbers"),
        ("data", ["units"], is_numeric_table and is_auto_tree, "to a table's formula of numbers"),
        ("data", ["image"], not is_forecast, "to a table, not to a forecast"),
        ("data", ["monotone"], not data.lags, "to a table, not to a forecast or a lag model"),
        (
            "data",
            ["holidays", "static", "mask"],
            is_forecast,
            "to a forecast of numbers under `preset: auto`",
        ),
        ("", ["level"], not has_classes, "to a target of numbers"),
        ("split", ["validation", "fixed"], not is_forecast, "to a table, not to a forecast"),
        # A forecast's spec.yaml records the length of the test file under `split.test`.
        ("split", ["test"], is_forecast or not data.test_path, "without `data.test_path`"),
    ]
    if engine.kind == "tree":
        # A key applies if any of its rules does, so these keys get only one rule.
        excluded = [] if is_numeric_table else ["template", "per_group", "noise"]
        rules.append(("engine", excluded, False, "to a table with a target of numbers"))
        for preset, policy in TASK_POLICIES.items():
            keys = [key for key in policy.inapplicable_keys if key not in excluded]
            applies = policy != engine.task_policy
            rules.append(("engine", keys, applies, f"without `preset: {preset}`"))
    else:
        rules += [
            ("engine", ["pretrained"], not data.monotone, "without `data.monotone`"),
            ("engine", TOPOLOGY_KEYS, not engine.graph, "without `engine.graph`"),
            ("engine", ["trust_ratio"], not engine.schedule, "without `engine.schedule`"),
        ]
    scopes = []
    for section, names, applies, condition in rules:
        for name in names:
            key = (section, name) if section else (name,)
            value = getattr(getattr(settings, section) if section else settings, name)
            is_set = value != _get_default(settings, key)
            if key == ("split", "test") and value in DEFAULT_TEST_FRACTIONS:
                is_set = False
            scopes.append(KeyScope(key, applies, condition, is_set))
    return scopes


def check_key_scopes(scopes: Sequence[KeyScope]) -> None:
    """Raise InputError for a key that is set but applies to none of the runs in `scopes`."""
    applicable_keys = {scope.key for scope in scopes if scope.applies}
    for scope in scopes:
        if scope.is_set and scope.key not in applicable_keys:
            raise InputError(
                f"`{'.'.join(map(str, scope.key))}` has no effect here: it applies only "
                f"{scope.condition}. Remove it",
                scope.key,
                code="unused_key",
            )


def reset_unused_keys[T: TaskSettings](settings: T, scopes: Sequence[KeyScope]) -> T:
    """Return `settings` with each key that does not apply reset to its default."""
    for scope in scopes:
        if scope.is_set and not scope.applies:
            *section, name = map(str, scope.key)
            update = {name: _get_default(settings, scope.key)}
            if section:
                update = {section[0]: getattr(settings, section[0]).model_copy(update=update)}
            settings = settings.model_copy(update=update)
    return settings


def _get_default(settings: TaskSettings, key: Key) -> Any:
    """Return the default of `key`, under the engine's preset."""
    *section, name = map(str, key)
    if section == ["engine"]:
        return getattr(settings.engine.model_validate({"preset": settings.engine.preset}), name)
    parent = getattr(settings, section[0]) if section else settings
    return type(parent).model_fields[name].default


def _get_file_type(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES or path.is_dir():
        return "parquet"
    return "workbook" if suffix in WORKBOOK_SUFFIXES else "text"
