"""What the planner decides: layouts, bytes, memory limits and search."""

import os
import subprocess
import sys

import numpy as np
import pytest

import dtensor as dt
from benchmarks import xla_judge
from dtensor.hardware import DEFAULT, PRESETS, Hardware, Link, as_hardware
from tests.stablehlo_support import assert_close, run_on_xla

MESH = dt.Mesh({"data": 2, "model": 4})
LINE = dt.Mesh({"x": 4})


def arrays(*shapes):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float32) for shape in shapes]


def annotated(function, args, mesh=LINE, **specs):
    graph = dt.trace(function, *args)
    for name, spec in specs.items():
        graph.annotate(name, dt.Layout(spec, mesh))
    return graph


def checked(function, args, mesh=LINE, options=(), **specs):
    """The program, once it is known to give NumPy's result."""
    program = dt.partition(annotated(function, args, mesh, **specs), **dict(options))
    program.check(*args)
    np.testing.assert_allclose(program.run(*args), function(*args), rtol=1e-4, atol=1e-5)
    return program


def traffic(program):
    return [(c.kind, c.wire_bytes) for c in program.collectives]


def test_layouts_flow_backward_from_a_result():
    plan = dt.propagate(annotated(lambda x, w: np.tanh(x @ w), arrays((8, 8), (8, 8)), MESH, out0=["data", "model"]))
    assert plan.layout("x") is dt.Layout(["data", None], MESH)
    assert plan.layout("w") is dt.Layout([None, "model"], MESH)


def test_an_open_dimension_gains_axes_and_a_closed_one_does_not():
    graph = annotated(lambda x, y: x + y, arrays((8, 8), (8, 8)), MESH, y=["data", "model"])
    assert dt.propagate(graph.annotate("x", dt.Layout([None, dt.ANY], MESH))).layout("x").spec == [None, "model"]


def test_a_sum_of_partial_products_is_reduced_once():
    program = checked(lambda x, a, b: x @ a + 2 * np.tanh(x) @ b, arrays((8, 16), (16, 8), (16, 8)), x=[None, "x"])
    assert traffic(program) == [("all_reduce", 1.5 * 8 * 8 * 4)]


def test_a_partial_sum_is_reduced_where_it_is_smallest():
    program = checked(lambda x, w: (x @ w)[:2].sum(1), arrays((8, 16), (16, 8)), x=[None, "x"])
    assert traffic(program) == [("all_reduce", 1.5 * 2 * 4)]


def test_an_all_reduce_that_is_sliced_is_a_reduce_scatter():
    args = arrays((8, 16), (16, 8))
    program = checked(lambda x, w: np.tanh(x @ w), args, x=[None, "x"], w=["x", None], out0=["x", None])
    assert traffic(program) == [("reduce_scatter", 0.75 * 8 * 8 * 4)]


def test_a_sum_over_zero_is_infinite_and_not_nan():
    x, y = np.array([[3.0, 1], [-1, 1], [0, 1], [0, 1]]), np.array([0.0, 2])
    program = dt.partition(annotated(lambda x, y: (x.sum(0) / y).sum(), (x, y), x=["x", None]))
    assert program.run(x, y) == np.inf


def in_a_loop(counts, p):
    def step(i, carry):
        total, weights = carry
        return total + (counts.sum(0) * weights).sum(), np.log(p)

    return dt.fori_loop(0, 2, step, (np.zeros(()), np.zeros(2)))[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda counts, p: (counts.sum(0) * np.log(p)).sum(),
        lambda counts, p: counts.sum(0) @ (2 * np.log(p)),
        lambda counts, p: (counts.sum(0) * np.where(p > 0, p, -np.inf)).sum(),
        in_a_loop,
    ],
)
def test_a_sum_times_an_infinity_of_the_programs_own_is_not_nan(function):
    counts, p = np.array([[3.0, 1], [0, 1], [0, 1], [0, 1]]), np.array([0.0, 1])
    program = dt.partition(annotated(function, (counts, p), counts=["x", None], p=[None]))
    assert program.run(counts, p) == -np.inf


@pytest.mark.parametrize("scale", [lambda y: y * 1024, lambda y: y / 2**-10, lambda y: y @ np.full((2, 1), 1024, "f2")])
def test_parts_of_a_float16_sum_are_not_scaled_until_they_overflow(scale):
    def function(x, w):
        return scale(x @ w).sum()

    args = np.array([[100, -99]] * 2, np.float16), np.ones((2, 2), np.float16)
    assert dt.partition(annotated(function, args, dt.Mesh({"x": 2}), x=[None, "x"])).run(*args) == 4096


