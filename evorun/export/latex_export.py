"""A formula as LaTeX display math."""

from evorun.export.formula_outputs import get_formulas
from evorun.models.base_model import Model
from evorun.models.series_model import SeriesModel


def convert_model(model: Model) -> str:
    if isinstance(model, SeriesModel) and model.is_direct:
        return f"\\[ {model.formula(latex=True)} \\]\n"
    return "".join(f"\\[ {line} \\]\n" for line in get_formulas(model).format_equations(latex=True))
