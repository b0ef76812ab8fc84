"""Finds columns that together identify a repeated entity, such as a customer without an ID.

Evolution rarely reaches such a cross, because its subsets explain little of the target.
"""

import numpy as np

MIN_PAIRS_PER_ROW = 0.2  # of rows in the same cell, so that most cells could have a mean
MIN_STEP_LIFT = 1.05  # of matching pairs over independent columns, to add a column
MIN_TOTAL_LIFT = 5.0


def find_entity_keys(codes: np.ndarray, first: int, max_count: int) -> list[int]:
    """Return indices of `codes`, shape (column_count, row_count), or [] if rows rarely match.

    From the column `first`, add the column in which matching rows agree most beyond chance.
    """
    row_count = codes.shape[1]
    chances = np.array([_count_pairs(column) for column in codes]) / row_count / (row_count - 1) * 2
    keys, cells, total_lift = [first], codes[first], 1.0
    while len(keys) < max_count:
        order = np.argsort(cells, kind="stable")
        is_pair = cells[order[1:]] == cells[order[:-1]]  # a sample of the pairs in each cell
        if is_pair.sum() < MIN_PAIRS_PER_ROW * row_count:
            keys.pop()
            break
        agreement = (codes[:, order[1:][is_pair]] == codes[:, order[:-1][is_pair]]).mean(1)
        lifts = agreement / np.maximum(chances, 1e-9)
        scores = (agreement - chances) * (lifts >= MIN_STEP_LIFT)
        scores[keys] = 0
        if scores[best := int(scores.argmax())] <= 0:
            break
        keys.append(best)
        total_lift *= lifts[best]
        cells = np.unique(cells * (codes[best].max() + 1) + codes[best], return_inverse=True)[1]
    return keys if len(keys) > 1 and total_lift >= MIN_TOTAL_LIFT else []


def _count_pairs(codes: np.ndarray) -> float:
    sizes = np.bincount(codes)
    return float(sizes @ (sizes - 1)) / 2
