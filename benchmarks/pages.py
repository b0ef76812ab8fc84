"""Paired ratios of stored scores, their summary rows, and the rewriting of tables in the docs."""

import re
from collections import Counter
from statistics import geometric_mean, median

from suites import BENCHMARKS_PATH, read_origins, read_scores

from evorun.report.text_tables import format_markdown_table

ROOT = BENCHMARKS_PATH.parent
TIE_TOLERANCE = 0.01  # a ratio this near to 1 is neither a win nor a loss


def read_split_scores(tool, name, field):
    """Return a data set's scores by split, without the splits on which `tool` failed."""
    rows = read_scores(tool).items()
    return {key: row[field] for key, row in rows if key.split("/")[0] == name and field in row}


def compute_ratios(tool, reference, fields):
    """Each set's error over the reference's: the geometric mean over the splits that both have.

    `fields` maps each set to the name of its error. A set with no such split is left out.
    """
    set_ratios = {}
    for name, field in fields.items():
        tool_scores, reference_scores = (
            read_split_scores(tool, name, field),
            read_split_scores(reference, name, field),
        )
        if shared := tool_scores.keys() & reference_scores.keys():
            set_ratios[name] = geometric_mean(
                tool_scores[key] / reference_scores[key] for key in shared
            )
    return set_ratios


def exclude_tuning_sets(set_ratios, tuning):
    return {name: ratio for name, ratio in set_ratios.items() if name not in tuning}


def format_wins_ties_losses(set_ratios):
    wins = sum(ratio < 1 - TIE_TOLERANCE for ratio in set_ratios.values())
    losses = sum(ratio > 1 + TIE_TOLERANCE for ratio in set_ratios.values())
    return f"{wins}, {len(set_ratios) - wins - losses}, {losses}"


def build_summary_rows(columns, tuning):
    """The rows under a table, whose columns each map a set to its ratio."""
    rows = []
    for label, excluded in (("", ()), (", not tuned on", tuning)):
        parts = [exclude_tuning_sets(column, excluded) for column in columns]
        for name, mean in (("median", median), ("geometric mean", geometric_mean)):
            cells = [f"{mean(part.values()):.3f}" if part else "" for part in parts]
            rows.append([f"**{name}{label}**", *cells])
        rows.append([f"**wins, ties, losses{label}**", *map(format_wins_ties_losses, parts)])
    return rows


def read_provenance(tool):
    """Return the versions and the hardware, with each one's count of runs if they differ."""
    columns = map(Counter, zip(*read_origins(tool).values(), strict=True))
    return [
        "; ".join(
            f"{name} ({count} runs)" if len(counts) > 1 else name for name, count in counts.items()
        )
        for counts in columns
    ]


def rewrite_sections(page, sections):
    """Replace the table under each mark, `<!-- name -->`, with that section's Markdown."""
    text = (ROOT / page).read_text()
    for name, table in sections.items():
        print(name, table, sep="\n")
        pattern = rf"(?<=<!-- {name} -->\n)(.+\n)*"
        text, mark_count = re.subn(pattern, lambda _, table=table: table, text)
        if mark_count != 1:
            raise ValueError(f"{page} has {mark_count} marks for {name!r}")
    (ROOT / page).write_text(text)


def format_versions(labels, untimed=()):
    """The version and hardware behind each tool's stored scores, and the time that it took."""
    rows = [["tool", "version", "hardware", "median seconds taken"]]
    for tool, label in labels.items():
        seconds = median(row["seconds"] for row in read_scores(tool).values())
        rows.append([label, *read_provenance(tool), "" if tool in untimed else f"{seconds:.1f}"])
    return format_markdown_table(rows, 3)
