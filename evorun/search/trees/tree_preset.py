"""The contract of a tree preset: all that differs between `auto` and `paper` in training."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from evorun.data.schema.feature_schema import Schema
from evorun.losses import Loss
from evorun.models.expression.expression_tree import ExpressionNode
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.search.trees.input_space import InputSpace, TreeTargetScaling
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_population import ParetoFront, Population, TreeOffspring, UserMutation
from evorun.search.trees.tree_settings import TreeSettings


@dataclass(frozen=True)
class TreeProblem:
    """All rows that a model is fitted to, and the scaling of their inputs and target."""

    x: np.ndarray  # the encoded features
    data: TreeData
    space: InputSpace
    scaling: TreeTargetScaling


@dataclass(frozen=True)
class TreePreset(ABC):
    settings: TreeSettings
    prefer_short: bool = True  # else the most accurate tree is selected, and no others are kept
    always_clip: bool = False
    mutation: UserMutation | None = None
    has_user_fitness: bool = False
    seeds: tuple[ExpressionNode, ...] | None = None  # fitted forms of science; None: fit them

    batch_size: ClassVar[int]  # offspring per random stream, and per thread task
    has_powers: ClassVar[bool]
    encodes_effects: ClassVar[bool]  # of categories with over `MAX_LEVELS` levels
    requires_validation: ClassVar[bool]  # also with `split.validation: 0`
    fits_any_loss: ClassVar[bool]  # else a numeric target is fitted by squared error
    adapts_search: ClassVar[bool]  # it reweights the rows, and ends early after an exact fit

    @abstractmethod
    def fit_scaling(self, y: np.ndarray, loss: Loss) -> TreeTargetScaling:
        """Return the scaling of a numeric target."""

    @abstractmethod
    def build_space(self, schema: Schema, x: np.ndarray, targets: np.ndarray) -> InputSpace:
        """`targets` belong to the training rows, which come first in `x`."""

    @abstractmethod
    def get_row_limit(self, generation: int) -> int: ...

    @abstractmethod
    def create_population(self, fitter: TreeFitter, rng: Generator) -> list[TreeOffspring]: ...

    def iter_seeds(
        self, parents: Population, fitter: TreeFitter, rng: Generator, generation: int
    ) -> Iterator[list[TreeOffspring]]:
        """Yield the extra offspring of `generation`. The search may time out between two lists."""
        return iter(())

    @abstractmethod
    def select_parents(self, trees: Population) -> tuple[Population, Population]:
        """Return the parents, and the trees that survive into the next generation."""

    @abstractmethod
    def make_offspring(
        self, parents: Population, count: int, fitter: TreeFitter, rng: Generator, generation: int
    ) -> list[TreeOffspring]: ...

    @abstractmethod
    def select_front(
        self,
        trees: Population,
        train: TreeData,
        validation: TreeData,
        space: InputSpace,
        is_single: bool,
    ) -> ParetoFront:
        """Select among one output's final trees. `is_single` says that it is the only output."""

    def get_refit_space(self, space: InputSpace, old_count: int, x: np.ndarray) -> InputSpace:
        """Return the inputs of a refit. Those of `space` from `old_count` on are new."""
        return space

    @abstractmethod
    def refit_front(self, front: ParetoFront, fitter: TreeFitter, old_count: int) -> ParetoFront:
        """Carry the front over to the rows and inputs of `fitter`."""

    @abstractmethod
    def build_predictor(
        self, fronts: list[ParetoFront], problem: TreeProblem, executor: Executor
    ) -> TreePredictor: ...
