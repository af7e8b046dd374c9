"""What torch's attention is asked on CUDA, checked by planning for it and running on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import bias as torch_bias
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from xplinear import attention
from xplinear._backends.torch import attention as sdpa
from xplinear._core.calls import AttentionOperands
from xplinear._plan.attention.plan import AttentionOptions, plan_attention

pytestmark = pytest.mark.only("torch")


class Requests(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is F.scaled_dot_product_attention:
            self.K, self.mask, self.options = arguments[1], arguments[3], options
        return function(*arguments, **(options or {}))


def request(L, S, dtype, causal, mask=None, window=None, device="cuda", depth=8, trains=False):
    torch.manual_seed(0)
    Q, K, V = (torch.randn(2, *shape, depth).to(dtype) for shape in [(4, L), (2, S), (2, S)])
    V.requires_grad_(trains)
    options = AttentionOptions(causal, None, grouped=True, window=window)
    plan, operands = plan_attention(AttentionOperands(Q, K, V, mask), options)
    route = sdpa.route(plan.backend.library, plan.call._replace(device=torch.device(device)))
    with Requests() as seen:
        Y = route.run(operands)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    expected = attention(Q, K, V, mask=mask, causal=causal, grouped=True, window=window)
    assert_close(Y, expected, atol=tolerance, rtol=tolerance)
    return seen


@pytest.mark.parametrize(
    ("dtype", "mask", "heads"),
    [(torch.float32, None, 4), (torch.float16, None, 2), (torch.float16, torch.arange(5) > 0, 4)],
)
def test_groups_go_only_to_the_kernel_that_knows_them(dtype, mask, heads):
    seen = request(3, 5, dtype, False, mask)
    assert (seen.K.shape[1], "enable_gqa" in seen.options) == (heads, heads == 2)


@pytest.mark.parametrize(
    ("depth", "trains", "heads"),
    [(256, False, 2), (264, False, 4), (200, False, 2), (200, True, 4), (256, True, 2)],
)
@pytest.mark.parametrize("causal", [False, "lower_right"])
def test_groups_keep_to_the_flash_kernels_sizes_of_a_head(causal, depth, trains, heads):
    assert request(3, 5, torch.float16, causal, depth=depth, trains=trains).K.shape[1] == heads


@pytest.mark.parametrize(("queries", "heads"), [(3, 2), (5, 2), (7, 4)])
def test_the_flash_kernel_takes_only_square_causal_groups(queries, heads):
    assert request(queries, 5, torch.float16, "upper_left").K.shape[1] == heads


@pytest.mark.parametrize(("dtype", "heads"), [(torch.float32, 4), (torch.float16, 2)])
def test_lower_right_needs_no_dense_mask(dtype, heads):
    seen = request(3, 5, dtype, "lower_right")
    assert isinstance(seen.mask, torch_bias.CausalBias)
    assert seen.K.shape[1] == heads
    for L, is_causal in [(1, False), (5, True), (7, True)]:
        seen = request(L, 5, dtype, "lower_right")
        assert (seen.mask, seen.options["is_causal"]) == (None, is_causal)


def test_a_step_with_a_window_takes_a_view_of_the_cache_and_no_mask():
    seen = request(1, 200, torch.float16, "lower_right", window=(15, 0))
    assert (seen.K.shape, seen.K.storage_offset(), seen.mask) == ((2, 2, 16, 8), 184 * 8, None)


@pytest.mark.parametrize("mask", [None, torch.arange(40) % 3 > 0, torch.arange(5)[:, None] > 0])
@pytest.mark.parametrize(("causal", "keys"), [("lower_right", 11), ("upper_left", 5)])
def test_a_window_slices_the_cache_and_the_mask(causal, keys, mask):
    seen = request(5, 40, torch.float32, causal, mask, (6, 0), "cpu")  # which builds a mask
    assert seen.K.shape[-2] == keys
