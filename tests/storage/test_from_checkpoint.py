"""`from_checkpoint` and `from_matmul_nbits`, on tensors that are packed as the tools pack them.

`for_mlx`, `onnx_models` and `quantizers` have the tools themselves as the writers.
"""

import numpy as np
import pytest
from layer_reference import EAGER
from reference import assert_linear, random, widen
from storages import weights_of, words

from xplinear import FrozenLinear

M, N, SIZE = 32, 160, 64  # the last group is short
IN_TURN = np.arange(N, dtype="int32") // SIZE
SCATTERED = np.random.default_rng(0).permutation(IN_TURN)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": SIZE, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": SIZE, "version": "GEMM"}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round"}
MLX = {"bits": 4, "group_size": 32}
GPTQMODEL = {"meta": {"quantizer": ["optimum:1.24.0", "gptqmodel:4.2.5"]}}


def quantized(bits, groups, least_zero=0):
    """Levels, zero points and scales with a column for each output, and W."""
    rng, count = np.random.default_rng(bits), groups.max() + 1
    levels, zeros = rng.integers(0, 2**bits, (N, M)), rng.integers(1, 2**bits, (count, M))
    zeros[0, ::5] = least_zero
    if least_zero == 2 ** (bits - 1):
        zeros[:] = least_zero
    scales = np.float32(random((count, M), "float16"))
    return levels, zeros, scales, (widen(scales)[groups] * (levels - zeros[groups])).T


def gptq(bits=4, writer="field", groups=IN_TURN, least_zero=1):
    levels, zeros, scales, W = quantized(bits, groups, least_zero)
    qzeros = {
        "v2": words(zeros, bits),
        "word": words(zeros, bits) - words(np.ones_like(zeros), bits),
        "field": words((zeros - 1) % 2**bits, bits),
    }[writer]
    qweight, b = words(levels.T, bits).T, random(M)
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales, "g_idx": groups, "bias": b}, W


