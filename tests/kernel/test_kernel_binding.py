"""The binding: its tables, its packing, and its refusal of whatever does not fit."""

import ctypes
import itertools
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from binding import DTYPES, FLOATING, PANEL_FORMATS, aligned_zeros, operation, packed, random_parts

from xplinear._kernel import ISA, native


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def valid_calls():
    """For each function, arguments that it takes."""
    parts, _ = random_parts("int8", 5, 40)
    weights = packed("int8", 5, 40, parts)
    X, b = ones(3, 40), ones(5)
    attended = ones(3, 4), ones(5, 4), ones(5, 2), ones(3, 5, dtype=bool), ones(3, 5), ones(1, 1)
    saved, window = ones(3, 4), native.Operation(softcap=2.0, lowest=-1, highest=5)
    gradients = ones(3, 4), ones(5, 4), ones(5, 2), ones(3, 5), ones(3, 1)
    return {
        "multiply": [operation(), X, ones(5, 40), b, ones(3, 5), 2],
        "multiply_packed": [operation(w="int8", packed=True), X, weights, b, ones(3, 5), 2],
        "finish": [operation(), ones(3, 5), b, ones(3, 5)],
        "pull_back": [operation(), ones(3, 5), ones(3, 5), ones(3, 5)],
        "attend": [window, *attended, saved, ones(3, 2), 2],
        "attend_backward": [window, *attended, saved, *gradients, ones(3, 2), 2],
        "packed_size": ["int8", 5, 40],
        "pack": ["int8", weights, 5, 40, 0, *parts],
        "unpack": ["int8", weights, 5, 40, 0, *parts],
    }


def function_named(name):
    """An operation's method takes the operation first."""
    return getattr(native, name, None) or getattr(native.Operation, name.removesuffix("_packed"))


def misaligned(*shape):
    return np.zeros(4 * np.prod(shape) + 1, np.uint8)[1:].view(np.float32).reshape(shape)


def test_the_tables():
    assert native.TYPES == ("float32", "float64", "float16", "bfloat16", "int8", "bool")
    assert native.ACTIVATIONS[0] == "identity"
    assert ISA in native.instruction_sets()
    usable = [name for name in native.INSTRUCTION_SETS if name in native.instruction_sets()]
    assert native.instruction_sets() == tuple(usable)


def test_only_a_usable_instruction_set_can_be_selected():
    for name in {*native.INSTRUCTION_SETS, "", "sse", None, 3} - {*native.instruction_sets()}:
        with pytest.raises(ValueError, match="instruction_sets"):
            native.select(name)


def test_each_thread_has_its_own_last_path():
    arguments = valid_calls()["attend"]
    native.Operation.attend(*arguments[:7], None, *arguments[8:])
    seen = []

    def multiply():
        seen.append(native.last_path())
        native.Operation.multiply(*valid_calls()["multiply_packed"])
        seen.append(native.last_path())

    thread = threading.Thread(target=multiply)
    thread.start()
    thread.join()
    assert [*seen, native.last_path()] == [None, "streamed", "few_queries"]


