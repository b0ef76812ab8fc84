"""The task contract that the commands and the Python API depend on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from evorun.models.base_model import Model
from evorun.runtime.search_context import Record, SearchContext, create_rng
from evorun.tasks.run_metadata import Gain, RepeatMetadata
from evorun.tasks.table_loader import Table
from evorun.tasks.task_settings import TaskSettings


@dataclass(frozen=True)
class Scores:
    """The measurements of one repeat. Every field except `tables` is serializable by pydantic."""

    metrics: list[Record]  # `model` and its test scores: the engine's first, then each baseline's
    gain: Gain
    metadata: RepeatMetadata
    history: list[Record] = field(default_factory=list)
    failures: list[Record] = field(default_factory=list)
    work: list[Any] = field(default_factory=list)  # one `engine.work` entry per fold
    search_seconds: float = 0.0
    selection: float | None = None  # the score on the selection part
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # by file name


@dataclass(frozen=True)
class TaskResult:
    model: Model | None  # set for the first repeat only
    validation_loss: float  # ranks the models of interrupted runs
    scores: Scores | None = None  # None after an interrupt


class Task(ABC):
    """Settings bound to a table. The constructor validates all that it can without training."""

    settings: TaskSettings  # with all defaults resolved
    table: Table
    notes: list[str]  # decisions made about the data
    warnings: list[str]  # possible leakage
    score_names: list[str]
    uses_workers: bool = False  # a cluster can run single fits, not only whole repeats
    supports_hooks: bool = True  # mutation, fitness and callback hooks

    def derive_seed(self, repeat: int) -> int:
        return int(create_rng(self.settings.seed, repeat).integers(2**31))

    @property
    @abstractmethod
    def should_refit(self) -> bool:
        """Whether the selected model is refitted on more rows after it is scored."""

    @abstractmethod
    def run(self, repeat: int, context: SearchContext) -> TaskResult:
        """Train, score on the test rows and refit, within the budget of `context`."""
