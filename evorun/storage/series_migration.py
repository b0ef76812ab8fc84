"""Migration of format 2's two series models to one `SeriesModel` with a strategy."""

from typing import Any

import numpy as np

from evorun.data.time.timeline import concatenate_ranges
from evorun.storage.codec import ARRAY_KEY, TYPE_KEY

Encoded = dict[str, Any]
DTYPES: dict[str, Any] = {"number": float, "date": "M8[us]"}  # other kinds are stored as lists


def migrate_series(
    model: Encoded, arrays: dict[str, np.ndarray], probes: list[Encoded]
) -> tuple[Encoded, dict[str, np.ndarray], list[Encoded]]:
    if model.get(TYPE_KEY) == "series":
        model, history = _migrate_direct(dict(model), arrays)
    elif model.get(TYPE_KEY) == "lagged_table":
        model, history = _migrate_recursive(dict(model))
        probes = [*probes, {"outputs": []}]
    else:
        return model, arrays, probes
    arrays = dict(arrays)

    def encode_arrays(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: encode_arrays(item) for key, item in value.items()}
        if not isinstance(value, np.ndarray):
            return value
        name = f"history{len(arrays)}"
        arrays[name] = value
        return {ARRAY_KEY: name}

    return model | {TYPE_KEY: "series", "history": encode_arrays(history)}, arrays, probes


def _migrate_direct(model: Encoded, arrays: dict[str, np.ndarray]) -> tuple[Encoded, Encoded]:
    """Return the model and its history, which was a dense panel with a UTC offset per series."""
    old = model.pop("history")
    values, offsets, starts, covariates, utc_offsets = (
        reference and arrays[reference[ARRAY_KEY]]
        for reference in (
            *(old["panel"][name] for name in ("values", "offsets", "starts", "columns")),
            old["offsets"],
        )
    )
    target, row_counts = model["calendar"]["target"], np.diff(offsets)
    columns = {target: values}
    if covariates is not None:
        columns |= {f"{target}[{index}]": column for index, column in enumerate(covariates.T)}
    history = {
        "series_names": old["spelling"],
        "row_counts": row_counts,
        "steps": concatenate_ranges(starts, row_counts),
        "columns": columns,
        "utc_offsets": None if utc_offsets is None else utc_offsets.repeat(row_counts),
    }
    names = {
        "engine": "forecast_model",
        "inputs": "encoders",
        "horizon": "horizon",
        "level": "level",
    }
    strategy = {new: model.pop(name) for name, new in names.items()} | {TYPE_KEY: "direct_strategy"}
    step_count = model.pop("steps")
    return model | {"strategy": strategy, "step_count": step_count}, history


def _migrate_recursive(model: Encoded) -> tuple[Encoded, Encoded]:
    """Return the model and its history, which was lists of cells with the steps under ""."""
    plan, recent, spelling = dict(model.pop("lags")), model.pop("recent"), model.pop("spelling")
    calendar, formats, offsets = (
        plan.pop("calendar"),
        model.pop("formats"),
        model.pop("offsets", None),
    )
    columns = {}
    for name in (name for name in formats if name not in (calendar["time"], calendar["series"])):
        dtype = DTYPES.get(formats[name]["kind"])
        columns[name] = np.array(recent[name], dtype) if dtype else recent[name]
    names: Encoded = {"": []}
    row_counts = np.array([len(recent[""])])
    if calendar["series"]:
        keys, row_counts = np.unique(
            np.array(recent[calendar["series"]], object), return_counts=True
        )
        names = {key: spelling.get(key, [key]) for key in keys}
    history = {
        "series_names": names,
        "row_counts": row_counts,
        "steps": np.array(recent[""]),
        "columns": columns,
        "utc_offsets": offsets and np.array(offsets),
    }
    table_model = model.pop("model")
    plan["target"] = calendar["target"]
    strategy = model | {
        TYPE_KEY: "recursive_strategy",
        "table_model": table_model,
        "lag_plan": plan,
    }
    fields = {"calendar": calendar, "formats": formats, "header": table_model.get("header")}
    return fields | {"strategy": strategy, "step_count": plan["horizon"]}, history
