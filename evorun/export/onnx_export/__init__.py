"""A table model as one ONNX file.

`tensors` builds an expression graph, `serialization` writes it, and the other modules register a
converter for each saved class. All arithmetic is in float64, as in `predict`.
"""

from evorun.errors import InputError
from evorun.export.onnx_export import ensemble, features, formulas, predictors, transforms, trees
from evorun.export.onnx_export.table_outputs import convert_table_model
from evorun.learners.learner import OptionalDependency
from evorun.models.base_model import Model
from evorun.models.table_model import TableModel
lazy from evorun.export.onnx_export.serialization import serialize_model

# Importing these registers their converters.
CONVERTER_MODULES = (transforms, trees, predictors, formulas, features, ensemble)


def convert_model(model: Model) -> bytes:
    if not isinstance(model, TableModel):
        raise InputError(
            "a series model (`data.time` or `data.steps`) cannot be exported to ONNX, because its "
            "predictions depend on earlier rows. Use `evorun serve`",
            code="unsupported_onnx_model",
        )
    OptionalDependency("onnx", "onnx").require()
    return serialize_model(*convert_table_model(model))
