"""Converts strings to level codes, ignoring case and whitespace as `predict` does.

A hash table maps the common spellings. Only if it lacks a cell do regular expressions run, one for
each bit of the code. `StringNormalizer` would depend on the locales that the host has installed.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from itertools import batched

import numpy as np

from evorun.data.parsers.text_parser import MISSING_WORDS, PLAIN_NUMBER
from evorun.data.schema.feature_schema import Column
from evorun.export.level_spellings import find_level_codes, list_level_spellings
from evorun.export.onnx_export import tensors as ops
from evorun.export.onnx_export.tensors import Subgraph, Tensor

UNLISTED = -1.0  # the code of a cell that the hash table lacks
LEVELS_PER_PATTERN = 128  # with many more, RE2's automaton runs out of memory and logs each cell
WHITESPACE = r"[\s\pZ\x0b\x1c-\x1f\x85]"


def encode_categories(columns: Sequence[Column], cells: Sequence[Tensor]) -> Tensor:
    """Return the codes, with NaN for missing and unknown levels. `cells` have one axis."""
    spellings = list(map(list_level_spellings, columns))
    listed = join_vectors(list(map(_look_up_cells, columns, spellings, cells, strict=True)))
    is_unlisted = listed < 0
    matched = join_vectors(list(map(_match_cells, columns, spellings, cells, strict=True)))
    slow_branch = Subgraph((), ops.where(is_unlisted, matched, listed))
    condition = ops.apply_operator("ReduceMax", ops.cast(is_unlisted, np.int32), keepdims=0)
    return ops.apply_operator(
        "If",
        ops.cast(condition, bool),
        width=len(columns),
        then_branch=slow_branch,
        else_branch=Subgraph((), listed),
    )


def join_vectors(vectors: Sequence[Tensor]) -> Tensor:
    """Return a matrix whose columns are `vectors`."""
    if len(vectors) == 1:
        return ops.reshape(vectors[0], -1, 1)
    rows = ops.reshape(ops.apply_operator("Concat", *vectors, axis=0), len(vectors), -1)
    return ops.apply_operator("Transpose", rows, width=len(vectors))


def _look_up_cells(column: Column, spellings: dict[str, int], cells: Tensor) -> Tensor:
    texts = [*spellings, *MISSING_WORDS, *column.format.missing_words]
    cases = (str, str.upper, str.title, str.capitalize)
    codes = find_level_codes(column, (change_case(text) for text in texts for change_case in cases))
    values = np.array([np.nan if code < 0 else code for code in codes.values()], float)
    return ops.map_values(cells, np.array(list(codes), object), values, UNLISTED)


def _match_cells(column: Column, spellings: dict[str, int], cells: Tensor) -> Tensor:
    patterns = defaultdict(list)
    for text, code in spellings.items():
        patterns[code].append(_build_pattern(text, column))
    flags, weights = [], []
    for group in batched(sorted(patterns), LEVELS_PER_PATTERN, strict=False):
        # The bits spell the level's distance from the group's start. The first flag adds the start.
        start = group[0]
        bits = [1 << shift for shift in range((group[-1] - start).bit_length())]
        subsets = [group, *([code for code in group if (code - start) & bit] for bit in bits)]
        for subset, weight in zip(subsets, [start + 1, *bits], strict=True):
            if options := [option for code in subset for option in dict.fromkeys(patterns[code])]:
                pattern = f"{WHITESPACE}*(?:{'|'.join(options)}){WHITESPACE}*"
                flags.append(ops.apply_operator("RegexFullMatch", cells, pattern=pattern))
                weights.append([weight])
    total = ops.reshape(ops.cast(join_vectors(flags)) @ np.array(weights), -1)
    return ops.where(total > 0, total - 1, np.nan)


def _build_pattern(text: str, column: Column) -> str:
    """Return an RE2 pattern of the cells that `predict` reads as it reads `text`."""
    if PLAIN_NUMBER.fullmatch(text) and "e" not in text.lower():
        integer, _, fraction = f"{abs(Decimal(text)):f}".partition(".")
        sign = "-" if text.startswith("-") else ""
        padded = f"{sign}0{integer}.{fraction}0"
        codes = find_level_codes(column, [text, padded])
        if codes[text] == codes[padded]:  # no other level has this value
            fraction = fraction.rstrip("0")
            decimals = rf"\.{fraction}0*" if fraction else r"(?:\.0*)?"
            return rf"{sign or '[+]?'}0*{integer}{decimals}"
    words = (re.sub(r"[\0-/:-@\[-`{-\x7f]", _escape_ascii, word) for word in text.split())
    literal = f"{WHITESPACE}+".join(words)
    return literal if len(text) == 1 else f"(?i:{literal})"


def _escape_ascii(match: re.Match[str]) -> str:
    return rf"\x{ord(match[0]):02x}"
