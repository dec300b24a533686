"""What reductions send, and what may stay partial across the ops around them."""

import numpy as np
import pytest

import dtensor as dt
from expanders.core.body import Body
from expanders.kernels.reducing import search_body
from tests.support import partition_built

RNG = np.random.default_rng(0)
MESH = dt.Mesh({"x": 8})
INDEX = np.dtype("int32")


def reduced(builder, kind, x, init):
    return builder.op("reduce", x, builder.constant(init, x.dtype), dims=(1,), body=Body.of(kind, x.dtype))


def paired_argmax(builder, x):
    """As JAX writes it."""
    operands = x, builder.iota(x.shape, 1, INDEX), builder.constant(-np.inf, x.dtype), builder.constant(0, INDEX)
    return builder.ops("reduce", *operands, dims=(1,), body=search_body("max", x.dtype, INDEX))[1]


@pytest.mark.parametrize(
    ("rows", "result", "sent"),
    [
        (1, None, 2 * 7 / 8 * (4 + 2)),  # all-reduce the value, then a 16-bit index
        (16, None, 7 / 8 * 16 * (4 + 2 + 2)),  # share out the pairs, then gather the indices alone
        (16, "x", 7 / 8 * 16 * (4 + 2)),
    ],
)
def test_argmax_takes_the_cheapest_exchange(rows, result, sent):
    x = RNG.integers(0, 99, (rows, 1001)).astype("float32")
    program = partition_built(paired_argmax, MESH, [(x, [None, "x"])], [result])
    np.testing.assert_array_equal(program.run(x), x.argmax(1))
    assert program.cost.wire_bytes == round(sent)


def test_argmax_of_no_rows_is_empty():
    x = np.zeros((0, 7), np.float32)
    assert partition_built(paired_argmax, MESH, [(x, [None, "x"])], [None]).run(x).shape == (0,)


def test_argmax_counts_in_64_bits_past_2_to_the_31():
    builder = dt.Builder()
    x = builder.input("x", dt.TensorType((2**33,), "float32"))
    graph = builder.finish(builder.op("argmax", x, dim=0, dtype=np.dtype("int64")))
    program = dt.partition(graph.annotate("x", dt.Layout(["x"], MESH)))
    assert {op.results[0].dtype for op in program.ops if op.kind in ("axis_index", "multiply")} == {np.dtype("int64")}


@pytest.mark.parametrize(("rows", "sent"), [(1, 3 * 8), (16, 2 * 7 / 8 * 16 * 8)])
def test_a_product_sends_only_shard_results(rows, sent):
    x = RNG.uniform(0.5, 1.5, (rows, 99))
    program = partition_built(lambda b, x: reduced(b, "multiply", x, 2), MESH, [(x, [None, "x"])], [None])
    np.testing.assert_allclose(program.run(x), 2 * x.prod(1))
    assert program.cost.wire_bytes == round(sent)


@pytest.mark.parametrize(
    ("dtype", "first", "then", "all_reduces"),
    [
        ("float32", "add", "add", 1),
        ("float32", "maximum", "maximum", 1),
        ("float32", "maximum", "add", 2),
        ("float32", "add", "maximum", 2),
        ("float32", "add", "multiply", 2),
        ("float32", "add", "divide", 2),
        ("int32", "add", "subtract", 1),
    ],
)
def test_two_partial_values_share_a_reduction_only_where_the_op_is_linear(dtype, first, then, all_reduces):
    inputs = [(RNG.integers(1, 9, (3, 64)).astype(dtype), [None, "x"]) for _ in range(2)]
    program = partition_built(lambda b, *xs: b.op(then, *(reduced(b, first, x, 1) for x in xs)), MESH, inputs, [None])
    assert program.cost.wire_bytes == all_reduces * 2 * 7 / 8 * 3 * 4


@pytest.mark.parametrize(
    ("dtype", "step", "is_linear"),
    [
        ("float32", lambda b, x: b.binary("divide", x, 7), True),
        ("int32", lambda b, x: b.binary("divide", x, 7), False),
        ("float32", lambda b, x: b.convert(x, "int32"), False),
        ("float32", lambda b, x: b.binary("add", x, 7), True),  # the constant counts on one device only
    ],
)
def test_a_partial_sum_crosses_only_linear_ops(dtype, step, is_linear):
    def build(builder, x):
        rows = step(builder, reduced(builder, "add", x, 0))
        return builder.op("reduce", rows, builder.constant(0, rows.dtype), dims=(0,), body=Body.of("add", rows.dtype))

    x = (RNG.integers(1, 99, (8, 64)) / 4).astype(dtype)
    program = partition_built(build, MESH, [(x, [None, "x"])], [])
    assert (program.cost.wire_bytes == 2 * 7 / 8 * 4) == is_linear
