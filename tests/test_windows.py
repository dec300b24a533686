"""Convolution, pooling and scans: random attributes against independent references, and the bytes that they send."""

import itertools
import random

import numpy as np
import pytest

import dtensor as dt
from dtensor.backends.rule_check import check_rule
from dtensor.passes.rewriting.simplify import simplify
from expanders.windows.geometry import Span
from tests import window_cases as cases
from tests.support import random_mesh

LINE = dt.Mesh({"x": 4})
GRID = dt.Mesh({"h": 4, "w": 2})
SAME = Span(32, 3, 1, 1, 1)


def graph_of(case, mesh, *specs, out=None):
    builder = dt.Builder()
    inputs = [builder.input(f"arg{i}", dt.TensorType(x.shape, x.dtype)) for i, x in enumerate(case.arrays)]
    graph = builder.finish(builder.op(case.kind, *inputs, **case.attrs))
    for name, spec in (*((f"arg{i}", spec) for i, spec in enumerate(specs)), ("out0", out or specs[0])):
        graph.annotate(name, dt.parse_layout(spec, mesh))
    return graph


def cost_of(case, mesh, *specs, out=None):
    program = dt.partition(graph_of(case, mesh, *specs, out=out))
    np.testing.assert_array_equal(program.run(*case.arrays), case.reference(*case.arrays))
    return program.cost


def from_jax(function, tmp_path, mesh, *arguments, out):
    """The program of `function`, checked against JAX. Each argument is a shape and a layout."""
    import jax

    arrays = [cases.whole_numbers(i, *shape) / 4 for i, (shape, _) in enumerate(arguments)]
    (tmp_path / "f.mlir").write_text(jax.jit(function, keep_unused=True).lower(*arrays).as_text())
    graph = dt.load(tmp_path / "f.mlir")
    for prefix, specs in (("arg", [spec for _, spec in arguments]), ("out", out)):
        for i, spec in enumerate(specs):
            graph.annotate(f"{prefix}{i}", dt.parse_layout(spec, mesh))
    program = dt.partition(graph)
    got, want = (jax.tree.leaves(run(*arrays)) for run in (program.run, jax.jit(function)))
    for pair in zip(got, want, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
    return program


def border_bytes(program):
    return sum(c.wire_bytes for c in program.collectives if c.kind != "all_reduce")


def conv(x, w, padding="SAME"):
    from jax import lax

    return lax.conv_general_dilated(x, w, (1,) * (x.ndim - 2), padding)


@pytest.mark.parametrize("op", ["convolution", "reduce_window", "select_and_scatter", "cumulative"])
def test_random_attributes(op):
    for seed in range(16):
        rng = random.Random(seed)
        case = getattr(cases, f"random_{op}")(rng)
        assert check_rule(
            case.kind, *case.arrays, mesh=random_mesh(rng), reference=case.reference, samples=8, **case.attrs
        )


def test_flops_count_only_products_of_elements():
    rng = random.Random(0)
    for span in (cases.random_span(rng) for _ in range(300)):
        pairs = itertools.product(range(span.outputs), range(span.window))
        places = [o * span.stride + k * span.window_dilation - span.low for o, k in pairs]
        assert span.products() == sum(p in range(0, span.extent, span.base_dilation) for p in places)


def test_the_kernel_works_through_a_large_input_in_parts(monkeypatch):
    monkeypatch.setattr("expanders.windows.convolution_kernel._PATCH_ELEMENTS", 500)
    case = cases.convolution([SAME, Span(5, 2)], batch=3, feature_groups=2)
    np.testing.assert_array_equal(graph_of(case, LINE, "_,_,_,_").run(*case.arrays), case.reference(*case.arrays))


@pytest.mark.parametrize(
    ("span", "ins", "outs", "elements"),
    [
        (SAME, 2, 5, 2 * 2),
        (SAME, 5, 2, 2 * 2),  # the result is narrower, so its border travels
        (Span(32, 3, 2, 0, 1), 2, 2, 2),
        (Span(32, 4, 4), 2, 2, 0),
        (Span(32, 2, 1, 1, 1, base_dilation=2), 2, 2, 0),
        (Span(32, 12, 1, 11, 0), 1, 1, 11),  # wider than a shard
        (Span(32, 2, 1, 24, 0, window_dilation=24), 1, 1, 8),  # the gap between the taps stays at home
    ],
)
def test_a_convolution_sends_only_a_border(span, ins, outs, elements):
    cost = cost_of(cases.convolution([span], 1, ins, outs), LINE, "_,_,x", "_,_,_")
    assert cost.wire_bytes == 4 * elements
    assert cost.flops <= 2 * ins * outs * span.window * span.outputs / span.base_dilation / 4


def test_a_whole_input_needs_no_halo():
    assert cost_of(cases.convolution([SAME]), LINE, "_,_,_", "_,_,_", out="_,_,x").wire_bytes == 0


@pytest.mark.parametrize("groups", [2, 4, 8])
def test_groups_divide_without_traffic(groups):
    case = cases.convolution([SAME], 1, 2, 2, feature_groups=groups)
    cost = cost_of(case, LINE, "_,x,_" if groups > 2 else "_,x:(1)2,_", "x,_,_", out="_,x,_")
    assert (cost.wire_bytes, cost.flops) == (0, 2 * 2 * 2 * groups * SAME.products() / 4)


@pytest.mark.parametrize(("ins", "outs"), [(2, 6), (6, 2), (2, 2)])
def test_a_layer_and_its_gradients_move_the_narrower_side_twice(tmp_path, ins, outs):
    import jax

    step = jax.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))
    arguments = ((1, ins, 16, 16), "_,_,h,w"), ((outs, ins, 3, 3), "_,_,_,_")
    program = from_jax(step, tmp_path, GRID, *arguments, out=[spec for _, spec in arguments])
    assert border_bytes(program) == 2 * 2 * 4 * (8 + 8 + 6)


