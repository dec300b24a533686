"""dt.jit, shardings, and the XLA engine across processes."""

import functools
import socket
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dtensor as dt
from layouts.shards import block_of
from tests.engine_support import finish, start


def shuffled_mesh(axis_type=AxisType.Auto):
    devices = np.array(jax.devices())[[3, 1, 0, 2, 7, 6, 5, 4]].reshape(2, 4)
    return jax.sharding.Mesh(devices, ("a", "b"), axis_types=(axis_type,) * 2)


@pytest.mark.parametrize("spec", [P(), P("b"), P(None, ("b", "a")), P("a", "b")], ids=str)
def test_layouts_give_each_device_the_block_that_jax_does(spec):
    sharding = NamedSharding(shuffled_mesh(), spec)
    layout = dt.from_named_sharding(sharding, 2)
    assert dt.to_named_sharding(layout).is_equivalent_to(sharding, 2)
    for device, index in sharding.devices_indices_map((8, 16)).items():
        ours = block_of(layout, (8, 16), layout.mesh.devices.index(device.id))
        assert ours == tuple(slice(*part.indices(n)[:2]) for part, n in zip(index, (8, 16), strict=True))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_jit_is_a_drop_in(axis_type):
    def function(fields, *, scale):
        u = fields["u"]
        return {"spectrum": jnp.fft.fft(u, axis=1) * scale, "rest": (jnp.cumsum(u, 0), u.reshape(2, 4, 16).sum(2))}

    u = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    rows = NamedSharding(shuffled_mesh(axis_type), P(("b", "a")))
    ours, fields = dt.jit(function), {"u": jax.device_put(u, rows)}
    result = ours(fields, scale=2.0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), result, function({"u": u}, scale=2.0))
    assert result["spectrum"].sharding.is_equivalent_to(rows, 2)
    assert ours.program(fields, scale=3.0) is ours.program(fields, scale=2.0)
    assert ours.program(fields, scale=2.0).cost.wire_bytes < u.nbytes


def test_jit_takes_shardings_and_nests_in_jax_jit():
    rows, columns = (NamedSharding(shuffled_mesh(), spec) for spec in (P("b"), P(None, "a")))
    transform = dt.jit(jnp.fft.fft, in_shardings=rows, out_shardings=columns)
    u = np.random.default_rng(0).standard_normal((8, 16), np.float32)
    assert transform(u).sharding.is_equivalent_to(columns, 2)
    np.testing.assert_allclose(jax.jit(lambda x: transform(2 * x) + 1)(u), np.fft.fft(2 * u) + 1, atol=1e-4)
    assert not dt.jit(jnp.fft.fft, in_shardings=[rows]).program(u).collectives


def test_jit_passes_random_keys():
    def noisy(x, key):
        key, own = jax.random.split(key)
        return x + jax.random.uniform(own, x.shape), key

    u = jax.device_put(np.zeros((8, 2), np.float32), NamedSharding(shuffled_mesh(), P("b")))
    (got, key), (want, same) = (f(u, jax.random.key(0)) for f in (dt.jit(noisy), noisy))
    np.testing.assert_array_equal(got, want)
    assert key == same


def test_jit_differentiates():
    rows = NamedSharding(shuffled_mesh(), P("b"))

    def function(x, steps):
        return jnp.cumsum(jnp.sin(x), 0) * steps, steps + 1

    u, ours = jnp.arange(16.0).reshape(8, 2), dt.jit(function, in_shardings=(rows, None))
    got, want = (jax.grad(lambda x, f=f: (f(x, 3)[0] ** 2).sum())(u) for f in (ours, function))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        jnp.linalg.inv,
        jnp.linalg.eigvalsh,
        lambda x: jax.lax.platform_dependent(x, cpu=lambda x: x + 1, default=lambda x: x + 100),
    ],
)
def test_jit_lowers_for_the_real_platform_where_it_must(function):
    u = jax.device_put(np.eye(4, dtype=np.float32) + 0.25, NamedSharding(shuffled_mesh(), P("b")))
    np.testing.assert_allclose(dt.jit(function)(u), function(np.asarray(u)), atol=1e-5)


def test_jit_differentiates_the_function_as_it_was_traced():
    rng = np.random.default_rng(0)
    ours = dt.jit(lambda x: x @ rng.standard_normal(8, np.float32), in_shardings=NamedSharding(shuffled_mesh(), P("b")))
    value, gradient = jax.value_and_grad(ours)(jnp.ones(8, np.float32))
    np.testing.assert_allclose(gradient.sum(), value, rtol=1e-5)