def test_a_sum_stays_pending_through_a_finite_factor():
    program = checked(lambda x, y: (x.sum(0) * np.tanh(y)).sum(), arrays((4, 64), (64,)), x=["x", None], y=[None])
    assert traffic(program) == [("all_reduce", 1.5 * 4)]


def test_a_sum_of_a_sum_over_dimensions_of_size_one_is_dropped():
    program = checked(lambda x: x.sum(0).reshape(1, 8).sum(0), arrays((4, 8)), x=["x", None])
    assert [op.kind for op in program.graph.ops].count("reduce") == 1


def test_a_sum_of_one_negative_zero_is_positive():
    x = np.array([[-0.0], [1.0]])
    assert dt.partition(annotated(lambda x: 1 / x.sum(1), [x], x=["x", None])).run(x)[0] == np.inf


def test_a_reduction_keeps_its_precision():
    graph = annotated(lambda x, w: (x @ w).astype(np.float16), arrays((8, 16), (16, 8)), x=[None, "x"])
    assert [c.op.operands[0].dtype for c in dt.partition(graph).collectives] == [np.float32]


def test_data_moves_before_a_broadcast_and_a_widening_cast():
    function = lambda x: np.broadcast_to(x.astype(np.float64), (64, 16))  # noqa: E731
    assert traffic(checked(function, arrays((16,)), x=["x"], out0=[None, None])) == [("all_gather", 0.75 * 16 * 4)]


def test_users_share_one_gather():
    args = arrays((64, 8), (8, 8))
    program = checked(lambda x, w: np.tanh(x @ w) @ w.T, args, x=["x", None], w=["x", None], out0=["x", None])
    assert traffic(program) == [("all_gather", 0.75 * 8 * 8 * 4)]


def test_gradient_accumulation_reduces_once():
    def accumulate(xs):
        return dt.scan(lambda total, x: (total + x.T @ np.tanh(x), None), np.zeros((8, 8), np.float32), xs)[0]

    program = checked(accumulate, arrays((10, 16, 8)), xs=[None, "x", None], out0=[None, None])
    assert traffic(program) == [("all_reduce", 1.5 * 8 * 8 * 4)]


def test_an_invariant_move_leaves_its_loop():
    def iterate(x, w):
        return dt.fori_loop(0, 10, lambda _, x: np.tanh(x @ w), x)

    program = checked(iterate, arrays((64, 8), (8, 8)), x=["x", None], w=["x", None])
    assert [(c.kind, c.count) for c in program.collectives] == [("all_gather", 1)]


def test_a_loop_gathers_only_the_layer_that_it_slices():
    def layers(x, ws):
        return dt.scan(lambda x, w: (np.tanh(x @ w), None), x, ws)[0]

    program = checked(layers, arrays((64, 8), (10, 8, 8)), x=["x", None], ws=[None, "x", None])
    assert [(c.kind, c.count, c.op.results[0].type.size) for c in program.collectives] == [("all_gather", 10, 64)]


def test_small_all_reduces_share_one_collective():
    program = checked(lambda x: np.tanh(x.sum(0)) * np.tanh((x * x).sum(0)), arrays((16, 8)), x=["x", None])
    assert traffic(program) == [("all_reduce", 1.5 * 2 * 8 * 4)]


def there_and_back(x, ws):
    for w in [*ws, *ws[::-1]]:
        x = np.tanh(x @ w)
    return x


def fsdp(**options):
    args = [*arrays((512, 64)), arrays(*[(64, 64)] * 12)]
    return checked(there_and_back, args, options=options, x=["x", None], ws=["x", None], out0=["x", None])


def test_a_memory_limit_gathers_again():
    roomy = fsdp()
    limit = roomy.cost.peak_bytes - 5 * 64 * 64 * 4
    tight = fsdp(memory=limit)
    assert tight.cost.peak_bytes <= limit
    assert roomy.cost.wire_bytes < tight.cost.wire_bytes <= 1.6 * roomy.cost.wire_bytes


def test_xla_gathers_again_too():
    tight = fsdp(memory=fsdp().cost.peak_bytes - 5 * 64 * 64 * 4)
    text, args = tight.emit("stablehlo"), [*arrays((512, 64)), *arrays(*[(64, 64)] * 12)]
    assert xla_judge.figures(text, None)["wire_bytes"] == tight.cost.wire_bytes
    assert_close(run_on_xla(text, args, LINE.size), there_and_back(args[0], args[1:]))


