"""The generational loop, with one population of trees per output."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
from numba.core import event

from evorun.losses import SquaredError
from evorun.models.expression.expression_tree import validate_genome
from evorun.models.expression.tree_predictor import TreeInput
from evorun.runtime.lineage import Lineage
from evorun.runtime.search_context import Record, SearchContext, create_rng
from evorun.search.trees.auto_preset import AutoPreset
from evorun.search.trees.input_space import InputSpace, transform_inputs
from evorun.search.trees.kernel_marker import mark_kernels_cached
from evorun.search.trees.noise_weights import apply_noise_weights
from evorun.search.trees.paper_preset import PaperPreset
from evorun.search.trees.poles import is_admissible
from evorun.search.trees.tree_fitter import TreeData, TreeFitter
from evorun.search.trees.tree_hooks import TreeHooks
from evorun.search.trees.tree_population import (
    Population,
    TreeOffspring,
    deserialize_populations,
    get_fittest,
    serialize_populations,
)
from evorun.search.trees.tree_preset import TreePreset
from evorun.search.trees.tree_settings import MAX_TUNED_ROWS, TreeSettings, estimate_formula_seconds

MAX_STALLED_GENERATIONS = 200
EXACT_STALL_FACTOR = 0.15  # times nodes ** 2: the stall limit once a tree fits exactly
MIN_PROGRESS = 1e-4  # in the built-in fitness; a user's fitness has an unknown scale
FIRST_REWEIGHTING = 4  # a generation; the noise is refitted at each later power of two
FINALIZE_SECONDS = 0.1  # to select and finalize one output's trees, on few rows
TREE_PRESETS: dict[str, type[TreePreset]] = {"auto": AutoPreset, "paper": PaperPreset}


@dataclass
class TreeSearch:
    preset: TreePreset
    train: TreeData  # in random order, so that its first rows are a fair sample
    space: InputSpace
    seed: int
    context: SearchContext
    finalize_count: int = 1  # how often the trees will be finalized within the budget
    hooks: TreeHooks | None = None
    history: list[Record] = field(default_factory=list)
    lineage: Lineage = field(default_factory=Lineage)  # of the first output; `best` is a genome
    stopped_by_callback: bool = False
    _reference: np.ndarray | None = None  # the genome whose residuals set the row weights

    def run(self) -> list[Population]:
        jobs = 1 if self.preset.mutation else self.context.jobs  # a hook may not be thread-safe
        with ThreadPoolExecutor(jobs) as self._executor:
            populations = self._restore_populations() or self._create_populations()
            generation_seconds = 0.0
            for generation in itertools.count(len(self.history)):
                if self.hooks and self.hooks.user_hooks.callback is not None:
                    best = list(map(get_fittest, populations))
                    self.stopped_by_callback = self.hooks.should_stop(self.history[-1], best)
                if self.stopped_by_callback or self._is_finished(generation):
                    break
                start_seconds = self.context.budget.elapsed_seconds
                reserve_seconds = self._estimate_finalize_seconds(generation_seconds)
                if not (evolved := self._run_generation(populations, generation, reserve_seconds)):
                    break
                # Seeds make a few generations much slower than the others.
                seconds = self.context.budget.elapsed_seconds - start_seconds
                generation_seconds = min(seconds, 2 * generation_seconds or seconds)
                populations = evolved
                self._record_generation(populations)
            return populations

    def _run_generation(
        self, populations: list[Population], generation: int, reserve_seconds: float
    ) -> list[Population] | None:
        """Return the next populations, or None on timeout. Each batch has its own random stream."""
        if self.context.get_remaining_seconds() < reserve_seconds:
            return None
        populations = self._update_rows(populations, generation)
        parents, survivors = zip(*map(self.preset.select_parents, populations), strict=True)
        size, batch_size = self.preset.settings.population, self.preset.batch_size

        def make_batch(output: int, start: int) -> list[TreeOffspring]:
            if self.context.get_remaining_seconds() < reserve_seconds:
                return []
            rng = create_rng(self.seed, generation, output, start)
            count, fitter = min(batch_size, size - start), self._fitters[output]
            return self.preset.make_offspring(parents[output], count, fitter, rng, generation)

        outputs, starts = range(len(populations)), range(0, size, batch_size)
        batches = [self._executor.map(partial(make_batch, output), starts) for output in outputs]
        offspring = [list(itertools.chain(*output_batches)) for output_batches in batches]
        if any(len(children) < size for children in offspring):
            return None
        for output, fitter in enumerate(self._fitters):
            rng = create_rng(self.seed, generation, output, size)
            for seeds in self.preset.iter_seeds(parents[output], fitter, rng, generation):
                offspring[output] += seeds
                if self.context.get_remaining_seconds() < reserve_seconds:
                    return None
        return list(map(self._merge_offspring, outputs, survivors, offspring, strict=True))

    def _merge_offspring(
        self, output: int, survivors: Population, offspring: list[TreeOffspring]
    ) -> Population:
        """Return an output's next population, and credit a new best tree to its operator."""
        trees = [child.individual for child in offspring if child.individual]
        trees = self._apply_user_fitness(output, trees)
        if output == 0:
            self.lineage.count_children(child.operator for child in offspring)
            best = get_fittest([*survivors, *trees])
            if best in trees:
                self.lineage.record_best(
                    len(self.history),
                    [child.operator for child in offspring if child.individual][trees.index(best)],
                    fitness=float(best.fitness),
                    gain=float(get_fittest(survivors).fitness - best.fitness) if survivors else 0.0,
                    nodes=len(best.genome),
                    best=best.genome.tolist(),
                )
        return [*survivors, *trees]

    def _apply_user_fitness(self, output: int, trees: Population) -> Population:
        if self.hooks and self.preset.has_user_fitness:
            return [self.hooks.score_individual(tree, output) for tree in trees]
        return trees

    def _update_rows(self, populations: list[Population], generation: int) -> list[Population]:
        """Rescore the trees if `generation` has more rows, or other row weights."""
        previous, is_single = self._fitters[0].data, len(populations) == 1
        has_grown = len(previous) < min(len(self.train), self.preset.get_row_limit(generation))
        is_due = generation >= FIRST_REWEIGHTING and generation.bit_count() == 1
        if not (has_grown or (self.preset.adapts_search and is_due and is_single)):
            return populations
        self._reference = get_fittest(populations[0]).genome if is_single else None
        self._create_fitters(generation)
        if np.array_equal(previous.weight, self._fitters[0].data.weight):
            return populations
        rescored = self._executor.map(_rescore_population, populations, self._fitters)
        return list(itertools.starmap(self._apply_user_fitness, enumerate(rescored)))

    def _create_fitters(self, generation: int) -> None:
        data = self.train[: self.preset.get_row_limit(generation)]
        self._fitters = TreeFitter.create_per_output(data, self.preset.settings, self.space)
        if self._reference is not None:
            self._fitters = [apply_noise_weights(self._fitters[0], self._reference)]

    def _create_populations(self) -> list[Population]:
        self._create_fitters(0)
        rngs = [create_rng(self.seed, 0, output) for output in range(len(self._fitters))]
        initial = self._executor.map(self.preset.create_population, self._fitters, rngs)
        populations = [self._merge_offspring(k, [], trees) for k, trees in enumerate(initial)]
        self._record_generation(populations)
        return populations

    def _restore_populations(self) -> list[Population]:
        state, input_count = self.context.state, len(self.space.inputs)
        if "history" not in state:
            return []
        populations = deserialize_populations(state, input_count, self.preset.settings.max_nodes)
        if len(populations) != self.train.y.shape[1] or not all(populations):
            raise ValueError("the checkpoint must have one non-empty population per output")
        self.history = state["history"]
        self.lineage = Lineage(**state["lineage"])
        self._reference = state.get("reference")
        if self._reference is not None:
            validate_genome(self._reference, input_count, self.preset.settings.max_nodes)
        self._create_fitters(len(self.history) - 1)
        return populations

    def _record_generation(self, populations: list[Population]) -> None:
        best = list(map(get_fittest, populations))
        sizes = [sum(len(tree.genome) for tree in trees) / len(trees) for trees in populations]
        record = {
            "generation": len(self.history),
            "best_fitness": sum(float(tree.fitness) for tree in best) / len(best),
            "train_loss": sum(float(tree.loss) for tree in best) / len(best),
            "nodes": sum(len(tree.genome) for tree in best) / len(best),
            "mean_nodes": sum(sizes) / len(sizes),
        }
        self.history.append(record)
        state = serialize_populations(populations) | {"lineage": self.lineage.get_state()}
        state |= {"history": self.history, "reference": self._reference}
        self.context.save_checkpoint(state)
        self.context.report_progress(record | {"generations": self._get_generation_limit()})

    def _get_generation_limit(self) -> int | None:
        if self.preset.settings.generations is not None or self.context.budget.seconds is not None:
            return self.preset.settings.generations
        row_count, output_count = self.train.y.shape
        return max(10, round(min(200, 10 + row_count / 4) / np.sqrt(output_count)))

    def _is_finished(self, generation: int) -> bool:
        if (limit := self._get_generation_limit()) is not None and generation > limit:
            return True
        if self.preset.settings.generations is not None:
            return False
        record = self.history[-1]
        if self.preset.adapts_search and record["train_loss"] < self._fitters[0].loss_floor:
            return self._is_stalled(5 + round(EXACT_STALL_FACTOR * record["nodes"] ** 2))
        window = MAX_STALLED_GENERATIONS + generation // 2
        return generation > 2 * MAX_STALLED_GENERATIONS and self._is_stalled(window)

    def _is_stalled(self, generations: int) -> bool:
        recent = [record["best_fitness"] for record in self.history[-generations:]]
        if len(recent) < generations:
            return False
        progress = max(recent) - min(recent)
        return progress == 0 if self.preset.has_user_fitness else progress < MIN_PROGRESS

    def _estimate_finalize_seconds(self, generation_seconds: float) -> float:
        """Estimate the time of selection and finalization from that of one generation."""
        growth = min(len(self.train), MAX_TUNED_ROWS) / self._fitters[0].blocks.row_count
        row_count, output_count = self.train.y.shape
        minimum = estimate_formula_seconds(output_count, row_count)
        return max(minimum, self.finalize_count * (FINALIZE_SECONDS + generation_seconds * growth))


