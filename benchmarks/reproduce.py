"""The papers' experiments, run from configs/, as tables in results/.

The same command resumes after an interrupt. Finished runs are kept in results/runs/reproduce/, so
delete that directory to measure changed code. Table 6 takes table 5's fits from the cache.
"""

import argparse
import re
import shutil
import time
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import claims
import numpy as np
import pandas as pd

import evorun
from evorun.errors import DataNotice
from evorun.experiment.spec_document import SpecDocument
from evorun.models.expression.expression_tree import DEPTH, INPUT, KIND, SIGMA
from evorun.report.charts import BLUE, ORANGE, Axis, Trace, create_reference_line, render_chart
from evorun.report.text_tables import format_markdown_table, format_mean_and_std

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"

SETS = ("anuran", "parking", "energy", "mnist")
PAPER_TABLES = {
    "table5": ("Table 5: the static graph DGE-3", "edge_dge3"),
    "table6": ("Table 6: the static graph DGE-5", "edge_dge5"),
    "table7": ("Table 7: evolved graphs of decision trees", "edge_trees_only"),
    "table8": ("Table 8: evolved graphs of trees, forests and boosting", "edge_anuran"),
}
HONEST_SPLITS = {
    "anuran, by recording": ("anuran", {"data.group": "RecordID", "split.kind": "group"}),
    "energy, in time order": ("energy", {"data.time": "date", "split.kind": "time"}),
    "parking, in time order": ("parking", {"data.time": "time", "split.kind": "time"}),
    "birmingham, shuffled": ("birmingham", {}),
    "birmingham, in time order": ("birmingham", {"data.time": "LastUpdated", "split.kind": "time"}),
}
HONEST_REPEATS = 3
GRAPH_SCORES = ("accuracy", "recall", "precision", "f1", "gain_best", "gain_worst", "off_by_1")
GRAPH_BASELINES = ("majority", "best_model")

C_MAXES = (50, claims.DEFAULT_C_MAX, 500, 1500, 15_000)
TREE_NOTE = """\
Errors are MSEs of the series scaled to [0, 1] by its training part. A tree's figures
are the median of {seeds} seeds, with their range. All seeds have the same split in time."""


@dataclass(frozen=True)
class Reproduction:
    """Its size, and where it keeps its runs and its tables."""

    tables: Path
    runs: Path
    seed: int = claims.FRESH_SEED
    repeats: int = 10
    rows: int | None = None  # of each of EDGE's sets

    @property
    def seeds(self):
        """A run saves only its first repeat's tree, so each tree has a run and a seed."""
        return range(self.seed, self.seed + self.repeats)

    def run(self, config, name, changes):
        """Run a config with changes to some dotted keys, unless that was done before."""
        spec = read_config(config)
        for key, value in ({"seed": self.seed} | changes).items():
            spec.set_value(tuple(key.split(".")), value)
        name = re.sub(r"\W+", "-", f"{name} {spec.values['seed']}")
        start_time = time.monotonic()
        run = evorun.run(spec.values, out=self.runs / name, resume=True)
        print(f"{name}: {time.monotonic() - start_time:.1f} s", flush=True)
        return run

    def write_table(self, name, scores, text):
        self.tables.mkdir(parents=True, exist_ok=True)
        scores.to_csv(self.tables / f"{name}.csv", index=False, float_format="%.6g")
        (self.tables / f"{name}.md").write_text(text, encoding="utf-8")


FULL = Reproduction(RESULTS, RESULTS / "runs" / "reproduce")
QUICK = Reproduction(
    RESULTS / "quick", RESULTS / "runs" / "reproduce-quick", seed=0, repeats=2, rows=8000
)


def read_config(config):
    return SpecDocument.from_file(ROOT / "configs" / f"{config}.yaml")


def read_data_section(name):
    return read_config(f"edge_{name}").values["data"]


