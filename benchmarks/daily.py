"""Five minutes on the tuning tables: each error over AutoGluon's. Nothing is stored."""

import warnings

from suites import CLASS_TABLES, NUMBER_TABLES, TUNING_TABLES, read_scores
from tables import get_metric, measure_table

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in [name for name in CLASS_TABLES + NUMBER_TABLES if name in TUNING_TABLES]:
        metric = get_metric(name)
        ratio = measure_table(name, 0, 15)[metric] / read_scores("autogluon")[f"{name}/0"][metric]
        print(f"{name:22} {ratio:.3f} of AutoGluon's {metric}", flush=True)
