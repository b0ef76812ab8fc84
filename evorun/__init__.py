"""Evolve a graph of models, or a small formula, from a table or a time series."""

from evorun.version import __version__ as __version__

# Imported on first use: scikit-learn alone takes longer to load than a tree takes to predict.
lazy from evorun.api.estimators import (
    EDGEClassifier,
    EDGERegressor,
    NeuralTreeClassifier,
    NeuralTreeRegressor,
)
lazy from evorun.api.evaluate_api import evaluate
lazy from evorun.api.forecaster import Forecaster
lazy from evorun.api.run_api import run
lazy from evorun.export.export_formats import export_model
lazy from evorun.runtime.user_hooks import HeldOut
lazy from evorun.search.trees.tree_hooks import Leaf, Tree, Unit
lazy from evorun.storage.model_io import load

__all__ = [
    "EDGEClassifier",
    "EDGERegressor",
    "Forecaster",
    "HeldOut",
    "Leaf",
    "NeuralTreeClassifier",
    "NeuralTreeRegressor",
    "Tree",
    "Unit",
    "evaluate",
    "export_model",
    "load",
    "run",
]
