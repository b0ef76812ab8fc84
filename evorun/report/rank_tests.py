"""Ranks of methods over several data sets, and the significance tests of Demšar (2006).

`losses` has a row per data set and a column per method. scipy.stats is imported lazily, since it
would double the run time of `compare`.
"""

import math

import numpy as np
import pandas as pd
lazy from scipy import stats

ALPHA = 0.05
MIN_DATA_SETS = 6  # with 5, a method that wins on all of them has p = 2 / 2**5, above ALPHA


def compute_ranks(losses: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean rank, wins, ties and losses against all others on all sets."""
    wins = (losses.shape[1] - losses.rank(axis=1, method="max")).sum()
    defeats = (losses.rank(axis=1, method="min") - 1).sum()
    ties = len(losses) * (losses.shape[1] - 1) - wins - defeats
    record = pd.DataFrame({"wins": wins, "ties": ties, "losses": defeats}).astype(int)
    record.insert(0, "mean rank", losses.rank(axis=1).mean())
    return record


def describe_significance(losses: pd.DataFrame) -> str:
    if len(losses) < MIN_DATA_SETS:
        return f"Too few data sets for a significance test: {len(losses)} of {MIN_DATA_SETS}."
    if (losses.nunique(axis=1) == 1).all():
        return "The methods tie on every data set."
    describe = _describe_wilcoxon_test if losses.shape[1] == 2 else _describe_friedman_test
    return describe(losses)


def run_signed_rank_test(differences: np.ndarray) -> tuple[float, float]:
    """Return Wilcoxon's T and its two-sided p. Ranks of zeros are split between the signs."""
    result = stats.wilcoxon(differences, zero_method="zsplit")
    return result.statistic, result.pvalue


def compute_critical_difference(method_count: int, set_count: int) -> float:
    """Return Nemenyi's minimum significant difference of mean ranks."""
    q = stats.studentized_range.ppf(1 - ALPHA, method_count, np.inf) / math.sqrt(2)
    return q * math.sqrt(method_count * (method_count + 1) / (6 * set_count))


def _describe_wilcoxon_test(losses: pd.DataFrame) -> str:
    """Test relative differences, so that a data set's units and metric do not weight it."""
    first, second = losses.columns
    differences = ((losses[first] - losses[second]) / losses.abs().sum(axis=1)).fillna(0)
    statistic, p = run_signed_rank_test(differences.to_numpy())
    test = f"Wilcoxon's signed-rank test over {len(losses)} sets: T = {statistic:g}, p = {p:.2g}."
    if p >= ALPHA:
        return f"{test} The difference is not significant."
    better = first if np.sign(differences) @ differences.abs().rank() < 0 else second
    return f"{test} The better method is {better}."


def _describe_friedman_test(losses: pd.DataFrame) -> str:
    statistic, p = stats.friedmanchisquare(*losses.to_numpy().T)
    test = f"Friedman's test over {len(losses)} sets: χ² = {statistic:.2f}, p = {p:.2g}."
    if p >= ALPHA:
        return f"{test} The differences are not significant."
    ranks = compute_ranks(losses)["mean rank"].sort_values(kind="stable")
    difference = compute_critical_difference(len(ranks), len(losses))
    lines = [f"{test} Nemenyi's critical difference of mean ranks is {difference:.2f}."]
    findings = [
        f"{method} is better than {' and '.join(worse)}."
        for method, rank in ranks.items()
        if (worse := list(ranks.index[ranks > rank + difference]))
    ]
    return "\n".join(lines + (findings or ["The methods differ, but no pair does significantly."]))
