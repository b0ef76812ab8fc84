"""The settings of the EDGE engine."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from evorun.base_settings import Settings
from evorun.errors import InputError, Key
from evorun.formatting import suggest_option
from evorun.models.ensemble_graph import MAX_UNROLL_COUNT
from evorun.search.edge import WORKER_MODULES, graph_variation
from evorun.search.edge.edge_presets import EDGE_PRESETS, EdgePreset
from evorun.search.edge.graph_variation import AUTO_MUTATIONS, GRAPH_MUTATIONS, build_network
from evorun.search.edge.reservoir import ModelSpace
from evorun.search.learner_config import LearnerConfig
from evorun.search.task_policy import TaskPolicy

MAX_GRAPH_NODES = 200
DEFAULT_MUTATIONS = [mutation.__name__ for mutation in AUTO_MUTATIONS]


class IntegerRange(Settings):
    """The integers from `min` to `max`, inclusive."""

    min: int = Field(ge=-(10**15))
    """The lower bound."""
    max: int = Field(le=10**15)
    """The upper bound."""

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min={self.min} exceeds max={self.max}")
        return self


class ModelSettings(Settings):
    """One model."""

    model: str
    """A family's name, or the dotted path of an estimator whose module is allowed."""
    settings: dict[str, Any] = {}
    """Fixed settings."""


class ReservoirEntry(ModelSettings):
    """A family in the Reservoir."""

    space: dict[str, Annotated[list[Any], Field(min_length=1)] | IntegerRange] = {}
    """For each setting, a list of values to choose from, or `{min: 1, max: 30}`."""

    def to_model_space(self) -> ModelSpace:
        space: dict[str, Sequence[Any]] = {}
        for name, values in self.space.items():
            space[name] = values if isinstance(values, list) else range(values.min, values.max + 1)
        return ModelSpace(self.model, space, self.settings)


def _expand_model_name(value: Any) -> Any:
    """Expand a bare name, such as `linear`, to `{model: linear}`."""
    return {"model": value} if isinstance(value, str) else value


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Source = Annotated[str, Field(min_length=1), BeforeValidator(_convert_path)]
NodeOrName = Annotated[
    ModelSettings, BeforeValidator(_expand_model_name, json_schema_input_type=ModelSettings | str)
]
EntryOrName = Annotated[
    ReservoirEntry, BeforeValidator(_expand_model_name, json_schema_input_type=ReservoirEntry | str)
]


class StaticGraph(Settings):
    """A graph with a fixed topology."""

    nodes: dict[str, NodeOrName] = Field(min_length=1, max_length=MAX_GRAPH_NODES)
    """Models by name."""
    edges: list[tuple[str, str]] = []
    """Pairs `[from, to]`. The sink is the node without successors, or else the last node."""

    @model_validator(mode="after")
    def _validate_edges(self) -> Self:
        for tail, head in self.edges:
            for name in (tail, head):
                if name not in self.nodes:
                    hint = suggest_option(name, self.nodes)
                    raise ValueError(f"`edges` has the unknown node {name!r}. {hint}")
            if tail == head:
                raise ValueError(f"`edges` has a self-loop at {tail!r}. Remove it")
        build_network(list(self.nodes), self.edges, width=1)
        return self

    def is_cyclic(self) -> bool:
        return bool(graph_variation.get_back_edges(build_network(list(self.nodes), self.edges, 1)))


class ForecasterLimits(Settings):
    """What the budget allowed a pretrained forecaster. An empty value is the default limit."""

    context_length: int | None = Field(default=None, ge=1)
    """The past steps that it reads."""
    validation_origins: int | None = Field(default=None, ge=0)
    """The origins that its weight was fitted on, or 0 if it was left out."""
    test_origins: int | None = Field(default=None, ge=1)
    """The origins of the backtest."""


class ForecastRefit(Settings):
    """The work of a forecast's refit."""

    members: list[LearnerConfig]
    """The models that were fitted."""


class ReplayLog(Settings):
    """The work that one repeat completed within its budget."""

    members: list[LearnerConfig]
    """The models that were fitted."""
    generations: int
    """The number of completed generations."""
    stale: list[int] = []
    """The graph's members if the refit timed out and was skipped; otherwise empty."""
    bagged: bool = False
    """Whether the refit trained boosting and networks once per fold."""
    pretrained: list[str] = []
    """The sources of `engine.pretrained`, with their commits."""
    forecaster: ForecasterLimits | None = None
    """The limits of a pretrained forecaster."""
    effect_stages: int | None = Field(default=None, ge=0)
    """The optional stages of a forecast's effects' fit, if the budget limited them."""
    refit: ForecastRefit | None = None
    """The work of a forecast's refit, if the budget made it differ from the search's."""


