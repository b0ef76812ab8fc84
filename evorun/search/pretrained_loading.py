"""Resolves `engine.pretrained` to the weights that a search can use."""

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from evorun.errors import InputError
from evorun.learners.learner import WeightsKind
from evorun.learners.pretrained.chronos import load_pipeline
from evorun.learners.pretrained.devices import set_thread_count
from evorun.learners.pretrained.tabicl import load_network
from evorun.learners.pretrained.text_encoder import load_encoder
from evorun.learners.pretrained.weights import SETTING_KEY, Weights, identify_source, pin_source
from evorun.runtime.search_context import SearchContext

LOADERS: dict[WeightsKind, Callable[[Weights], Any]] = {
    "text": load_encoder,
    "table": load_network,
    "forecast": load_pipeline,
}
SCOPES: dict[WeightsKind, str] = {
    "text": "a table with a text column, under `preset: auto`",
    "table": "a table",
    "forecast": "a forecast",
}


def load_weights(
    sources: Sequence[str],
    kinds: Collection[WeightsKind],
    context: SearchContext,
    *,
    is_classification: bool = False,
) -> dict[WeightsKind, Weights]:
    """Load those of `sources` whose kind is in `kinds`. The budget is not charged for it."""
    start_time = time.monotonic()
    by_kind: dict[WeightsKind, str] = {}
    for source in sources:
        if (other := by_kind.setdefault(identify_source(source), source)) != source:
            message = f"{other!r} and {source!r} are of the same kind. Remove one"
            raise InputError(message, SETTING_KEY, code="duplicate_pretrained")
    weights = {}
    for kind, source in by_kind.items():
        if kind in kinds:
            context.notify_user(f"Loading {source}. This is outside the time budget.")
            weights[kind] = pin_source(source, kind, is_classification=is_classification)
            set_thread_count(context.jobs)
            LOADERS[kind](weights[kind])
            continue
        message = f"{source!r} has no effect here: it applies only to {SCOPES[kind]}."
        if by_kind.keys().isdisjoint(kinds):
            raise InputError(f"{message} Remove it", SETTING_KEY, code="unused_key")
        context.notify_user(message)
    context.budget.exclude_seconds(time.monotonic() - start_time)
    return weights
