"""Modules with `?` dimensions, refined by dt.load and by call_module."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import dtensor as dt
from dtensor.frontends.stablehlo import call_module
from dtensor.passes.rewriting.refine import refine
from tests.stablehlo_support import assert_close, normal

MESH = dt.Mesh({"a": 2})


def model(x):
    rows, columns = x.shape
    looped = lax.fori_loop(0, 3, lambda _, y: jnp.pad(y, ((1, 0), (0, 0)))[:-1] + jnp.arange(columns) / rows, x)
    window = lax.dynamic_slice(x, (jnp.argmax(x[:, 0]), 0), (rows // 2, columns))
    blurred = lax.conv(x[None, None], jnp.ones((1, 1, 3, 1)), (2, 1), "SAME")
    pairs = x.reshape(rows // 2, 2, columns).mean(1)
    library = jnp.linalg.cholesky(x.T @ x + jnp.eye(columns)), lax.approx_max_k(x.T, rows - 1)
    return looped, window, blurred, pairs, jnp.cumsum(x, 0), lax.top_k(x.T, rows // 2), x[1:-1, ::-1], library


@functools.cache
def exported(function):
    return export.export(jax.jit(function))(
        jax.ShapeDtypeStruct(export.symbolic_shape("2*b, n"), np.float32)
    ).mlir_module()


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.mlir").write_text(exported(model))
    return tmp_path / "model.mlir"


@pytest.mark.parametrize("shape", [(4, 3), (10, 5)])
def test_load_with_shapes(path, shape):
    x, graph = normal(*shape), dt.load(path, shapes={"arg0": shape})
    graph.verify()
    program = dt.partition(graph.annotate("arg0", dt.Layout(["a", None], MESH)))
    assert_close(program.run(x), jax.jit(model)(x))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"arg0": (5, 3)}, "Division had remainder 1"),
        ({"arg0": (4,)}, "cannot have the shape"),
        ({"arg0": (2**31, 1)}, "overflows"),
        ({"arg1": (4, 3)}, "no value is named"),
    ],
)
def test_wrong_shapes(path, shapes, message):
    with pytest.raises(dt.DTensorError, match=message):
        dt.load(path, shapes=shapes)


def test_an_unsharded_run_takes_the_shapes_of_its_arguments():
    assert_close(dt.read_stablehlo(exported(inner_rows)).run(normal(4, 5)), inner_rows(normal(4, 5)))


def test_planning_asks_for_the_shapes(path):
    with pytest.raises(dt.DTensorError, match="shape"):
        dt.partition(dt.load(path).annotate("arg0", dt.Layout(["a", None], MESH)))


def inner_rows(x):
    return x[:, 1:-1] * 2


def test_layouts_flow_through_a_called_module():
    x = normal(8, 5)
    graph = dt.trace(lambda x: dt.call_module(exported(inner_rows), x + 1, Sout=[(None, 3)], Tout=["float32"]), x)
    program = dt.partition(graph.annotate("x", dt.Layout(["a", None], MESH)))
    assert_close(program.run(x), inner_rows(x + 1))
    assert program.output_layouts[0] is dt.Layout(["a", None], MESH)
    assert program.cost.wire_bytes == 0


WITH_DIMENSION = """
func.func public @main(%n: tensor<i32>, %x: tensor<2x?xf32>) -> (tensor<?xi32>, tensor<i32>) {
  %shape = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
  %0 = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<1xi32>) -> tensor<?xi32>
  return %0, %n : tensor<?xi32>, tensor<i32>
}"""


def test_dimension_arguments():
    results = dt.call_module(WITH_DIMENSION, normal(2, 7), dim_args_spec=["0.1"])
    assert_close(results, (np.arange(7, dtype=np.int32), np.int32(7)))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 3), {"dim_args_spec": []}, "takes 2 arguments"),
        ((2, 3), {"dim_args_spec": ["0,1"]}, "malformed"),
        ((2, 3), {"dim_args_spec": ["1.0"]}, "names argument 1"),
        ((2, 3), {"dim_args_spec": ["0.2"]}, "names axis 2"),
        ((3, 3), {}, "argument 0 is"),
        ((2, 2**31), {}, "overflows int32"),
        ((2, 3), {"Sout": [(3,), ()], "Tout": ["int32"]}, "Sout has 2 entries and Tout has 1"),
        ((2, 3), {"Sout": [(3,)]}, "has 2 results"),
        ((2, 3), {"Sout": [(4,), ()]}, r"result 0 of @main is int32\[3\]"),
        ((2, 3), {"Tout": ["int32", "int64"]}, "result 1"),
    ],
)
def test_call_module_checks(shape, options, message):
    builder = dt.Builder()
    with pytest.raises(dt.DTensorError, match=message):
        x = builder.input("x", dt.TensorType(shape))
        call_module(builder, WITH_DIMENSION, x, **{"dim_args_spec": ["0.1"], **options})


def test_a_function_that_stays_is_specialised_for_its_call():
    text = WITH_DIMENSION.replace("public @main", "private @f").replace("{\n", "attributes {no_inline} {\n")
    text += """
    func.func @main(%x: tensor<2x?xf32>) -> tensor<?xi32> {
      %n = stablehlo.get_dimension_size %x, dim = 1 : (tensor<2x?xf32>) -> tensor<i32>
      %0:2 = call @f(%n, %x) : (tensor<i32>, tensor<2x?xf32>) -> (tensor<?xi32>, tensor<i32>)
      %1 = sdy.named_computation<"twice">(%0#0) (%y: tensor<?xi32>) {
        %2 = stablehlo.add %y, %y : tensor<?xi32>
        sdy.return %2 : tensor<?xi32>
      } : (tensor<?xi32>) -> tensor<?xi32>
      return %1 : tensor<?xi32>
    }"""
    graph = refine(dt.read_stablehlo(text), {"arg0": (2, 5)})
    graph.verify()
    assert [op.attrs["noinline"] for op in graph.ops if op.kind == "call"] == [True]
    assert_close(graph.run(normal(2, 5)), np.arange(0, 10, 2, dtype=np.int32))
