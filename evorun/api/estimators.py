"""The four scikit-learn estimators."""

from dataclasses import dataclass
from textwrap import indent
from typing import Any

import pandas as pd
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from evorun.api.base_estimator import (
    BaseEvolutionaryClassifier,
    BaseEvolutionaryEstimator,
    BaseEvolutionaryRegressor,
)

SHARED_PARAMETERS = """
Parameters
----------
preset : "auto" or "paper"
    The set of defaults.
time_budget : float, optional
    Seconds for `fit`. Default: a fixed amount of work, reproducible with `random_state`.
n_jobs : int, optional
    Cores to use. Default: all.
random_state : int or RandomState, optional
    The seed of all random streams.
metric : str, optional
    What the search optimises, such as "f1" or "mae". Default: log loss, or RMSE.
quantile : float, optional
    For the metric "pinball": the fraction of true values that should lie below the prediction.
positive : label, optional
    The positive class of a binary target, for precision, recall and F1.
threshold : float, optional
    The probability above which `predict` returns the positive class. Default: from `costs`, or the
    optimum of a label metric, or 0.5. `model_.threshold` is the value in use.
costs : dict, optional
    The costs of a "false_negative" and a "false_positive", or costs by actual class and then by
    predicted class. `predict` returns the class of minimum expected cost.
{engine}
level : float
    The fraction of true values that `predict_interval` should cover.
exposure : str, optional
    For a regressor: the column of X, such as the years insured, to which predictions are
    proportional. The default metric is then "poisson".
sigma : str, optional
    The column with the measurement error of a numeric target. Rows are weighted by 1 / sigma^2.
time : str or list of str, optional
    The column or index level that orders the rows in time. Validation then uses later rows.
columns : dict, optional
    Overrides of the inferred column kinds: "number", "category", "date", "text" or
    "ignore". An array's columns are named x0, x1 and so on.
monotone : dict, optional
    "increasing" or "decreasing" by column: how the prediction, or the probability of the positive
    class, must move with that column, for every row and any value.
decimal, date_format, missing, timezone : optional
    Parsing options, as under `data` in a spec.
options : dict, optional
    Any other key of a spec's `engine`.
mutation : callable, optional
    `mutation(individual, rng)` returns the child of a graph (a networkx DiGraph) or of a `Tree`,
    or `NotImplemented` to leave this child to the built-in mutations.
fitness : callable, optional
    `fitness(individual, held_out)` returns a number to minimise. See `HeldOut`.
callback : callable, optional
    `callback(record, best)` is called after each generation, and returns True to stop.
warm_start : bool
    Keep the search and its fitted models in memory. The next `fit` on the same data continues it,
    for another `time_budget`, or up to a larger `generations` or `pool_size`.

Attributes
----------
model_ : Model
    The fitted model, as returned by `evorun.load`.
history_ : list of dict
    A record of each generation.
lineage_ : Lineage
    The `changes` of the best individual, and what each of the `operators` gained.
leaderboard_ : DataFrame
    Every model tried, with its settings, validation score, times, and trust or `status`.
failures_ : list of dict
    The models that failed or ran out of time, each with its cause.
classes_ : array
    A classifier's labels.
"""
EDGE_PARAMETERS = """\
reservoir : list, optional
    The models to draw from: family names, entries as in a spec, estimators (fitted or not), or
    pairs of an estimator and its search space.
pretrained : str or list of str, optional
    A text encoder, a model for tables, or both, by hub name or directory.
pool_size : int, optional
    The maximum number of members to fit.
generations, max_nodes : int, optional
    The generation count, and the maximum node count of a graph.
image : [height, width], optional
    Declares the features as an image's pixels, in row-major order."""
TREE_PARAMETERS = """\
generations : int, optional
    The generation count. Default: as many as the budget allows.
max_nodes : int
    The maximum number of units and inputs in a tree.
template : str, optional
    A form to fit, such as "a * x / (b + x)". Names that are not columns are constants.
per_group : dict, optional
    For a column, the template's constants that each of its levels has its own of.
noise : "additive" or "proportional", optional
    The model of the errors. Default: chosen by likelihood.
units : dict, optional
    Physical units by column name, including the target's ("y" if it has no name)."""