def test_jit_differentiates_twice():
    ours = dt.jit(lambda x: jnp.sin(x).sum(), in_shardings=NamedSharding(shuffled_mesh(), P("b")))
    u = jnp.arange(8.0)
    np.testing.assert_allclose(jax.grad(lambda x: jax.grad(ours)(x).sum())(u), -np.sin(u), atol=1e-6)


def test_jit_plans_again_when_a_setting_of_jax_changes():
    def noisy(x):
        return x + jax.random.uniform(jax.random.key(0), x.shape, x.dtype)

    u, ours = jax.device_put(np.zeros(8, np.float32), NamedSharding(shuffled_mesh(), P("b"))), dt.jit(noisy)
    first = ours.program(u)
    with jax.threefry_partitionable(False):
        np.testing.assert_array_equal(ours(u), noisy(u))
    np.testing.assert_array_equal(ours(u), noisy(u))
    assert ours.program(u) is first


@pytest.mark.parametrize(
    "loss",
    [
        lambda jit, x: jit(lambda a: (a.sum(), jnp.sqrt(a)))(x)[0],
        lambda jit, x: jit(lambda a, b: (a * jax.lax.stop_gradient(b)).sum())(x, jnp.sqrt(x)),
        lambda jit, x: jit(lambda a, b: a @ jax.lax.while_loop(lambda c: c[0] < 9, jnp.exp, b))(x, jnp.ones(8)),
    ],
    ids=["unused result", "unused argument", "fixed argument"],
)
def test_jit_differentiates_only_what_takes_part(loss):
    ours = functools.partial(dt.jit, in_shardings=NamedSharding(shuffled_mesh(), P("b")))
    got, want = (jax.grad(functools.partial(loss, jit))(jnp.arange(8.0)) for jit in (ours, jax.jit))
    np.testing.assert_allclose(got, want, rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize("other", [AxisType.Explicit, AxisType.Auto])
def test_jit_keeps_explicit_shardings_in_types(other):
    def function(x, scale):
        x = jax.lax.with_sharding_constraint(jnp.sin(x), P("a") if other is AxisType.Explicit else P(None, "b"))
        centred = jax.shard_map(lambda v: v - v.mean(), out_specs=P("a"), axis_names={"a"})(x)
        return jax.reshard(centred * scale, P(None, "a"))

    mesh = jax.make_mesh((2, 4), ("a", "b"), (AxisType.Explicit, other))
    rows, rng = NamedSharding(mesh, P("a")), np.random.default_rng(0)
    args = jax.device_put(rng.standard_normal((8, 4), np.float32), rows), rng.standard_normal((8, 4), np.float32)
    both = dt.jit(function, in_shardings=(rows, None)), jax.jit(function)
    with jax.set_mesh(mesh):
        got, want = ((f(*args), *jax.grad(lambda xs, f=f: (f(*xs) ** 2).sum())(args)) for f in both)
    assert list(map(jax.typeof, got[:2])) == list(map(jax.typeof, want[:2]))
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, atol=1e-5)


def test_a_shard_map_may_use_another_view_of_the_devices():
    mesh = shuffled_mesh()
    line = jax.sharding.Mesh(mesh.devices.ravel(), ("c",))
    function = jax.shard_map(
        lambda v: v.cumsum() + jax.lax.axis_index("c"), mesh=line, in_specs=P("c"), out_specs=P("c")
    )
    u = jax.device_put(np.arange(16, dtype=np.float32), NamedSharding(mesh, P("b")))
    np.testing.assert_array_equal(dt.jit(function)(u), jax.jit(function)(u))


def test_explicit_shardings_leave_the_plan_open():
    mesh = shuffled_mesh(AxisType.Explicit)
    u = jax.device_put(np.ones((8, 4), np.float32), NamedSharding(mesh, P("b")))
    with jax.set_mesh(mesh):
        for function, moves in ((lambda x: x + jnp.ones(x.shape), 0), (lambda x: jax.reshard(x, P()) + x, 1)):
            program = dt.jit(function).program(u)
            assert sum(op.kind == "relayout" for op in program.graph.body.walk()) == moves


def test_results_have_the_types_that_jax_gives():
    def function(x, steps):
        return steps + 97, 0.1, jax.grad(lambda n: (x * n).sum(), allow_int=True)(steps)

    u = jax.device_put(np.ones(8, np.float32), NamedSharding(shuffled_mesh(), P("b")))
    for count, rate, tangent in (jax.jit(function)(u, 3), dt.jit(function)(u, 3)):
        assert count + jnp.int8(100) == -56 and (rate * jnp.bfloat16(3)).dtype == jnp.bfloat16
        assert tangent.dtype == jax.dtypes.float0


