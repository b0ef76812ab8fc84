"""The typed definition of `run.json`. Tasks produce these records, and `report` words them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from evorun.models.decision_policy import DecisionReason
from evorun.runtime.lineage import Lineage

# An alias is a documented JSON key.
ClassLabel = Annotated[str | None, Field(alias="class")]  # None for a numeric target
RowCount = Annotated[int, Field(alias="rows")]


class MetadataRecord(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_inf_nan="constants",
        defer_build=True,
    )


class Gain(MetadataRecord):
    """The gain over the best baseline, with its 95% interval. None where it is undefined."""

    baseline: str
    value: float | None
    low: float | None = None
    high: float | None = None


class DecisionSummary(MetadataRecord):
    """A binary classifier's threshold, and its confusion counts on the test rows."""

    positive: str
    threshold: float
    reason: DecisionReason
    prevalence: float  # of the positive class in the training rows
    true_positives: int
    false_positives: int
    false_negatives: int

    @property
    def predicted_positives(self) -> int:
        return self.true_positives + self.false_positives


class BacktestExtent(MetadataRecord):
    first_step: int
    last_step: int
    origin_count: int
    series_count: int


class RefitSummary(MetadataRecord):
    """How the saved model relates to the scored one. A forecast has no row counts."""

    status: Literal["refitted", "out_of_time", "not_refitted", "leave_one_out"]
    training_row_count: int | None = None
    refit_row_count: int | None = None


class Undercoverage(MetadataRecord):
    """Intervals that covered significantly fewer test rows than their level."""

    coverage: float
    factor: float | None  # of the width, to reach the level; infinite if the width is 0
    is_widened: bool = False  # in the saved model


class Effect(MetadataRecord):
    """Partial dependence on one column."""

    column: str
    kind: str
    values: list[float] | list[str]
    curves: dict[str, list[float]]  # by class or target name, in descending order of range
    error: float = 0.0  # bounds the sampling error


class Segment(MetadataRecord):
    column: str
    segment: str
    row_count: RowCount
    error: float


class SegmentErrors(MetadataRecord):
    measure: str
    overall: float
    worst: list[Segment]


class WordEffect(MetadataRecord):
    column: str
    word: str
    row_count: RowCount
    effect: float
    label: ClassLabel


class Contribution(MetadataRecord):
    column: str
    value: str
    contribution: float


class RowExplanation(MetadataRecord):
    """`base`, the `parts` and `rest` sum to `total`, which is the model's output."""

    row: int
    reason: Annotated[Literal["highest", "lowest", "worst error"], Field(alias="why")]
    actual: float | str
    label: ClassLabel
    base: float
    total: float
    parts: list[Contribution]
    rest: float


class SegmentTotals(MetadataRecord):
    """Weighted sums over some test rows. `low` to `high` is the 95% interval of `actual`."""

    label: str
    row_count: RowCount
    size: Annotated[float, Field(gt=0)]  # the sum of the exposures, or else of the weights
    actual: float
    expected: float
    low: float | None = None
    high: float | None = None


class ActualExpected(MetadataRecord):
    total: SegmentTotals
    deciles: list[SegmentTotals]
    factors: dict[str, list[SegmentTotals]]  # by column, the most important first


class Insights(MetadataRecord):
    actual_expected: ActualExpected | None = None  # only for a count or an amount
    importance: dict[str, float] = {}
    importance_error: float | None = None
    effects: list[Effect] = []
    segments: SegmentErrors | None = None
    words: list[WordEffect] = []
    explained: list[RowExplanation] = []


class RepeatMetadata(Insights):
    """What a task reports about one repeat. `run.json` keeps the first repeat's."""

    test_row_count: int = 0
    backtest: BacktestExtent | None = None  # only for a forecast
    decision: DecisionSummary | None = None
    node_scores: list[float] = []  # each member's test accuracy or RMSE
    lineage: Lineage = Field(default_factory=Lineage)
    is_fallback: bool = False  # the budget or the data allowed no search
    refit: RefitSummary | None = None
    undercoverage: Undercoverage | None = None


class FitFailure(MetadataRecord, extra="allow"):
    model: str
    error: str


class MissedBound(MetadataRecord):
    """A bound under `expect` that the mean test score violates."""

    metric: str
    value: float
    kind: Literal["min", "max"]
    bound: float


class Timings(MetadataRecord):
    seconds: float
    search_seconds: list[float]  # per repeat
    repeat_seconds: list[float]


class SourceFile(MetadataRecord):
    name: str
    sha256: str | None  # None for a directory or a pipe


class Provenance(MetadataRecord):
    started: str  # ISO 8601, in UTC
    python_version: str
    row_count: RowCount
    files: list[SourceFile]


class RunMetadata(RepeatMetadata):
    format: int = 0  # this and `files` are set on writing
    files: list[str] | None = None  # None in format 1
    status: Literal["running", "finished", "interrupted", "failed"]
    error: str | None = None
    spec: dict[str, Any]  # by dotted key
    spec_file: str | None = None
    versions: dict[str, str] = {}
    data_hash: str | None = None
    provenance: Provenance | None = None  # None up to evorun 0.2.0
    hooks: dict[str, str] = {}
    notes: list[str] = []
    warnings: list[str] = []
    gains: list[Gain] = []  # per repeat
    selection: list[float] = []  # per repeat: the score on the selection rows
    missed: list[MissedBound] = []
    failures: list[FitFailure] = []
    timings: Timings | None = None

    @model_validator(mode="after")
    def _require_results(self) -> Self:
        has_spec = isinstance(self.spec.get("metric"), str)
        has_spec &= self.spec.get("engine.kind") in ("edge", "tree")
        if self.status == "finished" and not (has_spec and self.gains and self.timings):
            raise ValueError("a finished run needs gains, timings, a metric and an engine kind")
        return self
