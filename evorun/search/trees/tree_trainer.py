"""Training and refitting with the neural-tree engine."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from textwrap import shorten
from typing import Any, ClassVar

import numpy as np

from evorun.data.schema.feature_schema import Schema
from evorun.losses import SquaredError
from evorun.models.expression.algebra import substitute_inputs
from evorun.models.expression.estimates import Estimates
from evorun.models.expression.expression_tree import (
    ExpressionNode,
    from_genome,
    negate_tree,
    to_genome,
)
from evorun.models.expression.tree_predictor import TreePredictor
from evorun.models.trainer_protocol import Dataset, TrainingResult
from evorun.runtime.lineage import Lineage
from evorun.runtime.search_context import SearchContext, create_rng
from evorun.search.trees.column_units import ColumnUnits
from evorun.search.trees.dimensions import DimensionalPrior
from evorun.search.trees.input_space import (
    MAX_LEVELS,
    EffectEncoder,
    InputSpace,
    TreeTargetScaling,
    transform_inputs,
)
from evorun.search.trees.monotone_trees import constrain_predictor, get_directions
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_hooks import TreeConverter, TreeHooks
from evorun.search.trees.tree_population import ParetoFront, Population
from evorun.search.trees.tree_preset import TreeProblem
from evorun.search.trees.tree_search import TREE_PRESETS, TreeSearch, load_kernels
from evorun.search.trees.tree_settings import MAX_TUNED_ROWS, TreeSettings

MAX_CELLS = 20_000_000  # rows * features
MAX_VALIDATION_ROWS = 20_000
MAX_LINEAGE_CHARACTERS = 160  # of a formula
ROW_STREAM = 1 << 30  # the key of the rows' random streams; no generation reaches it


@dataclass
class TreeTrainer:
    dataset: Dataset
    schema: Schema
    settings: TreeSettings
    seed: int
    repeat: int = 0
    keep_front: bool = True  # else the most accurate tree is selected, and no lineage is kept
    always_clip: bool = False  # also a tree that extrapolates well
    target_name: str = "y"
    has_sigma: bool = False  # the weights are 1 / `data.sigma` ** 2
    units: ColumnUnits | None = None

    encodes_effects: ClassVar[bool] = True

    def train(self, context: SearchContext) -> TrainingResult:
        self._create_preset(context)
        train_indices, validation_indices = self._split_rows()
        split = len(train_indices)
        problem, effects = self._build_problem(np.append(train_indices, validation_indices), split)
        train, validation = problem.data[:split], problem.data[split:]
        scored = validation if len(validation) else train
        y = self.dataset.target_data.y[validation_indices if len(validation) else train_indices]
        search, populations = self._run_search(train, scored, y, context)

        def select_front(output: int, trees: Population) -> ParetoFront:
            parts = train.select_output(output), validation.select_output(output)
            return search.preset.select_front(trees, *parts, self.space, len(populations) == 1)

        with ThreadPoolExecutor(context.jobs) as executor:
            self.fronts = list(executor.map(select_front, range(len(populations)), populations))
        predictor = self._build_predictor(self.fronts, problem, context)
        output = self._restore_selected_trees(predictor).predict(problem.x[split:])
        predictor = _finalize_predictor(predictor, effects, problem)
        predictor = self._attach_units(predictor, self.schema)
        return self._build_result(search, predictor, validation_indices, output)

    def refit(
        self, result: TrainingResult, dataset: Dataset, schema: Schema, context: SearchContext
    ) -> tuple[TreePredictor, Any]:
        """Fit the same trees to `dataset`. Preset `auto` also adds new levels that clearly help."""
        row_indices = self._sample_rows(np.arange(len(dataset.target_data.y)))
        problem, constants, effects = self._map_problem(dataset, schema, row_indices)
        old_count = len(self.space.inputs)
        fitters = TreeFitter.create_per_output(problem.data, self.settings, problem.space)
        fronts = []
        for front, fitter in zip(self.fronts, fitters, strict=True):
            trees = (substitute_inputs(from_genome(genome), constants) for genome in front.genomes)
            front = replace(front, genomes=list(map(to_genome, trees)))
            fronts.append(self.preset.refit_front(front, fitter, old_count))
        predictor = self._build_predictor(fronts, problem, context)
        predictor = _finalize_predictor(predictor, effects, problem)
        return self._attach_units(predictor, schema), result.replay_log

    def _create_preset(self, context: SearchContext) -> None:
        with context.budget.charge_startup():
            load_kernels(self.settings.preset, context)
        settings = self.settings.with_replay(self.repeat)
        self.preset = TREE_PRESETS[settings.preset](settings, self.keep_front, self.always_clip)

    def _run_search(
        self, train: TreeData, scored: TreeData, y: np.ndarray, context: SearchContext
    ) -> tuple[TreeSearch, list[Population]]:
        """A user's fitness sees the rows `scored`, whose target in user units is `y`."""
        self.converter = TreeConverter(
            self.schema, self.space, self.scaling, self.preset.has_powers
        )
        hooks = TreeHooks(context.hooks, self.converter, train, scored, y)
        mutation = None if context.hooks.mutation is None else hooks.mutate_tree
        has_user_fitness = context.hooks.fitness is not None
        preset = replace(self.preset, mutation=mutation, has_user_fitness=has_user_fitness)
        finalize_count = 2 if self.dataset.refit_row_count else 1
        search = TreeSearch(preset, train, self.space, self.seed, context, finalize_count, hooks)
        return search, search.run()

    def _build_result(
        self, search: TreeSearch, predictor: TreePredictor, indices: np.ndarray, output: np.ndarray
    ) -> TrainingResult:
        """`output` holds the validation predictions of the rows `indices`."""
        decision = None
        if len(indices):
            validation_target = self.dataset.target_data.select_rows(indices)
            decision = validation_target.tune_decision(self.dataset.metric, output)
        generation_count = len(search.history) - 1
        is_complete = generation_count or self.preset.settings.generations == 0
        return TrainingResult(
            predictor,
            decision,
            indices,
            output,
            search.history,
            generation_count,
            shortfall=not (is_complete or search.stopped_by_callback),
            lineage=self._format_lineage(search.lineage, self.converter),
        )

    def _map_problem(
        self, dataset: Dataset, schema: Schema, row_indices: np.ndarray
    ) -> tuple[TreeProblem, dict[int, ExpressionNode], dict[int, np.ndarray]]:
        """Return a refit's problem, the constants that replace lost inputs, and the effects."""
        x, effects = self.encoder.encode_rows(schema, dataset, row_indices, len(row_indices))
        old, new = map(self.encoder.to_numeric_schema, (self.schema, schema))
        targets = self._encode_targets(dataset, row_indices)
        space, constants = self.space.map_to_schema(old, new, x, targets)
        space = self.preset.get_refit_space(space, len(self.space.inputs), x)
        space = replace(space, directions=get_directions(schema))
        return self._scale_rows(dataset, row_indices, x, space), constants, effects

    def _attach_units(self, predictor: TreePredictor, schema: Schema) -> TreePredictor:
        estimates = predictor.estimates
        if self.dataset.is_recursive:  # its output may be a difference, with its own intervals
            estimates = [replace(part, noise=None) for part in estimates]
        if self.units:
            estimates = [self._attach_constant_units(part, predictor, schema) for part in estimates]
        return replace(predictor, estimates=estimates)

    def _attach_constant_units(
        self, estimates: Estimates, predictor: TreePredictor, schema: Schema
    ) -> Estimates:
        assert self.units
        tree_units = self.units.to_tree_units(predictor.inputs, schema)
        units = tree_units.infer_constant_units(from_genome(estimates.nodes))
        parameters = [  # an exponent is a pure number
            replace(parameter, unit=self.units.format_unit(units[index]) if index in units else "")
            for parameter, index in zip(estimates.parameters, estimates.indices, strict=True)
        ]
        return replace(estimates, parameters=parameters)

    def _split_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the training indices in random order, and the sorted validation indices."""
        size, row_count = self.dataset.validation_size, len(self.dataset.target_data.y)
        train, validation = np.arange(row_count), np.empty(0, int)
        if size != 0 or self.preset.requires_validation:
            size = size or min(max(1, round(row_count / 5)), MAX_VALIDATION_ROWS)
            rng = create_rng(self.seed, ROW_STREAM)
            train, validation = self.dataset.splitter.split_holdout(size, rng)
        validation = self._sample_rows(validation)[:MAX_VALIDATION_ROWS]
        return self._sample_rows(train), np.sort(validation)

    def _sample_rows(self, row_indices: np.ndarray) -> np.ndarray:
        max_rows = min(MAX_TUNED_ROWS, max(2048, MAX_CELLS // len(self.schema.features)))
        return create_rng(self.seed, ROW_STREAM, 1).permutation(row_indices)[:max_rows]

    def _build_problem(
        self, row_indices: np.ndarray, train_count: int
    ) -> tuple[TreeProblem, dict[int, np.ndarray]]:
        """Fit `encoder`, `scaling` and `space`. Also return the effects by feature index."""
        dataset, schema, target_data = self.dataset, self.schema, self.dataset.target_data
        names = {f.column.name for f in schema.features if f.level_count > MAX_LEVELS}
        # With over two classes, a level has no single effect.
        uses_effects = (
            self.encodes_effects and self.preset.encodes_effects and target_data.class_count <= 2
        )
        self.encoder = EffectEncoder(frozenset(names if uses_effects else ()), self.seed)
        x, effects = self.encoder.encode_rows(schema, dataset, row_indices, train_count)
        self.scaling = TreeTargetScaling()
        if not target_data.class_count:
            self.scaling = self.preset.fit_scaling(target_data.y[row_indices], target_data.loss)
        targets = self._encode_targets(dataset, row_indices[:train_count])
        self.space = self.preset.build_space(self.encoder.to_numeric_schema(schema), x, targets)
        if self.units:
            units = self.units.to_tree_units(self.space.inputs, schema, as_dimensions=True)
            dimensions = DimensionalPrior(units, self.space.uncentered)
            self.space = replace(self.space, dimensions=dimensions)
        self.space = replace(self.space, directions=get_directions(schema))
        return self._scale_rows(dataset, row_indices, x, self.space), effects

    def _encode_targets(self, dataset: Dataset, row_indices: np.ndarray) -> np.ndarray:
        """Return one column per tree: the scaled target, or a class indicator."""
        y, class_count = dataset.target_data.y[row_indices, None], dataset.target_data.class_count
        if class_count:
            return 1.0 * (y == np.arange(1 if class_count == 2 else 0, class_count))
        return (y - self.scaling.center) / self.scaling.scale

    def _scale_rows(
        self, dataset: Dataset, row_indices: np.ndarray, x: np.ndarray, space: InputSpace
    ) -> TreeProblem:
        loss, weight = dataset.target_data.loss, dataset.target_data.weight
        if not (self.preset.fits_any_loss or loss.is_classification):
            loss = SquaredError()
        weight = np.ones(len(x)) if weight is None else weight[row_indices]
        y = self._encode_targets(dataset, row_indices)
        data = TreeData(transform_inputs(space.inputs, x), y, weight, loss).clip_extreme_targets()
        if self.preset.adapts_search and loss == SquaredError():
            data = replace(data.with_weights(weight), is_noise_known=self.has_sigma)
        return TreeProblem(x, data, space, self.scaling)

    def _build_predictor(
        self, fronts: list[ParetoFront], problem: TreeProblem, context: SearchContext
    ) -> TreePredictor:
        with ThreadPoolExecutor(context.jobs) as executor:
            predictor = self.preset.build_predictor(fronts, problem, executor)
        return predictor if self.keep_front else replace(predictor, fronts=[])

    def _restore_selected_trees(self, predictor: TreePredictor) -> TreePredictor:
        """Return the selected trees as they were before they saw the validation rows."""
        if not predictor.in_user_units:
            return predictor
        roots = [from_genome(front.genomes[front.selected_index]) for front in self.fronts]
        trees = [to_genome(self.scaling.to_user_units(root)).tolist() for root in roots]
        return replace(predictor, inputs=self.space.inputs, trees=trees)

    def _format_lineage(self, lineage: Lineage, converter: TreeConverter) -> Lineage:
        """Replace each best genome by its formula, which is too slow to do during the search."""
        if not self.keep_front:
            return Lineage()
        target_data = self.dataset.target_data
        is_negated = target_data.class_count == 2 and target_data.event_index == 0
        changes = []
        for change in lineage.changes:
            tree = from_genome(change["best"])
            formula = converter.format_tree(negate_tree(tree) if is_negated else tree)
            changes.append(change | {"best": shorten(formula, MAX_LINEAGE_CHARACTERS)})
        return replace(lineage, changes=changes)


def _finalize_predictor(
    predictor: TreePredictor, effects: dict[int, np.ndarray], problem: TreeProblem
) -> TreePredictor:
    """Return a predictor that takes category codes in place of effects, and obeys `monotone`."""
    inputs = [replace(old, effects=effects.get(old.feature_index)) for old in predictor.inputs]
    predictor = replace(predictor, inputs=inputs)
    return constrain_predictor(predictor, problem.x, problem.space.directions, may_reselect=True)
