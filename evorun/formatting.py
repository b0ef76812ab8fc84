"""Formatting and sorting of names, and formatting of counts and numbers."""

import math
import re
from collections.abc import Iterable
from difflib import get_close_matches

# Terminal control codes, bidirectional overrides, and characters that XML forbids.
CONTROL_CHARACTER = re.compile(
    r"[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
FIXED_POINT_RANGE = (1e-6, 1e15)  # other magnitudes use scientific notation
SUPERSCRIPT_DIGITS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def suggest_option(word: object, options: Iterable[object]) -> str:
    """Return a sentence that offers the closest of `options`, or else lists them."""
    names = {str(option).casefold(): str(option) for option in options}
    if matches := get_close_matches(str(word).casefold(), names, n=1):
        return f"Did you mean {names[matches[0]]!r}?"
    return f"Choose from {format_list(names.values(), 20)}."


def format_list(items: Iterable[object], max_items: int = 6) -> str:
    names = [repr(str(item)[:60]) for item in items]
    suffix = f" and {len(names) - max_items} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + suffix


def sort_names(names: Iterable[str]) -> list[str]:
    """Return `names` in natural order, in which `x2` precedes `x10`."""
    return sorted(names, key=lambda name: (re.sub("[0-9]+", lambda m: m[0].zfill(20), name), name))


def replace_control_characters(text: str) -> str:
    """Return `text` with `?` for each control character except tabs and newlines."""
    return CONTROL_CHARACTER.sub("?", text.replace("\r\n", "\n"))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float, digits: int = 4) -> str:
    """Format with `digits` significant digits, or all integer digits: 3,184 or 0.00125."""
    if not math.isfinite(value) or value == 0:
        return f"{value:z.0f}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if not FIXED_POINT_RANGE[0] <= abs(value) < FIXED_POINT_RANGE[1]:
        superscript = str(int(exponent)).translate(SUPERSCRIPT_DIGITS)
        return f"{_strip_trailing_zeros(mantissa)}×10{superscript}"
    return _strip_trailing_zeros(f"{value:,.{max(0, digits - 1 - int(exponent))}f}")


def _strip_trailing_zeros(text: str) -> str:
    return text.rstrip("0").rstrip(".") if "." in text else text