def awq():
    levels, zeros, scales, W = quantized(4, IN_TURN)
    order = np.arange(M).reshape(-1, 4, 2).swapaxes(1, 2).ravel()  # the even ones of 8 first
    qweight, qzeros = (words(each[:, order], 4) for each in (levels, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, W


def mlx(bits=4):
    levels = np.random.default_rng(bits).integers(0, 2**bits, (M, N))
    scales, biases = (np.float32(random((M, N // 32), "float16", seed)) for seed in (0, 1))
    W = scales.repeat(32, axis=1) * levels + biases.repeat(32, axis=1)
    return {"weight": words(levels, bits).view("uint32"), "scales": scales, "biases": biases}, W


def read(tensors, config, send=np.asarray, **options):
    named = {f"model.up.{name}": send(tensor) for name, tensor in tensors.items()}
    named["model.upper.qweight"] = None
    return FrozenLinear.from_checkpoint(named, "model.up.", config, **options)


def assert_reads(checkpoint, config):
    tensors, W = checkpoint
    np.testing.assert_allclose(read(tensors, config).thaw().weight, W, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("checkpoint", "config"), [(gptq(groups=SCATTERED), GPTQ), (awq(), AWQ), (mlx(), MLX)]
)
def test_each_tool_on_every_library(xp, checkpoint, config):
    (tensors, W), X = checkpoint, random((3, N))
    layer = read(tensors, config, xp.asarray, activation="relu")
    assert layer.storage == "affine4"
    np.testing.assert_allclose(weights_of(xp, layer), W, rtol=1e-6, atol=1e-6)
    assert_linear(xp, layer(xp.asarray(X)), X, W, tensors.get("bias"), activation="relu")


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_in_both_formats(bits):
    config = GPTQ | {"bits": bits, "desc_act": True}
    assert_reads(gptq(bits, "field", SCATTERED), config)
    for key in ("checkpoint_format", "format"):
        assert_reads(gptq(bits, "v2", SCATTERED, least_zero=0), config | {key: "gptq_v2"})


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_zero_point_of_0_in_the_first_format_needs_a_known_writer(bits):
    config = GPTQ | {"bits": bits}
    assert_reads(gptq(bits, "word", least_zero=0), config | GPTQMODEL)
    for writer in ("word", "field"):
        for meta in ({}, {"meta": {"quantizer": ["gptqmodel:99.0.0"]}}):
            with pytest.raises(ValueError, match=r"zero points of 0.*gptq_v2"):
                read(gptq(bits, writer, least_zero=0)[0], config | meta)


def test_symmetric_levels_keep_no_offsets_and_show_a_misnamed_format():
    config = GPTQ | {"sym": True}
    assert_reads(gptq(least_zero=8), config)
    assert "offsets" not in read(gptq(least_zero=8)[0], config).state_dict()
    for writer, named in [("v2", "gptq"), ("field", "gptq_v2")]:
        with pytest.raises(ValueError, match="wrong one of the formats"):
            read(gptq(writer=writer, least_zero=8)[0], config | {"checkpoint_format": named})


def test_gptq_with_no_groups_and_no_g_idx():
    tensors, W = gptq(groups=0 * IN_TURN)
    del tensors["g_idx"]
    assert_reads((tensors, W), {"bits": 4, "group_size": -1, "desc_act": True})


def test_auto_rounds_packings():
    assert_reads(gptq(writer="v2", least_zero=0), AUTO_ROUND)
    assert_reads(gptq(5, "v2"), AUTO_ROUND | {"bits": 5})
    assert_reads(gptq(), AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"})
    assert_reads(awq(), AUTO_ROUND | {"packing_format": "auto_round:auto_awq"})


def test_a_layers_own_settings():
    own = {"bits": 8}
    assert_reads(gptq(8), GPTQ | {"dynamic": {"-:up": {}, r"+:.*\.up": own, ".*": {"bits": 2}}})
    for key in ("model.up", ".*up.*"):
        assert_reads(gptq(8, "v2"), AUTO_ROUND | {"extra_config": {"down": {"bits": 2}, key: own}})
    assert_reads(mlx(8), {"bits": 4, "group_size": 64, "model.up": MLX | own, "model.down": False})


def test_older_configs_and_objects():
    class Config:
        def to_dict(self):
            return AWQ

    assert_reads(awq(), {"w_bit": 4, "q_group_size": SIZE, "version": "GEMM"})
    assert_reads(awq(), Config())


@pytest.mark.parametrize(
    ("checkpoint", "config", "cause"),
    [
        (gptq(), GPTQ | {"bits": 8}, "qzeros has shape"),
        (gptq(), GPTQ | {"group_size": 32}, "qzeros has shape"),
        (gptq(), GPTQ | {"group_size": 70}, "groups of 70"),
        (gptq(5), GPTQ | {"bits": 5}, "5 bits"),
        (gptq(), GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (gptq(), GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "gptq_v2"),
        (gptq(), GPTQ | {"is_marlin_format": True}, "Marlin"),
        (gptq(), GPTQ | {"rotation": "hadamard"}, "rotates"),
        (gptq(), GPTQ | {"adapter": {"name": "lora"}}, "adapter"),
        (gptq(), GPTQ | {"quant_method": "compressed-tensors"}, "quant_method"),
        (gptq(), {"quantization_config": GPTQ}, "Pass the quantization_config"),
        (gptq(), AWQ, "does not fit awq"),
        (awq(), GPTQ, "does not fit gptq"),
        (awq(), AWQ | {"version": "gemv"}, "gemv"),
        (awq(), AWQ | {"bits": 8}, "8 bits"),
        (gptq(), AUTO_ROUND | {"packing_format": None}, "packing_format"),
        (gptq(), AUTO_ROUND | {"act_bits": 8}, "quantizes its inputs"),
        (gptq(), AUTO_ROUND | {"data_type": "mx_fp"}, "data_type"),
        (gptq(), AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotates"),
        (mlx(), AUTO_ROUND | {"packing_format": "mlx"}, "Pass the quantization of"),
        (mlx(), MLX | {"mode": "mxfp4"}, "not affine"),
        (mlx(6), MLX, "scales has shape"),
        (mlx(8), {"bits": 4, "group_size": 64, "text.model.up": MLX | {"bits": 8}}, "that layer"),
    ],
)
def test_a_config_that_cannot_be_read_exactly(checkpoint, config, cause):
    with pytest.raises(ValueError, match=cause):
        read(checkpoint[0], config)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"g_idx": None}, "no g_idx"),
        ({"qzeros": None}, "no tensor 'model.up.qzeros'"),
        ({"g_idx": np.arange(N) % 3}, "does not make groups"),
        ({"g_idx": IN_TURN[1:]}, "g_idx has shape"),
        ({"qweight": gptq()[0]["qweight"].astype("int16")}, "32-bit words"),
        ({"scales": np.full((3, M), np.nan)}, "NaN"),
        ({"lora_A.weight": random((2, N))}, "lora_A"),
    ],
)
def test_tensors_that_cannot_be_read_exactly(changes, cause):
    tensors = {name: a for name, a in (gptq()[0] | changes).items() if a is not None}
    with pytest.raises(ValueError, match=cause):
        read(tensors, GPTQ | {"desc_act": True})


def test_read_only_big_endian_tensors_are_the_same_layer():
    tensors, W = gptq(least_zero=8)
    tensors = {name: a.astype(a.dtype.newbyteorder()) for name, a in tensors.items()}
    for tensor in tensors.values():
        tensor.flags.writeable = False
    assert_reads((tensors, W), GPTQ)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_nbits(xp, bits):
    levels, zeros, scales, W = quantized(bits, IN_TURN)
    B = words(np.pad(levels.T, [(0, 0), (0, 32)]), bits).view("uint8").reshape(M, 3, -1)
    packed = words(np.pad(zeros.T, [(0, 0), (0, 13)]), bits).view("uint8")[:, : -(-3 * bits // 8)]
    sizes = {"K": N, "N": M, "block_size": SIZE, "bits": bits}
    for given in (packed.ravel(), np.float32(zeros.T)):
        arrays = map(xp.asarray, (B, scales.T.ravel(), given))
        layer = FrozenLinear.from_matmul_nbits(*arrays, **sizes)
        np.testing.assert_allclose(weights_of(xp, layer), W, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"bits": 3}, ValueError, "2, 4, 8"),
        ({"block_size": 48}, ValueError, "power of two"),
        ({"K": 65}, ValueError, "B has shape"),
        ({"scales": np.ones((2, 3))}, ValueError, "scales has shape"),
        ({"zeros": np.ones(6, "uint8")}, ValueError, "zeros has shape"),
        ({"zeros": np.ones(6, "int32")}, TypeError, "zeros has dtype"),
        ({"B": np.ones((3, 2, 16), "int8")}, TypeError, "B has dtype"),
    ],
)
def test_matmul_nbits_refusals(changes, error, cause):
    node = {"B": np.ones((3, 2, 16), "uint8"), "scales": np.ones(6), "K": 64, "N": 3}
    with pytest.raises(error, match=cause):
        FrozenLinear.from_matmul_nbits(**node | {"block_size": 32} | changes)
