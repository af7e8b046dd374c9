"""The kernel applies a converted layer's bias and the activation after it, and it never shows."""

import copy
import importlib.util
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from conversions import assert_near, converted, thawed
from torch import nn

from xplinear._models import modules
from xplinear.torch import freeze, thaw

X = torch.linspace(-3, 3, 5 * 32).reshape(5, 32)
exact_and_rounded = pytest.mark.parametrize("how", ["accelerate", "int8"])


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def fused(monkeypatch):
    """The activations that were handed to the kernel."""
    names, original = [], modules._activated

    def recording(held, X, activation, layout):
        Y = original(held, X, activation, layout)
        names.extend([] if Y is None else [activation])
        return Y

    monkeypatch.setattr(modules, "_activated", recording)
    return names


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)


class Nested(Parent):
    def forward(self, X, *, scale=2):
        return scale * self.down(self.act(self.up(X)))


class Steps(Parent):
    def forward(self, X):
        X = self.up(X)
        X = self.act(X)
        return self.down(X)


class InAnotherMethod(Parent):
    def forward(self, X):
        return self.__inner(X) + self.__inner(-X)

    def __inner(self, X):
        H = self.up(X)
        return self.down(self.act(H)) * X


class Functions(Nested):
    def forward(self, X):
        H = self.up(X)
        G = torch.tanh(H)
        return F.silu(self.down(G)) + super().forward(X, scale=1)


class Decorated(Parent):
    @torch.autocast("cpu", enabled=False)
    def forward(self, X):
        return self.act(self.up(X))


class UsedTwice(Parent):
    def forward(self, X):
        H = self.up(X)
        H = self.act(H) * H
        return -H


class UsedLater(Parent):
    def forward(self, X):
        H = self.up(X)
        G = self.act(H)
        return G + H


class Kept(Parent):
    def forward(self, X):
        self.last = H = self.up(X)
        return self.act(H) + self.last


class Captured(Parent):
    def forward(self, X):
        H = self.up(X)
        G = self.act(H)
        return G + locals()["H"]


class Registered(Nested):
    def __init_subclass__(cls):
        raise AssertionError("it noticed")


def sequence():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32), nn.Linear(32, 32))


PATTERNS = {
    sequence: ["gelu"],
    Nested: ["gelu"],
    Steps: ["gelu"],
    Decorated: ["gelu"],
    InAnotherMethod: ["gelu", "gelu"],
    Functions: ["tanh", "silu"],
    **{kind: [] for kind in (UsedTwice, UsedLater, Kept, Captured, Registered)},
}


@exact_and_rounded
@pytest.mark.parametrize("make", PATTERNS)
def test_only_a_proved_pattern_is_fused(make, how, fused):
    model = converted(dense := make(), how)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        fused.clear()
        assert_near(each(X), thawed(model)(X))
        assert fused == PATTERNS[make]
    assert isinstance(model, type(dense))
    assert vars(model).keys() - {"last"} == vars(dense).keys()
    thaw(model)
    assert [type(each) for each in model.modules()] == [type(each) for each in dense.modules()]


class Doubled(nn.ReLU):
    def forward(self, X):
        return 2 * super().forward(X)


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(), "silu"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.Tanh(), "tanh"),
        (nn.LeakyReLU(), "leaky_relu"),
        (nn.LeakyReLU(0.2), None),
        (nn.ReLU6(), None),
        (Doubled(), None),
    ],
    ids=str,
)
def test_the_activation_is_the_one_that_is_there_now(activation, name, fused):
    model = converted(Steps(), "int8")
    model.act = activation
    assert_near(model(4 * X), thawed(model)(4 * X))
    assert fused == ([name] if name else [])


@exact_and_rounded
@pytest.mark.parametrize("make", [sequence, Nested])
@pytest.mark.parametrize("place", ["layer", "activation", "everywhere", "wrapper"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_hooks_and_wrappers_see_what_they_did(make, how, place, kind, fused):
    model = converted(make(), how)
    found = []
    for each in (model, thawed(model)):
        layer, activation = list(each.children())[:2]
        seen, handle = [], None

        def hook(module, arguments, *result, seen=seen):
            seen += [*arguments, *result]

        if place == "everywhere":
            handle = getattr(nn.modules.module, f"register_module_{kind}")(hook)
        elif place == "wrapper":
            module = layer if kind == "forward_hook" else activation
            module.forward = lambda X, inner=module.forward: hook(0, [X], inner(X)) or inner(X)
        else:
            handle = getattr(layer if place == "layer" else activation, f"register_{kind}")(hook)
        try:
            found.append([each(X), *seen])
        finally:
            if handle:
                handle.remove()
    assert len(found[0]) > 1
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs)
    assert not fused


def test_either_module_alone_is_what_it_was_in_any_thread():
    model = converted(sequence(), "int8")
    plain = thawed(model)
    parts = [lambda m: m, lambda m: m[0], lambda m: m[1], lambda m: m[:1], lambda m: m[1:]] * 20

    @torch.no_grad()
    def check(part):
        assert_near(part(model)(X), part(plain)(X))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, parts))


@exact_and_rounded
def test_gradients(how):
    model = converted(Steps(), how)
    with torch.enable_grad():
        inputs = X.clone().requires_grad_()
        ours, theirs = (
            torch.autograd.grad(each(inputs).square().sum(), [inputs, each.up.bias])
            for each in (model, thawed(model))
        )
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair)


BIASES = {
    "written": lambda layer: layer.bias.add_(1),
    "assigned data": lambda layer: setattr(layer.bias, "data", torch.randn(64)[::2]),
    "replaced": lambda layer: setattr(layer, "bias", nn.Parameter(torch.randn(32))),
    "one for all": lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(1))),
    "removed": lambda layer: setattr(layer, "bias", None),
    "shared": lambda layer: layer.share_memory().bias.mul_(3),
}


@pytest.mark.parametrize("change", BIASES)
def test_the_bias_is_the_one_that_is_there_now(change):
    model = converted(Steps(), "int8")
    twin, before = copy.deepcopy(model), model(X)
    for layer in (model.up, model.down):
        BIASES[change](layer)
    assert_near(model(X), thawed(model)(X))
    assert torch.equal(twin(X), before)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_an_activation_may_be_torchscript():
    model = nn.Sequential(nn.Linear(32, 32), torch.jit.script(nn.Tanh()), *sequence())
    model.append(torch.jit.script(nn.Linear(32, 4)))
    wanted = model(X)
    assert freeze(model).left == {"6": "it is TorchScript"}
    assert_near(model(X), wanted)


def test_a_later_patch_of_the_class_is_followed(monkeypatch):
    model = converted(Steps(), "int8")
    monkeypatch.setattr(Steps, "forward", lambda self, X: self.up(X))
    assert torch.equal(model(X), model.up(X))


def test_source_that_was_edited_since_the_import_is_not_believed(tmp_path, fused):
    text = (
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def forward(self, X):\n"
        "        return self.act(self.up(X)) + 1\n"
    )
    (path := tmp_path / "net.py").write_text(text)
    spec = importlib.util.spec_from_file_location("net", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("+ 1", "+ 2"))
    model = module.Net()
    model.up, model.act = nn.Linear(32, 32), nn.ReLU()
    freeze(model, "int8")
    assert_near(model(X), model.up(X).relu() + 1)
    assert not fused
