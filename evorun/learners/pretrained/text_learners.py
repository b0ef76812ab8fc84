"""The families that learn from a text encoder's embeddings."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from annotated_types import Ge

from evorun.data.schema.text_packing import TextSpan, list_packed_texts
from evorun.learners.kernel_ridge import KernelRidgeLearner
from evorun.learners.learner import Count, Positive, ProblemSize, TrainingSet
from evorun.learners.pretrained.text_encoder import get_embedding_cache
from evorun.learners.pretrained.weights import DEPENDENCIES, PretrainedLearner, Weights
from evorun.learners.sparse_linear import SparseLinearLearner
from evorun.models.pipeline import Pipeline
from evorun.models.transforms import Concatenate, Transform

TYPICAL_DIMENSION = 384  # for the cost estimates
LayerCount = Annotated[int, Ge(0)] | None  # the encoder's first layers that run; None: all


@dataclass(frozen=True)
class EmbedTexts:
    """Maps the packed texts in `spans` to their embeddings, each of length `scale`."""

    weights: Weights
    spans: list[TextSpan]
    layer_count: LayerCount
    dimension: Count
    scale: float = 1.0

    def transform(self, x: np.ndarray) -> np.ndarray:
        cache = get_embedding_cache(self.weights, self.layer_count)
        blocks = [cache.embed_texts(list_packed_texts(x, span)) for span in self.spans]
        return self.scale * np.hstack([block.reshape(len(x), self.dimension) for block in blocks])


@dataclass(frozen=True)
class EmbeddingLearner(PretrainedLearner):
    """The cost estimates omit the encoding, which precedes the search."""

    n_layers: LayerCount = None

    weights_kind = "text"
    dependency = DEPENDENCIES["text"]
    saved_classes = {"embed_texts": EmbedTexts}
    default_preprocessing = "raw"
    accepts_sparse = True
    supports_monotone = False

    def create_embedding(self, train: TrainingSet, scale: float = 1.0) -> EmbedTexts:
        weights, first = self.get_weights(), list_packed_texts(train.x[:1], train.texts[0])
        dimension = get_embedding_cache(weights, self.n_layers).embed_texts(first).shape[1]
        return EmbedTexts(weights, train.texts, self.n_layers, dimension, scale)


@dataclass(frozen=True)
class TextLinearLearner(EmbeddingLearner, SparseLinearLearner):
    """`sparse_linear` with the embeddings as further columns."""

    embedding_scale: Positive = 3.0  # its square divides their penalty

    name = "text_linear"
    search_space = SparseLinearLearner.search_space | {
        "embedding_scale": [1.0, 1.5, 2.0, 3.0, 4.5, 7.0]
    }
    default_settings = SparseLinearLearner.default_settings | {"embedding_scale": 3.0}

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        return super().count_work(size._replace(column_count=size.column_count + TYPICAL_DIMENSION))

    def _fit_number_transforms(self, train: TrainingSet, levels: list[int]) -> list[Transform]:
        embedding = self.create_embedding(train, self.embedding_scale)
        return [Concatenate([super()._fit_number_transforms(train, levels), [embedding]])]


@dataclass(frozen=True)
class TextKernelLearner(EmbeddingLearner, KernelRidgeLearner):
    """`kernel_ridge` on the embeddings alone."""

    name = "text_kernel"
    search_space = {
        name: values
        for name, values in KernelRidgeLearner.search_space.items()
        if name != "prepare"
    }
    default_settings = {"shape": "gauss", "width": 1.0, "ridge": 1.0}
    related_families = ()  # type: ignore[assignment]

    def count_work(self, size: ProblemSize) -> dict[str, float]:
        return super().count_work(size._replace(column_count=TYPICAL_DIMENSION))

    def fit(self, train: TrainingSet) -> Pipeline:  # type: ignore[override]
        embedding = self.create_embedding(train)
        return Pipeline([embedding], super().fit(replace(train, x=embedding.transform(train.x))))

    def fit_leave_one_out(self, train: TrainingSet) -> tuple[Pipeline, np.ndarray]:  # type: ignore[override]
        embedding = self.create_embedding(train)
        model, left_out = super().fit_leave_one_out(replace(train, x=embedding.transform(train.x)))
        return Pipeline([embedding], model), left_out
