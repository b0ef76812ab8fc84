"""Other libraries' estimators in a skops file, which is validated before they run.

Only a model that holds such an estimator imports this module.
"""

import json
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import skops.io
from sklearn.tree._tree import Tree

from evorun.errors import InputError
from evorun.formatting import format_list
from evorun.learners.registry import is_allowed
from evorun.models.decision_trees import check_model_text
from evorun.storage.file_io import open_archive
from evorun.storage.sklearn_migration import add_new_attributes, migrate_legacy_trees

# Data types that skops does not trust by default. A Tree's indices are validated here.
TRUSTED_TYPES = (
    "collections.OrderedDict",
    "collections.defaultdict",
    "numpy.dtype",
    "sklearn.tree._tree.Tree",
)


def dump_estimators(estimators: list[object]) -> bytes:
    try:
        content = skops.io.dumps(estimators)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"cannot save an estimator: {error}"
        raise InputError(message, code="unsaveable_estimator") from None
    for name in skops.io.get_untrusted_types(data=content):
        if "<lambda>" in name or "<locals>" in name:
            message = f"cannot save {name!r}: define it at the top level of a module"
            raise InputError(message, code="unsaveable_estimator")
    return content


def load_estimators(content: bytes, allow: Sequence[str]) -> list[object]:
    json.loads(open_archive(content).read("schema.json"), object_hook=_check_node)
    untrusted = skops.io.get_untrusted_types(data=content)
    _require_allowed([name for name in untrusted if name not in TRUSTED_TYPES], allow)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a version mismatch, which the probes check
        estimators = skops.io.loads(migrate_legacy_trees(content), trusted=untrusted)
    objects = list(_iter_objects(estimators))
    names = [f"{type(instance).__module__}.{type(instance).__name__}" for instance in objects]
    # skops trusts scikit-learn, whose native code follows stored indices without bounds checks.
    _require_allowed([name for name in dict.fromkeys(names) if name.startswith("sklearn.")], allow)
    for instance in objects:
        if isinstance(instance, Tree):
            _check_tree(instance)
    add_new_attributes(objects)
    return estimators


def _check_node(node: dict[str, Any]) -> None:
    """Validate a string node of a skops schema if it holds a LightGBM model."""
    content = node.get("content")
    if isinstance(content, str) and content.startswith('"tree\\n'):
        check_model_text(json.loads(content))


def _require_allowed(names: list[str], allow: Sequence[str]) -> None:
    if refused := [name for name in names if not is_allowed(name, allow)]:
        modules = dict.fromkeys(name.partition(".")[0] for name in refused)
        flags = " ".join(f"--allow-module {module}" for module in modules)
        raise InputError(
            f"the model holds the external classes {format_list(refused)}. If you trust it, add "
            f"{flags} (in Python, `allow={list(modules)}`)",
            code="module_not_allowed",
        )


def _iter_objects(value: Any) -> Iterator[object]:
    """Yield every object that `value` references, at any depth."""
    stack = [value]
    seen = set()
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        match item:
            case dict():
                stack += item.values()
            case list() | tuple() | set():
                stack += item
            case np.ndarray():
                stack += list(item.flat) if item.dtype == object else []
            case _:
                yield item
                stack += getattr(item, "__dict__", {}).values()


def _check_tree(tree: Tree) -> None:
    if not 0 < tree.node_count <= tree.capacity:
        raise ValueError("a tree's number of nodes is out of bounds")
    splits = np.flatnonzero(tree.children_left != -1)
    children = np.array([tree.children_left[splits], tree.children_right[splits]])
    features = tree.feature[splits]
    is_descendant = (children > splits) & (children < tree.node_count)
    if not (is_descendant.all() and ((features >= 0) & (features < tree.n_features)).all()):
        raise ValueError("a tree's indices are out of bounds")
