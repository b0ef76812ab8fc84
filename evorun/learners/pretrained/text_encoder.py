"""Embeddings of texts. A process loads an encoder once, and encodes a distinct text once."""

import json
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched
from typing import Any

import numpy as np

from evorun.data.schema.text_packing import decode_text
from evorun.learners.pretrained.bert import Bert
from evorun.learners.pretrained.devices import choose_device, get_thread_count
from evorun.learners.pretrained.weights import (
    CONFIG_FILE,
    TENSOR_FILE,
    TOKENIZER_FILE,
    Weights,
    translate_errors,
)
lazy from evorun.runtime.thread_limits import limit_native_threads

MAX_TOKENS = 128  # per text; the length that the MiniLM encoders were trained with
BATCH_TOKENS = {"cpu": 256, "cuda": 16_384}  # on a CPU, a batch's activations stay in its cache
MIN_CACHED_TEXTS = 50_000  # 75 MB at MiniLM's 384 dimensions


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Any
    bert: Bert

    def tokenize_texts(self, texts: Iterable[bytes]) -> list[list[int]]:
        """Return each packed text's token IDs. A truncated text keeps its final separator."""
        count = min(MAX_TOKENS, self.bert.config["max_position_embeddings"])
        encoded = (self.tokenizer.encode(decode_text(text)).ids for text in texts)
        return [ids if len(ids) <= count else [*ids[: count - 1], ids[-1]] for ids in encoded]

    def encode_texts(
        self, texts: Sequence[bytes], layer_count: int | None
    ) -> Iterator[tuple[list[bytes], np.ndarray]]:
        """Yield batches of `texts` with their embeddings. A batch's texts have one token count."""
        by_length = defaultdict(list)
        for text, ids in zip(texts, self.tokenize_texts(texts), strict=True):
            by_length[len(ids)].append((text, ids))
        batches = [
            batch
            for length, pairs in by_length.items()
            for batch in batched(pairs, -(-BATCH_TOKENS[choose_device()] // length), strict=False)
        ]

        def encode_batch(batch: Sequence[tuple[bytes, list[int]]]) -> Any:
            vectors = self.bert.embed_tokens(np.array([ids for _, ids in batch]), layer_count)
            return [text for text, _ in batch], vectors

        if len(batches) == 1:  # as in a request to the server
            yield encode_batch(batches[0])
            return
        with limit_native_threads(), ThreadPoolExecutor(get_thread_count()) as pool:
            yield from pool.map(encode_batch, batches, buffersize=4 * get_thread_count())


@lru_cache(1)
def load_encoder(weights: Weights) -> TextEncoder:
    directory = weights.fetch_directory()
    with translate_errors(weights.source):
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tensors = {
            name.removeprefix("bert."): array.astype(np.float32, copy=False)
            for name, array in load_file(directory / TENSOR_FILE).items()
        }
        bert = Bert(json.loads((directory / CONFIG_FILE).read_bytes()), tensors)
        bert.embed_tokens(np.array([tokenizer.encode("").ids]))  # raises if a tensor is missing
    return TextEncoder(tokenizer, bert if choose_device() == "cpu" else bert.to_torch("cuda"))


@dataclass
class EmbeddingCache:
    """The encoder is loaded only for a text that is not cached, so a worker needs none."""

    weights: Weights
    layer_count: int | None
    vectors: OrderedDict[bytes, np.ndarray] = field(default_factory=OrderedDict)  # oldest first
    _capacity: int = MIN_CACHED_TEXTS
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def embed_texts(self, texts: Sequence[bytes]) -> np.ndarray:
        """Return shape (len(texts), dimension) for packed `texts`."""
        with self._lock:
            distinct = dict.fromkeys(texts)
            self._capacity = max(self._capacity, 2 * len(distinct))
            for text in distinct:
                if text in self.vectors:
                    self.vectors.move_to_end(text)
            for _ in self.iter_encoded_counts(distinct):
                pass
            return np.array([self.vectors[text] for text in texts])

    def iter_encoded_counts(self, texts: Iterable[bytes]) -> Iterator[int]:
        """Encode those of the distinct `texts` that are not cached. Yield each batch's size."""
        if new_texts := [text for text in texts if text not in self.vectors]:
            self._capacity = max(self._capacity, 2 * len(new_texts))
            for batch in load_encoder(self.weights).encode_texts(new_texts, self.layer_count):
                self.store_vectors(*batch)
                yield len(batch[0])

    def store_vectors(self, texts: Sequence[bytes], vectors: np.ndarray) -> None:
        self._capacity = max(self._capacity, 2 * len(texts))
        self.vectors.update(zip(texts, vectors, strict=True))
        while len(self.vectors) > self._capacity:
            self.vectors.popitem(last=False)


@lru_cache(16)
def get_embedding_cache(weights: Weights, layer_count: int | None) -> EmbeddingCache:
    return EmbeddingCache(weights, layer_count)