class _DocumentedEstimator(BaseEvolutionaryEstimator):
    """Inserts the shared parameter documentation into each subclass's docstring."""

    _parameters: str

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__doc__:
            shared = SHARED_PARAMETERS.format(engine=cls._parameters)
            cls.__doc__ = cls.__doc__.replace("{parameters}", indent(shared, "    ").strip())


@dataclass(eq=False, repr=False, kw_only=True)
class _EdgeEstimator(_DocumentedEstimator):
    _kind = "edge"
    _engine_keys = ("preset", "pool_size", "generations", "max_nodes", "pretrained")
    _parameters = EDGE_PARAMETERS

    reservoir: list[Any] | None = None
    pool_size: int | None = None
    max_nodes: int | None = None
    image: list[int] | None = None
    pretrained: str | list[str] | None = None

    def _get_engine_keys(self, instances: dict[str, Any]) -> dict[str, Any]:
        keys = super()._get_engine_keys(instances)
        if self.reservoir is not None:
            keys["reservoir"] = [_to_reservoir_entry(item, instances) for item in self.reservoir]
        return keys


@dataclass(eq=False, repr=False, kw_only=True)
class _TreeEstimator(_DocumentedEstimator):
    _kind = "tree"
    _engine_keys = ("preset", "generations", "max_nodes", "template", "per_group", "noise")
    _parameters = TREE_PARAMETERS

    max_nodes: int = 50
    template: str | None = None
    per_group: dict[str, list[str]] | None = None
    noise: str | None = None
    units: dict[str, str] | None = None

    def get_parameters(self) -> pd.DataFrame:
        """Return each constant's `value` and `standard_error`. See `Model.get_parameters`."""
        return self._get_single_model("get_parameters").get_parameters()

    def formula(self) -> str:
        """Return the formulas in the original column names and units, one per line."""
        check_is_fitted(self)
        return "\n".join(model.formula() for model in self.models_)


class EDGEClassifier(BaseEvolutionaryClassifier, _EdgeEstimator):
    """A graph of classifiers that trust each other, class by class.

    {parameters}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> EDGEClassifier(pool_size=3, random_state=0).fit(X, y).predict(X[:2]).tolist()
    [0, 0]
    """


class EDGERegressor(BaseEvolutionaryRegressor, _EdgeEstimator):
    """A graph of regressors that trust each other, with an interval for each prediction.

    {parameters}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = EDGERegressor(pool_size=3, random_state=0).fit(X, y)
    >>> model.predict_interval(X[:5], level=0.8).shape
    (5, 2)
    """


class NeuralTreeClassifier(BaseEvolutionaryClassifier, _TreeEstimator):
    """A small formula for the log odds of each class.

    {parameters}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> model = NeuralTreeClassifier(generations=5, random_state=0).fit(X, y == 2)
    >>> model.formula().startswith("log odds(target is True) = ")
    True
    """


class NeuralTreeRegressor(BaseEvolutionaryRegressor, _TreeEstimator):
    """A small formula for each column of `y`.

    {parameters}

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).uniform(1, 5, (200, 2))
    >>> model = NeuralTreeRegressor(random_state=0).fit(X, X[:, 0] * X[:, 1])
    >>> model.predict([[2, 3]]).round(2).tolist()
    [6.0]
    """

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _to_reservoir_entry(item: Any, instances: dict[str, Any]) -> Any:
    """Convert an item of `reservoir` to a spec entry, and name an estimator in `instances`."""
    match item:
        case str() | dict():
            return item
        case tuple():
            estimator, space = item
        case _:
            estimator, space = item, {}
    name = type(estimator).__name__
    if same_type_count := sum(type(other).__name__ == name for other in instances.values()):
        name = f"{name} {same_type_count + 1}"
    instances[name] = estimator
    return {"model": name, "space": {setting: list(values) for setting, values in space.items()}}
