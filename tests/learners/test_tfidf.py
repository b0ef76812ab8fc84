import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer

from evorun.data.schema.text_packing import TextSpan, count_text_cells, pack_texts, unpack_texts
from evorun.learners import tfidf
from evorun.learners.tfidf import TfidfTransform, count_terms

WORDS = "the he cat cats act sat on no mat terrible terribly internationalisation".split()


def generate_texts(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(0, 9))) for _ in range(count)]


def count_packed_terms(keys, cell_count=40):
    return count_terms(pack_texts(keys, cell_count), TextSpan(0, 0, cell_count))


def test_packing_round_trips_and_separates_punctuation():
    packed = pack_texts(["très bon!", None, "日本語, don't", "a" * 99], 4)
    actual = [bytes(row).rstrip(b"\0").decode() for row in unpack_texts(packed)]
    assert actual == ["très bon !", "", "日本語 , don't", "a" * 24]


def test_one_huge_text_does_not_widen_every_row():
    assert count_text_cells(["a short text"] * 500 + ["word " * 100_000]) == 3


@pytest.mark.parametrize(
    ("grams", "options"),
    [(False, {"ngram_range": (1, 2)}), (True, {"analyzer": "char_wb", "ngram_range": (4, 4)})],
)
def test_tfidf_matches_scikit_learn(grams, options, monkeypatch):
    monkeypatch.setattr(tfidf, "BLOCK_CELLS", 1000)
    train, new = generate_texts(200), [*generate_texts(30, seed=1), "unheard of cat"]
    step = TfidfTransform.from_counts(
        TextSpan(0, 0, 40), count_packed_terms(train), len(train), 10_000
    )
    rows, columns, values = step.transform(pack_texts(new, 40))
    actual = csr_array((values, (rows, columns)), (len(new), len(step.idf))).toarray()
    actual = actual[:, step.is_gram == grams]
    expected = TfidfVectorizer(min_df=2, sublinear_tf=True, **options).fit(train).transform(new)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual @ actual.T, (expected @ expected.T).toarray(), atol=1e-6)


def test_empty_input_has_no_terms():
    assert not len(count_packed_terms([None, ""]).rows)
    assert not len(count_packed_terms([]).rows)
