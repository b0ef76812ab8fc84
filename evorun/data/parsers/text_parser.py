"""Parse one cell as text, a boolean or a category key."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

MISSING_WORDS = (
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "null",
    "<na>",
    "#n/a",
    "#div/0!",
    "#value!",
    "#ref!",
)
MISSING_NUMBER_WORDS = (
    *MISSING_WORDS,
    "#name?",
    "#num!",
    "-",
    "--",
    "\u2013",
    "\u2014",
    "?",
    ".",
    "none",
    "missing",
)
WORD_PATTERN = r"\w\w+"
ASCII_SEPARATORS = {code: " " for code in range(128) if not re.match(r"\w", chr(code))}
# Scripts without spaces between words: Han; and kana, Thai, Lao, Myanmar and Khmer.
HAN = "\u3005\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
UNSPACED = f"[{HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]"
PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,4})?", re.ASCII)
TRUE_WORDS = ("true", "yes", "t", "y", "on", "wahr", "ja", "vrai", "oui", "verdadero", "sí")
FALSE_WORDS = ("false", "no", "f", "n", "off", "falsch", "nein", "faux", "non", "falso")


def format_cell(cell: Any) -> str:
    """Return `cell` as a text file would hold it: 3.0 is "3", and a missing value is empty."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, (float, np.floating)):
        cell = float(cell)
        if abs(cell) < 1e16 and cell.is_integer():
            cell = int(cell)
    elif isinstance(cell, np.timedelta64):
        cell = cell.astype("m8[us]").item()
    text = str(cell)
    return "" if text in ("None", "nan", "NaT", "<NA>") else text


def normalize_cell(cell: Any) -> str:
    """Return the text of `cell` in Unicode NFKC form, with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", format_cell(cell)).split())


def is_missing_cell(cell: Any) -> bool:
    """Return True if `cell` means a missing value in a column of numbers or dates."""
    return normalize_cell(cell).lower() in MISSING_NUMBER_WORDS


def mask_missing_word(cell: Any, missing_words: Sequence[str]) -> Any:
    """Return None if `cell` is one of `missing_words`, and otherwise `cell`."""
    return None if missing_words and normalize_cell(cell).lower() in missing_words else cell


def normalize_case(text: str) -> str:
    """Return `text` in lower case, unless it is a single letter, as the grades `a` and `A` are."""
    if len(text) < 2:
        return text
    # `str.lower` adds a second dot to İ, and maps Σ by its position in the word.
    return text.replace("İ", "i").replace("Σ", "σ").lower()


def to_category_key(cell: Any, decimal: str | None = None, keep_na: bool = False) -> str | None:
    """Return the key that identifies the level of `cell`, or None for a missing value.

    With a `decimal` mark, `20.0` is the level `20`. With `keep_na`, `NA` and `null` are levels.
    """
    key = normalize_case(normalize_cell(cell))
    if decimal and key.endswith("0"):
        integer_part, _, zeros = key.partition(decimal)
        if not zeros.strip("0") and integer_part.removeprefix("-").isdecimal():
            key = integer_part
    if not key or (key in MISSING_WORDS and not keep_na):
        return None
    return key


def parse_boolean(text: str) -> bool | None:
    """Return the truth value of text such as `TRUE`, `no` or `1.0`, or None for other text."""
    if re.fullmatch(r"[01](?:[.,]0+)?", text):
        return text[0] == "1"
    word = text.lower()
    return word in TRUE_WORDS if word in TRUE_WORDS + FALSE_WORDS else None


def split_words(key: str | None, bigrams: bool = False) -> list[str]:
    """Return the words of `key`. With `bigrams`, unspaced scripts give character 1- and 2-grams."""
    text = key or ""
    if text.isascii():  # the same words, in under half the time
        return [word for word in text.translate(ASCII_SEPARATORS).split() if len(word) > 1]
    if not bigrams:
        return re.findall(WORD_PATTERN, text)
    words = re.findall(WORD_PATTERN, re.sub(UNSPACED, " ", text))
    return words + re.findall(f"(?=({UNSPACED}{{2}}))", text) + re.findall(f"[{HAN}]", text)


def find_levels(keys: Sequence[str | None], levels: Sequence[str]) -> list[int]:
    """Return each key's index in `levels`, or -1.

    Programs reformat numeric codes, so `7` matches `007` and `2.5` matches `2.50` if only one level
    has that value. Among boolean levels, `0`, `no` and `False` match each other.
    """
    index_by_key: dict[str | None, int] = {level: index for index, level in enumerate(levels)}
    level_tuple = tuple(levels)
    for key in set(keys) - index_by_key.keys():
        if key and PLAIN_NUMBER.fullmatch(key):
            index_by_key[key] = map_numeric_levels(level_tuple).get(Decimal(key), -1)
        if key and index_by_key.get(key, -1) < 0 and (indices := map_boolean_levels(level_tuple)):
            index_by_key[key] = indices.get(parse_boolean(key), -1)
    return [index_by_key.get(key, -1) for key in keys]


@lru_cache
def map_boolean_levels(levels: tuple[str, ...]) -> dict[bool | None, int]:
    """Return the index of each truth value's level, or nothing if `levels` are not boolean.

    Beside a level such as `unknown`, only whole words count: `1` and `F` may mean something else.
    """
    booleans = [parse_boolean(level) for level in levels]
    if None not in booleans and len(set(booleans)) == len(booleans):
        return {boolean: index for index, boolean in enumerate(booleans)}
    indices: dict[bool | None, int] = {
        boolean: index
        for index, boolean in enumerate(booleans)
        if boolean is not None and len(levels[index]) > 1 and levels[index].isalpha()
    }
    return indices if len(indices) == 2 else {}


@lru_cache
def map_numeric_levels(levels: tuple[str, ...]) -> dict[Decimal, int]:
    """Return the index of each numeric level by its value, or -1 where two levels share it."""
    indices: dict[Decimal, int] = {}
    for index, level in enumerate(levels):
        if PLAIN_NUMBER.fullmatch(level):
            indices[Decimal(level)] = -1 if Decimal(level) in indices else index
    return indices
