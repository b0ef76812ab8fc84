"""Writes an expression graph as an ONNX model. The only module that imports `onnx`."""

import itertools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from evorun.errors import InputError
from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.table_outputs import Output
from evorun.export.onnx_export.tensors import Subgraph, Tensor
from evorun.version import __version__

IR_VERSION = 10
ML_DOMAIN = "ai.onnx.ml"
OPSETS = {"": 21, ML_DOMAIN: 5}  # the first with a float64 `TreeEnsemble`
ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
MAX_FILE_BYTES = 2**31 - 1  # of a Protocol Buffers message


def serialize_model(
    inputs: Sequence[Tensor], outputs: Mapping[str, Output], metadata: Mapping[str, str]
) -> bytes:
    model = onnx.ModelProto(
        ir_version=IR_VERSION, producer_name="evorun", producer_version=__version__
    )
    model.opset_import.extend(itertools.starmap(helper.make_opsetid, OPSETS.items()))
    helper.set_model_props(model, dict(metadata))
    writer = _GraphWriter([tensor.attributes["name"] for tensor in inputs])
    named_outputs = {name: output.tensor for name, output in outputs.items()}
    writer.write_graph(model.graph, inputs, named_outputs, ChainMap())
    for name, output in outputs.items():
        model.graph.output.append(_describe_value(name, output.dtype, output.shape))
    if writer.byte_count > MAX_FILE_BYTES:
        message = "the model exceeds ONNX's limit of 2 GiB. Lower `engine.max_nodes`"
        raise InputError(message, code="model_too_large")
    return model.SerializeToString()


class _GraphWriter:
    def __init__(self, input_names: Sequence[str]) -> None:
        candidates = (f"_{index:x}" for index in itertools.count())
        reserved = set(input_names)
        self.names = (name for name in candidates if name not in reserved)
        self.byte_count = 0

    def write_graph(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[Tensor],
        outputs: Mapping[str, Tensor],
        scope: ChainMap[bytes, list[str]],
    ) -> None:
        """`scope` maps the key of each visible tensor to the output names of its node."""
        graph.name = next(self.names)
        for tensor in inputs:
            options = tensor.attributes
            scope[tensor.key] = [name := options.get("name") or next(self.names)]
            value = _describe_value(name, options["dtype"], options["shape"])
            value.doc_string = options.get("description", "")
            graph.input.append(value)
        for tensor in ops.iter_tensors(list(outputs.values()), scope):
            scope[tensor.key] = self._write_tensor(graph, tensor, scope)
        for name, tensor in outputs.items():
            graph.node.add(op_type="Identity", input=scope[tensor.key][:1], output=[name])

    def _write_tensor(
        self, graph: onnx.GraphProto, tensor: Tensor, scope: ChainMap[bytes, list[str]]
    ) -> list[str]:
        if tensor.operator == ops.REFUSAL:
            raise tensor.attributes["error"]
        if tensor.operator == ops.SHORTCUT:
            return scope[tensor.inputs[1].key]
        if tensor.operator == ops.SECOND_OUTPUT:
            return scope[tensor.inputs[0].key][1:]
        names = list(itertools.islice(self.names, 2 if tensor.operator == "TopK" else 1))
        if tensor.operator == ops.CONSTANT:
            graph.initializer.append(numpy_helper.from_array(tensor.attributes["value"], names[0]))
            self.byte_count += tensor.attributes["value"].nbytes
            return names
        node = graph.node.add(op_type=tensor.operator, output=names)
        node.input.extend(scope[source.key][0] for source in tensor.inputs)
        node.domain = ML_DOMAIN if tensor.operator in ML_OPERATORS else ""
        for name, value in tensor.attributes.items():
            if name == "name":
                node.name = f"{value} ({names[0]})"  # unique
            elif isinstance(value, Subgraph):
                body = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
                output = next(self.names)
                self.write_graph(body, value.inputs, {output: value.output}, scope.new_child())
                body.output.append(_describe_value(output, np.dtype(float), None))
            else:
                node.attribute.append(_build_attribute(name, value))
                self.byte_count += node.attribute[-1].ByteSize()
        return names


def _build_attribute(name: str, value: Any) -> onnx.AttributeProto:
    if isinstance(value, list):  # `make_attribute` checks the type of each item, which is slow
        return onnx.AttributeProto(name=name, type=onnx.AttributeProto.INTS, ints=value)
    if isinstance(value, np.dtype):
        value = helper.np_dtype_to_tensor_dtype(value)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    return helper.make_attribute(name, value)


def _describe_value(
    name: str, dtype: np.dtype, shape: Sequence[int | str | None] | None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
