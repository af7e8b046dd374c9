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


@pytest.mark.parametrize("sibling", ["weight_scale", "weight_mask", "weight_g", "lora_A.weight"])
def test_a_floating_weight_may_be_complete(sibling):
    with pytest.warns(UserWarning, match=f"fc.{sibling}.*only 'fc.weight'"):
        assert Linear.from_state_dict({"fc.weight": W, f"fc.{sibling}": W}, "fc.").weight is W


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
    assert Linear.from_state_dict({"weight": levels, **tensors}).weight is levels