def test_convolutions_of_one_input_share_its_halo(tmp_path):
    def branches(x, *kernels):
        return [conv(x, w) for w in kernels]

    program = from_jax(branches, tmp_path, LINE, ((1, 4, 32), "_,_,x"), *[((3, 4, 3), "_,_,_")] * 3, out=["_,_,x"] * 3)
    assert border_bytes(program) == 2 * 4 * 4


@pytest.mark.parametrize("by_cropping", [False, True])
def test_a_causal_convolution_looks_one_way(tmp_path, by_cropping):
    import jax

    def causal(x, w):
        if by_cropping:
            return (conv(x, w, [(3, 3)]) + w[:, :1, 0])[..., :32]
        return conv(jax.numpy.pad(x, [(0, 0), (0, 0), (3, 0)]), w, "VALID")

    step = jax.grad(lambda x, w, scale: (scale * causal(x, w) ** 2).sum(), (0, 1))
    series, kernel = ((1, 2, 32), "_,_,x"), ((2, 2, 4), "_,_,_")
    program = from_jax(step, tmp_path, LINE, series, kernel, series, out=["_,_,x", "_,_,_"])
    assert border_bytes(program) == 2 * 3 * 2 * 4


def test_a_crop_moves_both_ends_of_a_strided_window(tmp_path):
    from jax import lax

    def cropped(x):
        return lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), [(4, 3)])[2:-1]

    assert from_jax(cropped, tmp_path, LINE, ((32,), "x"), out=["x"]).cost.wire_bytes == 4


def test_a_result_with_other_uses_is_not_cropped(tmp_path):
    def differences(x, w):
        y = conv(x, w)
        return y[..., 1:] - y[..., :-1]

    program = from_jax(differences, tmp_path, LINE, ((1, 2, 32), "_,_,x"), ((2, 2, 3), "_,_,_"), out=["_,_,x"])
    assert [op.kind for op in program.ops].count("convolution") == 1


@pytest.mark.parametrize(
    ("reducer", "window", "forward", "with_gradient"),
    [("max", 2, 0, 0), ("add", 2, 0, 0), ("max", 3, 8 * 4, 16 * 4 + 8 * 5), ("add", 3, 8 * 4, 2 * 8 * 4)],
)
def test_pooling_and_its_gradient(tmp_path, reducer, window, forward, with_gradient):
    import jax

    def pool(x):
        init = -np.inf if reducer == "max" else 0.0
        return jax.lax.reduce_window(x, init, getattr(jax.lax, reducer), (window, window), (2, 2), "SAME")

    for function, nbytes in ((pool, forward), (jax.grad(lambda x: (pool(x) ** 2).sum()), with_gradient)):
        assert from_jax(function, tmp_path, LINE, ((16, 16), "x,_"), out=["x,_"]).cost.wire_bytes == nbytes


def test_global_pooling_is_one_reduction():
    cost = cost_of(cases.reduce_window([Span(30, 30), Span(8, 1)], "add", 1), LINE, "x,_", "", out="_,_")
    assert cost.wire_bytes == 8 * 4 * 2 * 3 / 4


@pytest.mark.parametrize(("devices", "rows", "elements"), [(2, 16, 16), (8, 1, 3), (8, 16, 28), (64, 1, 6)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_sends_only_totals(devices, rows, elements, reverse):
    case = cases.cumulative((rows, 125), 1, "latest", reverse)
    assert cost_of(case, dt.Mesh({"x": devices}), "_,x").wire_bytes == 4 * elements


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_full_width_window_is_a_scan(tmp_path, name, reverse):
    from jax import lax

    program = from_jax(lambda x: getattr(lax, name)(x, 0, reverse), tmp_path, LINE, ((30,), "x"), out=["x"])
    assert program.cost.wire_bytes == 2 * 4


@pytest.mark.parametrize(("kind", "is_scan"), [("add", False), ("maximum", True)])
def test_a_scan_keeps_an_initial_value_that_is_no_identity(kind, is_scan):
    case, builder = cases.reduce_window([Span(9, 9, 1, 8, 0)], kind, 3), dt.Builder()
    x = builder.input("x", dt.TensorType((9,)))
    graph = simplify(builder.finish(builder.op(case.kind, x, builder.constant(case.arrays[1]), **case.attrs)))
    assert any(op.kind == "cumulative" for op in graph.body.ops) == is_scan
    np.testing.assert_array_equal(graph.run(case.arrays[0]), case.reference(*case.arrays))


def test_a_malformed_convolution_is_explained():
    case = cases.convolution([SAME])
    with pytest.raises(dt.DTensorError, match="the input has 2 features, but the kernel takes 4"):
        graph_of(case._replace(attrs=case.attrs | {"feature_groups": 2}), LINE, "_,_,_")
