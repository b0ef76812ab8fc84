"""Finds a column that `evorun init` suggests as `data.exposure`."""

import re

import numpy as np

from evorun.data.schema.identifiers import split_camel_case
from evorun.tasks.table_loader import Table

# Patterns for a whole name, in lower case with a space between words.
EXPOSURE_NAME = re.compile(
    r"(.* )?(exposures?|expos?|(person|policy|patient|vehicle|car|p) ?(years?|yrs|months|days)"
    r"|at risk)( .*)?"
)
SIZE_NAME = re.compile(
    r"(.* )?(years|months|weeks|days|hours|duration|follow ?up|service|population|pop|(policy)?"
    r"holders|policies|insured|expected|miles|mileage|km)( .*)?"
)
# Of a count to a column with a `SIZE_NAME`. It is 1 for an exposure, or less if rates differ.
ELASTICITY_RANGE = (0.6, 1.4)


def find_exposure_column(table: Table) -> str | None:
    """Return a column named as an exposure, or as a size to which a count is proportional."""
    y = table.frame[table.target.name]
    if classes := table.target.classes:  # counts of 0, 1 and 2 may have been taken for classes
        if classes != [str(count) for count in range(len(classes))]:
            return None
        y = y.cat.codes
    if y.min() < 0:
        return None
    candidates = {
        " ".join(re.findall(r"[^\W_]+", split_camel_case(name))).lower(): name
        for name in table.features
        if table.formats[name].kind == "number"
        and table.frame[name].min() >= 0
        and table.frame[name].nunique() > 2
    }
    for words, name in candidates.items():
        if EXPOSURE_NAME.fullmatch(words):
            return name
    if classes or (y % 1).any():
        return None
    for words, name in candidates.items():
        size = table.frame[name].to_numpy(float)
        if SIZE_NAME.fullmatch(words) and _is_proportional(y.to_numpy(float), size):
            return name
    return None


def _is_proportional(y: np.ndarray, size: np.ndarray) -> bool:
    """Compare the means of `y` and of `size` between the rows below and above the median size."""
    median = np.nanmedian(size)
    halves = size < median, size >= median
    if not all(y[mask].any() and size[mask].any() for mask in halves):
        return False
    rise_y, rise_size = (np.log(x[halves[1]].mean() / x[halves[0]].mean()) for x in (y, size))
    return bool(ELASTICITY_RANGE[0] < rise_y / rise_size < ELASTICITY_RANGE[1])