def test_a_loop_holds_no_transposed_copy_of_its_matrix_on_xla():
    def power_steps(a, b):
        return dt.while_loop(lambda v: v.sum() < 1e6, lambda v: a.T @ (a @ v), a.T @ b)

    types = [dt.TensorType((1024, 256)), dt.TensorType((1024,))]
    text = dt.partition(annotated(power_steps, types, a=["x", None])).emit("stablehlo")
    compiled = xla_judge.compile_module(text, LINE.size)
    assert xla_judge.figures(text, compiled)["temp_bytes"] < types[0].nbytes / LINE.size / 8


def test_a_limit_that_cannot_be_met_names_the_tensors():
    with pytest.raises(dt.DTensorError, match=r"over the limit of 1,024.*float32\[512,64\] in \[x,_\]"):
        fsdp(memory="1KiB")
    with pytest.raises(dt.DTensorError, match="over the limit"):
        checked(lambda x: x, arrays((64, 8)), options={"memory": 16}, x=["x", None])


def test_the_estimate_charges_each_axis_its_own_link():
    def time_on(slow):
        profile = DEFAULT.model_copy(update={"axes": {slow: Link(bandwidth=1e6)}})
        graph = annotated(lambda x: x.sum(0), arrays((64, 64)), MESH, x=["data", "model"])
        return profile.step_seconds(dt.partition(graph, hardware=profile))

    assert time_on("data") > 5 * time_on("model")


def test_search_is_no_slower_than_planning_with_its_profile():
    def attention(x, w, u):
        scores = (x @ w) @ (x @ u).T
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ x

    types = map(dt.TensorType, [(100, 2048), (2048, 2048), (2048, 2048)])
    graph, a100 = annotated(attention, types, dt.Mesh({"a": 2, "b": 3}), x=["a", None], w=[None, None]), PRESETS["a100"]
    found, planned = (a100.step_seconds(dt.expand(f(graph, hardware=a100))) for f in (dt.search, dt.propagate))
    assert found <= planned


def test_the_default_plan_competes_with_its_projection_split():
    def function(a, b, c):
        q, k, v = np.split(a @ b, 3, axis=-1)
        y = q @ k.T @ v @ c
        return y, a.T @ y, y.sum(0), (y * a).sum(0), q.sum(0)

    specs = {"a": [None, "x"], "b": ["x", None], "c": [None, None], "out1": [None, "x"], "out2": ["x"], "out4": ["x"]}
    graph = annotated(function, [np.ones(s) for s in [(12, 4), (4, 36), (12, 4)]], dt.Mesh({"x": 3}), **specs)
    profile = Hardware(flop_rate=1e13, memory=2**30, memory_bandwidth=1e9, link=Link(bandwidth=1e11, latency=1e-6))
    assert profile.step_seconds(dt.partition(graph, hardware=profile)) <= profile.step_seconds(dt.partition(graph))


def test_a_profile_knows_that_small_sums_travel_as_one():
    def column_sums(x):
        return [np.sin(x + i).sum(0) for i in range(8)]

    graph = annotated(column_sums, arrays((64, 64)), x=["x", None]).annotate("out*", dt.Layout([None], LINE))
    profile = DEFAULT.model_copy(update={"link": Link(bandwidth=1e10, latency=1e-5)})
    program = dt.partition(graph, hardware=profile)
    assert [(c.kind, c.wire_bytes) for c in program.collectives] == [("all_reduce", 1.5 * 8 * 64 * 4)]
    program.check(*arrays((64, 64)))
    assert "[x,_]" in str(program.plan.why(program.collectives[0]))


@pytest.mark.parametrize(("bandwidth", "quickest"), [(1e10, "banded"), (1e12, "six_step")])
def test_a_profile_weighs_what_an_algorithm_writes_against_what_it_sends(bandwidth, quickest):
    graph = annotated(np.fft.fft, [dt.TensorType((2**24,), "complex64")], dt.Mesh({"x": 8}), a=["x"], out0=["x"])
    profile = DEFAULT.model_copy(update={"link": Link(bandwidth=bandwidth)})
    forced = {name: profile.step_seconds(dt.partition(graph, fft=name)) for name in ("banded", "six_step")}
    assert min(forced, key=forced.get) == quickest
    assert profile.step_seconds(dt.partition(graph, hardware=profile)) == forced[quickest]


