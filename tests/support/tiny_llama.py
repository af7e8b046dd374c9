"""A small GGUF file of the Llama architecture, and its logits from the formulas in float64."""

import gguf
import layer_reference
import numpy as np
from reference import activate, random, widen
from storages import gguf_bytes
from tokenizers.pre_tokenizers import ByteLevel

WIDTH, HEADS, SHARED_HEADS, DEPTH, BLOCKS, CONTEXT = 256, 4, 2, 64, 2, 96
BEGIN, END = 0, 1
TOKENS = ["<s>", "<|im_end|>", *sorted(ByteLevel.alphabet()), "he", "Ġt", "Ġthe", "12"]
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
# name: (kind, outputs). TQ2_0 is a type that xplinear does not read.
MATRICES = {
    "attn_q": ("Q4_K", HEADS * DEPTH),
    "attn_k": ("Q4_K", SHARED_HEADS * DEPTH),
    "attn_v": ("Q6_K", SHARED_HEADS * DEPTH),
    "attn_output": ("Q5_0", WIDTH),
    "ffn_gate": ("F16", WIDTH),
    "ffn_up": ("TQ2_0", WIDTH),
    "ffn_down": ("Q8_0", WIDTH),
}


def write(path, architecture="llama", without=()):
    """Returns the values of its tensors, by name."""
    writer, tensors = gguf.GGUFWriter(path, architecture), {}

    def add(name, data, kind="F32"):
        kind = gguf.GGMLQuantizationType[kind]
        tensors[name] = widen(gguf.dequantize(data, kind))
        if name not in without:
            writer.add_tensor(name, data, raw_dtype=kind)

    add("token_embd.weight", gguf_bytes("Q8_0", len(TOKENS), WIDTH), "Q8_0")
    add("output.weight", gguf_bytes("Q4_0", len(TOKENS), WIDTH), "Q4_0")
    add("rope_freqs.weight", np.linspace(1, 4, DEPTH // 2, dtype="float32"))
    add("output_norm.weight", random(WIDTH) / 8)
    for block in range(BLOCKS):
        for seed, name in enumerate(["attn_norm", "ffn_norm"], 2 * block + 1):
            add(f"blk.{block}.{name}.weight", random(WIDTH, seed=seed) / 32)
        add(f"blk.{block}.attn_k.bias", random(SHARED_HEADS * DEPTH, seed=block))
        for name, (kind, m) in MATRICES.items():
            if kind == "TQ2_0":  # levels of 127 / 128, which int8 holds exactly
                levels = np.round(np.tanh(random((m, WIDTH), seed=block)))
                data = gguf.quantize(levels * 127 / 128, gguf.GGMLQuantizationType.TQ2_0)
            else:
                data = gguf_bytes(kind, m + block, WIDTH)[:m]
            add(f"blk.{block}.{name}.weight", data, kind)
    writer.add_block_count(BLOCKS)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(SHARED_HEADS)
    writer.add_layer_norm_rms_eps(2**-10)
    writer.add_rope_freq_base(500.0)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3, 3] + [1] * (len(TOKENS) - 2))
    writer.add_token_merges(["h e", "Ġ t", "Ġt he", "1 2"])
    writer.add_bos_token_id(BEGIN)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def logits(tensors, tokens):
    def apply(name, X):
        return X @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, X):
        return X / np.sqrt((X * X).mean(-1, keepdims=True) + 2**-10) * tensors[f"{name}.weight"]

    def heads(X):
        return X.reshape(len(X), -1, DEPTH).swapaxes(0, 1)

    def rotated(X):
        rates = 500.0 ** (-np.arange(0, DEPTH, 2) / DEPTH) / tensors["rope_freqs.weight"]
        angles, even, odd = np.outer(range(len(tokens)), rates), X[..., 0::2], X[..., 1::2]
        cos, sin = np.cos(angles), np.sin(angles)
        return np.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(X.shape)

    X = tensors["token_embd.weight"][tokens]
    for at in (f"blk.{block}." for block in range(BLOCKS)):
        Q, K, V = (heads(apply(f"{at}attn_{name}", norm(at + "attn_norm", X))) for name in "qkv")
        Y = layer_reference.attention(rotated(Q), rotated(K), V, causal=True, grouped=True)
        X = X + apply(at + "attn_output", Y.swapaxes(0, 1).reshape(X.shape))
        H = norm(at + "ffn_norm", X)
        gated = activate(apply(at + "ffn_gate", H), "silu") * apply(at + "ffn_up", H)
        X = X + apply(at + "ffn_down", gated)
    return apply("output", norm("output_norm", X))
