"""What a trace records, how writes alias, and what is refused."""

import collections
import math
import random
import re
import textwrap

import numpy as np
import pytest

import dtensor as dt
from dtensor.frontends.numpy import Tracer
from tests.numpy_support import assert_traces

MESH = dt.Mesh({"x": 2})
X = np.arange(30, dtype=np.float32).reshape(5, 6)
INDICES = np.array([3, 0, -1, 3], np.int32)


def function_of(statements):
    namespace = {"np": np, "dt": dt, "math": math, "MESH": MESH, "X": X}
    exec(compile(f"def f(x, i):\n{textwrap.indent(statements, ' ')}", "model.py", "exec"), namespace)
    return namespace["f"]


def test_inputs_are_named_by_path_and_results_keep_their_nesting():
    Moments = collections.namedtuple("Moments", "mean var")

    def step(params, moments, *extra):
        return {"w": params["block0"]["wq"] + params["layers"][1], "moments": Moments(moments.var, None)}, extra[0]

    params = {"block0": {"wq": X}, "layers": [dt.TensorType((2,), "int8"), X]}
    graph = dt.trace(step, params, Moments(1.0, X), INDICES)
    names = ["params.block0.wq", "params.layers.0", "params.layers.1", "moments.mean", "moments.var", "extra.0"]
    assert [x.name for x in graph.inputs] == names
    params["layers"][0] = np.zeros(2, np.int8)
    result, _ = graph.run(params, Moments(2.0, X), INDICES)
    assert (result["w"] == 2 * X).all() and result["moments"].var is None


def test_ops_record_line_and_scope_and_values_take_names():
    graph = dt.trace(
        function_of(
            "y = np.std(x, 0)\n"
            "for n in range(2):\n"
            " with dt.scope(f'block{n}'), dt.scope('mlp'):\n"
            "  y = dt.name(dt.nn.gelu(y), 'h')\n"
            "return y"
        ),
        X,
        INDICES,
    )
    assert {op.location for op in graph.ops} == {
        ("model.py", 2, ""),
        ("model.py", 5, "block0/mlp"),
        ("model.py", 5, "block1/mlp"),
    }
    assert list(graph.find("*.h")) == ["block0.mlp.h", "block1.mlp.h"]


def test_scalars_and_uniform_arrays_are_not_stored_whole():
    graph = dt.trace(lambda x: x * 2 + np.ones((5, 6), np.float32), X)
    assert [op.kind for op in graph.ops] == ["constant", "multiply", "constant", "broadcast_in_dim", "add"]
    assert all(op.results[0].rank == 0 for op in graph.ops if op.kind == "constant")


def test_an_argument_can_supply_its_own_stand_in():
    class Halves:
        def __dtensor_trace__(self, trace, name):
            return np.split(Tracer(trace.input(name, dt.TensorType((4,), "int32"))), 2)

    assert dt.trace(lambda pair: pair[0] - pair[1], Halves()).run(INDICES).tolist() == [4, -3]