def test_profiles_load_from_files_and_presets(tmp_path):
    path = tmp_path / "box.toml"
    path.write_text("flop_rate = 1e12\nmemory = 1000\nmemory_bandwidth = 1e11\n[link]\nbandwidth = 1e9\n")
    assert as_hardware(path) == Hardware(flop_rate=1e12, memory=1000, memory_bandwidth=1e11, link=Link(bandwidth=1e9))
    assert as_hardware("A100") is PRESETS["a100"]
    path.write_text("flop_rate = -1\n")
    with pytest.raises(dt.DTensorError, match="flop_rate"):
        as_hardware(path)
    with pytest.raises(dt.DTensorError, match="Did you mean 'h100'"):
        as_hardware("h10")


def sgd_step(w1, w2, x):
    hidden = np.tanh(x @ w1)
    error = hidden @ w2 - x
    return w1 - 0.01 * x.T @ ((error @ w2.T) * (1 - hidden**2)), w2 - 0.01 * hidden.T @ error


def step_graph(batch, width):
    return dt.trace(sgd_step, *map(dt.TensorType, [(width, 4 * width), (4 * width, width), (batch, width)]))


def test_search_splits_the_batch_when_it_is_large_and_the_weights_when_they_are():
    by_batch, by_weights = dt.search(step_graph(2**20, 256), LINE), dt.search(step_graph(256, 8192), LINE)
    assert by_batch.layout("x").spec == ["x", None]
    assert (by_weights.layout("w1").spec, by_weights.layout("w2").spec) == ([None, "x"], ["x", None])
    for plan in (by_batch, by_weights):
        assert (plan.layout("out0"), plan.layout("out1")) == (plan.layout("w1"), plan.layout("w2"))


def test_search_chooses_a_mesh_meets_the_limit_and_can_be_replayed():
    graph = step_graph(64, 32)
    limit = dt.partition(graph).cost.peak_bytes // 4
    plan = dt.search(graph, 8, memory=limit)
    program = dt.expand(plan)
    assert plan.mesh.size == 8
    assert program.cost.peak_bytes <= limit
    program.check(*graph.sample_inputs())
    assert dt.propagate(plan.source).layouts.items() >= plan.layouts.items()


def test_search_keeps_annotations_unless_it_is_free():
    graph = step_graph(2**20, 256).annotate("x", dt.Layout([None, "x"], LINE))
    assert dt.search(graph).layout("x").spec == [None, "x"]
    assert dt.search(graph, free=True).layout("x").spec == ["x", None]
    with pytest.raises(dt.DTensorError, match="annotations are on the mesh x=4"):
        dt.search(graph, MESH)


def test_plans_do_not_depend_on_the_hash_seed():
    script = "from tests.test_planning import *; print(dt.expand(dt.search(step_graph(4096, 512), MESH)))"
    texts = {
        subprocess.run(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, check=True
        ).stdout
        for seed in "123"
    }
    assert len(texts) == 1


def test_a_deep_stack_plans_as_each_of_its_layers_does():
    def stack(x, ups, downs):
        for up, down in zip(ups, downs, strict=True):
            x = x + np.tanh(x @ up) @ down
        return x

    def sent(layers):
        args = dt.TensorType((64, 32)), [dt.TensorType((32, 128))] * layers, [dt.TensorType((128, 32))] * layers
        specs = {"x": ["data", None], "ups": ["data", "model"], "downs": ["model", "data"], "out0": ["data", None]}
        return dt.partition(annotated(stack, args, MESH, **specs)).cost.wire_bytes

    assert sent(1000) == 500 * sent(2)


def test_an_outer_product_moves_its_factors_and_not_its_result():
    builder, (x, y) = dt.Builder(), arrays((8, 2), (2, 12))
    operands = [builder.input(name, dt.TensorType(array.shape)) for name, array in zip("xy", (x, y), strict=True)]
    graph = builder.finish(builder.op("dot_general", *operands, batch=((1,), (0,)), contract=((), ()), dtype=x.dtype))
    graph.annotate("x", dt.Layout(["x", None], LINE)).annotate("out0", dt.Layout([None] * 3, LINE))
    program = dt.partition(graph)
    np.testing.assert_allclose(program.run(x, y), np.einsum("ib,bj->bij", x, y))
    assert traffic(program) == [("all_gather", 0.75 * x.nbytes)]


def test_layers_stay_sharded_when_an_outer_loop_reads_them_again():
    def microbatches(xs, ws):
        def layers(_, x):
            return None, dt.scan(lambda x, w: (np.tanh(x @ w), None), x, ws)[0]

        return dt.scan(layers, None, xs)[1]

    args = arrays((4, 64, 8), (10, 8, 8))
    program = checked(microbatches, args, xs=[None, "x", None], ws=[None, "x", None], out0=[None, "x", None])
    assert [(c.kind, c.count, c.op.results[0].type.size) for c in program.collectives] == [("all_gather", 40, 64)]
