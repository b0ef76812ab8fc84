"""The scheduler: it proposes configs through `ask`, and receives their results through `tell`."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict
from statistics import median
from typing import Any, Protocol

from evorun.runtime.search_context import Record, State
from evorun.search.learner_config import LearnerConfig

REMAINING_TIME_FRACTION = 0.8  # that one config may use, since its cost is an estimate
PRIOR_SECONDS = 0.05  # the weight of `prior_slowdown`, in estimated seconds

type Call = tuple[Callable[..., bytes], *tuple[Any, ...]]


class TimedMember(Protocol):
    config: LearnerConfig
    seconds: float  # measured, over all of its parts


class Fitter[Member](Protocol):
    """Splits a config's fit into parts, such as folds, and builds a member from their results."""

    def list_parts(self, config: LearnerConfig) -> list[int]: ...
    def estimate_fit_cost(self, config: LearnerConfig) -> float: ...
    def compute_cache_key(self, config: LearnerConfig, part: int) -> str | None: ...
    def create_call(self, config: LearnerConfig, part: int) -> Call: ...
    def build_member(self, config: LearnerConfig, parts: dict[int, bytes]) -> Member: ...


class Scheduler[Member: TimedMember]:
    """Proposes `configs` in order, skipping any of `optional` that would miss the deadline."""

    prior_slowdown = 1.0  # measured over estimated seconds, before any is measured

    def __init__(
        self,
        fitter: Fitter[Member],
        configs: Sequence[LearnerConfig] = (),
        optional: Collection[LearnerConfig] = (),
    ) -> None:
        self.fitter = fitter
        self.configs = configs
        self.optional = optional
        self.planned_count = len(configs)
        self.asked: list[LearnerConfig] = []
        self._results: dict[int, Member | str | None] = {}  # None: a job without a member
        self._earlier_failures: list[Record] = []
        # The total measured and estimated seconds, by the families that a config fits.
        self._timings: dict[frozenset[str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._remaining_seconds, self._slot_count = math.inf, 1
        self._proposals = self._iter_proposals()

    def ask(self, remaining_seconds: float, slot_count: int) -> tuple[int, LearnerConfig] | None:
        """Return an index and a config. None is final, unless results are still pending."""
        self._remaining_seconds, self._slot_count = remaining_seconds, slot_count
        if (config := next(self._proposals, None)) is None:
            return None
        self.asked.append(config)
        return len(self.asked) - 1, config

    def tell(self, index: int, result: Member | str) -> None:
        """Record the member, or the error message, of the config at `index`."""
        self._results[index] = result
        if not isinstance(result, str):
            self._record_timing(result)

    def get_members(self, count: int | None = None) -> list[Member]:
        """Return the members among the first `count` configs, in the order of `ask`."""
        results = map(self._results.get, range(len(self.asked))[:count])
        return [result for result in results if not isinstance(result, str | None)]

    def list_candidates(self) -> list[Member]:
        """Return the members that may still be selected."""
        return self.get_members()

    def get_failures(self) -> list[Record]:
        results = [(config, self._results.get(index)) for index, config in enumerate(self.asked)]
        failures = [describe_failure(*pair) for pair in results if isinstance(pair[1], str)]
        return self._earlier_failures + failures

    def estimate_slowdown(self, config: LearnerConfig | None = None) -> float:
        """Return measured over estimated seconds: for the families of `config`, or the median.

        A combination of families that has no timing yet gets the ratio of its slowest one.
        """
        ratios = {
            families: (measured + self.prior_slowdown * PRIOR_SECONDS) / (estimated + PRIOR_SECONDS)
            for families, (measured, estimated) in self._timings.items()
        }
        default = max(1.0, median([self.prior_slowdown, *ratios.values()]))
        if not config:
            return default
        slowest = max(ratios.get(frozenset([family]), default) for family in config.families)
        return ratios.get(frozenset(config.families), slowest)

    def estimate_part_seconds(self, config: LearnerConfig) -> float:
        seconds = self.fitter.estimate_fit_cost(config) * self.estimate_slowdown(config)
        return seconds / len(self.fitter.list_parts(config))

    def get_state(self) -> State:
        return {"members": [asdict(member.config) for member in self.get_members()]}

    def restore_results(self, members: list[Member], failures: list[Record]) -> None:
        self.asked = [member.config for member in members]
        self._results = dict(enumerate(members))
        self._earlier_failures = failures
        for member in members:
            self._record_timing(member)

    def _iter_proposals(self) -> Iterator[LearnerConfig | None]:
        """Yield configs, or None to wait for a pending result."""
        for config in self.configs:
            max_cost = self._compute_max_cost(config) if config in self.optional else math.inf
            if config not in self.asked and self.fitter.estimate_fit_cost(config) <= max_cost:
                yield config

    def _list_pending(self, count: int | None = None) -> list[LearnerConfig]:
        pairs = enumerate(self.asked[:count])
        return [config for index, config in pairs if index not in self._results]

    def _compute_max_cost(
        self, config: LearnerConfig, max_seconds: float = math.inf, refit_growth: float = 0.0
    ) -> float:
        """Return the largest cost estimate for which `config` and its refit meet the deadline."""
        part_count = len(self.fitter.list_parts(config))
        # `ask` waits for an idle worker, so a pending config is halfway through its last part.
        pending_seconds = sum(map(self.estimate_part_seconds, self._list_pending())) / 2
        seconds = self._remaining_seconds - pending_seconds / self._slot_count
        seconds *= REMAINING_TIME_FRACTION * min(self._slot_count, part_count)
        seconds /= 1 + refit_growth / part_count
        return min(max_seconds, seconds) / self.estimate_slowdown(config)

    def _record_timing(self, member: Member) -> None:
        timing = self._timings[frozenset(member.config.families)]
        timing[0] += member.seconds
        timing[1] += self.fitter.estimate_fit_cost(member.config)


def describe_failure(config: LearnerConfig, error: object) -> Record:
    return {"model": config.model, "settings": config.json_settings, "error": error}
