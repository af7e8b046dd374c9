"""`FrozenLinear.from_gguf` and "int4", against the `gguf` package."""

import tracemalloc

import gguf
import numpy as np
import pytest
from layer_reference import EAGER, WITH_HALVES
from reference import assert_linear, random
from storages import BLOCKS, FLOATING_KINDS, KINDS, arbitrary_bytes, gguf_bytes, weights_of

from xplinear import FrozenLinear, Linear

kinds = pytest.mark.parametrize("kind", KINDS)


def dequantized(data, kind):
    with np.errstate(all="ignore"):
        return gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType[kind])


@kinds
def test_importing_is_exact(xp, kind):
    data, b = gguf_bytes(kind, 19, 512), random(19)
    layer = FrozenLinear.from_gguf(xp.asarray(data), kind, xp.asarray(b))
    assert (layer.in_features, layer.out_features, layer.storage) == (512, 19, kind.lower())
    W = dequantized(data, kind)
    np.testing.assert_array_equal(weights_of(xp, layer), W, strict=True)
    for X in [random((3, 512))] + [random((2, 9, 512))] * (xp.name in EAGER):
        assert_linear(xp, layer(xp.asarray(X)), X, W, b)
    if kind in BLOCKS or xp.name in WITH_HALVES:
        most = 2 if kind in ("Q2_K", "Q3_K") else 1.15  # the kernel widens those two
        assert data.nbytes <= layer.nbytes - b.nbytes <= most * data.nbytes


@pytest.mark.only(*EAGER)
@kinds
def test_arbitrary_bytes_mean_what_they_do_to_gguf(xp, kind):
    """Subnormal and huge scales among them."""
    data = arbitrary_bytes(kind, 48, 512, seed=0)
    layer, expected = FrozenLinear.from_gguf(xp.asarray(data), kind), dequantized(data, kind)
    # A GPU flushes subnormal numbers, and MXFP4's least scale is one.
    np.testing.assert_allclose(weights_of(xp, layer), expected, rtol=0, atol=1e-37)
    assert layer(xp.asarray(random((2, 512)))).shape == (2, 48)


@pytest.mark.only("strict", "numpy")
def test_every_finite_float16_scale(xp):
    data = np.full((2**16, 18), 0x99, "uint8")  # every level is 1
    data[:, :2] = np.arange(2**16, dtype="<u2")[:, None].view("uint8")
    data = data[np.isfinite(np.arange(2**16, dtype="uint16").view("float16"))]
    found = weights_of(xp, FrozenLinear.from_gguf(xp.asarray(data), "Q4_0"))
    np.testing.assert_array_equal(found, dequantized(data, "Q4_0"))


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind == "Q4_K" else pytest.param(kind, marks=pytest.mark.only(*EAGER))
        for kind in BLOCKS
    ],
)
def test_one_scale_that_is_not_finite_is_refused(xp, kind):
    _, nbytes, factors, _ = BLOCKS[kind]
    flaws = [(start + 1, upper) for start in factors for upper in (0x7C, 0xFE)]
    for at, byte in flaws or [(0, 253), (0, 255)]:
        data = gguf_bytes(kind, 3, 512)
        data[2, at - nbytes] = byte
        with pytest.raises(ValueError, match=f"{kind} blocks.*NaN.*big-endian"):
            weights_of(xp, FrozenLinear.from_gguf(xp.asarray(data), kind))  # Dask is lazy


def swapped(kind, dtype):
    """As a big-endian file has weights that were quantized from `dtype`."""
    W = (random((8, 512)) / 50).astype(dtype).astype("float32")
    data = gguf.quantize(W, gguf.GGMLQuantizationType[kind]).view("uint8")
    FrozenLinear.from_gguf(data, kind)
    blocks = data.reshape(-1, BLOCKS[kind][1] if kind in BLOCKS else 2)
    blocks[:, :2] = blocks[:, 1::-1].copy()
    return data


