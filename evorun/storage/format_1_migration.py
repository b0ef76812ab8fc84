"""Migration from format 1 (evorun 0.1.0) to the JSON values and arrays of format 2.

A graph's members were a skops file of evorun's own classes. That file is parsed here as data, and
only the external estimators in it are loaded by skops.
"""

import io
import json
import zipfile
from dataclasses import asdict
from typing import Any

import numpy as np

from evorun.data.time.time_grids import DAY
from evorun.models.decision_trees import BoostedTrees
from evorun.storage.codec import ESTIMATOR_KEY, TYPE_KEY
from evorun.storage.file_io import open_archive, read_array

Encoded = dict[str, Any]
SkopsNode = dict[str, Any]

SCHEMA_NAME = "schema.json"
# For each class of learner: its tag, and the attributes that keep their names.
LEARNERS = {
    "Linear": ("linear", "slopes bias classes"),
    "Discriminant": ("discriminant", "means roots bias"),
    "Neighbours": ("knn", "x targets weight near n_neighbors power"),
    "KernelRidge": ("kernel_ridge", "x duals centre shape scale classes"),
    "SupportVectors": ("svm", "x ends duals bias rate classes"),
    "Network": ("mlp", "sizes weights classes"),
    "Forest": ("forest", "roots children feature threshold leaves width"),
}


def migrate_format_1(document: Encoded, members: bytes | None) -> tuple[Encoded, bytes | None]:
    """Return the model, and a skops file of its external estimators if it has any."""
    model = dict(document["model"])
    if (margin := model.pop("margin")) is not None:
        model["intervals"] = {"margins": [margin], "first": 900}  # one width, for a level of 0.9
    _clear_date_timezones(document)
    estimators = None
    if members is None:
        predictor = _migrate_trees(model["predictor"])
    else:
        file = MembersFile(members)
        predictor = _migrate_graph(model["predictor"], file.read_members(file.root))
        estimators = file.extract_external_estimators()
    table = model | {TYPE_KEY: "table", "predictor": predictor}
    if document["series"]:
        return _migrate_series(document["series"]) | {
            TYPE_KEY: "lagged_table",
            "model": table,
        }, estimators
    return table, estimators


def _clear_date_timezones(document: Encoded) -> None:
    """Clear the time zone of columns of local midnights, which format 1 did not convert to UTC."""
    for column in document["model"]["schema"]["columns"]:
        if column["format"]["kind"] == "date" and "hour" not in column["parts"]:
            column["format"]["timezone"] = None
    if series := document["series"]:
        resampled = series["lags"]["calendar"]["resample"]
        for name, column_format in series["formats"].items():
            if column_format["kind"] == "date" and not resampled:
                if not any(":" in str(time) for time in series["recent"][name]):
                    column_format["timezone"] = None


def _migrate_series(series: Encoded) -> Encoded:
    old = series["lags"]["calendar"]
    calendar = {name: old[name] for name in ("target", "time", "series")} | {
        "series_columns": [old["series"]] if old["series"] else [],
        "axis": _migrate_axis(old["clock"]),
    }
    if old["resample"]:
        calendar["resampling"] = {"rule": old["resample"], "aggregate": old["aggregate"]}
    spelling = {key: [name] for key, name in series["spelling"].items()}
    return series | {"lags": series["lags"] | {"calendar": calendar}, "spelling": spelling}


def _migrate_axis(clock: Encoded) -> Encoded:
    step = clock["step"]
    origin = clock["origin"]
    if clock["unit"] == "month":
        grid = {"unit": "month", "step": int(step), "origin": int(origin), "days": [clock["day"]]}
        return {"grid": grid | {TYPE_KEY: "month_grid"}}
    if clock["unit"] != "weekday":
        return {
            "grid": {TYPE_KEY: "even_grid", "unit": clock["unit"], "step": step, "origin": origin}
        }
    first = np.busday_offset(np.datetime64(0, "D"), int(origin))  # it counted working days
    grid = {"unit": "microsecond", "step": DAY, "origin": int(first.astype(int)) * DAY}
    working = np.flatnonzero(np.is_busday(first + np.arange(7))).tolist()
    return {"grid": grid | {TYPE_KEY: "even_grid"}, "cycle": 7, "open": working}


def _migrate_trees(predictor: Encoded) -> Encoded:
    return predictor | {TYPE_KEY: "neural_trees"}


