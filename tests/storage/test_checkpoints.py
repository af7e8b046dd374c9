"""`from_state_dict` does not ignore tensors that change what the weight means."""

import ml_dtypes
import numpy as np
import pytest

from xplinear import Linear

W = np.ones((2, 3), "float32")
SCALES = ["weight_scale", "weight_scale_inv", "scales", "scale", "SCB", "weight_zero_point"]
SCALES += ["weight.absmax", "weight.quant_state.bitsandbytes__nf4", "weight_scale_2", "qzeros"]


@pytest.mark.parametrize("sibling", SCALES)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32", ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize("prefix", ["", "fc."])
def test_levels_are_refused(prefix, dtype, sibling):
    with pytest.raises(ValueError, match=rf"{sibling}.*FrozenLinear\.from_quantized"):
        Linear.from_state_dict({prefix + "weight": W.astype(dtype), prefix + sibling: W}, prefix)


def test_levels_of_every_library_are_refused(xp):
    with pytest.raises(ValueError, match="holds levels"):
        Linear.from_state_dict({"weight": xp.asarray(W, "int8"), "weight_scale": xp.asarray(W)})


OTHERS = ["weight_scale", "weight_mask", "weight_g", "lora_A.weight", "bias_orig", "bias_scale"]
OTHERS += ["parametrizations.bias.original", "input_quantizer._pre_quant_scale", "mask", "gain"]
OTHERS += ["lora.down.weight"]


@pytest.mark.parametrize("sibling", OTHERS)
@pytest.mark.parametrize("prefix", ["", "fc."])
def test_what_may_change_a_floating_weight_is_refused(prefix, sibling):
    with pytest.raises(ValueError, match=f"{prefix}{sibling}.*pass only those"):
        Linear.from_state_dict({prefix + "weight": W, prefix + sibling: np.float32(0.01)}, prefix)


@pytest.mark.parametrize("sibling", [{"extra_bias": W[:, 0]}, {"mask_weight": W}, {"alpha": 0.01}])
def test_whatever_else_the_layers_own_module_holds_is_refused(sibling):
    tensors = {f"fc.{name}": value for name, value in ({"weight": W} | sibling).items()}
    with pytest.raises(ValueError, match="may change what this layer computes"):
        Linear.from_state_dict(tensors, "fc.")


def test_a_pruned_layers_masks_are_applied(xp):
    tensors = {"weight_orig": 2 * W, "weight_mask": np.eye(2, 3), "bias_orig": [5, 7]}
    tensors = {
        name: xp.asarray(a, "float32") for name, a in (tensors | {"bias_mask": [0, 1]}).items()
    }
    Y = Linear.from_state_dict(tensors)(xp.asarray([1, 10, 100], "float32"))
    assert xp.to_numpy(Y).tolist() == [2, 27]


@pytest.mark.parametrize(
    ("name", "mend"),
    [
        ("qweight", "from_quantized"),
        ("weight_packed", "from_quantized"),
        ("weight_orig", "reparametrization"),
        ("parametrizations.weight.original0", "reparametrization"),
        ("base_layer.weight", "merge_and_unload"),
    ],
)
def test_a_weight_under_another_name_is_explained(name, mend):
    with pytest.raises(KeyError, match=mend):
        Linear.from_state_dict({f"fc.{name}": W}, "fc.")


def test_other_tensors_do_not_matter():
    levels = W.astype("int8")
    tensors = dict.fromkeys(["input_scale", "other.weight_scale", "norm.scale", "scaler.mean"], W)
    tensors |= {"step": np.int64(3), "note": "text", "head_weight": W}
    assert Linear.from_state_dict({"weight": levels, **tensors}).weight is levels
