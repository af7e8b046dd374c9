"""`attention`'s options against definitions that others wrote: transformers' and ONNX's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from transformers import masking_utils
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.mistral import modeling_mistral

from xplinear import attention, attention_vjp

HEADS, SHARED, DEPTH, KEYS, WINDOW = 6, 2, 16, 150, 37


def operands(queries):
    rng = np.random.default_rng(queries)
    shapes = (2, HEADS, queries, DEPTH), *[(2, SHARED, KEYS, DEPTH)] * 2, (2, HEADS, queries, DEPTH)
    return [rng.standard_normal(shape, "float32") for shape in (*shapes, HEADS)]


@pytest.mark.parametrize("queries", [1, 20, KEYS])
@pytest.mark.parametrize("model", [modeling_mistral, modeling_gemma2, modeling_gpt_oss])
def test_transformers_eager_attention_and_its_autograd(model, queries):
    Q, K, V, dY, sinks = operands(queries)
    learned = [torch.tensor(array, requires_grad=True) for array in (Q, K, V, sinks)]
    module = SimpleNamespace(num_key_value_groups=HEADS // SHARED, training=False, sinks=learned[3])
    positions, sees = torch.arange(KEYS), masking_utils.sliding_window_causal_mask_function(WINDOW)
    mask = torch.where(sees(0, 0, positions[-queries:, None], positions), 0, -torch.inf)
    cap = 2.0 if model is modeling_gemma2 else None
    theirs, _ = model.eager_attention_forward(module, *learned[:3], mask, scaling=0.4, softcap=cap)
    theirs = theirs.transpose(1, 2)
    theirs.backward(torch.tensor(dY))

    options = {"causal": "lower_right", "window": (WINDOW - 1, 0), "scale": 0.4, "softcap": cap}
    sinks = sinks if model is modeling_gpt_oss else None
    Y, pullback = attention_vjp(Q, K, V, grouped=True, sinks=sinks, **options)
    ours = [Y, *(gradient for gradient in pullback(dY) if gradient is not None)]
    expected = [theirs.detach(), *(tensor.grad for tensor in learned if tensor.grad is not None)]
    for found, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("window", [None, (WINDOW, 5), (None, 0), (3, None)])
@pytest.mark.parametrize(
    ("queries", "causal"), [(KEYS, False), (20, "upper_left"), (3, "lower_right")]
)
def test_onnx_reference_evaluator(queries, causal, window, softcap):
    Q, K, V, *_ = operands(queries)
    bias = np.random.default_rng(0).standard_normal((queries, KEYS), "float32")
    inputs = {"Q": Q, "K": K, "V": V, "bias": bias}
    if causal == "lower_right":  # ONNX aligns the queries with the keys that are not past
        inputs.update(K=K[:, :, -queries:], V=V[:, :, -queries:])
        inputs.update(past_K=K[:, :, :-queries], past_V=V[:, :, :-queries])
    left, right = (-1 if side is None else side for side in window or (None, None))
    attributes = {"is_causal": int(bool(causal)), "softcap": softcap or 0.0}
    attributes.update(left_window_size=left, right_window_size=right)
    node = helper.make_node("Attention", list(inputs), ["Y", "all_K", "all_V"], **attributes)
    expected = ReferenceEvaluator(node).run(["Y"], inputs)[0]
    Y = attention(Q, K, V, bias=bias, causal=causal, grouped=True, window=window, softcap=softcap)
    np.testing.assert_allclose(Y, expected, rtol=1e-4, atol=2e-6)