@pytest.mark.parametrize(
    "statements",
    [
        "y = x; x += 1; x *= x; return y",
        "x[1:-1, ::2] = 7; x[0] = x[4]; x[:, -1] = x[::-1, 0]; return x",
        "x[::-2, 4:0:-3] = x[:3, :2] * 2; x[3:1] = 5; x[None, 2] = np.ones((1, 1, 6)); return x",
        "x[1:] = x[:-1]; x[:, 2:] += x[:, :-2]; return x",
        "row = x[1]; row += 100; return x",
        "column = x.T[2]; x *= 2; return column",
        "a, b = x[:3], x[2:]; a[2, 1:] = -1; b.T[::2] *= 3; return a, b, x",
        "left, right = np.split(x, 2, 1); right[...] = left; np.flip(x)[0] = 9; return x, left",
        "y = x.reshape(5, 2, 3); y[:, 1] = 0; return x",
        "y = (x * 2).reshape(-1); y[::7] = 0; return y",
        "wide, d = np.broadcast_to(x, (2, 5, 6)), np.diagonal(x); x += 1; return wide, d",
        "a, b, c, d = x.copy(), x[i], x.astype('f4'), np.roll(x, 0, 0); e = x.sum(()); x += 1; return a, b, c, d, e",
        "corner = x[0, 1]; total = kept = x.sum(); total += 1; x[0] = 9; return corner, total, kept",
        "x[i[:3]] = x[:3] * 2; x[i[:2], i[1:3]] = -1; x[:, [1, 4]] += 1; x[1:, i[:2]] = 8; return x",
        "x[i[0]] = 0; x[i[1], 1:3] += 5; row = x[i[2]]; row -= 1; return x",
        "x[np.arange(4), i] = 99; x[X % 7 == 0] = np.arange(5); return x",
        "x[x > 20] = 0; x[x[:, 0] > 10] = x[0]; x[..., x[0] == 2] = -1; x[1:, x[0] > 4] = 3; return x",
        "np.add.at(x, i, 1); np.subtract.at(x, (i, i), i); np.maximum.at(x[0], i, 9); return x",
        "np.put_along_axis(x, x.argmax(1)[:, None], -1, 1); np.fill_diagonal(x, [7, 8]); return x",
        "np.multiply(x, 2, out=x, where=x > 9); np.sum(x, 0, out=x[0]); np.copyto(x[1], 3); return x",
        "np.putmask(x, x > 20, -x); np.putmask(x, x > 9, -x[0, :4]); np.putmask(x, x == 1, 7); return x",
        "z = x + 0j; z.imag[0] = 2; z.real[...] *= 2; x[::-1].sort(0); x[2].fill(4); return z, x",
        "i[0] = 2.9; i //= 2; x += i[0] * np.float64(0.1); return i, x",
        "y = dt.relayout(x, dt.Layout(['x', None], MESH)); y[0] = 5; return x, dt.name(y, 'y')",
    ],
)
def test_writes_alias_as_in_numpy(statements):
    rng = None if "MESH" in statements else random.Random(statements)
    assert_traces(function_of(statements), X, INDICES, rng=rng)


def test_running_a_graph_leaves_its_arguments_alone():
    given = X.copy()
    dt.trace(function_of("x += 1; return x"), X, INDICES).run(given, INDICES)
    assert (given == X).all()


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("return 1 if x.sum() > 0 else 2", "dt.cond"),
        ("return math.sqrt(x[0, 0])", "NumPy's functions"),
        ("return range(i[0])", "dt.fori_loop"),
        ("return x[x > 0]", "np.where(mask, x, fill)"),
        ("return np.where(x > 0)", "depends on the data"),
        ("return x.nonzero()", "np.nonzero depends on the data"),
        ("return np.unique(i)", "np.bincount"),
        ("return np.bincount(i)", "minlength"),
        ("return np.repeat(i, i)", "traced counts"),
        ("return x[i[0] : i[0] + 2]", "start + np.arange(size)"),
        ("x[x > 0] = x[0]", "np.where"),
        ("return np.linalg.svd(x)", "np.linalg.svd cannot be traced"),
        ("return np.gcd(i, 2)", "gcd cannot be traced"),
        ("return np.subtract.reduce(x)", "depends on the order"),
        ("return x.strides", "ndarray.strides"),
        ("return np.pad(x, 1, 'mean')", "mode='mean'"),
        ("return X[i]", "like=x"),
        ("total = np.zeros(6); total += x[0]", "a = a + x"),
        ("i += 0.5", "cannot be written in place"),
        ("np.broadcast_to(x, (2, 5, 6))[0] = 1", "read-only"),
        ("flat = x.ravel(); flat[0] = 1; return -x", ".copy()"),
        ("flat = x.T.reshape(-1); x[0] = 1; return -flat", ".copy()"),
        ("return x + i", "np.add"),
        ("return x @ x", "float32[5, 6]"),
        ("return x[5]", "out of bounds"),
        ("return x[0.5]", "integers or booleans"),
        ("return x.sum(2)", "axis 2"),
        ("return x.reshape(4, -1)", "cannot reshape"),
        ("return i.astype('u1') + 300", "300"),
        ("return x + 'a'", "not an array of numbers"),
        ("return dt.relayout(x, dt.Layout(['x'], MESH))", "2 dimensions"),
        ("return dt.name(x + 1, 'i')", "taken"),
        ("kept = []; dt.cond(i[0] > 0, lambda: kept.append(x + 1), lambda: None); return kept[0] + 1", "escaped"),
        ("return dt.trace(lambda y: y + x, X)", "escaped"),
        ("dt.fori_loop(0, 2, lambda n, c: x.fill(n), None)", "from outside it"),
        ("return dt.fori_loop(0, 2, lambda n, c: c[1:], x)", "float32[5,6] and float32[4,6]"),
        ("return dt.fori_loop(0, 2, lambda n, c: (c, c), x)", "nested differently"),
        ("return dt.cond(i[0] > 0, lambda: x, lambda: x.astype(int))", "dtypes"),
        ("return dt.cond(i > 0, lambda: x, lambda: x)", "np.all"),
        ("return dt.scan(lambda c, y: (c, y), 0, (x, i))", "[5, 4]"),
        ("return dt.scan(lambda c, y: c, 0, x)", "(carry, y)"),
        ("return dt.random.normal(i, 3)", "a key is uint32[2]"),
        ("return dt.nn.conv(x[None], x[None], padding='full')", "'same', 'valid'"),
    ],
)
def test_refusals_name_the_line_and_a_remedy(statements, message):
    with pytest.raises(dt.DTensorError, match=re.escape(message)) as caught:
        dt.trace(function_of(statements), X, INDICES)
    assert caught.value.place == "model.py:2" and caught.value.remedy


