"""The settings and cost estimates of the tree engine. This module does not import numba."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from evorun.base_settings import Settings
from evorun.formatting import suggest_option
from evorun.models.expression.operators import FUNCTIONS
from evorun.search.task_policy import PAPER_POLICY, TaskPolicy
from evorun.search.trees.templates import parse_template

OPERATOR_NAMES = ["add", "sub", "mul", "div", "sqrt", "power", *FUNCTIONS]
# sigmoid duplicates tanh, and threshold has no gradient.
DEFAULT_OPERATORS = frozenset(OPERATOR_NAMES) - {"sigmoid", "threshold"}
# The cost of selecting and finalizing one output's tree: a constant, plus a pass over the rows.
SECONDS_PER_OUTPUT = 0.014
SECONDS_PER_OUTPUT_ROW = 3.5e-6
MAX_TUNED_ROWS = 65_536  # more would not change the few weights of a tree
# A small sample is fitted on all rows, and its formula is selected by marginal likelihood.
MIN_SMALL_SAMPLE_ROWS = 4
MAX_SMALL_SAMPLE_ROWS = 49
MAX_CURVE_ROWS = 250  # the limit for a table of at most `MAX_CURVE_COLUMNS` inputs
MAX_CURVE_COLUMNS = 3

PRESET_DEFAULTS: dict[str, dict[str, Any]] = {
    "auto": {},
    "paper": {
        "population": 200,
        "generations": 300,
        "squashes": ["sigmoid", "threshold"],
        "tuning_steps": 10,
    },
}
PAPER_KEYS = (
    "squashes", "parents", "elite", "crossover_rate", "mutation_rate", "initial_depth",
    "initial_branching", "pi_share", "weight_limit", "step_range", "step_slope", "max_complexity",
)  # fmt: skip
AUTO_KEYS = ("max_weights", "template", "per_group", "noise")
TASK_POLICIES = {
    "auto": TaskPolicy(inapplicable_keys=PAPER_KEYS),
    "paper": replace(PAPER_POLICY, has_gmdh_baseline=True, inapplicable_keys=AUTO_KEYS),
}


class TreeForecastLog(Settings):
    """The work of a forecast whose budget limited its effects or its sample."""

    generations: int = Field(ge=0)
    """The number of completed generations."""
    origins: int = Field(ge=1)
    """The maximum number of sampled origins."""
    effect_stages: int | None = Field(default=None, ge=0)
    """The optional stages of the effects' fit, if the budget limited them."""


