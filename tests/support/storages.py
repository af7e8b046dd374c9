"""A frozen layer of each storage, with weights near the standard normal's size."""

import numpy as np
import pytest
from layer_reference import EAGER
from reference import random

from xplinear import FrozenLinear, Linear

# kind: (weights a block, its bytes, where its float16 factors start, the largest level)
BLOCKS = {
    "Q8_0": (32, 34, [0], 127),
    "Q4_0": (32, 18, [0], 8),
    "Q4_1": (32, 20, [0, 2], 15),
    "Q5_0": (32, 22, [0], 16),
    "Q5_1": (32, 24, [0, 2], 31),
    "Q2_K": (256, 84, [80, 82], 45),
    "Q3_K": (256, 110, [108], 128),
    "Q4_K": (256, 144, [0, 2], 945),
    "Q5_K": (256, 176, [0, 2], 1953),
    "Q6_K": (256, 210, [208], 4096),
    "IQ4_NL": (32, 18, [0], 127),
    "IQ4_XS": (256, 136, [0], 4064),
    "MXFP4": (32, 17, [], 12),
}
FLOATING_KINDS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
KINDS = [*FLOATING_KINDS, *BLOCKS]
FROZEN = [None, "float16", "bfloat16", "int8", "int8_rotated", "int4"]
EVERY = [*FROZEN, "affine4", "affine8", *(kind.lower() for kind in KINDS)]
# One of each way to hold weights.
TYPICAL = [None, "bfloat16", "int8", "affine4", "q4_k"]


def storages(names):
    """JAX, which compiles each shape anew, takes four of them."""
    others = pytest.mark.only(*EAGER, "dask")
    few = ("bfloat16", "int8_rotated", "affine4", "q4_k")
    cases = [name if name in few else pytest.param(name, marks=others) for name in names]
    return pytest.mark.parametrize("storage", cases)


def gguf_bytes(kind, m, n):
    """Random bytes, which reach every level, with scales that keep the weights near 1."""
    if kind in FLOATING_KINDS:
        return random((m, n), FLOATING_KINDS[kind]).view("uint8")
    weights, nbytes, factors, largest = BLOCKS[kind]
    rng = np.random.default_rng([m, n, nbytes])
    blocks = rng.integers(0, 256, (m, n // weights, nbytes), "uint8")
    for start in factors:
        halves = (rng.uniform(-2, 2, (m, n // weights, 1)) / largest).astype("float16")
        blocks[..., start : start + 2] = halves.view("uint8")
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(123, 127, blocks.shape[:2])
    return blocks.reshape(m, n // weights * nbytes)


def arbitrary_bytes(kind, m, n, seed):
    """Any that `from_gguf` takes: scales of every finite size, and floating weights of any."""
    data = np.random.default_rng(seed).integers(0, 256, gguf_bytes(kind, m, n).shape, "uint8")
    if kind in BLOCKS:
        _, nbytes, factors, _ = BLOCKS[kind]
        for upper in (data[:, start + 1 :: nbytes] for start in factors):
            upper[upper & 0x7C == 0x7C] ^= 0x40
    if kind == "MXFP4":
        data[:, ::17] %= 253
    return data


def levels_and_factors(storage, m, n, groups):
    low, high = (0, 16) if storage == "affine4" else (-128, 128)
    levels = np.random.default_rng([m, n]).integers(low, high, (m, n), "int16")
    return levels, random((m, groups)) / high, random((m, groups), seed=1) / 4


def layer_of(send, storage, m=19, n=256, b=None, **options):
    """`send` takes a NumPy array to the layer's library."""
    b = None if b is None else send(b)
    if storage in FROZEN:
        layer = Linear(send(random((m, n))), b, activation=options.pop("activation", None))
        return layer.freeze(storage, **options)
    if storage.startswith("affine"):
        arrays = levels_and_factors(storage, m, n, n // 16 if n and n % 16 == 0 else 1)
        return FrozenLinear.from_quantized(*map(send, arrays), b, **options)
    return FrozenLinear.from_gguf(send(gguf_bytes(storage.upper(), m, n)), storage, b, **options)


def weights_of(xp, layer):
    return xp.to_numpy(layer.thaw().weight)


def in_unlike_units(m=19, n=256, rows=8, seed=0):
    """X and W for features from 0.01 to 1,000, each of which matters as much as any other."""
    units = 10 ** np.random.default_rng(seed).uniform(-2, 3, n)
    return np.float32(random((rows, n), seed=seed + 1) * units), np.float32(random((m, n)) / units)


def balanced(send, storage="int8", m=19, n=80, b=None, activation=None, **options):
    """A layer with every kind of column: small, large, zero, constant and nearly constant."""
    W = random((m, n)) * 2.0 ** (np.arange(n, dtype="float32") % 9 - 6)
    W[:, 1], W[:, 2], W[:, 3] = 0, 0.75, W[:, 3] / 64 - 1
    layer = Linear(send(W), None if b is None else send(b), activation=activation)
    return layer.freeze(storage, **options)


def words(fields, bits):
    """Each row as int32 words, with its first field in the lowest bits."""
    stream = np.unpackbits(np.uint8(fields)[..., None], axis=2, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(len(fields), -1), axis=1, bitorder="little")
    return np.ascontiguousarray(packed).view("int32")


def reordered(send, m=24, n=80, b=None, **options):
    """A GPTQ layer whose groups are scattered over the inputs."""
    rng = np.random.default_rng([m, n])
    tensors = {
        "qweight": words(rng.integers(0, 16, (m, n)), 4).T,
        "qzeros": words(rng.integers(0, 15, (-(-n // 32), m)), 4),
        "scales": random((-(-n // 32), m)) / 8,
        "g_idx": np.int32(rng.permutation(n) // 32),
    } | ({} if b is None else {"bias": b})
    tensors = {name: send(tensor) for name, tensor in tensors.items()}
    return FrozenLinear.from_checkpoint(tensors, "", {"bits": 4, "group_size": 32}, **options)


# The layers that keep vectors with an entry for each input.
with_vectors = pytest.mark.parametrize("make", [balanced, reordered])