def test_a_64_bit_array_stays_so_where_x64_is_off():
    with jax.enable_x64(True):
        u = jax.device_put(np.arange(8) / 3, NamedSharding(shuffled_mesh(), P("b")))
    np.testing.assert_array_equal(dt.jit(jax.lax.neg)(u), jax.jit(jax.lax.neg)(u), strict=True)


def test_jit_decorates_a_method():
    class Layer(NamedTuple):
        weight: jax.Array

        @dt.jit
        def apply(self, x):
            return x * self.weight

    u = jax.device_put(np.arange(8, dtype=np.float32), NamedSharding(shuffled_mesh(), P("b")))
    np.testing.assert_array_equal(Layer(u).apply(u), np.arange(8) ** 2)


def test_what_jax_cannot_hold_is_refused():
    rows = NamedSharding(shuffled_mesh(), P("b"))
    cube = NamedSharding(jax.sharding.Mesh(rows.mesh.devices.reshape(2, 2, 2), ("p", "q", "r")), P("p"))
    sine, u = dt.jit(jnp.sin, in_shardings=rows), jnp.ones(8)
    for action, words in (
        (lambda: dt.jit(jnp.sum, static_argnums=1), "functools.partial"),
        (lambda: sine("text"), "functools.partial"),
        (lambda: sine(jax.new_ref(u)), "is a Ref"),
        (lambda: jax.jacrev(sine)(u), "no vmap"),
        (lambda: jax.jvp(sine, (u,), (u,)), "no forward-mode"),
        (lambda: dt.jit(lambda x: jax.lax.with_sharding_constraint(x, cube), rows)(u), "a mesh other than"),
        (lambda: dt.jit(jnp.sin)(np.ones(4)), "0 meshes"),
        (lambda: dt.jit(jnp.sin, in_shardings=rows)(np.ones(6)), "does not divide"),
        (lambda: dt.jit(jnp.sin, in_shardings=(rows, rows))(np.ones(4)), "does not nest"),
        (lambda: jax.jit(lambda w: dt.jit(lambda x: x - w, in_shardings=rows)(np.ones(4)))(2.0), "closes over"),
        (lambda: dt.to_named_sharding(dt.Layout(["x:(1)2"], dt.Mesh({"x": 4}))), "whole mesh axes"),
        (lambda: dt.from_named_sharding(rows, 0), "0 dimensions"),
        (
            lambda: dt.from_named_sharding(NamedSharding(shuffled_mesh(AxisType.Explicit), P(reduced={"a"})), 1),
            "reduced",
        ),
    ):
        with pytest.raises(dt.DTensorError, match=words):
            action()


TWO_PROCESSES = """
import functools, sys
import jax, numpy as np
from jaxlib import _jax
from jax.experimental.multihost_utils import process_allgather
import dtensor as dt
from tests.engine_support import mlp, mlp_case

# JAX has no setting that keeps gloo on loopback.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
mesh = dt.Mesh({"data": 2, "model": 2}, devices=[0, 2, 3, 1])
program, args = mlp_case(mesh)
result = program.run(*args, engine="xla", sharded=True)
dt.save_checkpoint("saved", {"y": result})
restored = dt.load_checkpoint("saved", {"y": dt.Layout([None, "data"], mesh)}, "xla")["y"]
np.testing.assert_allclose(restored, mlp(*args), atol=1e-5)

x, sharding = np.arange(8, dtype="f4"), dt.to_named_sharding(dt.Layout([("data", "model")], mesh))
totals = dt.jit(jax.numpy.cumsum)(jax.make_array_from_callback(x.shape, sharding, x.__getitem__))
np.testing.assert_array_equal(process_allgather(totals, tiled=True), x.cumsum())
"""


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [start([sys.executable, "-c", TWO_PROCESSES, address, i], 2, tmp_path) for i in range(2)]
    try:
        for status, output in map(finish, processes):
            assert status == 0, output
    finally:
        processes[1].kill()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_partition_specs_take_the_mesh_of_each_call(axis_type):
    x = np.arange(32, dtype=np.float32).reshape(8, 4)
    doubled = dt.jit(lambda x: 2 * x, in_shardings=P("a"), out_shardings=P("a"))
    for mesh in shuffled_mesh(axis_type), jax.make_mesh((2, 4), ("a", "b"), (axis_type,) * 2):
        with jax.set_mesh(mesh):
            y = doubled(x)
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, P("a")), 2)
        np.testing.assert_array_equal(y, 2 * x)
    with pytest.raises(dt.DTensorError, match="names no mesh"):
        doubled(x)