class TreeSettings(BaseModel):
    """Sigma-pi neural trees: one small formula."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    worker_modules: ClassVar[tuple[str, ...]] = ()  # it runs in threads

    kind: Literal["tree"] = "tree"
    """The engine."""
    preset: Literal["auto", "paper"] = "auto"
    """Sets the defaults, and how trees are mutated, tuned and selected."""
    population: int = Field(32, ge=2, le=100_000)
    """Offspring per generation."""
    generations: int | None = Field(None, ge=0, le=10_000_000)
    """Generations to run. Default: as many as the budget allows, or else set by the row count."""
    max_nodes: int = Field(50, ge=3, le=500)
    """Maximum number of units and inputs in a tree."""
    max_weights: int | None = Field(None, ge=2)
    """`auto`: maximum number of free weights in a tree."""
    operators: list[str] | None = None
    """`auto`: the operators allowed besides sums and products (`add`, `sub` and `mul`): `div`,
    `sqrt`, `power` (any exponent), `exp`, `log`, `sin`, `cos`, `tanh`, `bell`, `sigmoid` and
    `threshold`. Default: all but the last two."""
    squashes: list[Literal["linear", "sigmoid", "threshold", "tanh", "bell"]] | None = Field(
        None, min_length=1
    )
    """`paper`: the squashing functions of the units."""
    tuning_steps: int = Field(6, ge=0, le=100_000)
    """Tuning steps per offspring: Levenberg-Marquardt, or hill climbing under `paper`."""
    size_penalty: float = Field(1.0, ge=0)
    """A factor on the complexity term of the fitness."""
    parents: float = Field(0.2, gt=0, le=1)
    """`paper`: the fraction of trees selected as parents (the paper's tau)."""
    elite: int = Field(1, ge=1)
    """`paper`: the number of best trees that survive unchanged."""
    crossover_rate: float = Field(0.9, ge=0, le=1)
    """`paper`: the probability that an offspring takes a subtree from a second parent."""
    mutation_rate: float = Field(0.03, ge=0, le=1)
    """`paper`: the probability that a node changes its type or its input."""
    initial_depth: int = Field(4, ge=1, le=20)
    """`paper`: maximum layers of units in an initial tree."""
    initial_branching: int = Field(4, ge=1, le=20)
    """`paper`: maximum children of a unit in an initial tree."""
    pi_share: float = Field(0.5, ge=0, le=1)
    """`paper`: the fraction of new units that are pi units."""
    weight_limit: float = Field(10.0, gt=0)
    """`paper`: the maximum absolute value of a weight."""
    step_range: float = Field(2.0, gt=0)
    """`paper`: R in equation 1, the largest step."""
    step_slope: float = Field(16.0, ge=0)
    """`paper`: K in equation 1."""
    max_complexity: int | None = Field(None, ge=5)
    """`paper`: C_max in equation 2, and a limit on weights + units + layers. Default: three
    times `max_nodes`."""
    template: str | None = None
    """`auto`: a form to fit, such as `a * x / (b + x)`. Names that are not columns are constants.
    The model predicts with it, and the evolved formulas are shown beside it."""
    per_group: dict[str, Annotated[list[str], Field(min_length=1)]] = {}
    """`auto`: for a column, the template's constants that each of its levels has its own of, as in
    `{tree: [a]}`."""
    noise: Literal["auto", "additive", "proportional"] = "auto"
    """`auto`: whether errors are of one size, or grow with the target. Default: by likelihood."""
    work: list[int | TreeForecastLog] | None = None
    """Written by a run with a budget: the generations that each repeat finished."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return PRESET_DEFAULTS.get(str(values.get("preset")), {}) | values

    @field_validator("operators")
    @classmethod
    def _check_operators(cls, names: list[str] | None, info: ValidationInfo) -> list[str] | None:
        if names is not None and info.data.get("preset") == "paper":
            raise ValueError("`operators` applies only to preset `auto`. Use `squashes`")
        for name in names or []:
            if name not in OPERATOR_NAMES:
                suggestion = suggest_option(name, OPERATOR_NAMES)
                raise ValueError(f"unknown operator {name!r}. {suggestion}")
        return names

    @field_validator("template")
    @classmethod
    def _check_template(cls, text: str | None) -> str | None:
        if text is not None:
            parse_template(text)
        return text

    @field_validator("per_group")
    @classmethod
    def _check_per_group(cls, groups: dict[str, list[str]], info: ValidationInfo) -> Any:
        if groups and info.data.get("template", "invalid") is None:
            raise ValueError("`per_group` names constants of `template`, which is not set")
        return groups

    def fits_all_rows(self, row_count: int, column_count: int) -> bool:
        """Return whether independent rows of a numeric target are fitted without validation."""
        max_rows = MAX_CURVE_ROWS if column_count <= MAX_CURVE_COLUMNS else MAX_SMALL_SAMPLE_ROWS
        is_small = MIN_SMALL_SAMPLE_ROWS <= row_count <= max_rows
        return self.preset == "auto" and (is_small or self.is_parametric)

    @property
    def is_parametric(self) -> bool:
        """Whether a key requires a fit by likelihood, whatever the size of the table."""
        return self.template is not None or self.noise != "auto"

    @property
    def task_policy(self) -> TaskPolicy:
        return TASK_POLICIES[self.preset]

    @property
    def allowed_operators(self) -> frozenset[str]:
        return DEFAULT_OPERATORS if self.operators is None else frozenset(self.operators)

    def with_replay(self, repeat: int) -> Self:
        if self.work is None or repeat >= len(self.work):
            return self
        work = self.work[repeat]
        generations = work if isinstance(work, int) else work.generations
        return self.model_copy(update={"generations": generations})


def estimate_formula_seconds(output_count: int, row_count: int) -> float:
    """Return the minimum time needed after the search, which matters with many classes."""
    per_output = SECONDS_PER_OUTPUT + SECONDS_PER_OUTPUT_ROW * min(row_count, MAX_TUNED_ROWS)
    return output_count * per_output