def test_a_value_cannot_outlive_its_trace():
    kept = []
    dt.trace(kept.append, X)
    with pytest.raises(dt.DTensorError, match=r"outside dt\.trace"):
        kept[0] + 1


@pytest.mark.parametrize(
    ("args", "message"), [((), "do not fit"), (("same",), "argument x"), ((dt.TensorType((None, 2)),), "static")]
)
def test_bad_arguments_are_refused(args, message):
    with pytest.raises(dt.DTensorError, match=message):
        dt.trace(lambda x: x, *args)


def test_a_long_chain_of_views_needs_no_recursion():
    assert_traces(function_of("y = x\nfor _ in range(1500): y = y.T\nx += 1\ny[0] = 0\nreturn x, y"), X, INDICES)


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: np.diff(x, 0),
        lambda x: np.diff(x),
        lambda x: np.linalg.matrix_power(x, 1),
        lambda x: np.linalg.matrix_power(x, 2),
        lambda x: np.meshgrid(x[0], x[1], copy=False)[0],
        lambda x: np.meshgrid(x[0], x[1], sparse=True)[1],
        lambda x: np.ix_(x[0], x[1])[1],
    ],
)
def test_a_result_sees_later_writes_exactly_when_numpys_does(derive):
    def function(x):
        derived = derive(x)
        x *= 3
        return derived + 0

    x = np.array([[1, 2], [4, 8]])
    np.testing.assert_array_equal(dt.trace(function, x).run(x), function(x.copy()))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint64"])
@pytest.mark.parametrize(("low", "high"), [(0, 256), (-200, 100), (3, 70)])
def test_clip_does_not_wrap_a_python_argument(dtype, low, high):
    x = np.arange(0, 128, 30, dtype)
    clipped = dt.trace(lambda x, low, high: np.clip(x, low, high), x, low, high).run(x, low, high)
    np.testing.assert_array_equal(clipped, np.clip(x, low, high), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_a_large_unsigned_index_does_not_count_from_the_end(dtype):
    x, i = np.arange(200.0), np.array([3, np.iinfo(dtype).max - 1], dtype)
    assert dt.trace(lambda x, i: x[i], x, i).run(x, i).tolist() == [3, 199]


@pytest.mark.parametrize("number", [2.5, -3.5, 1251, np.float32(12.345), np.int16(-1250)], ids=repr)
@pytest.mark.parametrize("digits", [None, 0, 1, -2])
def test_the_builtin_round_gives_what_python_does(number, digits):
    def function(x, number):
        return x * round(number, digits)

    x = np.arange(3, dtype=np.int16)
    if type(number) in (int, float) and digits:
        with pytest.raises(dt.DTensorError, match=r"Use np\.round"):
            dt.trace(function, x, number)
    else:
        np.testing.assert_array_equal(dt.trace(function, x, number).run(x, number), function(x, number), strict=True)


def test_an_integer_argument_is_not_rounded_to_fit_a_float_input():
    graph = dt.trace(lambda x: -x, dt.TensorType((1,), "float64"))
    assert graph.run(np.array([2**53])) == -(2**53)
    with pytest.raises(dt.DTensorError, match="astype"):
        graph.run(np.array([2**53 + 1]))
