"""The spec's keys, which define its validation, error messages, JSON Schema and reference page."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field
from pydantic_core import ErrorDetails

from evorun.base_settings import Settings
from evorun.errors import Key
from evorun.formatting import suggest_option
from evorun.metrics import METRICS
from evorun.tasks.task_settings import TaskSettings

SCORE_NAMES = (
    *METRICS,
    "positive_recall",
    "cost",
    "off_by_1",
    "coverage",
    "interval_score",
    "gain_best",
    "gain_worst",
)


class BudgetSettings(Settings):
    """The time budget."""

    seconds: float | None = Field(default=None, gt=0)
    """For each repeat. Default: a fixed amount of work that suits the data's size."""


class ScoreBounds(Settings):
    """Limits on a test score's mean over the repeats."""

    min: float | None = None
    """The lower bound."""
    max: float | None = None
    """The upper bound."""


class Spec(TaskSettings):
    """An evorun experiment."""

    repeats: int = Field(1, ge=1, le=1000)
    """Each has its own split and seed. Tables show the mean and standard deviation."""
    budget: BudgetSettings = Field(default_factory=BudgetSettings)
    """The time budget."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Dotted keys, each with a list of values. Every combination is run. The key `data` takes a
    list of whole data sets, and `engine` one of whole engines."""
    expect: dict[Literal[SCORE_NAMES], ScoreBounds] = {}  # type: ignore[valid-type]
    """Bounds on test scores. A run that misses one exits with status 1."""


def flatten_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Return nested mappings with dotted keys, without the replay log `engine.work`."""
    if not isinstance(settings, dict) or not settings:
        return {prefix[:-1]: settings}
    sections = (flatten_settings(value, f"{prefix}{key}.") for key, value in settings.items())
    return {key: value for part in sections for key, value in part.items() if key != "engine.work"}


def describe_validation_error(error: ErrorDetails, values: Any) -> tuple[Key, str]:
    """Return the key at fault in `values`, and a message."""
    key, value = _resolve_location(error["loc"], values)
    name = ".".join(map(str, key))
    invalid_value = error["input"]
    match error["type"], error["loc"]:
        case "extra_forbidden", (*section, last):
            return key, f"unknown key {last!r}. {_format_key_hint(str(last), tuple(section))}"
        case "missing", (*_, last):
            message = f"`{last}` is missing"
            return (*key, last), f"{message} under {name}" if name else message
        case "union_tag_invalid" | "union_tag_not_found", _:
            kind = value.get("kind") if isinstance(value, dict) else value
            hint = suggest_option(kind, ["edge", "tree"])
            return (*key, "kind"), f"engine needs a `kind`. {hint}"
        case "literal_error", _:
            options = re.findall(r"'([^']*)'", expected := error["ctx"]["expected"])
            hint = suggest_option(invalid_value, options) if options else f"Choose {expected}."
            return key, f"{name} cannot be {invalid_value!r}. {hint}"
        case "value_error", _:
            return key, f"{name}: {error['ctx']['error']}"
    message = re.sub(r"a valid dictionary.*", "a mapping of keys", error["msg"])
    return key, f"{name}: {message[0].lower()}{message[1:]}, not {str(invalid_value)[:60]!r}"


def _resolve_location(location: Key, value: Any) -> tuple[Key, Any]:
    """Return the key and its value, without the union member names that pydantic inserts."""
    key: Key = ()
    for part in location:
        is_index = isinstance(value, list) and isinstance(part, int)
        if is_index or (isinstance(value, dict) and part in value):
            key = (*key, part)
            value = value[part]
    return key, value


def iter_sections(
    model: type[BaseModel] = Spec, path: Key = ()
) -> Iterator[tuple[Key, type[BaseModel]]]:
    """Yield the key and the class of each section of the spec."""

    def iter_models(annotation: Any) -> Iterator[type[BaseModel]]:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
        for argument in get_args(annotation):
            yield from iter_models(argument)

    yield path, model
    for name, info in model.model_fields.items():
        for child in iter_models(info.annotation):
            tag = (child.model_fields["kind"].default,) if name == "engine" else ()
            yield from iter_sections(child, (*path, name, *tag))


def _format_key_hint(name: str, path: Key) -> str:
    """Return a sentence with the section that has the key `name`, or else the closest key."""
    for section_key, model in iter_sections():
        if name not in model.model_fields:
            continue
        match section_key:
            case ():
                return "It belongs at the top level."
            case (section,):
                return f"It belongs under `{section}`."
            case ("engine", kind):
                return f"It belongs under `engine` with `kind: {kind}`."
    enclosing = [
        (section_key, model)
        for section_key, model in iter_sections()
        if all(part in path for part in section_key)
    ]
    innermost = max(enclosing, key=lambda pair: len(pair[0]))[1]
    return suggest_option(name, innermost.model_fields)
