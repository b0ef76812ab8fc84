"""The runs of format 3 and later. Those that need PyTorch are in test_torch_models.py."""

import json
from dataclasses import is_dataclass
from typing import get_args, get_type_hints

import pytest
from conftest import run_cli
from stored_runs import ALL_RUNS, TORCH_RUNS, check_expected_outputs, check_report, check_resume

from evorun.storage.codec import TAGS, Decoder
from evorun.storage.file_io import load_arrays
from evorun.storage.model_io import FORMAT_VERSION

MODELS = [run for run in ALL_RUNS if run not in TORCH_RUNS]
QUICK_NAMES = ("graph_classes", "graph_text_encoder", "formula_template", "forecast_hierarchy")
RUNS = [
    pytest.param(run, marks=() if run.name in QUICK_NAMES else pytest.mark.slow)
    for run in MODELS
    if (run / "run.json").exists()
]


def format_id(run):
    return f"{run.parent.name}/{run.name}"


def collect_dataclasses(annotation, classes):
    """Add to `classes` every dataclass that a field of type `annotation` can hold."""
    if is_dataclass(annotation) and annotation not in classes:
        classes.add(annotation)
        for field_type in get_type_hints(annotation).values():
            collect_dataclasses(field_type, classes)
    for argument in get_args(annotation):
        collect_dataclasses(argument, classes)


def test_every_tag_and_saved_class_is_in_a_stored_model():
    """If this fails, add a run with the new class to write_stored_runs.py."""
    saved_classes, stored_classes = set(), set()
    for cls in TAGS.values():
        collect_dataclasses(cls, saved_classes)
    for directory in (run / "model" for run in ALL_RUNS):
        document = json.loads((directory / "model.json").read_text())
        if document["format"] == FORMAT_VERSION:
            name = document["arrays"]
            decoder = Decoder(load_arrays((directory / name).read_bytes()) if name else {}, None)
            decoder.decode_value(document["model"])
            stored_classes |= set(map(type, decoder.objects))
    assert sorted(cls.__name__ for cls in saved_classes - stored_classes) == []


@pytest.mark.parametrize("run", MODELS, ids=format_id)
def test_predictions_are_unchanged(run):
    check_expected_outputs(run)


@pytest.mark.parametrize("run", RUNS, ids=format_id)
def test_stored_run_is_reported_and_resumed(run):
    check_report(run)
    check_resume(run)


def test_stored_runs_are_compared():
    runs = [run for run in ALL_RUNS if (run / "run.json").exists()]
    for run in runs:
        assert run.name in run_cli("compare", run).out
