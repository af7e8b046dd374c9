"""Rank sentences by how near in meaning they are to a query, with a BERT sentence encoder.

python examples/embed.py "How do I make bread?" "Knead the dough." "The train is late."
python examples/embed.py "How do I make bread?" --file sentences.txt --top 5
"""

import sys
from pathlib import Path

import numpy as np
from array_library import (
    Array,
    Namespace,
    namespace,
    parser_with_backend,
    positive_integer,
    to_numpy,
)
from pretrained import Checkpoint, LayerNorm, join_heads, split_heads
from tqdm import tqdm

from xplinear import Linear, attention, explain, linear

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEMO = [
    "How do I make bread?",
    "The night train to Vienna is running late.",
    "Knead the dough, let it rise, then bake it in a hot oven.",
    "A matrix maps one vector to another.",
    "She bought two croissants at the bakery.",
]
# Enough rows for full speed on a CPU, and few enough to stay in its cache. A GPU wants more.
TOKENS_A_BATCH = 256


class Block:
    def __init__(self, xp: Namespace, checkpoint: Checkpoint, tensors: dict[str, Array], at: str):
        self.xp, self.heads = xp, checkpoint.config["num_attention_heads"]
        epsilon, activation = (
            checkpoint.config["layer_norm_eps"],
            checkpoint.activation("hidden_act"),
        )
        # Q, K and V read the same input, so one layer with their rows stacked makes all three.
        parts = [f"{at}attention.self.{name}." for name in ("query", "key", "value")]
        W, b = (xp.concat([tensors[part + kind] for part in parts]) for kind in ("weight", "bias"))
        load = Linear.from_state_dict
        self.qkv = Linear(W, b).freeze()
        self.mix = load(tensors, at + "attention.output.dense.").freeze()
        self.mix_norm = LayerNorm(xp, tensors, at + "attention.output.LayerNorm.", epsilon)
        self.up = load(tensors, at + "intermediate.dense.", activation=activation).freeze()
        self.down = load(tensors, at + "output.dense.").freeze()
        self.down_norm = LayerNorm(xp, tensors, at + "output.LayerNorm.", epsilon)

    def __call__(self, X: Array, mask: Array) -> Array:
        QKV = split_heads(self.xp, self.qkv(X), self.heads)
        Y = self.mix(join_heads(self.xp, attention(QKV[0], QKV[1], QKV[2], mask=mask)))
        Y += X
        X = self.mix_norm(Y)
        Y = self.down(self.up(X))
        Y += X
        return self.down_norm(Y)


class Encoder:
    """Sentences to unit vectors: the mean of BERT's outputs over each sentence's tokens."""

    def __init__(self, xp: Namespace, source: str = MODEL) -> None:
        checkpoint = Checkpoint(source)
        checkpoint.require(model_type="bert", position_embedding_type="absolute", is_decoder=False)
        config, tensors = checkpoint.config, checkpoint.tensors(xp, "bert.")
        self.xp, self.tokenizer = xp, checkpoint.tokenizer
        self.longest = config["max_position_embeddings"]
        if trained := checkpoint.settings("sentence_bert_config.json").get("max_seq_length"):
            self.longest = min(self.longest, trained)
        self.tokenizer.enable_truncation(self.longest)
        self.words = tensors["embeddings.word_embeddings.weight"]
        first_segment = tensors["embeddings.token_type_embeddings.weight"][0, :]
        self.positions = tensors["embeddings.position_embeddings.weight"] + first_segment
        self.norm = LayerNorm(xp, tensors, "embeddings.LayerNorm.", config["layer_norm_eps"])
        self.blocks = [
            Block(xp, checkpoint, tensors, f"encoder.layer.{index}.")
            for index in range(config["num_hidden_layers"])
        ]

    def __call__(self, sentences: list[str], progress: bool = False) -> Array:
        """One row a sentence, in their order."""
        tokens = [self.tokenize(sentence) for sentence in sentences]
        # Sentences of like length share a batch, so that little of it is padding.
        order = sorted(range(len(tokens)), key=lambda index: -len(tokens[index]))
        parts, done = [], 0
        with tqdm(total=len(order), unit=" sentences", delay=1, disable=not progress) as bar:
            while done < len(order):
                batch = order[done : done + max(TOKENS_A_BATCH // len(tokens[order[done]]), 1)]
                parts.append(self.embed_batch([tokens[index] for index in batch]))
                done += len(batch)
                bar.update(len(batch))
        return self.xp.take(self.xp.concat(parts), self.xp.asarray(np.argsort(order)), axis=0)

    def tokenize(self, sentence: str) -> list[int]:
        encoding = self.tokenizer.encode(sentence)
        if encoding.overflowing:
            note = f"The model reads only the first {self.longest} tokens of {sentence[:40]!r}..."
            print(note, file=sys.stderr)
        return list(encoding.ids)

    def embed_batch(self, tokens: list[list[int]]) -> Array:
        xp, lengths = self.xp, np.array([len(row) for row in tokens])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        padded = np.zeros(is_real.shape, np.int64)
        padded[is_real] = np.concatenate(tokens)
        mask = None if is_real.all() else xp.asarray(is_real[:, None, None, :])
        X = self.norm(self.words[xp.asarray(padded)] + self.positions[: lengths.max(), :])
        for block in self.blocks:
            X = block(X, mask)
        total = xp.sum(X * xp.asarray(is_real[:, :, None], dtype=X.dtype), axis=1)
        return total / xp.linalg.vector_norm(total, axis=1, keepdims=True)

    def explain_projection(self, sentence: str) -> str:
        """What `linear` does with this sentence in the widest layer."""
        layer = self.blocks[0].up.thaw()
        X = self.words[self.xp.asarray(self.tokenizer.encode(sentence).ids)]
        return str(explain(X, layer.weight, layer.bias, activation=layer.activation))


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        sys.exit(f"--file {path} cannot be read: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"--file {path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.")


def main() -> None:
    parser = parser_with_backend(__doc__)
    parser.add_argument("query", nargs="?", help="what to rank by; with no text at all, a demo")
    parser.add_argument("sentences", nargs="*", default=[], help="what to rank")
    parser.add_argument("--file", type=Path, help="more sentences: UTF-8 text, one a line")
    parser.add_argument("--top", type=positive_integer, help="show only this many (default: all)")
    parser.add_argument("--model", default=MODEL, help="hub name or folder (default: %(default)s)")
    options = parser.parse_intermixed_args()
    query, lines = options.query, options.sentences
    if options.file is not None:
        lines = [*lines, *read_lines(options.file)]
    elif query is None:
        query, *lines = DEMO
    sentences = [" ".join(line.split()) for line in lines if line.strip()]
    if not (query or "").strip():
        parser.error("the query is missing or blank: give it as the first argument")
    if not sentences:
        parser.error("there is nothing to rank: give sentences after the query, or in --file")

    encoder = Encoder(namespace(options.backend), options.model)
    print(encoder.explain_projection(query), end="\n\n", file=sys.stderr)
    vectors = encoder([query, *sentences], progress=True)
    similarities = to_numpy(linear(vectors[1:, :], vectors[0, :]))
    for index in np.argsort(-similarities, kind="stable")[: options.top]:
        print(f"{similarities[index]:6.3f}  {sentences[index]}")


if __name__ == "__main__":
    main()
