import numpy as np
import pandas as pd
import pytest

import evorun
from evorun.errors import InputError
from evorun.export.export_formats import export_model


def make_shop_frame(effect):
    rng = np.random.default_rng(0)
    shop, price = rng.integers(100, size=1500), rng.normal(size=1500)
    sales = effect * rng.normal(size=100)[shop] - 0.5 * price + rng.normal(0, 0.3, 1500)
    return pd.DataFrame({"shop": [f"s{code}" for code in shop], "price": price, "sales": sales})


def run_tree(frame, output_directory):
    spec = {"data": {"target": "sales"}, "engine": {"kind": "tree", "generations": 3}}
    return evorun.run(spec, data=frame, out=output_directory, jobs=1)


def test_high_cardinality_effects_are_used_and_exported(tmp_path):
    frame = make_shop_frame(1)
    assert run_tree(frame, tmp_path / "run").metrics.set_index("model").r2["tree"] > 0.88
    model = evorun.load(tmp_path / "run")
    assert "effect(shop)" in model.formula()
    module = {}
    exec(export_model(model, "python"), module)
    new = pd.DataFrame({"shop": ["s1", "S2", "never seen", None], "price": 0.0})
    with pytest.warns(evorun.errors.DataNotice):
        predictions = model.predict(new)
    np.testing.assert_allclose(module["predict"](new), predictions, atol=1e-9)
    np.testing.assert_allclose(predictions[2:], frame.sales.mean(), atol=0.05)
    with pytest.raises(InputError, match="shop"):
        export_model(model, "excel")


def test_uninformative_category_is_omitted(tmp_path):
    assert "shop" not in run_tree(make_shop_frame(0), tmp_path / "run").model.formula()
