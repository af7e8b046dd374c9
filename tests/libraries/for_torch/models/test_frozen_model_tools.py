"""Under torch's usual tools a frozen model stays compact and works, or refuses with the mend."""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conversions import assert_near, converted, reloaded, thawed
from torch import distributed, nn

from xplinear import FrozenLinear, Linear
from xplinear.torch import freeze

X = torch.linspace(-1, 1, 3 * 64).reshape(3, 64)


def plain(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))


@pytest.fixture
def model():
    return converted(plain(), "int8")


def is_compact(model):
    return type(model[0].weight) is type(model[2].weight) is not nn.Parameter


@pytest.mark.parametrize("how", ["freeze", "int8", "int4"])
@pytest.mark.parametrize("cast", [lambda p: p.data.to(torch.float32), torch.Tensor.float])
def test_assigning_a_weight_its_own_cast_values_keeps_it_frozen(how, cast):
    model = converted(plain().bfloat16(), how)
    layers, wanted = model[0].weight.layers, copy.deepcopy(model).float()(X)
    for parameter in model.parameters():
        parameter.data = cast(parameter).detach()
    assert model[0].weight.layers is layers
    assert torch.equal(model(X), wanted)


def test_other_values_in_another_dtype_make_it_dense_with_a_warning(model):
    with pytest.warns(UserWarning, match=r"0\.weight .*dense again"):
        model[0].weight.data = torch.ones(96, 64, dtype=torch.float64)
    assert type(model[0].weight) is nn.Parameter
    assert model[0].weight.sum() == 96 * 64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_its_own_state_dict_in_half_precision_moves_no_weight(model, dtype):
    before = model[0].weight.clone()
    model.load_state_dict({key: value.to(dtype) for key, value in model.state_dict().items()})
    assert is_compact(model)
    assert torch.equal(model[0].weight, before)


def test_a_parameter_may_be_rebuilt_and_a_forward_wrapped(model):
    wanted, first, seen = model(X), model[0], []
    first.weight = type(first.weight)(first.weight.data, requires_grad=False)
    model[2].weight = nn.Parameter(model[2].weight.data, requires_grad=False)
    inner = first.forward
    first.forward = lambda X: seen.append(X) or inner(X)
    with torch.no_grad():
        assert_near(model(X), wanted)
    assert is_compact(model)
    assert len(seen) == 1


def test_a_parameter_that_is_rebuilt_from_dense_values_says_so(model):
    W = model[0].weight
    with pytest.warns(UserWarning, match="dense again"):
        assert type(type(W)(W.double(), requires_grad=False)) is nn.Parameter


def test_a_refusal_gives_a_skip_for_every_block():
    blocks = converted(nn.Sequential(plain(), plain()), "int8")
    with pytest.raises(RuntimeError, match=r"1\.2\.weight: .*skip=\['\*\.2'\]"):
        blocks[1][2].weight.div_(2)


def test_its_memory_is_never_touched(model):
    W = model[0].weight
    assert W.share_memory_() is W
    assert torch.equal(W[3].share_memory_(), W.clone()[3])
    assert torch.empty(0).set_(W.untyped_storage()).sum() == 0
    for each in (W, W.T, W[3], model.state_dict()["0.weight"]):
        with pytest.raises(BufferError, match="no dense memory"):
            each.__dlpack__(copy=False)
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(each)
        torch.from_dlpack(each).zero_()
        assert each.any()
    other = nn.Linear(64, 96)
    for data in (W.data, W[:]):
        with pytest.raises(RuntimeError, match=r"0\.weight: .*\.clone\(\)"):
            other.weight.data = data
    other.weight.data = W.clone()
    assert torch.equal(other.weight, W)


USES = {
    "written": lambda values: values.add_(0),
    "joined": lambda values: torch.cat([values]),
    "numpy": lambda values: torch.tensor(values.numpy()),
    "saved": reloaded,
    "copied": copy.deepcopy,
}


@pytest.mark.parametrize("use", USES)
def test_a_cast_serves_as_an_ordinary_tensor(model, use):
    wanted = model[0].weight.clone().double()
    assert torch.equal(USES[use](model[0].weight.double()), wanted)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.multiplied = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, X):
        return (self.read.weight @ X.T).T + F.linear(X, self.multiplied.weight)


def test_reading_a_weight_again_and_again_warns_once_with_a_pattern_that_mends_it():
    dense = nn.Sequential(Block(), Block())
    model = converted(dense, "int8")
    with warnings.catch_warnings(record=True, action="default") as caught:
        model[0].multiplied.weight.sum()
        for _ in range(40):
            model(X), reloaded(model.state_dict())
    (warning,) = caught
    assert "skip=['*.read']" in str(warning.message)
    converted(dense, "int8", skip=["*.read"])(X)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_nested_tensors(model, layout, mode):
    nested = torch.nested.nested_tensor([X, X[:1]], layout=layout)
    with mode():
        assert_near(torch.cat((model(nested) + nested).unbind())[:3], model(X) + X)
        assert_near(F.linear(nested, model[0].weight, model[0].bias).unbind()[0], model[0](X))


