"""Migration of format 2's member wrappers and `Preparation` to pipelines of transforms."""

from typing import Any

import numpy as np

from evorun.learners.preprocessing import (
    PREPROCESSING_STYLES,
    RAW_STYLES,
    NumericStatistics,
    build_encoding,
)
from evorun.models import transforms as steps
from evorun.storage.codec import ARRAY_KEY, TYPE_KEY, Encoder

Encoded = dict[str, Any]


def migrate_pipelines(
    model: Encoded, arrays: dict[str, np.ndarray], probes: list[Encoded]
) -> tuple[Encoded, dict[str, np.ndarray], list[Encoded]]:
    encoder = Encoder(dict(arrays))
    return encoder.encode_value(_convert_tree(model, arrays)), encoder.arrays, probes


def _convert_tree(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Convert innermost records first. The result mixes JSON values and transform objects."""
    if isinstance(value, list):
        return [_convert_tree(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    record = {name: _convert_tree(item, arrays) for name, item in value.items()}
    match record:
        case {"$type": "member", "preparation": preparation, "model": model}:
            if record.get("scaling"):
                model = model | {"scaling": record["scaling"]}
            fields = {name: record[name] for name in ("class_count", "present_classes")}
            if preparation is None:
                return _create_pipeline([], {TYPE_KEY: "certain_class"}) | fields
            if "is_frame" in preparation:
                return _create_pipeline([], model) | fields | {"raw_columns": preparation}
            return _create_pipeline(_convert_preparation(preparation, arrays), model) | fields
        case {"$type": "fed_member", "feed": feed, "member": member}:
            predecessors = [
                {"pipeline": old["fit"], "payload": old["carries"], "unit_range": old["limits"]}
                for old in feed["predecessors"]
            ]
            stack = {"dense_indices": feed["dense"], "encoders": feed["means"]}
            return member | {"stack": stack | {"predecessors": predecessors}}
        case {"$type": "rescaled_member", "member": member, "own": old, "scaling": scaling}:
            unscale = steps.UnscaleTarget(old["centre"], old["scale"], old["most"], old["shift"])
            standardize = steps.Standardize(*np.array(scaling, float)[:, None])
            return member | {"output_transforms": [unscale, standardize]}
        case {"$type": "nested", "columns": columns, "predictor": predictor}:
            cast = steps.Cast("float32" if record.get("single") else "float64")
            return _create_pipeline([steps.SelectColumns(columns), cast], predictor)
        case {"$type": "outside"}:
            record[TYPE_KEY] = "external_estimator"
        case {"$type": "sparse_linear", "columns": columns}:
            record["number_transforms"] = _convert_preparation(record.pop("numbers"), arrays)
            columns["texts"] = [{"span": span} | terms for span, terms in columns["texts"]]
        case {"correction": {"preparation": _} as correction}:
            if preparation := correction.pop("preparation"):
                transforms = steps.to_float32(_convert_preparation(preparation, arrays))
                correction["model"] = _create_pipeline(transforms, correction["model"])
    return record


def _create_pipeline(transforms: list[steps.Transform], predictor: Encoded) -> Encoded:
    return {TYPE_KEY: "pipeline", "transforms": transforms, "predictor": predictor}


def _convert_preparation(record: Encoded, arrays: dict[str, np.ndarray]) -> list[steps.Transform]:
    old: Encoded = {
        name: arrays[value[ARRAY_KEY]] if isinstance(value, dict) else value
        for name, value in record.items()
    }
    if (style := old["style"]) not in PREPROCESSING_STYLES:
        raise ValueError(f"unknown preprocessing style {style!r:.60}")
    transforms: list[steps.Transform] = []
    if old.get("kept") is not None:
        transforms.append(steps.SelectColumns(old["kept"]))
    if old.get("pairs") is not None:
        transforms.append(steps.Concatenate([[], [steps.CombinePairs(old["pairs"])]]))
    if style not in RAW_STYLES:
        statistics = NumericStatistics(old["gappy"], old["fill"], old["scale"], old.get("knots"))
        image, compress_tails = old.get("image"), old["clip_outliers"]
        transforms += build_encoding(style, old["levels"], statistics, image, compress_tails)
    if old.get("mapping") is not None:
        transforms.append(steps.Project(old["mapping"]))
    return transforms
