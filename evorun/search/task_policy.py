"""What an engine's preset decides outside its search. Tasks read it as `engine.task_policy`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskPolicy:
    """The defaults are those of preset `auto`."""

    refit: bool = True  # the default of the spec's `refit`
    test_fraction: float = 0.2  # the default of `split.test`
    class_metric: str = "log_loss"  # the default metric for classes
    forecasts: bool = True  # a numeric series may use the forecast engine
    adapts_lags: bool = True  # lag tables may difference the target, and keep it non-negative
    flags_rare_class: bool = True  # the default decision policy may move the threshold
    sorts_columns: bool = True  # so that their order in the file does not affect the model
    keeps_all_levels: bool = True  # of a category, including the rare ones
    packs_text: bool = False  # the learners receive whole texts instead of word indicators
    uses_repeats: bool = False  # repeating integers may be categories, and repeated rows match
    scales_intervals: bool = True  # an interval's width depends on the row
    checks_coverage: bool = True  # intervals are widened if they undercover the test rows
    has_gmdh_baseline: bool = False
    inapplicable_keys: tuple[str, ...] = ()  # engine keys that only the other preset reads


PAPER_POLICY = TaskPolicy(
    refit=False,
    forecasts=False,
    adapts_lags=False,
    flags_rare_class=False,
    sorts_columns=False,
    keeps_all_levels=False,
    scales_intervals=False,
    checks_coverage=False,
)
