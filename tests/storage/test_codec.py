import json
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import pytest
from annotated_types import Ge

from evorun.field_annotations import Array
from evorun.models.base_model import Model
from evorun.storage.codec import Decoder, Encoder


@dataclass(frozen=True)
class Part:
    weights: Annotated[np.ndarray, Array(float, "steps inputs")]
    bias: Annotated[np.ndarray, Array(float, "inputs")] | None
    steps: Annotated[int, Ge(1)]

    def validate_fields(self):
        if (self.weights < 0).any():
            raise ValueError("a weight is negative")


@dataclass(frozen=True)
class Whole:
    parts: dict[int, Part]
    kind: Literal["a", "b"]
    span: tuple[float, float]
    names: dict[str, tuple[str, ...]]
    either: str | list[int] | None = None
    added_later: list[float] = field(default_factory=list)


def encode_example():
    part = Part(np.ones((2, 3), np.float32), np.zeros(3), np.int64(2))
    encoder = Encoder()
    whole = Whole({7: part}, "a", (0, np.inf), {"$type": ("é", "")}, [1, 2])
    return json.loads(json.dumps(encoder.encode_value(whole))), encoder.arrays


def test_round_trip_follows_the_annotations():
    plain, arrays = encode_example()
    del plain["added_later"]
    whole = Decoder(arrays, []).decode_value(plain, Whole)
    assert whole.parts[7].weights.dtype == np.float32 and whole.parts[7].steps == 2
    assert (whole.span, whole.either, whole.added_later) == ((0.0, np.inf), [1, 2], [])
    assert whole.names == {"$type": ("é", "")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "c"}, "kind: expected one of"),
        ({"span": [1]}, "span: expected 2 values"),
        ({"span": [1, "2"]}, "span: expected float"),
        ({"either": 1.5}, "either: expected"),
        ({"parts": []}, "parts: expected a mapping"),
        ({"parts": {"7": {}}}, "'bias' is missing"),
        ({"other": 1}, "unknown field 'other'"),
        ({"$type": "os.system"}, "unknown type 'os.system'"),
        ({"$type": "graph"}, "expected a Whole"),
    ],
)
def test_a_wrong_value_is_named_by_its_field(change, message):
    plain, arrays = encode_example()
    with pytest.raises(ValueError, match=message):
        Decoder(arrays, []).decode_value(plain | change, Whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a0": np.ones((5, 3))}, "weights: axis 'steps' has length 5, not 2"),
        ({"a1": np.ones(4)}, "bias: axis 'inputs' has length 4, not 3"),
        ({"a0": -np.ones((2, 3))}, "a weight is negative"),
    ],
)
def test_arrays_must_agree_with_each_other(change, message):
    plain, arrays = encode_example()
    with pytest.raises(ValueError, match=message):
        Decoder(arrays | change, []).decode_value(plain, Whole)


def test_tag_of_an_incompatible_class_is_rejected():
    with pytest.raises(ValueError, match="expected a Model"):
        Decoder({}, []).decode_value({"$type": "linear"}, Model)


@pytest.mark.parametrize("value", [print, {1, 2}, np.array([None])])
def test_what_would_need_pickle_is_not_saved(value):
    with pytest.raises(TypeError, match="cannot be saved"):
        Encoder().encode_value([value])
