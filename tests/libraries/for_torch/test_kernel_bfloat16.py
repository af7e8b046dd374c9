"""bfloat16 tensors on the kernel, which may multiply them in pairs without widening."""

import pytest
import torch

from xplinear import _kernel, explain, linear

pytestmark = pytest.mark.only("torch")


@pytest.mark.parametrize("rows", [1, 6, 7, 12])
@pytest.mark.parametrize("n", [385, 416, 767, 769, 1601])
def test_whole_numbers_are_exact_at_every_ragged_end(rows, n):
    generator = torch.Generator().manual_seed(n)
    X, W = (torch.randint(-2, 3, (d, n), generator=generator).bfloat16() for d in (rows, 203))
    W[5, 0] = torch.inf  # the next row's first value must not reach this one's last pair
    assert explain(X, W).route == ("F.linear" if _kernel.ISA is None else "kernel")
    wanted = (X.double() @ W.double().T).bfloat16()
    for same in (X, X.T.contiguous().T):
        torch.testing.assert_close(linear(same, W), wanted, rtol=0, atol=0, equal_nan=True)
