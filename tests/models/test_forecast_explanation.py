import numpy as np
import pandas as pd
from conftest import parse_csv, run_cli, run_spec


def test_series_column_may_have_the_name_of_a_component():
    days = pd.date_range("2020", periods=30)
    keys = pd.MultiIndex.from_product(
        [["low", "high"], ["a"], days], names=["level", "other", "day"]
    )
    frame = keys.to_frame().assign(y=np.random.default_rng(0).normal(20, 1, len(keys)))
    data = {"time": "day", "series": ["level", "other"], "steps": 2}
    engine = {"kind": "edge", "graph": {"nodes": {"only": {"model": "naive"}}}, "generations": 1}
    run_spec(frame, data=data, engine=engine)
    table = parse_csv(run_cli("explain", "run").out)
    assert set(table["level (series)"]) == {"low", "high"}
    np.testing.assert_allclose(table.loc[:, "level":].sum(axis=1), table.prediction)
    run_cli("forecast", "run", "--plot", "page.html")
