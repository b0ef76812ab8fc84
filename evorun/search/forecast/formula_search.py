"""`kind: tree`: one formula for the target's distance from the anchor, in window units.

It predicts each step directly, and its output is clipped near the training range, so it cannot
diverge.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from evorun.data.schema.column_formats import ColumnFormat
from evorun.data.schema.feature_schema import Schema
from evorun.data.schema.target_column import TargetColumn
from evorun.data.splits import Splitter
from evorun.learners.linear import LinearModel
from evorun.metrics import TargetData
from evorun.models.expression import formulas
from evorun.models.forecast.forecast_model import ForecastFormula, ForecastMember, ForecastModel
from evorun.models.forecast.global_models import Correction
from evorun.models.forecast.window_batch import ANCHOR_MEMBERS
from evorun.models.pipeline import Pipeline
from evorun.models.table_model import TableModel
from evorun.models.trainer_protocol import Dataset
from evorun.models.transforms import Cast, SelectColumns
from evorun.robust_statistics import compute_quantile
from evorun.runtime.lineage import Lineage
from evorun.runtime.search_context import Record, SearchContext, create_rng
from evorun.search.forecast.combination import Combination
from evorun.search.forecast.member_fitting import ValidatedMember, compute_irls_weights, fit_linear
from evorun.search.forecast.origin_sample import ForecastProblem, OriginSample, RollingValidation
from evorun.search.learner_config import LearnerConfig
from evorun.search.trees.tree_settings import TreeSettings
from evorun.search.trees.tree_trainer import TreeTrainer

MIN_FORMULA_ROWS = 60  # with fewer, the formula is the anchor alone
ROWS_PER_EFFECTIVE_ROW = 2  # the tree search assumes independent rows
DEFAULT_GENERATIONS = 30
FORMULA_MARGIN = 0.5  # in standard errors, over a constant: the validation rows chose the formula
LOCAL_ALTERNATIVES = (*ANCHOR_MEMBERS, "seasonal_median")  # replace a clearly worse formula
BASE_LEGEND = (
    "base is the mean of three forecasts (smoothing, theta and decomposition), with their seasons"
)
EFFECTS_LEGEND = (
    "the formula is of the series without the effects of holidays and known-ahead columns, which "
    "are then applied to its result"
)
SCALE_LEGEND = "scale is the series' mean absolute change over one season, or one step"
FEATURE_LEGENDS = {
    r"\w*smoothing|theta|decomposition|seasonal_median|last|lag_\d+|mean_\w+|season_\w+": (
        "a past value or another forecast v enters as (v - base) / scale"
    ),
    "size": "size is b / (|b| + 10 * scale), where b is the base of the first step",
    "sparse_prior": "sparse_prior is a quarter of a sparse series' mean positive value",
    "effect": "effect is what holidays and known-ahead columns add to the base, over scale",
    r"lag_\d+": "lag_k is the k-th last value, moved to the season of the target",
    r"mean_\d+_to_\d+": "mean_j_to_k is the mean of lag_j to lag_k",
    r"season_[\d.]+_\w+": "season_p_... is read at the target's phase in past seasons of p steps",
}


def search_formula(
    data: RollingValidation, settings: TreeSettings, seed: int, context: SearchContext
) -> tuple[ForecastModel, list[Record], Lineage]:
    """Return the model, and the history and lineage of its search."""
    sample, problem = data.sample, data.problem
    row_count = round(ROWS_PER_EFFECTIVE_ROW * sample.estimate_effective_size())
    if min(row_count, len(sample)) < MIN_FORMULA_ROWS:
        formula = _format_formula(problem.target, "0", "0")
        return _choose_model(Correction(), formula, data, data.rows, context), [], Lineage()
    linear = fit_linear(sample, problem)
    rows = sample[create_rng(seed, 1).permutation(len(sample))[:row_count]]
    weight = compute_irls_weights(rows, rows.target - linear.predict(rows.features), problem)
    names = [*rows.features.names[: rows.features.linear_inputs.shape[1]], "log_step"]
    frame = pd.DataFrame(rows.features.x, columns=rows.features.names)[names].astype(float)
    formats = dict.fromkeys(names, ColumnFormat("number"))
    schema = Schema.from_frame(frame, formats)
    order = Splitter(np.zeros(len(rows), int), times=rows.features.step - rows.age)
    dataset = Dataset(
        frame, formats, TargetData(rows.target, weight=weight), splitter=order, metric="rmse"
    )
    if settings.generations is None:
        settings = settings.model_copy(update={"generations": DEFAULT_GENERATIONS})
    result = TreeTrainer(dataset, schema, settings, seed, always_clip=True).train(context)

    columns = np.array([rows.features.names.index(column.name) for column in schema.columns])
    correction = Correction(model=Pipeline([SelectColumns(columns), Cast()], result.predictor))
    table_model = TableModel(schema, result.predictor, TargetColumn(problem.target), names)
    to_text = table_model.get_formulas().format_expression
    formula = _format_formula(problem.target, to_text(), to_text(latex=True))
    latest = sample[sample.age <= rows.age[result.validation_indices].max()]
    constant = fit_constant(sample, problem)
    if not is_better_than_constant(correction.predict(latest.features), constant, latest):
        correction, formula = _build_constant(constant, latest, problem.target)
    return _choose_model(correction, formula, data, latest, context), result.history, result.lineage


def fit_constant(rows: OriginSample, problem: ForecastProblem) -> float:
    """Return the constant correction that minimizes the loss on `rows`, to two digits."""
    weight = rows.weight + 1e-12
    median, mean = compute_quantile(rows.target, 0.5, weight), np.average(rows.target, None, weight)
    return float(f"{median if problem.predicts_median else mean:.2g}")


def is_better_than_constant(forecasts: np.ndarray, constant: float, rows: OriginSample) -> bool:
    """Return True if `forecasts` of the validation `rows` clearly beat both `constant` and 0."""
    margin = 1 + FORMULA_MARGIN * rows.estimate_effective_size() ** -0.5
    simple_error = min(_compute_error(value, rows) for value in (0.0, constant))
    return margin * _compute_error(forecasts, rows) < simple_error


def _compute_error(forecasts: np.ndarray | float, rows: OriginSample) -> float:
    return float(rows.weight @ np.abs(np.maximum(forecasts, rows.floor) - rows.target))


def _build_constant(
    constant: float, rows: OriginSample, target: str
) -> tuple[Correction, ForecastFormula]:
    """Return the correction `constant`, or 0 if that is as good on the validation `rows`."""
    if _compute_error(0.0, rows) <= _compute_error(constant, rows):
        return Correction(), _format_formula(target, "0", "0")
    model = LinearModel(np.zeros((1, 1)), np.array([constant]), 0)
    correction = Correction(model=Pipeline([SelectColumns(np.array([0]))], model))
    return correction, _format_formula(target, f"{constant:g}", f"{constant:g}")


def _choose_model(
    correction: Correction,
    formula: ForecastFormula,
    data: RollingValidation,
    rows: OriginSample,
    context: SearchContext,
) -> ForecastModel:
    """Return the tree's model, unless a local member is clearly better on the validation `rows`."""
    member = ForecastMember("neural_tree", correction=correction)
    forecasts = np.maximum(correction.predict(rows.features), rows.floor)
    tree = ValidatedMember(LearnerConfig(member.model), member, forecasts)
    smoothers = [ValidatedMember.from_local(name, rows) for name in LOCAL_ALTERNATIVES]
    smoother = min(smoothers, key=lambda local: local.compute_error(rows))
    margin = 1 + rows.estimate_effective_size() ** -0.5
    best = smoother if smoother.compute_error(rows) * margin < tree.compute_error(rows) else tree
    combination = Combination([best]).apply_fallback(rows, data.problem, context)
    if (name := combination.members[0].config.model) != member.model:
        target = formulas.quote_name(data.problem.target)
        latex = f"{formulas.escape_latex(target)} = {formulas.escape_latex(name)}"
        legend = [f"{name} is the forecast of the local member of that name"]
        formula = ForecastFormula(f"{target} = {name}", latex, legend)
    if data.layout.effects:
        formula = replace(formula, legend=[*formula.legend, EFFECTS_LEGEND])
    return replace(combination.build_model(data, rows), tree_formula=formula)


def _format_formula(target: str, text: str, latex: str) -> ForecastFormula:
    name = formulas.quote_name(target)
    start = rf"{formulas.escape_latex(name)} = \text{{base}} + \text{{scale}}"
    notes = [note for key, note in FEATURE_LEGENDS.items() if re.search(rf"\b({key})\b", text)]
    return ForecastFormula(
        text=f"{name} = base + scale * ({text})",
        latex=rf"{start} \cdot \left({latex}\right)",
        legend=[BASE_LEGEND, SCALE_LEGEND, *notes, *formulas.get_function_notes([text])],
    )
