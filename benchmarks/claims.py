"""What the papers' texts claim, each with a rule that judges it by the tables in results/."""

from typing import NamedTuple

import pandas as pd

from evorun.report.text_tables import format_markdown_table

TABLES = ("table5", "table6", "table7", "table8", "honest", "trees", "penalty")
# Every default was chosen under seed 0. A repeat's streams are spawned from the seed and its own
# number, so two seeds share none. If a default is ever chosen under this seed, take another.
FRESH_SEED = 1000
DEFAULT_C_MAX = 150
RIVER = "nitrate_weekly"
TREE_BASELINES = ("gmdh", "linear", "persistence")

ABOUT_FACTOR = 1.5  # a gain or a count is about x within this factor of x
USUALLY_FRACTION = 0.8  # of the seeds: by chance, 8 or more of 10 come up once in 18 times
MAX_RMSE_RATIO = 1.05  # times the other's RMSE
ACCURACIES = {"mnist": 98, "anuran": 99, "energy": 86, "parking": 88}  # in the abstract

PAGE = """# The papers' claims, beside our measurements

`make reproduce` writes this page from the tables in this folder. Our copies of the papers lack
their tables and figures, so the claims are those of their texts, and most settings are
[our choices](../docs/engines.md). A "no" says that our version missed a rule, and not that the
paper is wrong.

Each rule comes from the paper's words. "About x" is within a factor of {about} of x, and "usually"
is in at least {usually:.0%} of the seeds. We had seen results under seed 0 when we wrote the rules,
and none under another seed.

## EDGE

{edge_count} Figures are means over the repeats: accuracy in percent, and gains in
points. `parking` is our own simulation, so it tests the method and not the authors' figure.

{edge}
### Settings that were chosen after test scores had been seen

We chose preset `paper`'s boosting settings and pool size after we had seen its test scores under
seed 0.

{splits}

### What shuffled rows hide

The paper gives its split's shares, and does not say that it shuffled the rows. That is our reading,
and the lines with a bare name follow it. Shuffling puts one frog, or one afternoon, on both sides
of the split.

{shuffling}
## Neural trees

{tree_count} We do not have the paper's series, so we follow its protocol on the
Raccoon River, with each of {seeds} seeds' own tree ([scores](trees.md)). Errors are of the series
scaled to [0, 1], which is our reading of the paper's 0.0104. The output unit is not a hidden unit.
The paper gives no C_max: ours is {c_max}, and the tree's size [depends on it](penalty.md).

{trees}
Matching GMDH on that river says little about other series or simpler models. These are the medians
of the tree's test RMSE over each baseline's:

{baselines}"""
FRESH = """To confirm them, tables 5 to 8 are of fresh splits, MNIST's too. Their seed, {seed}, had
no part in any choice, and it draws the pools anew as well. They are still splits of the same rows,
so they do not stand for new data."""
NOT_FRESH = """\
These tables are still of that seed's splits, so their scores may be too high: {tables}.
`make reproduce` runs them under seed {seed}, which had no part in any choice."""


class Claim(NamedTuple):
    statement: str
    rule: str
    measured: str
    holds: bool


def read_tables(directory):
    return {name: pd.read_csv(directory / f"{name}.csv") for name in TABLES}


def compute_means(table, model="edge"):
    """A row for each data set, with accuracy in percent."""
    means = table[table.model == model].groupby("data", sort=False).mean(numeric_only=True)
    return means.assign(accuracy=100 * means.accuracy)


def format_values(values, number_format="+.2f"):
    return ", ".join(f"{name} {value:{number_format}}" for name, value in values.items())


def check_approximately(statement, subject, measured_value, claimed_value):
    low, high = claimed_value / ABOUT_FACTOR, claimed_value * ABOUT_FACTOR
    rule = f"{subject}: from {low:.3g} to {high:.3g}"
    return Claim(statement, rule, f"{measured_value:.2f}", low <= measured_value <= high)


def check_all_positive(statement, subject, differences):
    rule = f"{subject}: above 0 on every set"
    return Claim(statement, rule, format_values(differences), (differences > 0).all())


def check_gain_only_on(statement, gains, sets):
    """A graph is above its best node on some sets, and below it on the others."""
    rule = f"Gain: above 0 on {', '.join(sets)}, and below 0 elsewhere"
    holds = (gains[sets] > 0).all() and (gains.drop(sets) < 0).all()
    return Claim(statement, rule, format_values(gains), holds)