def test_the_other_byte_order_is_refused(xp):
    with pytest.raises(ValueError, match="big-endian"):
        weights_of(xp, FrozenLinear.from_gguf(xp.asarray(swapped("Q8_0", "float32")), "Q8_0"))
    for kind in ("Q4_0", "Q5_0", "BF16", "F16"):  # whose scales stay finite, or which has none
        with pytest.raises(ValueError, match=r"bytes swapped.*big-endian"):
            weights_of(xp, FrozenLinear.from_gguf(xp.asarray(swapped(kind, "bfloat16")), kind))


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "F16", "BF16", "F32"])
def test_unusual_weights_are_not_taken_for_swapped_ones(kind):
    W, rng = random((64, 256)), np.random.default_rng(0)
    # Powers of two over all of float16's range, for each row, block or weight.
    sizes = [
        2.0 ** rng.integers(-14, 15, (64, count)).repeat(256 // count, 1) for count in (1, 8, 256)
    ]
    for unusual in (
        *(
            like * size
            for size in sizes
            for like in (1.3 * np.sign(W), rng.uniform(-1, 1, W.shape))
        ),
        (W > 0) * 1.09,
        np.sign(W) * 2 ** np.round(3 * W),
        W * 2 ** (3 * W[:, :1]),
        0 * W,
    ):
        data = gguf.quantize(np.float32(unusual), gguf.GGMLQuantizationType[kind]).view("uint8")
        found = FrozenLinear.from_gguf(data, kind).thaw().weight
        np.testing.assert_array_equal(found, dequantized(data, kind))


@pytest.mark.only(*WITH_HALVES)
@pytest.mark.parametrize(("kind", "dtype"), FLOATING_KINDS.items())
def test_floating_data_may_have_its_own_dtype_and_counts_as_float32(xp, kind, dtype):
    W, X = random((5, 7), dtype), random((3, 7), "float16")
    layer = FrozenLinear.from_gguf(xp.asarray(W), kind.lower(), quantize_inputs=True)
    np.testing.assert_array_equal(weights_of(xp, layer), W.astype("float32"), strict=True)
    assert_linear(xp, layer(xp.asarray(X)), X, W, dtype="float32")


def test_a_file_loads_through_its_reader(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for kind in KINDS:
        writer.add_tensor(kind, gguf_bytes(kind, 3, 256), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    assert [tensor.name for tensor in tensors] == KINDS
    for tensor in tensors:
        assert not tensor.data.flags.writeable
        layer = FrozenLinear.from_gguf(tensor.data, tensor.tensor_type.name)
        expected = dequantized(gguf_bytes(tensor.name, 3, 256), tensor.name)
        np.testing.assert_array_equal(layer.thaw().weight, expected, strict=True)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("kind", ["BF16", "F32", "Q4_K", "MXFP4"])
def test_strided_and_empty_data_and_the_layers_own_copy(xp, kind):
    data = gguf_bytes(kind, 6, 256)
    expected = dequantized(data.copy(), kind)
    unaligned = np.concatenate([data[:, :1], data], axis=1)
    for source in (xp.asarray(data.T.copy()).T, xp.asarray(unaligned)[:, 1:], xp.asarray(data)):
        layer = FrozenLinear.from_gguf(source, kind)
        source[...] = 0
        np.testing.assert_array_equal(weights_of(xp, layer), expected)
    for m, n in [(0, 256), (3, 0)]:
        layer = FrozenLinear.from_gguf(xp.asarray(gguf_bytes(kind, m, n)), kind)
        np.testing.assert_array_equal(weights_of(xp, layer), np.zeros((m, n)))
        assert_linear(xp, layer(xp.asarray(random((2, n)))), random((2, n)), np.zeros((m, n)))


@pytest.mark.measures_memory
@pytest.mark.parametrize("kind", ["Q4_K", "BF16"])
def test_importing_takes_little_more_memory_than_its_result(kind):
    data = np.tile(gguf_bytes(kind, 64, 2048), (128, 1))
    tracemalloc.start()
    layer = FrozenLinear.from_gguf(data, kind)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.15 * data.nbytes + 2**21
    np.testing.assert_array_equal(layer.rows([8191]), dequantized(data[-1:], kind))


Q4_K = gguf_bytes("Q4_K", 3, 256)


@pytest.mark.parametrize(
    ("data", "kind", "options", "error", "words"),
    [
        (Q4_K[:, :-1], "Q4_K", {}, ValueError, "143 bytes a row.*cuts a block.*144"),
        (Q4_K[:, :6], "F32", {}, ValueError, "cuts a block"),
        (Q4_K.view("int8"), "Q4_K", {}, TypeError, "int8.*uint8"),
        (Q4_K.view("float32"), "F16", {}, TypeError, "float32.*float16 or uint8"),
        (Q4_K[0], "Q4_K", {}, ValueError, r"\(144,\).*2 axes"),
        (Q4_K[None], "Q4_K", {}, ValueError, "each matrix"),
        (None, "Q4_K", {}, TypeError, "data is None"),
        (Q4_K, "IQ2_XS", {}, ValueError, r"IQ2_XS.*F32, F16, BF16, Q8_0.*MXFP4.*gguf\.dequantize"),
        (Q4_K, gguf.GGMLQuantizationType.Q4_K, {}, TypeError, r"tensor_type\.name"),
        (Q4_K, "Q4_K", {"b": [1.0, 2.0]}, ValueError, r"b has shape \(2,\).*\(3,\)"),
        (Q4_K, "Q4_K", {"activation": "swish"}, ValueError, "silu"),
        (Q4_K, "Q4_K", {"quantize_inputs": "yes"}, TypeError, "True or False"),
    ],
)
def test_refusals(xp, data, kind, options, error, words):
    with pytest.raises(error, match=words):
        FrozenLinear.from_gguf(xp.asarray(data), kind, **options)


def test_int4_errs_no_more_than_q4_0_in_any_block(xp):
    W = random((24, 256))
    W[1] *= 1e-5  # subnormal scales
    W[2] *= 1e5
    W[3], W[4], W[5] = np.abs(W[3]), W[4] ** 3, 0
    W[6:14] = np.round(2 * W[6:14])  # peaks of both signs
    W[14] = dequantized(gguf.quantize(W[14:15], gguf.GGMLQuantizationType.Q4_0), "Q4_0")
    layer = Linear(xp.asarray(W)).freeze("int4")
    ours, theirs = (
        ((found.astype("float64") - W).reshape(24, 8, 32) ** 2).sum(axis=2)
        for found in (
            weights_of(xp, layer),
            dequantized(gguf.quantize(W, gguf.GGMLQuantizationType.Q4_0), "Q4_0"),
        )
    )
    assert (ours <= theirs * (1 + 1e-9)).all()
    assert ours[15:].sum() < 0.93 * theirs[15:].sum()
    assert layer.nbytes * 8 == 4.5 * W.size


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("F16", "float16")])
def test_swapped_numbers_of_their_own_dtype_are_refused(xp, kind, dtype):
    with pytest.raises(ValueError, match="bytes swapped"):
        FrozenLinear.from_gguf(xp.asarray(random((64, 256), dtype).byteswap()), kind)
