"""TF-IDF of a text's words, word bigrams and character n-grams.

Terms are hashed from the bytes of all rows at once, with no string vocabulary and no loop over
texts.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np

from evorun.data.schema.text_packing import TextSpan, unpack_texts
from evorun.field_annotations import Array

SPACE = ord(" ")
GRAM_BYTES = 4  # long enough for a stem, and short enough to survive a typing mistake
HASH_BITS = 30  # the bit above them is set for an n-gram
ROW_BITS = 32
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio: Fibonacci hashing
POSITION_FACTORS = np.cumprod(np.full(32, MULTIPLIER))  # one per byte position in a word
MIN_DOCUMENT_FREQUENCY = 2
BLOCK_CELLS = 200_000  # hashed at once, since each byte takes several 64-bit temporaries


class SparseEntries(NamedTuple):
    """The nonzero cells of a sparse matrix, in coordinate format."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class TfidfTransform:
    """The only reader of packed text: maps the features in `span` to sparse TF-IDF entries."""

    span: TextSpan
    hashes: Annotated[np.ndarray, Array(int, "terms")]  # sorted
    idf: Annotated[np.ndarray, Array(float, "terms")]

    @classmethod
    def from_counts(
        cls, span: TextSpan, counts: SparseEntries, text_count: int, max_terms: int
    ) -> Self:
        """Keep the `max_terms` most frequent terms."""
        hashes, frequency = np.unique(counts.columns, return_counts=True)
        kept = np.sort(np.argsort(-frequency, kind="stable")[:max_terms])
        kept = kept[frequency[kept] >= MIN_DOCUMENT_FREQUENCY]
        idf = 1 + np.log((1 + text_count) / (1 + frequency[kept]))
        return cls(span, hashes[kept].astype(np.int32), idf.astype(np.float32))

    @property
    def is_gram(self) -> np.ndarray:
        return self.hashes >> HASH_BITS > 0

    def transform(self, x: np.ndarray) -> SparseEntries:
        return self.compute_tfidf(count_terms(x, self.span))

    def compute_tfidf(self, counts: SparseEntries) -> SparseEntries:
        """Normalize each row's words and its n-grams separately. Unknown terms are dropped."""
        indices = np.searchsorted(self.hashes, counts.columns)
        known = np.append(self.hashes, -1)[indices] == counts.columns
        rows, indices = counts.rows[known], indices[known]
        values = (1 + np.log(counts.values[known])) * self.idf[indices]
        vector = 2 * rows + (self.hashes[indices] >> HASH_BITS)
        norms = np.sqrt(np.bincount(vector, values**2))
        return SparseEntries(rows, indices, values / norms[vector])


def count_terms(x: np.ndarray, text: TextSpan) -> SparseEntries:
    """Return the count of each term in each row. The column indices are the terms' hashes."""
    packed = x[:, text.start : text.stop]
    block_size = max(1, BLOCK_CELLS // packed.shape[1])
    blocks = []
    for start in range(0, max(1, len(x)), block_size):
        rows, hashes = _hash_terms(unpack_texts(packed[start : start + block_size]))
        keys, counts = np.unique(hashes << ROW_BITS | (rows + start), return_counts=True)
        block = keys & (1 << ROW_BITS) - 1, keys >> ROW_BITS, counts
        blocks.append([part.astype(np.int32) for part in block])
    return SparseEntries(*map(np.concatenate, zip(*blocks, strict=True)))


def _hash_terms(strings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row index and the hash of every term."""
    ends = np.full((len(strings), 1), SPACE, np.uint8)
    strings = np.hstack([ends, strings, ends])
    used = strings > 0
    row = np.repeat(np.arange(len(strings)), used.sum(1))
    letters = strings[used].astype(np.uint64)

    is_space = letters == SPACE
    spaces = np.flatnonzero(is_space)
    position = np.arange(len(letters)) - spaces[is_space.cumsum() - 1]
    sums = np.add.reduceat(letters * POSITION_FACTORS[position % len(POSITION_FACTORS)], spaces)
    is_word = np.diff(spaces, append=len(letters)) > 1
    words, word_row = _mix_bits(sums[is_word]), row[spaces[is_word]]
    paired = word_row[1:] == word_row[:-1]
    pairs = _mix_bits(words[:-1] * MULTIPLIER + words[1:])[paired]

    count = max(0, len(letters) - GRAM_BYTES + 1)
    grams = np.zeros(count, np.uint64)
    within = np.ones(count, bool)  # of one word, with the spaces around it
    for offset in range(GRAM_BYTES):
        grams = grams << np.uint64(8) | letters[offset : offset + count]
        if 0 < offset < GRAM_BYTES - 1:
            within &= ~is_space[offset : offset + count]
    hashes = np.concatenate([words, pairs, _mix_bits(grams[within])]) >> np.uint64(64 - HASH_BITS)
    hashes[len(words) + len(pairs) :] |= np.uint64(1 << HASH_BITS)
    rows = np.concatenate([word_row, word_row[1:][paired], row[:count][within]])
    return rows, hashes.astype(np.int64)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """Return hashes whose high bits depend on every bit of `values`."""
    return (values ^ values >> np.uint64(32)) * MULTIPLIER