@pytest.mark.parametrize("storage", PANEL_FORMATS)
@pytest.mark.parametrize(("m", "n"), [(0, 3), (3, 0), (1, 1), (17, 33), (64, 64), (150, 531)])
def test_rows_are_packed_and_unpacked_in_any_pieces_from_any_strides(storage, m, n):
    parts, _ = random_parts(storage, m, n)
    whole = packed(storage, m, n, parts)
    layouts = (
        np.asfortranarray,
        lambda part: np.repeat(part, 2, axis=1)[:, ::2],
        lambda part: part[::-1].copy()[::-1],
    )
    for layout in layouts:
        buffer = aligned_zeros(whole.size)
        for first, end in itertools.pairwise([0, m // 7, m // 2, m]):
            native.pack(storage, buffer, m, n, first, *(layout(part[first:end]) for part in parts))
        assert buffer.tobytes() == whole.tobytes()
    for first, end in [(0, m), (m // 7, m // 2), (m // 2, m)]:
        again = [np.full_like(part[first:end], 9) for part in parts]
        native.unpack(storage, whole, m, n, first, *again)
        assert [part.tobytes() for part in again] == [part[first:end].tobytes() for part in parts]


@pytest.mark.parametrize(
    ("function", "position", "value", "cause"),
    [
        ("multiply", 0, operation(batch_ndim=-1), "shapes"),
        ("multiply", 0, operation(batch_ndim=2), "shapes"),
        ("multiply", 0, operation(w="int8"), "floating"),
        ("multiply", 0, operation(y="bool"), "floating"),
        *[("multiply", position, None, "None") for position in (1, 2, 4)],
        ("multiply", 1, ones(3, 40, dtype=np.float16), "dtype"),
        ("multiply", 1, (0, (3, 40), (40, 1)), "no address"),
        ("multiply", 1, (64, (3, -40), (40, 1)), "impossible shape"),
        ("multiply", 1, (64, (3, 40), (1 << 62, 1)), "stride"),
        ("multiply", 1, (64, (3, 40), (1,)), "tuple"),
        ("multiply", 2, ones(5, 1), "shapes"),
        ("multiply", 2, ones(4, 40), "shapes"),
        ("multiply", 3, ones(4), "shapes"),
        ("multiply", 4, ones(5, 3).T, "contiguous"),
        ("multiply", 4, misaligned(3, 5), "aligned"),
        ("multiply", 4, np.broadcast_to(ones(3, 5), (3, 5)), "read-only"),
        ("multiply_packed", 0, operation(w="float16", packed=True), "packed_size"),
        ("multiply_packed", 0, operation(w="int8", packed=True, batch_ndim=1), "batch"),
        ("multiply_packed", 2, aligned_zeros(200), "packed_size"),
        ("multiply_packed", 2, aligned_zeros(native.packed_size("int8", 5, 40) + 1)[1:], "aligned"),
        ("finish", 1, None, "None"),
        ("pull_back", 2, None, "None"),
        *[("attend", position, None, "None") for position in (1, 2, 3, 8)],
        ("attend", 7, ones(3, 2), "shapes"),
        *[("attend", 0, native.Operation(group=group), "shapes") for group in (-1, 0, 2)],
        *[("attend_backward", position, None, "None") for position in (1, 2, 3, 7, 13)],
        *[("attend_backward", position, ones(2, 2), "shapes") for position in range(7, 13)],
        ("attend_backward", 9, ones(1, 4), "shapes"),
        ("attend_backward", 9, ones(4, 5).T, "contiguous"),
        ("attend", 3, ones(4, 2), "shapes"),
        ("packed_size", 0, -1, "format"),
        ("packed_size", 1, 1 << 62, "impossible shape"),
        ("pack", 1, aligned_zeros(64), "packed_size"),
        ("pack", 4, 1, "outside"),
        ("pack", 4, -1, "outside"),
        ("pack", 6, ones(5, 1), r"scales are not \(5, 2\)"),
        ("unpack", 5, ones(40, 5, dtype=np.int8).T, "contiguous"),
    ],
)
def test_refusals_name_their_cause(function, position, value, cause):
    arguments = valid_calls()[function]
    function_named(function)(*arguments)
    arguments[position] = value
    with pytest.raises(ValueError, match=cause):
        function_named(function)(*arguments)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": "int64"}, "dtype"),
        ({"activation": "swish"}, "activation"),
        ({"in_out": 1}, "flag"),
        ({"format": "int3"}, "format"),
        ({"format": {"group": 32}}, "format"),
        ({"format": {"name": "int8", "size": 32}}, "parameter"),
        ({"layout": "in_out"}, "option is unknown"),
    ],
)
def test_an_operation_refuses_options_that_it_does_not_know(options, cause):
    with pytest.raises(ValueError, match=cause):
        native.Operation(**options)


def test_replacing_options_leaves_an_operation_as_it_was():
    plain, Z, Y = native.Operation(), -ones(2), ones(2)
    plain.replace(activation="relu").finish(Z, None, Y)
    assert Y.tolist() == [0, 0]
    plain.finish(Z, None, Y)
    assert Y.tolist() == [-1, -1]


def test_a_buffer_without_strides_is_contiguous():
    Z, Y = np.arange(6, dtype=np.float32).reshape(2, 3), ones(2, 3)
    operation().finish((ctypes.c_float * 3 * 2).from_buffer(Z), 1.0, Y)
    np.testing.assert_array_equal(Y, Z + 1)


OTHER_OPTIONS = {
    **dict.fromkeys([*"xwbyqkv", "sinks", "sums"], native.TYPES),
    **dict.fromkeys(["in_out", "may_pair", "quantize_inputs", "ends_at_last_key"], (True,)),
    **dict.fromkeys(["batch_ndim", "group", "lowest", "highest"], (-(1 << 63), -1, 0, 2, 1 << 62)),
    "format": native.FORMATS,
}


def damaged(rng, value):
    """Something else in the place of an argument, most often much like it."""
    if isinstance(value, native.Operation) and rng.random() < 0.9:
        name, values = rng.choice(list(OTHER_OPTIONS.items()))
        return value.replace(**{name: rng.choice(values)})
    if isinstance(value, np.ndarray) and value.ndim and rng.random() < 0.8:
        shape = [rng.choice([length, length, 0, 1, length + 1, 70]) for length in value.shape]
        return rng.choice(
            [
                lambda: np.ones(shape, value.dtype),
                lambda: np.ones(shape[1:], value.dtype),
                lambda: np.ones([rng.randrange(3), *shape], value.dtype),
                lambda: np.ones(value.shape, rng.choice(list(DTYPES.values()))),
                lambda: np.broadcast_to(value.dtype.type(1), shape),
                lambda: value[1:],
                lambda: value[:-1],
                lambda: value[::-1],
                lambda: value.T,
                lambda: value.reshape((1,) * (64 - value.ndim) + value.shape),
                lambda: misaligned(*value.shape[-2:]),
            ]
        )()
    numbers = [-1, 0, 1, 2, 4, 39, 64, 1 << 40, (1 << 63) - 1, -(1 << 63), 1 << 70, 0.5, np.nan]
    return rng.choice([None, (), (0, (), ()), (0, 0, 0), "", b"", bytearray(64), *numbers])


@pytest.mark.parametrize("function", valid_calls())
def test_damaged_arguments_are_taken_or_refused_and_never_crash(function):
    rng, outcomes = random.Random(function), set()
    for _ in range(1500):
        arguments = valid_calls()[function]
        for position in rng.sample(range(len(arguments)), k=rng.choice([1, 1, 2, 3])):
            arguments[position] = damaged(rng, arguments[position])
        try:
            function_named(function)(*arguments[: rng.choice([None] * 20 + [-1, 2])])
            outcomes.add("taken")
        except (ValueError, TypeError, OverflowError, BufferError):
            outcomes.add("refused")
    assert outcomes == {"taken", "refused"}


def test_any_mix_of_floating_types_is_computed():
    X, W = np.arange(40).reshape(2, 20) % 3, np.arange(100).reshape(5, 20) % 4
    for names in itertools.product(FLOATING, repeat=4):
        operands = [
            array.astype(DTYPES[name])
            for array, name in zip((X, W, ones(5), ones(2, 5)), names, strict=True)
        ]
        operation(*names).multiply(*operands)
        np.testing.assert_array_equal(operands[3].astype(int), X @ W.T + 1)


def product_and_norm(**changes):
    """Its numbers are 0, 1, the rows, the inputs, the outputs, the scratch's bytes and epsilon."""

    def place(buffer, rows, columns):
        layout = {
            "shape": [rows, columns],
            "strides": [columns, 1],
            "offset": 0,
            "dtype": "float32",
        }
        return SimpleNamespace(
            base=buffer, batch_axes=(), position_axes=(), is_packed=False, **layout
        )

    X, W, Y, Z = place(0, 2, 3), place(1, 4, 3), place(2, 2, 4), place(3, 2, 4)
    plain = {"is_gated": False, "by_sequence": False, "numbers": [], "operations": []}
    product = {"function": "product", "operands": [X, W, None], "results": [Z]}
    product["operations"] = [native.Operation()]
    norm = {"function": "rms_norm", "operands": [Z, 1], "results": [Y], "numbers": [6]} | changes
    steps = [SimpleNamespace(**plain | step) for step in (product, norm)]
    return native.bind_program([X, W, Y], 2, [5], steps)


@pytest.mark.parametrize(("rows", "n", "m"), [(1, 1, 1), (3, 40, 17), (300, 64, 130)])
def test_a_program_serves_any_shapes_and_stays_inside_its_buffers(rows, n, m):
    rng, run = np.random.default_rng(rows), product_and_norm()
    X, W, Y = (rng.random(shape, np.float32) for shape in [(rows, n), (m, n), (rows, m)])
    assert run((0, 1, rows, n, m, Y.nbytes, 0.25), (), X, W, Y, 2) is True
    Z = X.astype(float) @ W.T + 1
    np.testing.assert_allclose(Y, Z / np.sqrt((Z * Z).mean(-1, keepdims=True) + 0.25), rtol=1e-5)
    assert run((0, 1, rows, n, m, Y.nbytes - 64, 0.25), (), X, W, Y) is False
    assert run((4, 1, rows, n, m, Y.nbytes, 0.25), (), X, W, Y) is False
    assert run((0, 1, rows + 1, n, m, 2 * Y.nbytes, 0.25), (), X, W, Y) is False


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"function": "softmax"}, "unknown"),
        ({"numbers": []}, "miscounted"),
        ({"numbers": [-1]}, "out of range"),
        ({"results": [None]}, "a result must"),
    ],
)
def test_a_malformed_program_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        product_and_norm(**changes)
