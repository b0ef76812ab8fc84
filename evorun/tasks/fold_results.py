"""The results of a repeat's folds, and their checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import to_jsonable_python

from evorun.models.prediction import Prediction
from evorun.runtime.budget import Budget
from evorun.runtime.search_context import Record, SearchContext, State

STATE_KEY = "folds"  # prefix of the finished folds' keys in a checkpoint
LAST_FOLD_WEIGHT = 2  # in the budget, relative to another fold, because its model is saved


@dataclass(frozen=True)
class FoldResult:
    predictions: dict[str, Prediction]  # for the test rows, by model name; the engine's is first
    history: list[Record]
    failures: list[Record]
    work: Any
    search_seconds: float
    selection: float | None
    shortfall: bool  # the budget allowed no search


def pool_predictions(folds: Sequence[FoldResult]) -> dict[str, Prediction]:
    return {
        model: Prediction.from_parts([fold.predictions[model] for fold in folds])
        for model in folds[0].predictions
    }


def create_fold_context(
    context: SearchContext, finished: Sequence[FoldResult], fold_count: int
) -> SearchContext:
    """Return the context of the first unfinished fold."""
    if fold_count == 1:
        return context
    finished_state = _serialize_folds(finished)

    def save_state(state: State) -> None:
        context.save_checkpoint(state | finished_state)

    state: State = {}
    if len(context.state.get(STATE_KEY, [])) == len(finished):  # this fold was interrupted
        state = {key: value for key, value in context.state.items() if key not in finished_state}

    save_state(state)
    seconds = context.budget.seconds
    if seconds is not None:
        later_count = fold_count - len(finished) - 1
        fraction = 1 / (later_count + LAST_FOLD_WEIGHT) if later_count else 1
        min_seconds = seconds / (fold_count - 1 + LAST_FOLD_WEIGHT) / 2  # even after an overrun
        seconds = max(min_seconds, fraction * context.get_remaining_seconds())
    return replace(context, budget=Budget(seconds), state=state, save_state=save_state)


def restore_folds(state: State, test_row_counts: Sequence[int]) -> list[FoldResult]:
    """Return the finished folds in `state`. `test_row_counts` has one entry per fold."""
    results = []
    for index, fields in enumerate(state.get(STATE_KEY, [])):
        predictions = {}
        for model, names in fields["predictions"].items():
            arrays = {name: state[f"{STATE_KEY}.{index}.{model}.{name}"] for name in names}
            predictions[model] = Prediction(**arrays)
            if len(predictions[model].point) != test_row_counts[index]:
                raise ValueError(f"the predictions of fold {index} do not match its test rows")
        results.append(FoldResult(**fields | {"predictions": predictions}))
    return results


def _serialize_folds(folds: Sequence[FoldResult]) -> State:
    state: State = {STATE_KEY: []}
    for index, fold in enumerate(folds):
        names = {}
        for model, prediction in fold.predictions.items():
            names[model] = list(prediction.arrays)
            for name, array in prediction.arrays.items():
                state[f"{STATE_KEY}.{index}.{model}.{name}"] = array
        fields = {"predictions": names, "work": to_jsonable_python(fold.work)}
        state[STATE_KEY].append(vars(fold) | fields)
    return state