class EdgeSettings(Settings):
    """EDGE: a graph of models that trust each other."""

    worker_modules: ClassVar[tuple[str, ...]] = WORKER_MODULES

    kind: Literal["edge"] = "edge"
    """The engine."""
    preset: Literal["auto", "paper"] = "auto"
    """The source of the defaults. `auto` also calibrates, schedules fits and prunes."""
    reservoir: list[EntryOrName] | None = Field(None, min_length=1)
    """The models to draw from, as entries or bare names. Default: the preset's."""
    graph: StaticGraph | None = None
    """A static graph, in place of a Reservoir and topology steps."""
    pool_size: int | None = Field(None, ge=1, le=1000)
    """Maximum number of members to fit. Default: by the budget, or else by the data's size."""
    folds: int | None = Field(None, ge=1, le=100)
    """Folds for members' out-of-fold predictions. 1 is a single validation part. Default: 5, or
    one part for large data or when `split.validation` is given."""
    feature_search: bool = True
    """Under `auto`, [evolve features](features.md) for a table's members."""
    population: int = Field(6, ge=2, le=100_000)
    """Graphs in each generation."""
    generations: int = Field(8, ge=0, le=10_000_000)
    """Maximum number of steps, of both kinds."""
    elite: int = Field(2, ge=1)
    """Best graphs that survive unchanged (the paper's NElite)."""
    fresh: int = Field(0, ge=0)
    """New random graphs in each generation (the paper's NBottom)."""
    tournament: int = Field(3, ge=1, le=1000)
    """Graphs that compete to be a parent."""
    crossover_rate: float = Field(0.2, ge=0, le=1)
    """The probability that two parents are crossed before their children mutate."""
    mutations: list[Literal[tuple(GRAPH_MUTATIONS)]] = Field(DEFAULT_MUTATIONS, min_length=1)  # type: ignore[valid-type]
    """The mutations, all equally likely."""
    motifs: bool = False
    """Adds `swap_motifs` to the mutations: it exchanges two three-node subgraphs."""
    cycles: int = Field(0, ge=0, le=MAX_UNROLL_COUNT)
    """How often a cycle is unrolled. Above 0, `add_edge` and a static graph may create cycles."""
    trust_ratio: float = Field(1.0, ge=0, le=1000)
    """Trust steps for each topology step."""
    schedule: list[Literal["topology", "trust"]] | None = Field(None, min_length=1)
    """The kinds of step in order, repeated. It overrides `trust_ratio`."""
    min_trust: float = Field(0.02, ge=0, lt=1)
    """A trust step prunes edges below this fraction of a node's trust."""
    shrinkage: float = Field(1.0, ge=0)
    """A factor on the penalties that shrink trust towards equal weights."""
    node_penalty: float = Field(0.25, ge=0)
    """The penalty per node, in nats of log likelihood over all validation rows."""
    max_nodes: int = Field(32, ge=1, le=MAX_GRAPH_NODES)
    """Maximum number of nodes in a graph."""
    max_cost: float | None = Field(None, gt=0)
    """Maximum estimated microseconds to predict one row of a batch."""
    require: list[str] = []
    """Families that must appear in the graph."""
    forbid: list[str] = []
    """Families that are never fitted."""
    pretrained: Source | list[Source] | None = None
    """[Pretrained models](pretrained.md) to add as members: a text encoder, a model for tables or a
    forecaster. Each is a hub name, `name@revision`, or a directory relative to the spec."""
    work: list[ReplayLog] | None = None
    """Written by a run with a budget: each repeat's replay log."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if isinstance(values, dict) and (preset := EDGE_PRESETS.get(str(values.get("preset")))):
            return preset.default_settings | values
        return values

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if conflicts := set(self.require) & set(self.forbid):
            raise ValueError(f"{min(conflicts)!r} is both required and forbidden")
        if len(set(self.require)) > min(self.max_nodes, self.pool_size or MAX_GRAPH_NODES):
            raise ValueError("`require` lists more families than `max_nodes` or `pool_size` allows")
        if self.graph and self.reservoir:
            raise ValueError("set `graph` or `reservoir`, not both")
        if self.graph and self.graph.is_cyclic() and not self.cycles:
            raise ValueError("the graph has a cycle. Set `cycles` to its unroll count")
        return self

    @property
    def preset_config(self) -> EdgePreset:
        return EDGE_PRESETS[self.preset]

    @property
    def task_policy(self) -> TaskPolicy:
        return self.preset_config.task_policy

    @property
    def pretrained_sources(self) -> list[str]:
        return [self.pretrained] if isinstance(self.pretrained, str) else self.pretrained or []

    def list_pinned_sources(self, loaded: list[str]) -> list[str]:
        """Return `pretrained_sources`, with each hub name at its commit in `loaded`."""
        pinned = {name.partition("@")[0]: name for name in loaded if not Path(name).is_absolute()}
        return [pinned.get(source.partition("@")[0], source) for source in self.pretrained_sources]

    def list_mutations(self) -> list[str]:
        is_missing = self.motifs and "swap_motifs" not in self.mutations
        return [*self.mutations, "swap_motifs"] if is_missing else self.mutations

    def validate_constraints(self, models: Collection[str], families: Collection[str]) -> None:
        """Check `require` and `forbid` against the Reservoir's `models` and all `families`."""
        for rule, known in (("require", list(models)), ("forbid", [*models, *families])):
            for model in getattr(self, rule):
                if model not in known:
                    message = f"{model!r} is not in the Reservoir. {suggest_option(model, known)}"
                    raise InputError(message, ("engine", rule), code="unknown_model")
        if set(models) <= set(self.forbid):
            message = "`forbid` lists every model of the Reservoir. Remove one"
            raise InputError(message, ("engine", "forbid"), code="all_models_forbidden")

    def collect_models(self) -> dict[Key, ModelSettings | LearnerConfig]:
        """Return each entry, node and replayed member by spec key. No other model is imported."""
        models: dict[Key, ModelSettings | LearnerConfig] = {}
        for index, entry in enumerate(self.reservoir or []):
            models["reservoir", index] = entry
        for name, node in (self.graph.nodes if self.graph else {}).items():
            models["graph", "nodes", name] = node
        for repeat, work in enumerate(self.work or []):
            for index, member in enumerate(work.members):
                models["work", repeat, "members", index] = member
        return models

    def get_step_kind(self, generation: int) -> str:
        """Return "trust" or "topology" for a 1-based `generation`."""
        if self.graph:
            return "trust"
        if self.schedule:
            return self.schedule[(generation - 1) % len(self.schedule)]
        fraction = self.trust_ratio / (1 + self.trust_ratio)
        is_trust = int(generation * fraction) > int((generation - 1) * fraction)
        return "trust" if is_trust else "topology"
