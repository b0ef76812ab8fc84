"""Runs a scheduler's fits on workers, with the cache, the deadline and checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from evorun.runtime.process_pool import TIMEOUT_ERROR, CallResult, Workers
from evorun.runtime.search_context import (
    EXTENSION_KEY,
    POLL_SECONDS,
    SearchContext,
    State,
    ignore_value,
)
from evorun.search.learner_config import LearnerConfig
from evorun.search.scheduler import Scheduler, TimedMember

# A part's timeout is this fraction of the remaining time, so that other fits can still run, but at
# least one second plus this multiple of its estimate.
TIMEOUT_FRACTION = 0.4
TIMEOUT_ESTIMATE_FACTOR = 3


@dataclass
class FitQueue[Member: TimedMember]:
    scheduler: Scheduler[Member]
    workers: Workers
    context: SearchContext
    estimate_reserve: Callable[[], float] = lambda: 0.0  # seconds for the work that follows
    _parts: dict[int, dict[int, bytes]] = field(default_factory=dict)  # by index, then by part
    _calls: dict[int, tuple[int, int, str | None]] = field(default_factory=dict)  # index, part, key

    def resume(self, extra_state: State | None = None) -> SearchContext:
        """Restore the checkpoint's members, then `run`, saving `extra_state` with each checkpoint.

        Return the context for evolution, which has no state if a member could not be restored.
        Without a budget an unfinished pool is scheduled again, and its fits are cache hits.
        """
        context, state = self.context, self.context.state
        if state.get(EXTENSION_KEY):  # the pool grows, so its graphs are evolved again
            context = replace(context, state={"failures": state.get("failures", [])})
        if "graphs" in state or EXTENSION_KEY in state or context.budget.seconds is not None:
            configs = [LearnerConfig(**member) for member in state.get("members", [])]
            restorer = Scheduler(self.scheduler.fitter, configs)
            unlimited = replace(context, budget=context.budget.with_limit(None))
            FitQueue(restorer, self.workers, unlimited).run()
            members = restorer.get_members()
            if len(members) < len(configs):
                context = replace(context, state={})
            self.scheduler.restore_results(members, context.state.get("failures", []))
        if "graphs" not in context.state:
            self.run(lambda state: context.save_checkpoint(state | (extra_state or {})))
        return context

    def run(self, save_state: Callable[[State], None] = ignore_value) -> None:
        """Fit until the scheduler or the time is exhausted, then cancel what is still running."""
        scheduler = self.scheduler
        while self._get_remaining_seconds() > 0:
            while self._has_free_slot() and self._submit_next():
                pass
            is_finished = not self._calls
            timeout = max(0, min(POLL_SECONDS, self._get_remaining_seconds()))
            for result in [] if is_finished else self.workers.collect_results(timeout):
                if result.call_id in self._calls:
                    self._receive_result(*self._calls.pop(result.call_id), result)
            if scheduler.asked:
                save_state(scheduler.get_state())
                members, failures = scheduler.get_members(), scheduler.get_failures()
                counts = {"fitted": len(members), "failed": len(failures)}
                self.context.report_progress(counts | {"planned": scheduler.planned_count})
            if is_finished:
                break
        for index in list(self._parts):
            self._cancel_config(index, TIMEOUT_ERROR)

    def _get_remaining_seconds(self) -> float:
        return self.context.get_remaining_seconds() - self.estimate_reserve()

    def _has_free_slot(self) -> bool:
        """With a budget, `ask` waits for an idle worker. Without one, a call is queued ahead."""
        seconds = self._get_remaining_seconds()
        return seconds > 0 and len(self._calls) < self.workers.slot_count + math.isinf(seconds)

    def _submit_next(self) -> bool:
        """Submit the uncached parts of the next config. Return False if there is none."""
        fitter, cache = self.scheduler.fitter, self.context.cache
        seconds = self._get_remaining_seconds()
        if not (proposal := self.scheduler.ask(seconds, self.workers.slot_count)):
            return False
        index, config = proposal
        self._parts[index] = {}
        parts = fitter.list_parts(config)
        estimate = self.scheduler.estimate_part_seconds(config)
        timeout = max(TIMEOUT_FRACTION * seconds, 1 + TIMEOUT_ESTIMATE_FACTOR * estimate)
        for part in parts:
            key = fitter.compute_cache_key(config, part) if cache else None
            if cache and key and (entry := cache.get_entry(key)):
                self._add_part(index, part, entry)
            else:
                call_id = self.workers.submit(*fitter.create_call(config, part), timeout=timeout)
                self._calls[call_id] = index, part, key
        return True

    def _receive_result(self, index: int, part: int, key: str | None, result: CallResult) -> None:
        if result.error is not None:
            return self._cancel_config(index, result.error)
        if self.context.cache and key:
            self.context.cache.store_entry(key, result.value)
        return self._add_part(index, part, result.value)

    def _add_part(self, index: int, part: int, value: bytes) -> None:
        fitter, config = self.scheduler.fitter, self.scheduler.asked[index]
        self._parts[index][part] = value
        if len(self._parts[index]) == len(fitter.list_parts(config)):
            self.scheduler.tell(index, fitter.build_member(config, self._parts.pop(index)))

    def _cancel_config(self, index: int, error: str) -> None:
        self.scheduler.tell(index, error)
        del self._parts[index]
        for call_id in [call_id for call_id, call in self._calls.items() if call[0] == index]:
            self.workers.cancel(call_id)
            del self._calls[call_id]
