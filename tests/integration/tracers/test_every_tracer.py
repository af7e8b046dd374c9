"""Every function under each of torch's symbolic tracers. They take minutes: `nox -s tracers`."""

import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch_tracers import (
    EXAMPLE,
    NAMES,
    STORAGES,
    Module,
    case_named,
    check,
    check_compile,
    check_export,
    export,
    frozen,
    tensors,
    varying,
)
from traced_calls import LENGTHS, Case

pytestmark = [
    pytest.mark.only("torch"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)"),
]
each_case = pytest.mark.parametrize("case", [case_named(name) for name in NAMES], ids=NAMES)


@each_case
@pytest.mark.parametrize("dynamic", [None, True])
def test_compile(case, dynamic):
    check_compile(case, dynamic)


@each_case
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    check_export(case, strict)


@each_case
def test_make_fx(case):
    def trace(**options):
        return make_fx(Module(case.function), **options)(*tensors(case, (6, 7, 8)))

    check(case, trace(tracing_mode="symbolic", _allow_non_fake_inputs=True), LENGTHS[:3])
    # Real tensors fix every length, as they do for torch's own functions, but no value.
    operands = [~t if t.dtype == torch.bool else -t for t in tensors(case, (6, 7, 8))]
    assert_close(trace()(*operands), case.function(*operands), atol=1e-4, rtol=1e-4)


@each_case
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_onnx(case, dynamo, tmp_path):
    import onnxruntime

    path, names = str(tmp_path / "model.onnx"), [f"x{i}" for i in range(len(case.axes()))]
    if dynamo:
        torch.onnx.export(export(case, strict=False), (), dynamo=True, verbose=False).save(path)
    else:
        axes = dict(zip(names, varying(case), strict=True))
        module, example = Module(case.function), tensors(case, (1, 1, 1))
        torch.onnx.export(module, example, path, input_names=names, dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(path)

    def run(*operands):
        feed = {i.name: t.numpy() for i, t in zip(session.get_inputs(), operands, strict=True)}
        return map(torch.from_numpy, session.run(None, feed))

    check(case, run)


@pytest.mark.parametrize("storage", STORAGES)
def test_one_compiled_function_serves_frozen_layers_of_one_shape(storage):
    compiled = torch.compile(lambda layer, X: layer(X), fullgraph=True, backend="aot_eager")
    X = torch.randn(2, 4)
    for layer in (frozen(storage, 0), frozen(storage, 1), frozen(storage, 2, m=5)):
        assert_close(compiled(layer, X), layer(X))


@pytest.mark.parametrize("tracer", ["compile", "export", "strict export", "jit"])
def test_a_large_layer_that_was_just_unpickled(tracer):
    original = frozen("int8", 0, n=4, m=4)
    wide = frozen("bfloat16", 1, n=4, m=270_000)
    assert wide.nbytes > 3_000_000
    loaded = pickle.loads(pickle.dumps(wide))
    case = Case(lambda X: (loaded(X)[..., ::999], original(X)), "BL4")
    if tracer == "compile":
        traced = torch.compile(case.function, fullgraph=True, dynamic=True, backend="eager")
    elif tracer == "jit":
        traced = torch.jit.trace(Module(case.function), tensors(case, EXAMPLE))
    else:
        traced = export(case, strict=tracer != "export").module()
    # The first eager call packs the weights, between the two traced ones.
    check(case, traced, LENGTHS[:2])
    assert_close(loaded(torch.ones(4)), wide(torch.ones(4)))
