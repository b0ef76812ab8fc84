"""Migration of estimators that scikit-learn 1.9 or earlier saved in a skops file."""

import inspect
import io
import json
import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import BaseEnsemble
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import NODE_DTYPE

from evorun.storage.file_io import open_archive, read_array

LEGACY_TREE_ARGUMENT_COUNT = 3  # before scikit-learn 1.10 added categorical splits
MAX_FEATURES = 10_000_000
NO_CATEGORIES = -1  # as a feature's category count
LEAF = -1  # as a child, and as a kind of split
NUMERIC_SPLIT = 0


def migrate_legacy_trees(content: bytes) -> bytes:
    """Return the skops file `content` with its trees in the layout of scikit-learn 1.10."""
    archive = open_archive(content)
    arrays: dict[str, np.ndarray] = {}

    def convert_node(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("__loader__") != "TreeNode":
            return node
        arguments = node["__reduce__"]["args"]["content"]
        if len(arguments) == LEGACY_TREE_ARGUMENT_COUNT:
            feature_count = json.loads(arguments[0]["content"])
            if not 0 < feature_count <= MAX_FEATURES:
                raise ValueError("a tree's number of features is out of bounds")
            name = f"categories-{feature_count}.npy"
            if name not in arrays:
                arrays[name] = np.broadcast_to(np.intp(NO_CATEGORIES), feature_count)
            arguments.append(arguments[1] | {"file": name, "__id__": name})
            nodes = node["content"]["content"]["nodes"]["file"]
            arrays[nodes] = _migrate_nodes(read_array(archive, nodes))
        return node

    schema = json.loads(archive.read("schema.json"), object_hook=convert_node)
    if not arrays:
        return content
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as converted:
        converted.writestr("schema.json", json.dumps(schema))
        for name in set(archive.namelist()) - {"schema.json", *arrays}:
            converted.writestr(name, archive.read(name))
        for name, array in arrays.items():
            with converted.open(name, "w") as file:
                np.save(file, array)
    return buffer.getvalue()


def _migrate_nodes(legacy_nodes: np.ndarray) -> np.ndarray:
    nodes = np.zeros(len(legacy_nodes), NODE_DTYPE)
    for name in legacy_nodes.dtype.names or ():
        nodes[name] = legacy_nodes[name]
    nodes["split_kind"] = np.where(nodes["left_child"] == LEAF, LEAF, NUMERIC_SPLIT)
    return nodes


def add_new_attributes(objects: Iterable[object]) -> None:
    """Set each parameter that an estimator's version lacked to its default."""
    for instance in objects:
        if isinstance(instance, BaseEstimator):
            for name, parameter in inspect.signature(type(instance)).parameters.items():
                if parameter.default is not parameter.empty and not hasattr(instance, name):
                    setattr(instance, name, parameter.default)
        if isinstance(instance, BaseDecisionTree | BaseEnsemble):
            vars(instance).setdefault("is_categorical_", None)
