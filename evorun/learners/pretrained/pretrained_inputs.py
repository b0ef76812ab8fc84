"""The weights and embeddings that a table's search shares with its workers."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from evorun.errors import InputError
from evorun.learners.learner import Learner, WeightsKind
from evorun.learners.pretrained.text_encoder import get_embedding_cache
from evorun.learners.pretrained.weights import SETTING_KEY, PretrainedLearner, Weights


@dataclass(frozen=True)
class PretrainedInputs:
    weights: dict[WeightsKind, Weights] = field(default_factory=dict)
    layer_count: int | None = None  # of the encoder, for `embeddings`
    texts: list[bytes] = field(default_factory=list)  # distinct and packed
    embeddings: np.ndarray | None = None  # shape (len(texts), dimension)

    def bind_weights(self, learner: Learner) -> Learner:
        """Return `learner`, with its weights if its family needs any."""
        if not isinstance(learner, PretrainedLearner):
            return learner
        if learner.weights_kind not in self._available_weights:
            message = f"model {learner.name!r} needs {learner.weights_kind} weights in `pretrained`"
            raise InputError(message, SETTING_KEY, code="missing_pretrained")
        return replace(learner, weights=self.weights[learner.weights_kind])

    @cached_property
    def _available_weights(self) -> dict[WeightsKind, Weights]:
        """`weights`, after this process's cache has received `embeddings`."""
        if self.embeddings is not None:
            cache = get_embedding_cache(self.weights["text"], self.layer_count)
            cache.store_vectors(self.texts, np.asarray(self.embeddings))
        return self.weights

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Omit `_available_weights`, which each process must compute itself."""
        return type(self), (self.weights, self.layer_count, self.texts, self.embeddings)
