"""Shared by the tests of `xplinear.torch`."""

import copy
import io

import torch

from xplinear.torch import accelerate, freeze, thaw

# Each with the largest error, relative to the norm of a float32 result, that it may add.
CONVERSIONS = {
    "accelerate": (accelerate, 1e-5),
    "freeze": (freeze, 1e-5),
    "int8": (lambda model, **options: freeze(model, "int8", **options), 3e-2),
    "int4": (lambda model, **options: freeze(model, "int4", quantize_inputs=True, **options), 0.5),
}
BFLOAT16_ERROR = 3e-2


def converted(model, how, **options):
    """A converted copy."""
    twin = copy.deepcopy(model)
    CONVERSIONS[how][0](twin, **options)
    return twin


def thawed(model):
    twin = copy.deepcopy(model)
    thaw(twin)
    return twin


def assert_near(result, expected, most=1e-5):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == torch.bfloat16:
        most = max(most, BFLOAT16_ERROR)
    result, expected = result.detach().double(), expected.detach().double()
    assert (result - expected).norm() <= most * expected.norm()


def assert_same_state(model, other):
    state, wanted = model.state_dict(), other.state_dict()
    assert list(state) == list(wanted)
    plain = torch.load(io.BytesIO(saved(state)), weights_only=True)
    assert all(type(tensor) is torch.Tensor for tensor in plain.values())
    for each in (state, plain):
        assert [T.dtype for T in each.values()] == [T.dtype for T in wanted.values()]
        assert all(map(torch.equal, each.values(), wanted.values()))


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def reloaded(model):
    return torch.load(io.BytesIO(saved(model)), weights_only=False)


def exported_again(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())), len(file.getvalue())
