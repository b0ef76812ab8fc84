"""Adds the families of `engine.pretrained` to a table's search, as far as the budget allows."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evorun.data.schema.text_packing import list_packed_texts
from evorun.errors import InputError, Interrupted
from evorun.learners.boosting import BoostingLearner
from evorun.learners.learner import WeightsKind
from evorun.learners.pretrained.pretrained_inputs import PretrainedInputs
from evorun.learners.pretrained.text_encoder import get_embedding_cache, load_encoder
from evorun.learners.pretrained.weights import DEPENDENCIES, SETTING_KEY, Weights
from evorun.learners.registry import PRETRAINED_FAMILIES, get_family
from evorun.runtime.search_context import SearchContext
from evorun.search.edge.edge_settings import EdgeSettings, ReplayLog
from evorun.search.edge.fold_fitting import FoldDataset
from evorun.search.edge.reservoir import ModelSpace, Reservoir
from evorun.search.leaderboard import POOL_FULL, TOO_SLOW, LeaderboardEntry
from evorun.search.learner_config import LearnerConfig
from evorun.search.pretrained_loading import load_weights

TOKENIZER_COST = 0.15  # with the embedding lookup, relative to one layer
ENCODING_FRACTION = 0.6  # of the remaining budget, for the training texts and the later ones
RESERVED_BOOSTING_FITS = 12  # the encoder's layers never take their time: two bagged members
MAX_EMBEDDING_BYTES = 2**30  # 700,000 distinct texts; the cache and the workers have a copy each
TIMED_TOKENS = 6000  # per job, to measure the encoder's speed
TIMING_COUNT = 2  # the first also pays for starting threads and allocating memory
COUNTED_TEXTS = 1000  # whose token counts represent all texts
EXPLANATION_TEXTS = 400  # new texts of average length, for the background and the words' effects


@dataclass(frozen=True)
class PretrainedMembers:
    inputs: PretrainedInputs
    models: Sequence[str] = ()  # the families that the weights enable
    pool_size: int | None = None
    reserve_seconds: float = 0.0  # to encode new texts after the search
    row_microseconds: float = 0.0  # to encode a new row's texts
    has_embeddings: bool = False
    encoder_limit: str = ""  # for the leaderboard
    defers_embeddings: bool = False  # the budget is too short for more pilots

    @staticmethod
    def from_settings(
        settings: EdgeSettings, data: FoldDataset, context: SearchContext, replay: ReplayLog | None
    ) -> PretrainedMembers:
        """Load the weights, and encode the texts of `data`."""
        kinds: list[WeightsKind] = ["table", "text"] if data.texts else ["table"]
        is_classification = data.target_data.loss.is_classification
        sources = settings.pretrained_sources
        weights = load_weights(sources, kinds, context, is_classification=is_classification)
        models = [
            name
            for name, family in PRETRAINED_FAMILIES.items()
            if family.weights_kind in weights and name not in settings.forbid
        ]
        members = PretrainedMembers(PretrainedInputs(weights), models, settings.pool_size)
        for name in PRETRAINED_FAMILIES.keys() & settings.require:
            members.inputs.bind_weights(PRETRAINED_FAMILIES[name]())  # raises without weights
        if not any(map(_reads_embeddings, models)):
            return members
        named = [*settings.collect_models().values()]
        fitted = [LearnerConfig(**member) for member in context.state.get("members", [])]
        given = list(_iter_layer_counts(replay.members if replay else [*fitted, *named]))
        if not given and (replay or settings.graph):
            return members
        is_required = any(map(_reads_embeddings, settings.require))
        return members._encode_texts(data, context, given, is_required)

    @property
    def worker_modules(self) -> list[str]:
        return [DEPENDENCIES["table"].module] if "table" in self.inputs.weights else []

    @property
    def sources(self) -> list[str]:
        return [weights.source for weights in self.inputs.weights.values()]

    def extend_reservoir(self, reservoir: Reservoir) -> Reservoir:
        """Return `reservoir` with each family that it lacks, and its default config as a pilot."""
        entries = []
        pilots: list[LearnerConfig] = []
        deferred: list[LearnerConfig] = []
        for name in self.models:
            family, settings = PRETRAINED_FAMILIES[name], {}
            if _reads_embeddings(name):
                if not self.has_embeddings:
                    continue
                settings = {"n_layers": self.inputs.layer_count}
            if all(entry.model != name for entry in reservoir.entries):
                entries += [
                    ModelSpace(name, family.search_space, settings, family.refinement_steps)
                ]
                configs = deferred if self.defers_embeddings and _reads_embeddings(name) else pilots
                configs.append(LearnerConfig(name, family.default_settings | settings))
        initial, count = reservoir.initial_configs, reservoir.pilot_count
        if initial:  # after the first, which is fitted whatever its cost
            initial = [initial[0], *pilots, *initial[1:count], *deferred, *initial[max(count, 1) :]]
            count += len(pilots)
        entries = [*reservoir.entries, *entries]
        return replace(reservoir, entries=entries, initial_configs=initial, pilot_count=count)

    def share_inputs(self, data: FoldDataset) -> FoldDataset:
        """Return `data` with the weights, and with its texts' embeddings if a family reads them."""
        inputs = self.inputs
        if self.has_embeddings and (texts := _list_distinct_texts(data)):
            cache = get_embedding_cache(inputs.weights["text"], inputs.layer_count)
            inputs = replace(inputs, texts=texts, embeddings=cache.embed_texts(texts))
        return replace(data, pretrained=inputs)

    def annotate_entries(
        self, entries: list[LeaderboardEntry], row_count: int
    ) -> Iterator[LeaderboardEntry]:
        """Yield `entries` with what the budget cut, and an entry for each omitted family."""
        for entry in entries:
            if _reads_embeddings(entry.model):
                microseconds = entry.predict_microseconds + self.row_microseconds
                entry = replace(entry, predict_microseconds=microseconds, limit=self.encoder_limit)
            if entry.model in self.models and entry.rows < row_count:
                notes = entry.limit, f"{entry.rows:,.0f} of {row_count:,} rows"
                entry = replace(entry, limit=", ".join(filter(None, notes)))
            yield entry
        is_pool_full = len(entries) >= (self.pool_size or math.inf)
        for name in self.models:
            if all(entry.model != name for entry in entries):
                has_inputs = self.has_embeddings or not _reads_embeddings(name)
                status = POOL_FULL if is_pool_full and has_inputs else TOO_SLOW
                settings = json.dumps(PRETRAINED_FAMILIES[name].default_settings)
                yield LeaderboardEntry(name, status=status, settings=settings)

    def _encode_texts(
        self, data: FoldDataset, context: SearchContext, given: list[int | None], is_required: bool
    ) -> PretrainedMembers:
        """Encode with the `given` layer count, or else with the largest that the budget allows."""
        weights, texts = self.inputs.weights["text"], _list_distinct_texts(data)
        config = load_encoder(weights).bert.config
        depth, max_count = (
            config["num_hidden_layers"],
            MAX_EMBEDDING_BYTES // 4 // config["hidden_size"],
        )
        if len(texts) > max_count:
            message = f"the encoder takes at most {max_count:,} distinct texts, not {len(texts):,}"
            raise InputError(message, SETTING_KEY, code="too_many_texts")
        layer_seconds = _measure_layer_seconds(weights, texts, context.jobs)
        later_count = context.test_row_count * len(texts) / len(data.x) + EXPLANATION_TEXTS
        size = data.compute_fit_size(LearnerConfig(BoostingLearner.name), len(data.x))
        search_seconds = RESERVED_BOOSTING_FITS * BoostingLearner().estimate_fit_cost(size)
        spare_seconds = context.get_remaining_seconds() - search_seconds / context.jobs
        max_seconds = ENCODING_FRACTION * context.get_remaining_seconds()
        for layer_count in given[:1] or range(depth, -1, -1):
            cache, used_count = (
                get_embedding_cache(weights, layer_count),
                len(range(depth)[:layer_count]),
            )
            text_seconds = layer_seconds * (used_count + TOKENIZER_COST)
            text_count = later_count + sum(text not in cache.vectors for text in texts)
            seconds = text_count * text_seconds
            if seconds <= max_seconds and (seconds <= spare_seconds or not used_count):
                break
        else:
            if not (given or is_required):
                return self
        for _ in cache.iter_encoded_counts(texts):
            if context.is_stopped():
                raise Interrupted
        return replace(
            self,
            inputs=replace(self.inputs, layer_count=layer_count),
            has_embeddings=True,
            defers_embeddings=spare_seconds < 0,
            reserve_seconds=text_seconds * later_count,
            row_microseconds=1e6 * text_seconds * len(data.texts),
            encoder_limit=f"{used_count} of {depth} layers" if used_count < depth else "",
        )


