"""A run's results in technical terms, for the terminal, `metrics.md` and the report."""

import math
from dataclasses import dataclass

import pandas as pd

from evorun.formatting import format_count, format_number
from evorun.metrics import get_metric
from evorun.report.text_tables import (
    Block,
    TextTable,
    build_score_cells,
    format_percent,
    format_score,
)
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.run_metadata import MissedBound, RunMetadata

MAX_SIMILAR_ERROR_RATIO = 1.5  # to a baseline's error, regardless of the gain's interval
FALLBACK_MODELS = {
    "edge": "The budget was too short to fit any member, so the model is a small decision tree.",
    "tree": "The budget was too short for one generation, so the model is an initial tree.",
    "forecast": "The data or the budget allowed no search, so the model is a mean of smoothers.",
}
THRESHOLD_REASONS = {
    "costs": ", which minimizes the expected cost",
    "metric": ", which had the best validation {metric}",
    "rare": ", which matches the positive rate to the prevalence, since 0.5 gives almost no "
    "positives. Set `costs` or `threshold` to change it",
}


@dataclass(frozen=True)
class RunSummary:
    """The sentences describe the first repeat, whose model is saved."""

    metadata: RunMetadata
    metrics: pd.DataFrame

    @staticmethod
    def from_directory(directory: RunDirectory) -> RunSummary:
        return RunSummary(directory.read_metadata(), directory.read_metrics())

    def build_blocks(self, *, warnings: bool = True) -> list[Block]:
        """Return the output of `evorun run`, which is also the content of `metrics.md`."""
        lines = self.list_warnings()[0 if warnings else len(self.metadata.warnings) :]
        lines += [self._describe_test_set(), self.describe_gain(), self.describe_decision()]
        paragraphs = (lines, [*self.list_footnotes(), self.describe_refit()])
        table = TextTable(build_score_cells(self.metrics))
        return [table, *("\n".join(filter(None, paragraph)) for paragraph in paragraphs)]

    def get_score(self, metric: str, model: str | None = None) -> float:
        index = self.metrics.model.tolist().index(model or self.metadata.spec["engine.kind"])
        return self.metrics[metric].iloc[index]

    @property
    def relation(self) -> str:
        """How the model compares with the best baseline, or "" if that cannot be tested."""
        gain, metric = self.metadata.gains[0], self.metadata.spec["metric"]
        if gain.high is not None and gain.high < 0:
            return "worse than"
        limit = MAX_SIMILAR_ERROR_RATIO * self.get_score(metric, gain.baseline)
        if get_metric(metric).lower_is_better and self.get_score(metric) > limit > 0:
            return "far worse than"
        if gain.low is None:
            return ""
        return "better than" if gain.low > 0 else "not clearly different from"

    @property
    def is_degenerate(self) -> bool:
        """True if every test row is predicted positive, or if no positive row is."""
        if not (decision := self.metadata.decision):
            return False
        has_zero_recall = decision.false_negatives > 0 and not decision.true_positives
        return has_zero_recall or decision.predicted_positives == self.metadata.test_row_count

    def list_warnings(self) -> list[str]:
        metadata = self.metadata
        lines = [f"Warning: {text}" for text in metadata.warnings]
        if metadata.is_fallback:
            kind = "forecast" if metadata.backtest else metadata.spec["engine.kind"]
            lines.append(f"{FALLBACK_MODELS[kind]} Increase `budget.seconds`.")
        return lines

    def describe_horizon(self) -> str:
        """Return a phrase such as "1 to 7 steps ahead", or "" for a table without lags."""
        spec = self.metadata.spec
        if backtest := self.metadata.backtest:
            start = f"{backtest.first_step} to " if backtest.first_step < backtest.last_step else ""
            series = f" in {backtest.series_count:,} series" if backtest.series_count > 1 else ""
            return f"{start}{format_count(backtest.last_step, 'step')} ahead{series}"
        return f"{format_count(spec['data.horizon'], 'step')} ahead" if spec["data.lags"] else ""

    def describe_decision(self) -> str:
        if not (decision := self.metadata.decision):
            return ""
        reason = THRESHOLD_REASONS.get(decision.reason, "").format_map(self.metadata.spec)
        text = (
            f"A row is predicted as {decision.positive!r} above a probability threshold of "
            f"{format_number(decision.threshold, 3)}{reason}. True positives: "
            f"{decision.true_positives:,}, false positives: {decision.false_positives:,}, "
            f"false negatives: {decision.false_negatives:,}."
        )
        return text + (" At this threshold the classifier is unusable." * self.is_degenerate)

    def list_footnotes(self) -> list[str]:
        spec, decision = self.metadata.spec, self.metadata.decision
        notes = []
        if spec["repeats"] > 1:
            notes.append(f"Mean ± standard deviation over {spec['repeats']} repeats.")
            if spec["split.kind"] == "time" or spec["split.fixed"] or spec["data.test_path"]:
                notes.append("The repeats share one test set, so only the seed varies.")
        if "accuracy" in self.metrics and not spec["data.positive"]:
            notes.append("precision, recall and f1 are macro averages.")
        if decision:
            names = ("precision, recall, f1, " if spec["data.positive"] else "") + "positive_recall"
            notes.append(f"{names} and average_precision are for the class {decision.positive!r}.")
        if "coverage" in self.metrics:
            notes.append(self._describe_coverage())
        if backtest := self.metadata.backtest:
            notes.append("mase is the MAE divided by the in-sample MAE of seasonal naive.")
            if backtest.last_step < spec["data.steps"]:
                notes.append(f"The data is too short to test all {spec['data.steps']} steps.")
        return notes

    def describe_refit(self) -> str:
        if not (refit := self.metadata.refit):
            return ""
        source, all_rows = "the steps before the test set", "all steps"
        if refit.training_row_count:
            source = format_count(refit.training_row_count, "row")
            all_rows = format_count(refit.refit_row_count or 0, "row")
        if refit.status == "leave_one_out":
            repeated = "the constants"
            if not self.metadata.spec.get("engine.template"):
                repeated = "a shorter search, the choice of form and noise model, and the constants"
            return (
                f"The saved formula was fitted on all {source}. The scores predict each row from "
                f"the others, and repeat without it: {repeated}."
            )
        scored = f"The scored model was trained on {source}."
        if folds := self.metadata.spec.get("split.folds"):
            scored = f"The scores pool {folds} folds. The last one's model was trained on {source}."
        endings = {
            "refitted": f"The saved model was refitted on {all_rows}.",
            "out_of_time": "It is also the saved model: the budget left no time to refit.",
            "not_refitted": "It is also the saved model.",
        }
        return f"{scored} {endings[refit.status]}"

    def _describe_test_set(self) -> str:
        title = "Test set of the first repeat" if self.metadata.spec["repeats"] > 1 else "Test set"
        if self.metadata.refit and self.metadata.refit.status == "leave_one_out":
            title = "Leave-one-out cross-validation"
        parts = [format_count(self.metadata.test_row_count, "row"), self.describe_horizon()]
        return f"{title}: {', '.join(filter(None, parts))}."

    def describe_gain(self) -> str:
        gain, metric = self.metadata.gains[0], self.metadata.spec["metric"]
        score, baseline = (self.get_score(metric, model) for model in (None, gain.baseline))
        text = (
            f"{metric} is {format_score(score, metric)}, {self.relation or 'against'} the best "
            f"baseline, {gain.baseline}, at {format_score(baseline, metric)}."
        )
        if gain.value is None or gain.low is None or gain.high is None:
            return f"{text} The test set is too small for a confidence interval."
        value, low, high = (format_number(x, 3) for x in (gain.value, gain.low, gain.high))
        return f"{text}\nThe gain is {value} (95% interval {low} to {high})."

    def _describe_coverage(self) -> str:
        level = format_percent(self.metadata.spec["level"], 1)
        if math.isnan(coverage := self.get_score("coverage")):
            return f"There are too few validation rows for a {level} interval."
        text = f"The {level} intervals covered {format_percent(coverage)} of the test values."
        if not (undercoverage := self.metadata.undercoverage):
            return text
        if undercoverage.is_widened:
            return f"{text} The saved model's are {undercoverage.factor:,.2f} times as wide."
        cause = "the saved model was not refitted on the test rows"
        if undercoverage.factor == math.inf:
            cause = "their width is zero"
        return f"{text} That is too few, but they were not widened, since {cause}."


def describe_missed_bound(missed: MissedBound) -> str:
    side = "at least" if missed.kind == "min" else "at most"
    return f"{missed.metric} is {missed.value:.6g}, and {side} {missed.bound:g} was expected"
