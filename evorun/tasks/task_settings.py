"""The spec keys that define a task."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from evorun.base_settings import Settings
from evorun.data.data_settings import DataSettings, SplitSettings
from evorun.errors import InputError
from evorun.formatting import suggest_option
from evorun.metrics import METRICS, list_metrics
from evorun.models.prediction import DEFAULT_LEVEL
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.search.trees.tree_settings import TreeSettings

EngineSettings = EdgeSettings | TreeSettings
ERROR_TYPES = ("false_negative", "false_positive")


class TaskSettings(Settings):
    data: DataSettings
    """The table or series."""
    engine: Annotated[EngineSettings, Field(discriminator="kind")]
    """`kind: edge` or `kind: tree`, and its settings."""
    split: SplitSettings = Field(default_factory=SplitSettings)
    """How rows are held out."""
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed of all random streams."""
    metric: Literal[*METRICS] | None = None  # type: ignore[valid-type]
    """What the search optimises. Default: `log_loss` for classes (`accuracy` under EDGE's `paper`),
    `rmse` for numbers (`poisson` with `data.exposure`) and `mase` for forecasts."""
    quantile: float | None = Field(None, gt=0, lt=1)
    """For `metric: pinball`: the fraction of true values that should lie below the prediction."""
    threshold: float | None = Field(None, gt=0, lt=1)
    """The probability above which the positive of two classes is predicted. Default: from `costs`,
    or the optimum of a label metric, or 0.5, which `auto` may lower for a rare class."""
    costs: dict[str, float | dict[str, float]] | None = Field(None, min_length=1)
    """`false_negative` and `false_positive`, or costs by actual class and then by predicted class.
    An unlisted error costs 1. Each row gets the class of minimum expected cost."""
    level: float = Field(DEFAULT_LEVEL, gt=0, lt=1)
    """The fraction of true values that an interval should cover."""
    refit: bool | None = None
    """After scoring, refit the model on all rows. Default: under `auto`, on all rows but those
    of `data.test_path`; under `paper`, only for a series."""

    @model_validator(mode="after")
    def _apply_engine_keys_to_data(self) -> Self:
        """A column of `engine.per_group` is a category, and a template's data is a table."""
        if self.engine.kind == "tree" and self.engine.per_group:
            kinds = dict.fromkeys(self.engine.per_group, "category") | self.data.columns
            self.data = self.data.model_copy(update={"columns": kinds})
        if self.engine.kind == "tree" and self.engine.is_parametric:
            self.data = self.data.model_copy()
            self.data._has_table_engine = True
        return self

    @field_validator("costs", mode="before")
    @classmethod
    def _convert_keys_to_strings(cls, costs: Any) -> Any:
        """YAML parses a class name such as 1 as a number."""
        if not isinstance(costs, dict):
            return costs
        return {str(name): cls._convert_keys_to_strings(value) for name, value in costs.items()}

    @field_validator("costs")
    @classmethod
    def _validate_cost_format(cls, costs: dict[str, Any] | None) -> dict[str, Any] | None:
        scalar_keys = [name for name, cost in (costs or {}).items() if not isinstance(cost, dict)]
        for name in scalar_keys:
            if name not in ERROR_TYPES:
                raise ValueError(
                    f"{name!r} must be an error type, or a class with a cost per predicted class. "
                    f"{suggest_option(name, ERROR_TYPES)}"
                )
        if costs and 0 < len(scalar_keys) < len(costs):
            raise ValueError("costs must be keyed either by error type or by class")
        return costs


def check_metric(metric: str, options: Collection[str], subject: str) -> None:
    if metric not in options:
        message = f"{metric!r} does not apply to {subject}. {suggest_option(metric, options)}"
        raise InputError(message, ("metric",), code="invalid_metric")


def choose_metric(settings: TaskSettings, has_classes: bool) -> str:
    """Return a table's metric."""
    default = settings.engine.task_policy.class_metric if has_classes else "rmse"
    metric = settings.metric or ("poisson" if settings.data.exposure else default)
    options = list_metrics("classes" if has_classes else "numbers")
    check_metric(metric, options, "classes" if has_classes else "a table of numbers")
    return metric