def run_graph_table(job, name, specs, *, title, note):
    """Run a config with its changes for each label of `specs`, and publish a row for each."""
    scores, cells = [], [["data", *GRAPH_SCORES, *GRAPH_BASELINES]]
    for label, (config, changes) in specs.items():
        metrics = job.run(config, f"{name} {label}", changes | {"split.end": job.rows}).metrics
        scores.append(metrics.assign(data=label, seed=job.seed)[["data", "seed", *metrics]])
        models = dict(list(metrics.groupby("model")))
        graph_cells = [format_mean_and_std(models["edge"][score], score) for score in GRAPH_SCORES]
        others = [
            format_mean_and_std(models[model].accuracy, "accuracy") for model in GRAPH_BASELINES
        ]
        cells.append([label, *graph_cells, *others])
    cut = f", on the first {job.rows:,} rows of each set" if job.rows else ""
    text = (
        f"# {title}\n\n{format_markdown_table(cells)}\n{note} The seed is {job.seed}{cut}.\n"
        "Gains are in points of accuracy. The last two columns are the baselines' accuracy.\n"
    )
    job.write_table(name, pd.concat(scores), text)


def run_paper_table(name, job):
    title, config = PAPER_TABLES[name]
    static = "graph" in read_config(config).values["engine"]
    specs = {
        data: (config, {"data": read_data_section(data), "repeats": job.repeats}) for data in SETS
    }
    specs["mnist"][1].update({"repeats": 1} if static else {"split.fixed": True})
    mnist = "is run once" if static else "keeps one split and its models, and repeats its evolution"
    note = (
        f"Test scores, as mean ± standard deviation over {job.repeats} repeats, each with its own "
        f"80/10/10 split.\nMNIST {mnist}."
    )
    run_graph_table(job, name, specs, title=title, note=note)


def run_honest_splits(job):
    repeats = min(job.repeats, HONEST_REPEATS)
    specs = {
        label: (f"edge_{data}", changes | {"repeats": repeats})
        for label, (data, changes) in HONEST_SPLITS.items()
    }
    title = "Splits that respect recordings and time, and real car parks"
    note = f"Table 8's method, over {repeats} repeats. Repeats in time share one test part."
    run_graph_table(job, "honest", specs, title=title, note=note)


def run_auto_preset(job):
    seconds = dict.fromkeys(SETS, 30) | {"mnist": 60}
    specs = {
        data: (
            "edge_mnist_auto",
            {"data": read_data_section(data), "budget.seconds": seconds[data]},
        )
        for data in SETS
    }
    note = "One run each, with 10% of shuffled rows to test: 60 s for MNIST, 30 s for the others."
    run_graph_table(job, "auto", specs, title="The same data under `auto`", note=note)


def run_tree(job, data, seed, engine):
    """With no budget and no refit, so that the saved tree is the one that was scored."""
    changes = {"seed": seed, "engine": {"kind": "tree"} | engine, "budget": {}, "refit": False}
    return job.run(f"tree_{data}", f"{data} {engine}", changes)


def describe_tree_shape(nodes):
    """The root is the output unit. A unit that multiplies powers counts as a pi unit."""
    units = nodes[nodes[:, KIND] != INPUT]
    return {
        "nodes": len(nodes),
        "hidden": int((units[:, DEPTH] > 0).sum()),
        "layers": int(units[:, DEPTH].max(initial=0)),
        "sigma": int((units[:, KIND] == SIGMA).sum()),
        "pi": int((units[:, KIND] != SIGMA).sum()),
    }


def collect_tree_scores(run):
    """The tree's shape and training MSE, and each model's test MSE."""
    training = pd.read_csv(run.path / "training.csv")
    errors = run.metrics.set_index("model").mse
    errors["training"] = ((training.actual - training.prediction) ** 2).mean()
    (nodes,) = run.model.table_model.predictor.trees
    return describe_tree_shape(np.array(nodes)) | dict(errors / np.ptp(training.actual) ** 2)


def format_median_and_range(values):
    if values.isna().all():
        return ""
    middle, low, high = (f"{value:.3g}" for value in values.quantile([0.5, 0, 1]))
    return middle if low == high else f"{middle} ({low} to {high})"


def format_tree_table(scores, keys, baselines=()):
    """A row for each value of `keys`."""
    columns = {"hidden": "hidden units", "layers": "hidden layers", "nodes": "nodes"}
    columns |= {"training": "training error", "tree": "test error"}
    columns |= {name: name for name in baselines}
    rows = [
        [*map(str, values), *(format_median_and_range(runs[column]) for column in columns)]
        for values, runs in scores.groupby(keys, sort=False)
    ]
    return format_markdown_table([[*keys, *columns.values()], *rows], text_column_count=len(keys))


