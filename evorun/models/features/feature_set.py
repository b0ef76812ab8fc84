"""A set of evolved features: one node of a graph, which feeds any number of members."""

from dataclasses import dataclass

import numpy as np

from evorun.models.features.nodes import FeatureNode


@dataclass(frozen=True)
class EvolvedFeature:
    node: FeatureNode
    name: str  # its formula, in the user's column names
    gain: float  # the fraction of the held-out loss that it removed, after the features before it


@dataclass(frozen=True)
class FeatureSet:
    features: list[EvolvedFeature]

    def append_columns(self, x: np.ndarray) -> np.ndarray:
        """Return `x`, followed by each feature's outputs in the precision of `x`."""
        blocks = [feature.node.compute(x) for feature in self.features]
        return np.concatenate([x, *blocks], 1, dtype=x.dtype)
