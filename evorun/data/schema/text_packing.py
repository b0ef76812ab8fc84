"""The storage of texts in the feature matrix. No other module knows the byte layout.

Members receive one dense matrix, and a text has too many possible terms for a column each. Its
features therefore hold the text itself, as zero-padded UTF-8 bytes.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evorun.data.parsers.text_parser import UNSPACED

CELL_BYTES = 6  # a float64 represents an integer of this many bytes exactly
MAX_TEXT_CELLS = 1000  # per text: about 1,000 words
LENGTH_QUANTILE = 0.99  # of the training texts' lengths, so that a few do not widen every row
LENGTH_MARGIN = 1.5  # a factor on that length, for longer texts at prediction time
PUNCTUATION = re.compile(r"[!-&(-/:-@\[-`{-~]")  # ASCII, except the apostrophe


@dataclass(frozen=True)
class TextSpan:
    """A text column's feature indices: word flags from `flags`, packed cells in `start:stop`."""

    flags: int
    start: int
    stop: int

    def estimate_mean_bytes(self, x: np.ndarray) -> float:
        return float(CELL_BYTES * (x[:, self.start : self.stop] != 0).sum(1).mean())


def count_text_cells(keys: Sequence[str], bigrams: bool = False) -> int:
    length = np.quantile([len(_encode_tokens(key, bigrams)) for key in keys], LENGTH_QUANTILE)
    return min(MAX_TEXT_CELLS, math.ceil(LENGTH_MARGIN * length / CELL_BYTES))


def pack_texts(keys: Sequence[str | None], cell_count: int, bigrams: bool = False) -> np.ndarray:
    """Return the texts as floats, shape (len(keys), cell_count). Longer texts are truncated."""
    encoded = [_encode_tokens(key or "", bigrams) for key in keys]
    strings = np.array(encoded, f"S{cell_count * CELL_BYTES}")
    words = np.zeros((len(keys), cell_count, 8), np.uint8)
    words[:, :, :CELL_BYTES] = strings.view(np.uint8).reshape(len(keys), cell_count, CELL_BYTES)
    return words.view("<u8")[:, :, 0].astype(float)


def unpack_texts(packed: np.ndarray) -> np.ndarray:
    """Return the zero-padded bytes of each text, one row per text."""
    words = np.nan_to_num(packed).astype("<u8")[:, :, None].view(np.uint8)
    return words[:, :, :CELL_BYTES].reshape(len(packed), packed.shape[1] * CELL_BYTES)


def list_packed_texts(x: np.ndarray, span: TextSpan) -> list[bytes]:
    """Return each row's text in `span`, without its padding."""
    strings = np.ascontiguousarray(unpack_texts(x[:, span.start : span.stop]))
    return strings.view(f"S{strings.shape[1]}")[:, 0].tolist()


def decode_text(packed: bytes) -> str:
    """Return the tokens of one of `list_packed_texts`, with overlapping character pairs merged."""
    text = packed.decode(errors="ignore")  # truncation may have split a character
    return re.sub(rf"({UNSPACED}) (?=\1{UNSPACED})", "", text)


def _encode_tokens(key: str, bigrams: bool) -> bytes:
    """Return UTF-8 with one space between tokens. Each punctuation mark is a token.

    With `bigrams`, a run of a script without spaces becomes its overlapping character pairs.
    """
    if bigrams:
        key = re.sub(f"{UNSPACED}+", _join_bigrams, key)
    return " ".join(PUNCTUATION.sub(r" \g<0> ", key).split()).encode(errors="replace")


def _join_bigrams(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join(run[start : start + 2] for start in range(max(1, len(run) - 1)))} "