def run_trees(job):
    runs = {
        (data, preset, seed): run_tree(job, data, seed, {"preset": preset})
        for data in (claims.RIVER, "sangamon")
        for preset in ("paper", "auto")
        for seed in job.seeds
    }
    scores = pd.DataFrame(
        {"data": data, "preset": preset, "seed": seed} | collect_tree_scores(run)
        for (data, preset, seed), run in runs.items()
    )
    text = (
        "# Neural trees on river nitrate\n\n"
        f"{format_tree_table(scores, ['data', 'preset'], claims.TREE_BASELINES)}\n"
        f"{TREE_NOTE.format(seeds=job.repeats)}\n"
        "The last three columns are the baselines' test errors. Neither series is the paper's.\n\n"
        "The first seed's tree under `paper`, in the weekly series' training years and test year:"
        "\n\n![Training part](trees_train.svg) ![Test part](trees_test.svg)\n"
    )
    job.write_table("trees", scores, text)
    first = runs[claims.RIVER, "paper", job.seed].path
    for part in ("train", "test"):
        shutil.copy(first / f"{part}.svg", job.tables / f"trees_{part}.svg")


def draw_penalty_chart(scores, values, axis, level):
    """The median and the range of `values` over the seeds, beside a level to compare with."""
    traces = []
    by_data = values.groupby(scores.data, sort=False)
    for (data, dataset_values), colour in zip(by_data, (BLUE, ORANGE), strict=True):
        by_c_max = dataset_values.groupby(np.log10(scores.c_max))
        middle, band = by_c_max.median(), (by_c_max.min().to_numpy(), by_c_max.max().to_numpy())
        traces.append(Trace(data, middle.index.to_numpy(), middle.to_numpy(), colour, band=band))
    label, height = level
    ends = np.log10(min(C_MAXES)), np.log10(max(C_MAXES))
    return render_chart(
        [*traces, create_reference_line(label, ends, (height, height))],
        Axis("log10 of C_max"),
        axis,
    )


def run_penalty_study(job):
    scores = pd.DataFrame(
        {"data": data, "c_max": c_max, "seed": seed}
        | collect_tree_scores(
            run_tree(job, data, seed, {"preset": "paper", "max_complexity": c_max})
        )
        for data in (claims.RIVER, "laser")
        for c_max in C_MAXES
        for seed in job.seeds
    )
    text = (
        "# Tree size and test error across the size penalty\n\n"
        "The paper's fitness adds a tree's complexity, divided by C_max and by the training rows, "
        "to its\nerror. So a larger C_max (`engine.max_complexity`) is a weaker penalty. The paper "
        f"gives no value,\nand preset `paper` has {claims.DEFAULT_C_MAX}. No tree may exceed a "
        "complexity of C_max, or 50 nodes.\n\n"
        "![Hidden units](penalty_size.svg) ![Test error](penalty_error.svg)\n\n"
        f"{format_tree_table(scores, ['data', 'c_max'], ['gmdh'])}\n"
        f"{TREE_NOTE.format(seeds=job.repeats)}\n"
        "The charts show the same, with the range as a band. No default was chosen by them.\n"
    )
    job.write_table("penalty", scores, text)
    size = draw_penalty_chart(scores, scores.hidden, Axis("hidden units"), ("the paper", 10))
    ratios = claims.compute_rmse_ratios(scores, "gmdh")
    error = draw_penalty_chart(scores, ratios, Axis("test RMSE over GMDH's"), ("GMDH", 1))
    (job.tables / "penalty_size.svg").write_text(size, encoding="utf-8")
    (job.tables / "penalty_error.svg").write_text(error, encoding="utf-8")


def write_claims(job):
    text = claims.render_page(claims.read_tables(job.tables))
    (job.tables / "claims.md").write_text(text, encoding="utf-8")


PARTS = {name: partial(run_paper_table, name) for name in PAPER_TABLES}
PARTS |= {
    "honest": run_honest_splits,
    "auto": run_auto_preset,
    "trees": run_trees,
    "penalty": run_penalty_study,
    "claims": write_claims,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--quick", action="store_true", help="a small version, in results/quick/")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DataNotice)  # the paper's protocol shuffles rows in time
    for part in options.parts:
        PARTS[part](QUICK if options.quick else FULL)
