"""The activations beside converted layers, and the memory of a model's temporaries."""

import copy
import functools
import pickle
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from xplinear import _kernel
from xplinear._core.settings import PORTABLE
from xplinear.torch import accelerate, freeze, thaw

pytestmark = pytest.mark.skipif(_kernel.ISA is None or PORTABLE, reason="needs the kernel")
KNOWN = [nn.GELU, functools.partial(nn.GELU, "tanh"), nn.SiLU]


def large():
    return torch.linspace(-9, 9, 1 << 20).view(-1, 64).requires_grad_()


def takes_the_kernel(module, X):
    return "KernelActivation" in type(module(X).grad_fn).__name__


def beside_a_layer(activation, **options):
    model = nn.Sequential(nn.Linear(4, 64), activation)
    assert list(freeze(model, **options).converted) == ["0"]
    return model


@pytest.mark.parametrize("make", KNOWN)
def test_a_large_tensor_takes_one_pass_with_the_same_values_and_gradient(make):
    model, X = beside_a_layer(make()), large()
    expected = make()(X)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert takes_the_kernel(each[1], X)
        assert not takes_the_kernel(each[1], X[:8])
        found = each[1](X)
        assert_close(found, expected)
        assert_close(torch.autograd.grad(found.sum(), X), torch.autograd.grad(make()(X).sum(), X))
    assert list(thaw(model).converted) == ["0"]
    assert type(model[1]) is type(make())


def test_a_relu_leaves_its_input_free_to_change_and_its_class_beside_a_convolution():
    relu, X = beside_a_layer(nn.ReLU())[1], large()
    with torch.no_grad(), torch.profiler.profile() as profile:
        Y = relu(X)
    assert not any("relu" in event.name for event in profile.events())
    assert torch.equal(Y, X.relu())
    Z = X.clone()
    Z += relu(Z)
    assert torch.equal(torch.autograd.grad(Z.sum(), X)[0], 1.0 + (X > 0))
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Linear(4, 4))
    accelerate(model)
    assert type(model[1]) is nn.ReLU


def test_settings_and_patches_count_at_every_call(monkeypatch):
    gelu, silu, X = beside_a_layer(nn.GELU())[1], beside_a_layer(nn.SiLU())[1], large()
    gelu.approximate, silu.inplace = "tanh", True
    assert_close(gelu(X), nn.GELU("tanh")(X))
    assert silu(Z := X.clone()) is Z
    monkeypatch.setattr(nn.GELU, "forward", functools.wraps(nn.GELU.forward)(lambda _, X: -X))
    assert torch.equal(gelu(X), -X)


def test_subclasses_wrapped_and_skipped_activations_are_left():
    class Doubled(nn.GELU):
        def forward(self, X):
            return 2 * super().forward(X)

    wrapped = nn.GELU()
    wrapped.forward = torch.neg
    for each, skip in ((Doubled(), ()), (wrapped, ()), (nn.GELU(), "1")):
        kind = type(each)
        assert type(beside_a_layer(each, skip=skip)[1]) is kind
    assert wrapped(torch.ones(())) == -1
    shared = nn.GELU()
    freeze(nn.Sequential(nn.Linear(4, 4), shared, nn.Sequential(shared)), skip="2")
    assert type(shared) is nn.GELU


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_other_layouts_get_the_modules_own_function():
    model = nn.Sequential(nn.Linear(4, 64), nn.SiLU())
    accelerate(model)
    X, activation = large().detach(), model[1]
    for function in (torch.vmap(activation), torch.jit.trace(activation, X)):
        assert torch.equal(function(X), nn.SiLU()(X))
    assert activation(X.T).stride() == X.T.stride()
    assert activation(X.to("meta")).is_meta


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left alone")
def test_temporaries_stay_in_the_heap_between_calls():
    program = """
import resource, torch, xplinear.torch
xplinear.torch.freeze(torch.nn.Linear(8, 8))
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    held = [torch.ones(1 << 20) for _ in range(4)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
counts = [faults() for _ in range(40)]
assert sum(counts[20:]) < 20 * 1024, counts
"""
    subprocess.run([sys.executable, "-c", program], check=True)
