"""What the backend promises of whole models."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from random_models import Encoder, assert_near, batch, compiled

from xplinear.torch import accelerate, freeze

pytestmark = pytest.mark.one_graph

# How a model is prepared, its dtype, and the share by which results may differ. With rounded
# inputs, a last bit may move one of them by a step.
KINDS = {
    "plain": (lambda model: None, torch.float32, 1e-5),
    "accelerated": (accelerate, torch.float32, 1e-5),
    "frozen": (lambda model: freeze(model, "int8"), torch.float32, 1e-5),
    "rotated": (lambda m: freeze(m, "int8_rotated", quantize_inputs=True), torch.float32, 2e-3),
    "int4": (lambda model: freeze(model, "int4", quantize_inputs=True), torch.float32, 2e-3),
    "float16": (lambda model: None, torch.float16, 3e-3),
    "bfloat16": (lambda model: freeze(model, "int8", quantize_inputs=True), torch.bfloat16, 3e-2),
}


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(3 * list(KINDS))))
def test_random_architectures(kernel, seed, kind):
    prepare, dtype, share = KINDS[kind]
    prepare(model := Encoder(seed).to(dtype))
    is_dynamic = seed % 3 == 0
    fast = compiled(model, dynamic=is_dynamic)
    for lengths in [(7, 3, 5), (2, 11), (70, 3, 61, 9)][: 3 if is_dynamic else 1]:
        inputs = batch(*lengths, dtype=dtype)
        assert_near(fast(*inputs), model(*inputs), share)
    assert kernel.programs == 1
    assert "copy" not in kernel.calls[0].partition("attention")[2].split()[:1]


def quantized(seed=1):
    KINDS["rotated"][0](model := Encoder(seed))
    return model


def test_a_gated_block_is_a_few_steps(kernel):
    model = quantized()
    block = model.blocks[0]
    block.is_pre_norm, block.is_gated, block.rotates = False, True, False
    assert_near(compiled(model)(*(inputs := batch(20, 9))), model(*inputs), 2e-3)
    steps = [name.replace("rms_", "layer_") for name in kernel.calls[0].split()]
    assert " ".join(steps) == "products attention product layer_norm products product layer_norm"


def test_lengths_become_dynamic_by_themselves(kernel):
    fast = compiled(model := Encoder(0))
    for lengths in [(3, 4), (5, 2, 6), (9, 9), (2, 3, 4, 5)]:
        assert_near(fast(*(inputs := batch(*lengths))), model(*inputs))
    assert kernel.programs == 2


def test_later_changes_are_seen_and_earlier_outputs_are_kept(kernel):
    model, inputs = Encoder(2), batch(6, 4)
    freeze(model, "int8", skip=["*.out"])
    fast, results = compiled(model), []
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data * 1.5 if len(results) % 2 else parameter.mul_(1.5)
            results.append((fast(*inputs), model(*inputs)))
    model.load_state_dict(Encoder(2).state_dict())
    results.append((fast(*inputs), model(*inputs)))
    for found, wanted in results:
        assert_near(found, wanted)


def test_copies_whose_weights_are_not_packed_yet_share_the_graph(kernel):
    model, inputs = quantized(), batch(6, 4)
    wanted = compiled(model)(*inputs)
    assert torch.equal(compiled(pickle.loads(pickle.dumps(model)))(*inputs), wanted)


def test_several_threads_call_one_model(kernel):
    fast = compiled(quantized(), dynamic=True)
    inputs = [batch(3 + 9 * i, 5) for i in range(8)]
    wanted = [fast(*each) for each in inputs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(lambda each: fast(*each)), 10 * inputs))
    assert all(map(torch.equal, found, 10 * wanted))
    assert len(kernel.calls) == 88


@pytest.mark.parametrize("kind", ["plain", "frozen"])
def test_gradients(kernel, kind):
    KINDS[kind][0](model := Encoder(3, blocks=2))
    model.blocks[0].requires_grad_(False)
    twin, inputs, weights = copy.deepcopy(model), batch(5, 3), torch.randn(2, 5, 48)
    with torch.enable_grad():
        for each in (compiled(model), twin):
            (each(*inputs) * weights).sum().backward()
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    gradients = [(a.grad.flatten(), b.grad.flatten()) for a, b in pairs if b.grad is not None]
    assert_near(*map(torch.cat, zip(*gradients, strict=True)), 1e-4)
    assert kernel.calls[0].count("attention") == 1


def test_autocast_is_left_to_torch(kernel):
    model, inputs = Encoder(4), batch(5, 3)
    with torch.autocast("cpu"):
        assert torch.equal(compiled(model)(*inputs), model(*inputs))
    assert not kernel.calls


def test_torch_computes_what_does_not_lie_as_dynamo_expected(kernel):
    @torch.library.custom_op("xplinear_tests::misdescribed", mutates_args=())
    def misdescribed(x: torch.Tensor) -> torch.Tensor:
        return x.mT.contiguous().mT

    misdescribed.register_fake(torch.empty_like)

    def function(x, W):
        return (misdescribed(x)[1:] @ W * 0.5).view(-1, x.shape[0] - 1)

    x, W = torch.randn(5, 3), torch.randn(3, 7)
    assert_near(compiled(function, dynamic=True)(x, W), function(x, W))
    kernel.declined -= 1


@pytest.mark.parametrize("settings", [{"options": {"skip_pading": True}}, {"mode": "max-autotune"}])
def test_unknown_options_are_refused(settings):
    with pytest.raises(Exception, match="its one option is"):
        compiled(torch.nn.ReLU(), **settings)(torch.ones(2))


def test_the_backend_is_found_without_an_import():
    program = """if True:
        import sys, torch
        layer, x = torch.nn.Linear(4, 3).requires_grad_(False), torch.ones(2, 4)
        assert "xplinear" not in sys.modules
        assert torch.allclose(torch.compile(layer, backend="xplinear")(x), layer(x), atol=1e-6)
        assert sys.modules["xplinear._kernel"].native.last_path() == "program"
    """
    subprocess.run([sys.executable, "-c", program], check=True)