def check_most_seeds(statement, subject, holds_by_seed):
    rule = f"{subject}, in at least {USUALLY_FRACTION:.0%} of the seeds"
    measured = f"{holds_by_seed.sum()} of {len(holds_by_seed)} seeds"
    return Claim(statement, rule, measured, holds_by_seed.mean() >= USUALLY_FRACTION)


def iter_abstract_claims(tables):
    for name, claimed_value in ACCURACIES.items():
        measured_value = compute_means(tables["table8"]).accuracy[name]
        rule = f"Table 8: at least {claimed_value - 1}"
        yield Claim(
            f"Accuracy on {name} reaches about {claimed_value}",
            rule,
            f"{measured_value:.1f}",
            measured_value >= claimed_value - 1,
        )

    evolved = {"table 7": tables["table7"], "table 8": tables["table8"]}
    below = {name: table.query("model == 'edge'").gain_best < 0 for name, table in evolved.items()}
    yield Claim(
        "A graph is never below its best node",
        "Runs of tables 7 and 8 that are below it: none",
        ", ".join(f"{runs.sum()} of {len(runs)} in {name}" for name, runs in below.items()),
        not any(runs.any() for runs in below.values()),
    )
    largest = pd.concat(map(compute_means, evolved.values())).max()
    subject = "Largest gain in tables 7 and 8"
    yield check_approximately("It is up to 4 above its best node", subject, largest.gain_best, 4)
    yield check_approximately(
        "It is up to 49 above its worst node", subject, largest.gain_worst, 49
    )


def iter_static_claims(tables):
    three, five = compute_means(tables["table5"]), compute_means(tables["table6"])
    others = ["anuran", "energy", "mnist"]
    yield check_gain_only_on(
        "DGE-3 is above its best node, except on parking", three.gain_best, others
    )
    gain = three.gain_best[others].mean()
    yield check_approximately("On those three sets it gains 0.12", "Mean gain", gain, 0.12)
    gain = three.gain_worst["parking"]
    yield check_approximately("On parking it is about 17 above its worst node", "Gain", gain, 17)
    yield check_gain_only_on(
        "DGE-5 is below its best node, except on MNIST", five.gain_best, ["mnist"]
    )
    yield check_all_positive("DGE-5 is above its worst node", "Gain", five.gain_worst)
    yield check_all_positive(
        "DGE-3 is more accurate than DGE-5", "Difference", three.accuracy - five.accuracy
    )
    narrow, wide = (
        100 * (scores.precision - scores.recall).abs().mean() for scores in (three, five)
    )
    yield Claim(
        "DGE-5 has a much bigger gap between precision and recall",
        f"Mean gap: over {ABOUT_FACTOR} times DGE-3's",
        f"{wide:.2f} against {narrow:.2f}",
        wide > ABOUT_FACTOR * narrow,
    )


def iter_evolved_claims(tables):
    trees, mixed = compute_means(tables["table7"]), compute_means(tables["table8"])
    yield Claim(
        "Graphs of trees gain most over their best node on MNIST",
        "Largest gain: on mnist",
        format_values(trees.gain_best),
        trees.gain_best.idxmax() == "mnist",
    )
    gain = trees.gain_best.drop("mnist").mean()
    yield check_approximately("On the other sets they gain about 1", "Mean gain", gain, 1)
    gain = trees.gain_worst["parking"]
    yield check_approximately("On parking they are 27 above their worst node", "Gain", gain, 27)
    yield check_all_positive(
        "Three families are more accurate than trees alone",
        "Difference",
        mixed.accuracy - trees.accuracy,
    )
    for node in ("best", "worst"):
        yield check_all_positive(
            f"They gain less over their {node} node",
            "Table 7's gain less table 8's",
            (trees - mixed)[f"gain_{node}"],
        )


def list_edge_claims(tables):
    return [
        *iter_abstract_claims(tables),
        *iter_static_claims(tables),
        *iter_evolved_claims(tables),
    ]


def select_river_runs(tables):
    return tables["trees"].query("data == @RIVER and preset == 'paper'")


def compute_rmse_ratios(runs, baseline):
    return (runs.tree / runs[baseline]) ** 0.5


