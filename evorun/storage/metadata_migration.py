"""Converts `run.json` of formats 1 and 2, which held finished sentences, to typed records."""

import re
from typing import Any

RENAMED_KEYS = {
    "test_rows": "test_row_count",
    "nodes": "node_scores",
    "over": "baseline",
    "gain": "value",
    "share": "prevalence",
    "caught": "true_positives",
    "false_alarms": "false_positives",
    "origins": "origin_count",
    "series": "series_count",
}
FORMAT_1_SPEC_DEFAULTS = {"level": 0.9}
MISSED_BOUND = re.compile(r"(\w+) is (\S+), and at (least|most) (\S+) was expected")


def migrate_metadata(old: dict[str, Any]) -> dict[str, Any]:
    """Return the format 3 document. Malformed input raises TypeError or ValueError."""
    new = _rename_keys(old)
    new["spec"] = FORMAT_1_SPEC_DEFAULTS | old.get("spec", {})
    new["gains"] = [_rename_keys(gain) for gain in old.get("gains", [])]
    new["missed"] = [_parse_missed_bound(text) for text in old.get("missed", [])]
    new["is_fallback"] = bool(old.get("shortfall"))
    if backtest := old.get("backtest"):
        new["backtest"] = _rename_keys(backtest)
    if decision := old.get("decision"):
        new["decision"] = _rename_keys(decision, missed="false_negatives")
    if text := old.get("saved"):
        status = "out_of_time" if "no time" in text else "not_refitted"
        new["refit"] = {
            "status": "refitted" if "then refitted" in text else status,
            "training_row_count": _find_number(r"trained on ([\d,]+) row", text),
            "refit_row_count": _find_number(r"refitted on ([\d,]+) row", text),
        }
    if text := old.get("widened"):
        factor = _find_number(r"are ([\d,.]+) times", text)
        new["undercoverage"] = {
            "coverage": (_find_number(r"only (\d+)%", text) or 0) / 100,
            "factor": factor or (float("inf") if "no width" in text else None),
            "is_widened": factor is not None,
        }
    return new


def _rename_keys(record: Any, **more_names: str) -> dict[str, Any]:
    names = RENAMED_KEYS | more_names
    return {names.get(key, key): value for key, value in dict(record).items()}


def _find_number(pattern: str, text: str) -> float | None:
    match = re.search(pattern, text)
    return float(match[1].replace(",", "")) if match else None


def _parse_missed_bound(text: str) -> dict[str, Any]:
    if not (match := MISSED_BOUND.fullmatch(text)):
        raise ValueError(f"`missed` has the invalid entry {text!r}")
    metric, value, side, bound = match.groups()
    kind = "min" if side == "least" else "max"
    return {"metric": metric, "value": float(value), "kind": kind, "bound": float(bound)}
