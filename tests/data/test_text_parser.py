import re

from evorun.data.parsers.text_parser import split_words


def test_ascii_text_has_the_words_of_the_regular_expression():
    text = "".join(f"{character}ab{character}c{character}" for character in map(chr, range(128)))
    assert split_words(text) == split_words(text, bigrams=True) == re.findall(r"\w\w+", text)