@torch.no_grad()
def test_vmap_over_a_bias_alone(model):
    def call(b):
        return torch.func.functional_call(model, {"0.bias": b}, (X,))

    biases = torch.randn(4, 96)
    assert_near(torch.vmap(call)(biases), torch.stack([call(b) for b in biases]))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torch_jit(model):
    for compile_it in (lambda each: torch.jit.trace(each, X), torch.jit.script):
        for each in (model, model[0]):
            with pytest.raises(RuntimeError, match="thaw"):
                compile_it(each)
        assert_near(compile_it(thawed(model))(X), model(X))
    accelerated = converted(plain(), "accelerate")
    with torch.no_grad():
        assert_near(torch.jit.trace(accelerated, X)(X[:2]), plain()(X[:2]))
    with pytest.raises(RuntimeError, match="thaw"):
        torch.jit.script(accelerated)


def call(model, X):
    return model(X)


@pytest.mark.one_graph
@torch.no_grad()
def test_a_compiled_model_is_saved_and_reloaded(model, tmp_path, monkeypatch):
    if not model[0].weight.packing:
        pytest.skip("only the kernel's operators read the inner tensors")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(call, fullgraph=True, backend="eager").aot_compile(
            ((model, X), {})
        )
        compiled.save_compiled_function(tmp_path / "call.pt")
        with (tmp_path / "call.pt").open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    other = converted(plain(seed=1), "int8")
    assert torch.equal(loaded(other, X), other(X))
    with torch._dynamo.config.patch(caching_precompile=True):
        assert torch.equal(torch.compile(model, backend="eager")(X), model(X))
    torch.compiler.reset()


def join_ranks(folder, rank, count):
    store = distributed.FileStore(str(Path(folder, "store")), count)  # Windows has no HashStore
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)


@pytest.fixture
def one_rank(tmp_path):
    join_ranks(tmp_path, 0, 1)
    yield
    distributed.destroy_process_group()


def test_sharding_is_refused(model, one_rank):
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this torch has no public fully_shard")
    with pytest.raises(RuntimeError, match=r"0\.weight: .*sharded.*thaw"):
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    assert is_compact(model)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")  # in torch 2.5's own saver
def test_a_distributed_checkpoint_loads_into_it(model, tmp_path, one_rank):
    from torch.distributed import checkpoint

    checkpoint.save(plain(seed=1).state_dict(), checkpoint_id=tmp_path / "other")
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path / "own")
    before = model(X)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "other")
    assert is_compact(model)
    assert torch.equal(model(X), converted(plain(seed=1), "int8")(X))
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "own")
    assert_near(model(X), before)


def test_a_collective_may_not_write_to_it(model, one_rank):
    for W in (model[0].weight, model.state_dict()["0.weight"]):
        with pytest.raises(RuntimeError, match=r"0\.weight: .*written"):
            distributed.all_reduce(W)


def train_as_rank(rank, folder, model, layer):
    """Each rank has its own values, as after a random start, and must take the first's."""
    assert torch.equal(layer(X), model[0].weight.layers[0](X))
    wanted = copy.deepcopy(model)
    if rank:
        model = converted(plain(seed=1), "int8")
    join_ranks(folder, rank, 2)
    FrozenLinear.thaw = None  # nothing may be expanded
    wrapped = nn.parallel.DistributedDataParallel(nn.Sequential(model))
    wrapped(X[rank]).square().sum().backward()
    (wanted(X[:2]).square().sum() / 2).backward()
    assert is_compact(model)
    assert_near(model[0].bias.grad, wanted[0].bias.grad)
    distributed.destroy_process_group()


def spawn_and_train(folder):
    model = plain()
    freeze(model, "int8")
    arguments = folder, model, model[0].weight.layers[0]
    other = torch.multiprocessing.get_context("spawn").Process(
        target=train_as_rank, args=(1, *arguments), daemon=True
    )
    other.start()
    train_as_rank(0, *arguments)
    other.join()
    assert other.exitcode == 0


def test_it_passes_to_a_spawned_process_and_trains_on_two_ranks(tmp_path):
    here = Path(__file__).parent
    program = (
        f"import sys; sys.path += {[str(here), str(here.parents[2] / 'support')]};"
        f"import {Path(__file__).stem} as test; test.spawn_and_train({str(tmp_path)!r})"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600)


def test_its_storage_cannot_be_read_at_any_size(model):
    for W in (model[0].weight, model[0].weight.T):
        with pytest.raises(RuntimeError, match="not resizable"):
            torch.empty(0).set_(W.untyped_storage(), 0, W.shape, W.stride()).sum()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its DTensor has no amax, so freeze refuses")
def test_a_layer_over_a_subclass_without_memory_freezes(one_rank):
    tensors = pytest.importorskip("torch.distributed.tensor")
    W = torch.randn(16, 64)
    spread = tensors.distribute_tensor(W, tensors.init_device_mesh("cpu", (1,)))
    found = Linear(spread).freeze("int8").thaw().weight.full_tensor()
    assert torch.equal(found, Linear(W).freeze("int8").thaw().weight)