def _migrate_graph(predictor: Encoded, fitted: list[list[Encoded]]) -> Encoded:
    kept = {name: predictor[name] for name in ("graph", "centre", "scale")}
    return kept | {TYPE_KEY: "graph", "members": predictor["voices"], "fitted": fitted}


class MembersFile:
    def __init__(self, content: bytes) -> None:
        self.archive = open_archive(content)
        self.root: SkopsNode = json.loads(self.archive.read(SCHEMA_NAME))
        self._external_nodes: list[SkopsNode] = []

    def read_members(self, node: SkopsNode) -> list[list[Encoded]]:
        return [
            [self._read_member(copy) for copy in copies["content"]] for copies in node["content"]
        ]

    def extract_external_estimators(self) -> bytes | None:
        """Return the archive with a schema of only the external estimators read so far."""
        if not self._external_nodes:
            return None
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(SCHEMA_NAME, json.dumps(self.root | {"content": self._external_nodes}))
            for name in set(self.archive.namelist()) - {SCHEMA_NAME}:
                archive.writestr(name, self.archive.read(name))
        return buffer.getvalue()

    def _read_member(self, node: SkopsNode) -> Encoded:
        attributes = _get_attributes(node)
        preparation = self._read_value(attributes["preparation"])
        if preparation is not None:
            preparation["clip_outliers"] = preparation.pop("tame")
        has_model = attributes["learner"]["__loader__"] == "ObjectNode"
        return self._read_attributes(node, "present classes") | {
            TYPE_KEY: "member",
            "preparation": preparation,
            "model": self._read_learner(attributes["learner"]) if has_model else None,
        }

    def _read_learner(self, node: SkopsNode) -> Encoded:
        class_name = node["__class__"]
        if class_name == "Boosting":
            old = self._read_attributes(node, "text classes")
            trees = asdict(BoostedTrees.from_text(old["text"]))
            return {TYPE_KEY: "gradient_boosting", "trees": trees, "classes": old["classes"]}
        if class_name == "NeuralTree":
            old = self._read_attributes(node, "columns text")
            predictor = _migrate_trees(json.loads(old["text"]))
            return {TYPE_KEY: "nested", "columns": old["columns"], "predictor": predictor}
        if class_name == "Scikit":
            return self._read_estimator(node)
        tag, names = LEARNERS[class_name]
        return self._read_attributes(node, names) | {TYPE_KEY: tag}

    def _read_estimator(self, node: SkopsNode) -> Encoded:
        estimator = _get_attributes(node)["estimator"]
        if estimator["__module__"] == "evorun.estimators.api":
            return self._read_nested_graph(_get_attributes(estimator)["models_"]["content"][0])
        reference = {ESTIMATOR_KEY: len(self._external_nodes)}
        self._external_nodes.append(estimator)
        return self._read_attributes(node, "classes") | {
            TYPE_KEY: "outside",
            "estimator": reference,
        }

    def _read_nested_graph(self, model: SkopsNode) -> Encoded:
        old = self._read_attributes(model, "schema columns")
        column_indices = {name: index for index, name in enumerate(old["columns"])}
        graph = _get_attributes(model)["predictor"]
        fitted = self.read_members(_get_attributes(graph)["fitted"])
        return {
            TYPE_KEY: "nested",
            "columns": np.array(
                [column_indices[column["name"]] for column in old["schema"]["columns"]]
            ),
            "single": old["schema"]["single"],
            "predictor": _migrate_graph(
                self._read_attributes(graph, "graph voices centre scale"), fitted
            ),
        }

    def _read_attributes(self, node: SkopsNode, names: str) -> Encoded:
        return {name: self._read_value(_get_attributes(node)[name]) for name in names.split()}

    def _read_value(self, node: SkopsNode) -> Any:
        match node["__loader__"]:
            case "JsonNode":
                return json.loads(node["content"])
            case "ListNode" | "TupleNode":
                return [self._read_value(item) for item in node["content"]]
            case "DictNode":
                return {name: self._read_value(item) for name, item in node["content"].items()}
            case "ObjectNode":
                return self._read_value(node["content"])
            case "NdArrayNode":
                array = read_array(self.archive, node["file"])
                return array if array.ndim else array.item()
        raise ValueError(f"its members hold a {node['__loader__']!r:.40}")


def _get_attributes(node: SkopsNode) -> dict[str, SkopsNode]:
    return node["content"]["content"]
