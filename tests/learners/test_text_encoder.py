"""Pinned weights and the text families, on an encoder that knows each word's parity."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import expect_error, parse_csv, run_cli, run_spec
from tiny_encoder import WORD_COUNT, write_encoder

import evorun
from evorun.data.schema.text_packing import TextSpan, decode_text, list_packed_texts, pack_texts
from evorun.learners.pretrained import text_encoder
from evorun.learners.pretrained.bert import Bert
from evorun.learners.pretrained.weights import Weights, identify_source, pin_source
from evorun.search.edge import pretrained_members
from evorun.search.edge.edge_settings import EdgeSettings
from evorun.serving.flat_predictor import FlatPredictor
from evorun.storage.codec import Decoder
from evorun.storage.model_io import load_without_estimators

OPTIONS = {"reservoir": ["sparse_linear"], "pool_size": 3, "generations": 1, "folds": 2}


def make_texts(row_count, seed=0):
    """The label is the majority parity of words that are too many to learn from these rows."""
    indices = np.random.default_rng(seed).integers(WORD_COUNT, size=(row_count, 5))
    texts = [" ".join(f"w{index}" for index in row) for row in indices]
    return pd.DataFrame({"text": texts, "y": np.where((indices % 2).mean(1) > 0.5, "odd", "even")})


def fit_classifier(source, frame=None, **arguments):
    frame = make_texts(150) if frame is None else frame
    arguments = {"options": OPTIONS, "n_jobs": 1, "random_state": 0} | arguments
    return evorun.EDGEClassifier(pretrained=source, **arguments).fit(frame[["text"]], frame.y)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def classifier(encoder):
    return fit_classifier(encoder)


def test_embeddings_generalize_to_unseen_words(classifier):
    new = make_texts(200, seed=1)
    assert np.mean(classifier.predict(new[["text"]]) == new.y) > 0.9
    scores = classifier.leaderboard_.groupby("model").validation.min()
    assert max(scores.text_linear, scores.text_kernel) < 0.7 * scores.sparse_linear


def test_model_is_explained_and_served_but_not_exported(classifier):
    new, model = make_texts(3, seed=2)[["text"]], classifier.model_
    probabilities, table = classifier.predict_proba(new), classifier.explain(new, words=True)
    np.testing.assert_allclose(table.base + table.text, probabilities[:, model.positive], atol=1e-6)
    x = model.schema.columns[0].encode_keys(list(new.text)).astype(float)
    served = FlatPredictor(model.predictor, x.shape[1], is_float32=False).predict(x)
    np.testing.assert_allclose(served, probabilities, atol=1e-5)
    classifier.save("model")
    arguments = "export", "model", "--to", "onnx", "-o", "m.onnx"
    assert run_cli(*arguments, status=2).code == "unsupported_onnx_input"


def test_saved_model_needs_consent_or_a_local_copy(classifier, encoder, monkeypatch):
    classifier.save("model")
    with expect_error("module_not_allowed", encoder):
        evorun.load("model")
    assert evorun.load("model", allow=["tokenizers"])
    write_encoder(Path("copies/other"), seed=1)
    monkeypatch.setenv("EVORUN_WEIGHTS", "copies")
    with expect_error("module_not_allowed"):
        evorun.load("model")
    shutil.copytree(encoder, "copies/same")
    assert evorun.load("model")
    assert pin_source(str(encoder), "text").fetch_directory() == Path("copies/same")


def test_model_that_is_only_described_cannot_load_its_weights(classifier):
    classifier.save("model")
    text_encoder.load_encoder.cache_clear()
    text_encoder.get_embedding_cache.cache_clear()
    with expect_error("module_not_allowed"):
        load_without_estimators("model").predict(make_texts(1, seed=9)[["text"]])


def test_relative_directory_is_independent_of_the_working_directory(monkeypatch):
    directory = write_encoder(Path("encoder")).resolve()
    weights = pin_source("encoder", "text")
    write_encoder(Path("other/encoder"), seed=1)
    monkeypatch.chdir("other")
    assert weights.fetch_directory() == directory


def test_changed_weights_are_refused():
    weights = pin_source(str(write_encoder(Path("encoder"))), "text")
    write_encoder(Path("encoder"), seed=1)
    with expect_error("weights_changed", "model.safetensors"):
        weights.fetch_directory()


def test_saved_hashes_cannot_name_other_files():
    encoded = {"kind": "text", "source": "maker/model", "hashes": [["modeling.py", "0"]]}
    with pytest.raises(ValueError, match="hashes"):
        Decoder({}, []).decode_value(encoded, Weights)


def test_hub_name_is_pinned_to_its_commit(monkeypatch):
    requests = []

    def download_file(repository, name, revision):
        requests.append((name, revision))
        return write_encoder(Path("snapshots", revision or "a" * 40)) / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    weights = pin_source("maker/model", "text")
    assert weights.source == f"maker/model@{'a' * 40}"
    requests.clear()
    weights.fetch_directory()
    names = "config.json", "tokenizer.json", "model.safetensors"
    assert requests == [(name, "a" * 40) for name in names]


def test_only_loaded_hub_names_are_pinned():
    settings = EdgeSettings(pretrained=["maker/model@main", "maker/other", "/a@b/c", "/a@b/d"])
    pinned = settings.list_pinned_sources(["maker/model@a", "/a@b/c"])
    assert pinned == ["maker/model@a", "maker/other", "/a@b/c", "/a@b/d"]


def test_run_encodes_each_distinct_text_once(monkeypatch):
    write_encoder(Path("encoder"), seed=2)
    encoded, embed_tokens = [], Bert.embed_tokens

    def record_tokens(bert, token_ids, *arguments):
        encoded.extend(map(tuple, token_ids))
        return embed_tokens(bert, token_ids, *arguments)

    monkeypatch.setattr(Bert, "embed_tokens", record_tokens)
    monkeypatch.setattr(pretrained_members, "_measure_layer_seconds", lambda *_: 1e-4)
    frame = make_texts(130)
    engine = OPTIONS | {"kind": "edge", "pretrained": ["encoder"]}
    run_spec(frame, engine=engine)
    counts = pd.Series([ids for ids in encoded if len(ids) > 3]).value_counts()  # not the probes'
    assert len(counts) >= len(frame) and counts.max() == 1
    output = run_cli("predict", "run", "data.csv", "--reasons", 1, "--allow-module", "tokenizers")
    assert np.mean(parse_csv(output.out).prediction == frame.y) > 0.9


@pytest.mark.parametrize(("seconds", "limit"), [(3, "0 of 1 layers"), (30, None)])
def test_slow_encoder_gets_fewer_layers_or_is_left_out(encoder, monkeypatch, seconds, limit):
    monkeypatch.setattr(pretrained_members, "_measure_layer_seconds", lambda *_: seconds)
    table = fit_classifier(encoder, make_texts(120, seed=3), time_budget=1000).leaderboard_
    row = table.set_index("model").loc[["text_kernel"]].iloc[0]
    assert (row.limit or None) == limit
    assert (row.status == "dropped: too slow for the budget") == (limit is None)


def test_family_beyond_pool_size_is_not_reported_as_slow(encoder):
    options = OPTIONS | {"pool_size": 1}
    table = fit_classifier(encoder, make_texts(40), options=options).leaderboard_
    assert set(table.status) == {"kept", "dropped: not fitted within pool_size"}


def test_missing_extra_is_named(encoder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with expect_error("missing_extra", "evorun[text]"):
        fit_classifier(encoder)


def test_invalid_sources_are_refused(encoder):
    with expect_error("unused_key"):
        fit_classifier(encoder, make_texts(40).assign(text=range(40)), columns={"text": "number"})
    with expect_error("duplicate_pretrained"):
        fit_classifier([encoder, write_encoder(Path("other"))])
    with expect_error("missing_pretrained", "text_kernel"):
        fit_classifier(None, options={"reservoir": ["text_kernel"]})
    with expect_error("pretrained_unavailable"):
        identify_source(str(Path("absent").resolve()))
    Path("other/model.safetensors").write_text("truncated")
    with expect_error("pretrained_unavailable"):
        text_encoder.load_encoder(pin_source("other", "text"))
    Path("other/config.json").write_text('{"model_type": "gpt2"}')
    with expect_error("unsupported_pretrained"):
        identify_source("other")


def test_packed_text_is_decoded_without_character_pairs():
    x = pack_texts(["東京都に行く, ok", None], 20, bigrams=True)
    texts = list_packed_texts(x, TextSpan(0, 0, 20))
    assert list(map(decode_text, texts)) == ["東京都に行く , ok", ""]
