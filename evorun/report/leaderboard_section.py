"""The report's leaderboard, and its list of evolved features."""

import json
import math
from typing import Any

from evorun.formatting import format_number
from evorun.report.model_sections import format_settings
from evorun.report.text_tables import format_percent, format_score
from evorun.search.leaderboard import FILE_NAME, KEPT, TEXT_TYPES
from evorun.storage.run_directory import RunDirectory
from evorun.tasks.run_metadata import RunMetadata

MAX_SHOWN_MODELS = 100
HEADER = ["model", "validation", "trust", "fit s", "predict µs per row", "settings"]


def build_leaderboard_section(
    directory: RunDirectory, metadata: RunMetadata
) -> dict[str, Any] | None:
    """Return the variable of `leaderboard.html`. A tree's report shows its front instead."""
    if metadata.spec["engine.kind"] != "edge" or not (directory.path / FILE_NAME).exists():
        return None
    table = directory.read_table(FILE_NAME, dtype=TEXT_TYPES).query("repeat == 0")
    table = table.assign(limit=table.get("limit", "")).fillna({"features": "", "limit": ""})
    metric = "" if metadata.backtest else metadata.spec["metric"]
    models = [HEADER]
    for row in table.head(MAX_SHOWN_MODELS).to_dict("records"):
        name = row["model"] + (" + evolved features" if row["features"] else "")
        name += f" ({row['limit']})" if row["limit"] else ""
        trust = format_percent(row["trust"]) if row["status"] == KEPT else row["status"]
        times = (_format_time(row[key]) for key in ("fit_seconds", "predict_microseconds"))
        settings = format_settings(json.loads(row["settings"]))
        models.append([name, format_score(row["validation"], metric), trust, *times, settings])
    kept = table[table.status == KEPT].sort_values("trust", ascending=False)
    lines = dict.fromkeys(line for text in kept.features for line in text.splitlines())
    features = [["feature", "gain"], *(line.rsplit(": ", 1) for line in lines)]
    return {"models": models, "model_count": len(table), "features": features}


def _format_time(value: float) -> str:
    return "" if math.isnan(value) else format_number(value, 2)
