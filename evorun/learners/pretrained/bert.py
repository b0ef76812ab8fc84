"""BERT's forward pass with mean pooling, on NumPy arrays or on PyTorch tensors.

On a CPU, NumPy is about as fast as `transformers`, whose import takes many seconds.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

GELU_SLOPE, GELU_CUBIC = 0.7978845608, 0.0356774081  # of its approximation by tanh


@dataclass(frozen=True)
class Bert:
    config: dict[str, Any]  # its `config.json`
    tensors: dict[str, Any]  # float32, by their names in `BertModel`
    xp: ModuleType = np  # the array library of `tensors`

    def to_torch(self, device: str) -> Bert:
        import torch

        tensors = {name: torch.tensor(array, device=device) for name, array in self.tensors.items()}
        return Bert(self.config, tensors, torch)

    def embed_tokens(self, token_ids: np.ndarray, layer_count: int | None = None) -> np.ndarray:
        """Map shape (text_count, token_count), without padding, to a unit vector per text.

        With `layer_count`, only the first layers run.
        """
        text_count, token_count = token_ids.shape
        words, positions, types = (
            self.tensors[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = words[token_ids] + positions[:token_count] + types[0]
        x = self._normalize_layer(x.reshape(token_ids.size, -1), "embeddings")
        for index in range(self.config["num_hidden_layers"])[:layer_count]:
            layer = f"encoder.layer.{index}"
            context = self._compute_attention(x, f"{layer}.attention.self", text_count)
            x = self._add_residual(x, context, f"{layer}.attention.output")
            hidden = self._apply_gelu(self._project(x, f"{layer}.intermediate.dense"))
            x = self._add_residual(x, hidden, f"{layer}.output")
        means = x.reshape(text_count, token_count, -1).mean(1)
        means = means if self.xp is np else means.cpu().numpy()
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    def _compute_attention(self, x: Any, name: str, text_count: int) -> Any:
        shape = text_count, len(x) // text_count, self.config["num_attention_heads"], -1
        query, key, value = (
            self._project(x, f"{name}.{part}").reshape(shape).swapaxes(1, 2)
            for part in ("query", "key", "value")
        )
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        scores -= self.xp.amax(scores, -1, keepdims=True)
        self.xp.exp(scores, out=scores)
        context = scores @ value / scores.sum(-1, keepdims=True)
        return context.swapaxes(1, 2).reshape(x.shape)

    def _apply_gelu(self, x: Any) -> Any:
        """Compute in place: temporaries of this size would cost as much as the products."""
        gate = x * x
        gate *= GELU_CUBIC
        gate += GELU_SLOPE
        gate *= x
        self.xp.tanh(gate, out=gate)
        gate += 1
        gate *= x
        gate *= 0.5
        return gate

    def _add_residual(self, x: Any, hidden: Any, name: str) -> Any:
        return self._normalize_layer(x + self._project(hidden, f"{name}.dense"), name)

    def _project(self, x: Any, name: str) -> Any:
        output = x @ self.tensors[f"{name}.weight"].T
        output += self.tensors[f"{name}.bias"]
        return output

    def _normalize_layer(self, x: Any, name: str) -> Any:
        x -= x.mean(1, keepdims=True)
        x *= ((x * x).mean(1, keepdims=True) + self.config["layer_norm_eps"]) ** -0.5
        x *= self.tensors[f"{name}.LayerNorm.weight"]
        x += self.tensors[f"{name}.LayerNorm.bias"]
        return x