def _measure_layer_seconds(weights: Weights, texts: list[bytes], job_count: int) -> float:
    """Return the seconds that one layer takes for an average one of `texts`, by a timing."""
    encoder, sample = load_encoder(weights), texts[:: 1 + len(texts) // COUNTED_TEXTS]
    lengths = np.array([*map(len, encoder.tokenize_texts(sample))])
    # Texts of similar length fill their batches, as all texts together will.
    order = np.argsort(np.abs(lengths - lengths.mean()), kind="stable")
    timed = order[: 1 + np.searchsorted(lengths[order].cumsum(), TIMED_TOKENS * job_count)]
    token_seconds = math.inf
    for indices in np.array_split(timed, min(len(timed), TIMING_COUNT)):
        start_time = time.monotonic()
        list(encoder.encode_texts([sample[index] for index in indices], 1))
        token_seconds = min(token_seconds, (time.monotonic() - start_time) / lengths[indices].sum())
    return float(token_seconds * lengths.mean() / (1 + TOKENIZER_COST))


def _list_distinct_texts(data: FoldDataset) -> list[bytes]:
    return list({text: 0 for span in data.texts for text in list_packed_texts(data.x, span)})


def _reads_embeddings(model: str) -> bool:
    return get_family(model).weights_kind == "text"


def _iter_layer_counts(configs: Iterable[Any]) -> Iterator[int | None]:
    """Yield `n_layers` of each of `configs`, or of its predecessors, that reads embeddings."""
    for item in configs:
        config = LearnerConfig(item.model, item.settings)
        for member in (config, *(source for source, _ in config.edges)):
            if _reads_embeddings(member.model):
                yield member.settings.get("n_layers")
