"""A text encoder with random weights, written without PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WIDTH = 16
WORD_COUNT = 400  # `w0` and so on; an even one has a positive first embedding component


def write_encoder(directory, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    words = [*(f"w{index}" for index in range(WORD_COUNT)), "[UNK]", "[CLS]", "[SEP]"]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", len(words) - 1), ("[CLS]", len(words) - 2)
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "vocab_size": len(words),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "layer_norm_eps": 1e-12,
    }
    (directory / "config.json").write_text(json.dumps(config))
    lengths = {"word": len(words), "position": 128, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in lengths.items()}
    parts = "attention.self.query attention.self.key attention.self.value attention.output.dense"
    for part in [*parts.split(), "intermediate.dense", "output.dense"]:
        shapes[f"encoder.layer.0.{part}.weight"] = WIDTH, WIDTH
        shapes[f"encoder.layer.0.{part}.bias"] = WIDTH
    tensors = {name: rng.normal(0, 0.2, shape) for name, shape in shapes.items()}
    for part in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        tensors[f"{part}.LayerNorm.weight"] = rng.normal(1, 0.1, WIDTH)
        tensors[f"{part}.LayerNorm.bias"] = rng.normal(0, 0.1, WIDTH)
    tensors["embeddings.word_embeddings.weight"][:, 0] = (-1) ** np.arange(len(words))
    tensors = {name: array.astype(np.float32) for name, array in tensors.items()}
    save_file(tensors, directory / "model.safetensors")
    return directory
