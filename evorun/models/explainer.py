"""Attributes predictions to the original columns, and to the words of text columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd

from evorun.data.schema.feature_schema import Column, Schema
from evorun.models.ensemble import GraphPredictor, Predictor
from evorun.models.graph_shapley import GraphShapleyGame
from evorun.models.pandas_lock import release_pandas_lock
from evorun.models.prediction import Prediction
from evorun.models.shapley import ScreenedShapleyGame, ShapleyGame, select_representatives

ROW_MICROSECONDS = 4000  # of estimated prediction cost, for one row's explanation
BATCH_ROWS = 400  # between progress updates
SCREENED_BATCH_ROWS = 10
MAX_EVALUATIONS = 4096  # per row; exact for up to seven columns
MIN_SCREENED_PLAYERS = 200  # from here, screening saves far more than it costs
MAX_SCORED_WORDS = 200  # per text
TOP_WORD_COUNT = 5  # for one row
MIN_EFFECT = 1e-12  # anything smaller is rounding error


@dataclass(frozen=True)
class Explainer:
    """A predictor as a function of the original columns. A column's features change together."""

    schema: Schema
    predictor: Predictor
    positive: int | None  # index of the positive class, if binary
    columns: list[Column]  # those that the predictor reads
    row_microseconds: float  # a deterministic estimate of the prediction time

    @cached_property
    def feature_columns(self) -> np.ndarray:
        """The source column's name for each feature."""
        return np.array([feature.column.name for feature in self.schema.features], object)

    @property
    def text_columns(self) -> list[Column]:
        return [column for column in self.columns if column.format.kind == "text"]

    def select_background(self, x: np.ndarray) -> np.ndarray:
        """Return a representative subset of the encoded rows `x`."""
        output = self.predictor.predict(x)
        return x[select_representatives(x[:, self.schema.dense_indices], output, output)]

    def synthesize_background(self, x: np.ndarray) -> np.ndarray:
        """Return synthetic rows whose mean features and mean output match those of `x`."""
        mixed = self._shuffle_columns(x)
        outputs = self.predictor.predict(mixed), self.predictor.predict(x)
        return mixed[select_representatives(mixed[:, self.schema.dense_indices], *outputs)]

    def _shuffle_columns(self, x: np.ndarray) -> np.ndarray:
        """Permute each column of `x` independently, and rebuild texts from frequent words."""
        rng = np.random.default_rng(0)
        column_indices, names = pd.factorize(self.feature_columns)
        orders = rng.random((len(x), len(names))).argsort(0)
        mixed = np.take_along_axis(x, orders[:, column_indices], 0)
        for column in self.schema.columns:
            if column.format.kind == "text":
                feature_indices = np.flatnonzero(self.feature_columns == column.name)
                flags = rng.permuted(x[:, feature_indices[: len(column.parts)]], axis=0)
                texts = [" ".join(compress(column.parts, row)) for row in flags]
                mixed[:, feature_indices] = column.encode_keys(texts)
        return mixed

    def get_output_indices(self, prediction: Prediction) -> np.ndarray:
        """Return the explained output per row: 0, the positive class or the predicted class."""
        row_count, width = prediction.output.shape
        if width > 2:
            return prediction.point
        return np.full(row_count, width - 1 if self.positive is None else self.positive)

    def iter_tables(
        self,
        typed: pd.DataFrame,
        predicted: pd.Series,
        output_indices: np.ndarray,
        *,
        background: np.ndarray,
        names: list[str],
        words: bool,
    ) -> Iterator[pd.DataFrame]:
        """Yield the table of `Model.explain` in batches, with one column per entry of `names`."""
        used_names = [column.name for column in self.columns]
        shapley = self._choose_method(self.create_game(background, used_names))
        headings = [
            f"{name} (column)" if name in ("prediction", "base") else name for name in names
        ]
        batch_size = SCREENED_BATCH_ROWS if isinstance(shapley, ScreenedShapleyGame) else BATCH_ROWS
        for start in range(0, max(1, len(typed)), batch_size):
            rows = slice(start, start + batch_size)
            batch = typed.iloc[rows]
            explained = output_indices[rows]
            x = self.schema.encode(batch)
            with release_pandas_lock():
                contributions = shapley.compute_values(x, explained)
            table = pd.DataFrame(contributions, batch.index, used_names)
            table = table.reindex(columns=names, fill_value=0.0).set_axis(headings, axis=1)
            table.insert(0, "prediction", predicted.array[rows])
            table.insert(1, "base", shapley.base[explained])
            for column in self.text_columns if words else []:
                texts = list(self.iter_top_words(x, explained, column, batch[column.name]))
                table.insert(table.shape[1], f"{column.name} words", texts, allow_duplicates=True)
            yield table

    def _choose_method(
        self, game: ShapleyGame
    ) -> ShapleyGame | ScreenedShapleyGame | GraphShapleyGame:
        if game.player_count >= MIN_SCREENED_PLAYERS:
            return ScreenedShapleyGame(game)
        if isinstance(self.predictor, GraphPredictor) and not game.is_exact:
            return GraphShapleyGame(self.predictor, game, ROW_MICROSECONDS)
        return game

    def create_game(
        self, background: np.ndarray, names: Sequence[str], microseconds: float = ROW_MICROSECONDS
    ) -> ShapleyGame:
        """Return a game with one player per name, and one more for all other used columns."""
        players = dict.fromkeys((column.name for column in self.columns), len(names))
        players |= {name: player for player, name in enumerate(names)}
        return ShapleyGame(
            self.predictor.predict,
            background,
            player_indices=np.array([players.get(name, -1) for name in self.feature_columns]),
            max_evaluations=min(MAX_EVALUATIONS, int(microseconds / self.row_microseconds)),
        )

    def compute_word_effects(
        self, x: np.ndarray, column: Column, texts: Sequence[str], words: Sequence[str]
    ) -> np.ndarray:
        """Return the output minus the output without `words[i]` in `texts[i]`, per row i."""
        shortened = x.copy()
        shortened[:, self.feature_columns == column.name] = column.encode_keys(
            [column.remove_word(text, word) for text, word in zip(texts, words, strict=True)]
        )
        return self.predictor.predict(x) - self.predictor.predict(shortened)

    def iter_top_words(
        self, x: np.ndarray, output_indices: np.ndarray, column: Column, texts: pd.Series
    ) -> Iterator[str]:
        """Yield each row's most influential words, formatted as `late -0.21, great +0.08`."""
        texts = texts.astype(object).fillna("")
        for row, output_index, text in zip(x, output_indices, texts, strict=True):
            words = list(dict.fromkeys(column.split_words(text)))[:MAX_SCORED_WORDS]
            if not words:
                yield ""
                continue
            copies = np.tile(row, (len(words), 1))
            effects = self.compute_word_effects(copies, column, [text] * len(words), words)
            pairs = zip(words, effects[:, output_index], strict=True)
            top = sorted(pairs, key=lambda pair: -abs(pair[1]))[:TOP_WORD_COUNT]
            yield ", ".join(f"{word} {size:+.3g}" for word, size in top if abs(size) > MIN_EFFECT)