def _rescore_population(trees: Population, fitter: TreeFitter) -> Population:
    """Retune each tree on the rows of `fitter`, unless that moves a pole into the input ranges."""
    rescored = []
    for tree in trees:
        tuned = fitter.fit_individual(tree.genome.copy(), 3)
        if not is_admissible(tuned, fitter):
            tuned = fitter.fit_individual(tree.genome, 0)
        if tuned.loss < np.inf:
            rescored.append(tuned)
    return rescored


@cache
def _run_warmup_search(preset: str) -> None:
    """Run a tiny search that calls every kernel of `preset`."""
    x = np.random.default_rng(0).random((8, 3))
    space = InputSpace.from_inputs([TreeInput(0), TreeInput(1)], x)
    data = TreeData(transform_inputs(space.inputs, x), x[:, 2:], np.ones(8), SquaredError())
    settings = TreeSettings.model_validate({"preset": preset, "population": 12, "generations": 1})
    TreeSearch(TREE_PRESETS[preset](settings, seeds=()), data, space, 0, SearchContext()).run()


@dataclass
class _CompileListener(event.Listener):
    notify_user: Callable[[str], None]
    has_compiled: bool = False

    def on_start(self, _: object) -> None:
        if not self.has_compiled:
            self.notify_user("Compiling the tree kernels, once. This is outside the time budget.")
        self.has_compiled = True

    def on_end(self, _: object) -> None:
        pass


def load_kernels(preset: str, context: SearchContext) -> None:
    """Load the kernels. Compilation is announced, and excluded from the budget."""
    start_time = time.monotonic()
    listener = _CompileListener(context.notify_user)
    with event.install_listener("numba:compile", listener):
        _run_warmup_search(preset)
    mark_kernels_cached(preset)
    if listener.has_compiled:
        context.budget.exclude_seconds(time.monotonic() - start_time)