def iter_river_claims(tables):
    runs = select_river_runs(tables)
    error = runs.training.median()
    yield Claim(
        "The training MSE is 0.0104", "Median: at most that", f"{error:.4f}", error <= 0.0104
    )
    yield check_approximately(
        "The best trees have 10 hidden units on average", "Mean", runs.hidden.mean(), 10
    )
    yield check_approximately(
        "Those stand in three layers", "Mean of hidden layers", runs.layers.mean(), 3
    )
    claim = check_most_seeds(
        "Sigma units usually survive more often than pi units",
        "The best tree has more sigma than pi units",
        runs.sigma > runs.pi,
    )
    yield claim._replace(
        measured=f"{claim.measured}, with {runs.sigma.sum()} sigma and {runs.pi.sum()} pi in all"
    )
    yield check_most_seeds(
        "The test year is predicted relatively well",
        "The tree beats repeating the last week",
        runs.tree < runs.persistence,
    )
    ratios = compute_rmse_ratios(runs, "gmdh")
    yield Claim(
        "That is as good as GMDH",
        f"Median of its test RMSE over GMDH's: at most {MAX_RMSE_RATIO}",
        f"{ratios.median():.3f}, from {ratios.min():.3f} to {ratios.max():.3f}",
        ratios.median() <= MAX_RMSE_RATIO,
    )


def iter_penalty_claims(tables):
    """Our C_max against the weakest penalty that was run, seed by seed."""
    for data, runs in tables["penalty"].set_index("seed").groupby("data", sort=False):
        weakest = runs.c_max.max()
        default_runs, weakest_runs = runs[runs.c_max == DEFAULT_C_MAX], runs[runs.c_max == weakest]
        yield check_most_seeds(
            f"The penalty keeps trees small ({data})",
            f"Fewer nodes than with C_max {weakest:,}",
            default_runs.nodes.sub(weakest_runs.nodes) < 0,
        )
        yield check_most_seeds(
            f"It is important for generalisation ({data})",
            f"A lower test error than with C_max {weakest:,}",
            default_runs.tree.sub(weakest_runs.tree) < 0,
        )


def list_tree_claims(tables):
    return [*iter_river_claims(tables), *iter_penalty_claims(tables)]


def format_claim_table(claims):
    rows = [[*claim[:3], "yes" if claim.holds else "no"] for claim in claims]
    return format_markdown_table(
        [["claim", "rule", "measured", "holds"], *rows], text_column_count=4
    )


def format_claim_count(claims):
    return f"Of {len(claims)} claims, {sum(claim.holds for claim in claims)} hold."


def format_splits_note(tables):
    seen = [number for number in "5678" if (tables[f"table{number}"].seed != FRESH_SEED).any()]
    return (NOT_FRESH if seen else FRESH).format(tables=", ".join(seen), seed=FRESH_SEED)


def format_shuffling_table(tables):
    scores = pd.concat([tables["table8"].query("data != 'mnist'"), tables["honest"]])
    accuracy, majority = (compute_means(scores, model).accuracy for model in ("edge", "majority"))
    rows = [
        [name, f"{accuracy[name]:.1f}", f"{majority[name]:.1f}"] for name in sorted(accuracy.index)
    ]
    return format_markdown_table([["data", "accuracy", "majority class"], *rows])


def format_baseline_table(tables):
    laser = tables["penalty"].query("data == 'laser' and c_max == @DEFAULT_C_MAX")
    series = pd.concat([tables["trees"].query("preset == 'paper'"), laser])
    rows = [
        [data, *(f"{compute_rmse_ratios(runs, name).median():.2f}" for name in TREE_BASELINES)]
        for data, runs in series.groupby("data", sort=False)
    ]
    return format_markdown_table([["data", *TREE_BASELINES], *rows])


def render_page(tables):
    edge, trees = list_edge_claims(tables), list_tree_claims(tables)
    return PAGE.format(
        about=ABOUT_FACTOR,
        usually=USUALLY_FRACTION,
        edge_count=format_claim_count(edge),
        edge=format_claim_table(edge),
        splits=format_splits_note(tables),
        shuffling=format_shuffling_table(tables),
        tree_count=format_claim_count(trees),
        seeds=len(select_river_runs(tables)),
        c_max=DEFAULT_C_MAX,
        trees=format_claim_table(trees),
        baselines=format_baseline_table(tables),
    )
