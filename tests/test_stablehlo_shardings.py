"""Shardy's annotations, the older mhlo.sharding strings, and shard_map regions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import dtensor as dt
from tests.stablehlo_support import MESH, assert_close, generic_text, normal

X = normal(16, 8)
AB = dt.Mesh({"a": 2, "b": 4})


def identity_module(attribute, header='sdy.mesh @m = <["a"=2, "b"=4]>', body="return %x : T"):
    text = f"module {{\n{header}\nfunc.func @main(%x: T {{{attribute}}}) -> T {{\n{body}\n}}\n}}"
    return dt.read_stablehlo(text.replace(": T", ": tensor<16x8xf32>").replace("-> T", "-> tensor<16x8xf32>"))


@pytest.mark.parametrize(
    ("sharding", "layout"),
    [
        ('<@m, [{"b", "a"}, {}]>', dt.Layout([("b", "a"), None], AB)),
        ('<@m, [{"a", ?}p1, {?}p0], replicated={"b"}>', dt.Layout([("a", dt.ANY), dt.ANY], AB, replicated="b")),
        ('<@m, [{"b":(2)2}, {"b":(1)2}]>', dt.Layout(["b:(2)2", "b:(1)2"], AB)),
        ('<@m, [{"a"}, {}], unreduced={"b"}>', dt.Layout(["a", None], AB, partial="b")),
        ('<mesh<["p"=4, "q"=2]>, [{"p"}, {"q"}]>', dt.Layout([("a", "b:(1)2"), "b:(2)2"], AB)),
    ],
)
def test_sdy_shardings(sharding, layout):
    graph = identity_module(f"sdy.sharding = #sdy.sharding{sharding}")
    assert graph.annotations == {"arg0": layout}
    dt.partition(graph).check(X)


def test_device_ids_and_several_meshes():
    header = 'sdy.mesh @m = <["a"=2, "b"=2], device_ids=[3, 1, 2, 0]>\nsdy.mesh @n = <["c"=4], device_ids=[3, 2, 1, 0]>'
    graph = identity_module('sdy.sharding = #sdy.sharding<@n, [{"c"}, {}]>', header)
    assert graph.mesh is dt.Mesh({"a": 2, "b": 2}, [3, 1, 2, 0])
    assert graph.annotations["arg0"] is dt.Layout([("b", "a"), None], graph.mesh)


def test_a_sharding_group_shares_one_layout():
    body = """%zeros = stablehlo.constant dense<0.0> : T
    sdy.sharding_group %x group_id=7 : T
    sdy.sharding_group %zeros group_id=7 : T
    return %zeros : T"""
    graph = identity_module('sdy.sharding = #sdy.sharding<@m, [{"b"}, {"a"}]>', body=body)
    ((_, zeros),) = graph.same_layout
    assert dt.propagate(graph).layout(zeros) is dt.Layout(["b", "a"], AB)


@pytest.mark.parametrize("spec", [P("a", "b"), P("b"), P(None, ("b", "a")), P()])
def test_older_shardings_put_the_same_blocks_on_each_device(spec):
    sharding = NamedSharding(MESH, spec)
    text = repr(sharding._to_xla_hlo_sharding(2))
    constraint = """%0 = stablehlo.custom_call @Sharding(%x) {backend_config = "unspecified_dims=[1]",
        mhlo.sharding = "{devices=[4,1,2]0,1,2,3,4,5,6,7 last_tile_dim_replicate}"} : (tensor<16x8xf32>) -> T
    return %0 : T"""
    graph = identity_module(f'mhlo.sharding = "{text}"', "", constraint)
    layout, blocks = graph.annotations["arg0"], sharding.devices_indices_map(X.shape)
    for device, shard in zip(layout.mesh.devices, dt.unpack(X, layout), strict=True):
        np.testing.assert_array_equal(shard, X[blocks[jax.devices()[device]]])
    (op,) = graph.ops
    assert (op.attrs["layout"].counts, op.attrs["layout"].open) == ((4, 1), (1,))
    dt.partition(graph).check(X)


def collectives(x):
    ring = [(i, (i + 1) % 4) for i in range(4)]
    gathered = lax.all_gather(x, "b", axis=1, tiled=True)
    scattered = lax.psum_scatter(gathered * x[:, :1], ("b",), scatter_dimension=1, tiled=True)
    traded = lax.all_to_all(x, "a", 1, 0, tiled=True).reshape(x.shape)
    moved = lax.ppermute(x, "b", ring) + lax.ppermute(x, ("b", "a"), [(0, 5), (5, 2)])
    return scattered + traded * 2 + moved * lax.pmax(x, "a") + lax.all_gather(x, ("b", "a"))[3]


def uneven_groups(x):
    groups = {"axis_name": "b", "axis_index_groups": [[0, 3], [2, 1]]}
    traded = lax.all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **groups)
    return lax.psum(x, **groups) + lax.all_gather(x, **groups)[0] * 3 + traded * 5


def own_index(x):
    i = lax.axis_index("b")
    y = lax.dynamic_update_slice_in_dim(x, lax.dynamic_slice_in_dim(x, i, 2) * 2, 3 * i, 0)
    y = lax.pad(y[1:], x[0, 0], [(1, 0, 0), (0, 0, 0)])
    y += jax.random.uniform(jax.random.fold_in(jax.random.key(0), i), y.shape)
    y = lax.cond(i % 2 == 0, jnp.sin, jnp.cos, y)
    y = lax.fori_loop(0, 3, lambda _, carry: carry / 2 + y, jnp.zeros_like(y))
    return lax.fori_loop(0, i, lambda _, carry: carry + 1, y)


def local_work(x):
    order = jnp.argsort(x[:, 0])
    y = jnp.cumsum(x[order], 0).at[order[:2]].add(1) @ (x.T @ x)
    y += lax.conv(x[None, None], x[None, None, :3, :1], (1, 1), "SAME")[0, 0]
    y += lax.conv(x[None, None], jnp.ones((1, 1, 2, 2)), (1, 1), "SAME")[0, 0]
    return y[::-1] + jnp.fft.fft(x, axis=0).real + lax.top_k(x.T, 2)[0].sum()


def shard_mapped(function, takes, gives, **options):
    mapped = jax.shard_map(function, mesh=MESH, in_specs=takes, out_specs=gives, check_vma=False, **options)
    return jax.jit(mapped, in_shardings=NamedSharding(MESH, takes)).lower(X)


@pytest.mark.parametrize("function", [collectives, uneven_groups, own_index, local_work])
def test_shard_map_computes_what_xla_does(function):
    lowered = shard_mapped(function, P("a", "b"), P("a", "b"))
    expected = lowered.compile()(X)
    assert_close(dt.read_stablehlo(generic_text(lowered)).run(X), expected)
    assert_close(dt.partition(dt.read_stablehlo(lowered.as_text())).run(X), expected)


@pytest.mark.parametrize(
    ("function", "gives", "wire_bytes"),
    [
        (lambda x: x * lax.axis_index("b"), P("b"), 0),
        (lambda x: lax.psum(x, "b"), P(), 2 * 3 / 4 * 128),
        (lambda x: lax.all_gather(x, "b", tiled=True), P(), 3 * 128),
        (lambda x: lax.ppermute(x, "b", [(i, (i + 1) % 4) for i in range(4)]), P("b"), 128),
    ],
)
def test_shard_map_sends_no_more_than_it_was_written_to(function, gives, wire_bytes):
    lowered = shard_mapped(function, P("b"), gives)
    program = dt.partition(dt.read_stablehlo(lowered.as_text()))
    assert_close(program.run(X), lowered.compile()(X))
    assert program.cost.wire_bytes <= wire_bytes


def test_a_shard_map_on_one_device_needs_no_region():
    def function(x):
        x = lax.psum(x, "z") + lax.axis_index("z") + lax.ppermute(x, "z", [(0, 0)]) + lax.ppermute(x + 1, "z", [])
        x = lax.psum_scatter(lax.all_gather(x, "z", tiled=True), "z", tiled=True)
        return lax.all_to_all(x, "z", 0, 1, tiled=True)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "z")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("z"), out_specs=P("z"))
    lowered = jax.jit(mapped, in_shardings=NamedSharding(mesh, P("z"))).lower(X)
    assert "manual_computation" not in lowered.as_text()
    assert_close(dt.partition(dt.read_stablehlo(lowered.as_text())).run(X), lowered.compile()(X))
    for several in ("num_partitions", "num_replicas"):
        with pytest.raises(dt.DTensorError, match="per-device code"):
            dt.partition(dt.read_stablehlo(lowered.as_text().replace(f"{several} = 1", f"{several} = 4")))


def test_shard_map_over_some_axes():
    def function(x):
        return lax.psum(lax.with_sharding_constraint(x * x, P(None, "b")), "a")

    with jax.set_mesh(MESH):
        lowered = shard_mapped(function, P("a"), P(), axis_names={"a"})
    assert_close(dt.partition(dt.read_stablehlo(lowered.as_text())).run(X), X[:8] ** 2 + X[8:] ** 2)


def test_nested_shard_maps():
    def inner(x):
        return lax.psum(x * lax.axis_index("b"), "b") + lax.pmax(lax.psum(x, "b"), "a")

    def outer(x):
        rows = jax.shard_map(inner, in_specs=P(None, "b"), out_specs=P(), axis_names={"b"}, check_vma=False)(x)
        return lax.psum(rows * lax.axis_index("a"), "a")

    with jax.set_mesh(MESH):
        lowered = shard_mapped(outer, P("a"), P(), axis_names={"a"})
    blocks = X.reshape(2, 8, 4, 2)
    expected = np.einsum("rbc,b->rc", blocks[1], np.arange(4, dtype=X.dtype)) + blocks.sum(2).max(0)
    assert_close(dt.partition(dt.read_stablehlo(lowered.as_text())).run(X), expected)


def test_shard_map_with_an_unreduced_result():
    def product(x, w):
        return lax.pcast(x @ w, "b", to="unreduced")

    def function(x, w):
        return jax.sharding.reshard(jax.shard_map(product, out_specs=P("a", unreduced={"b"}))(x, w), P("a"))

    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)):
        text = jax.jit(function).lower(jax.device_put(X, P("a", "b")), jax.device_put(X[:8], P("b"))).as_text()
    program = dt.partition(dt.read_stablehlo(text))
    assert_close(program.run(X, X[:8]), X @ X[:8])
    assert program.cost.wire_bytes == 2 * 3 / 4 * X.nbytes / 2
