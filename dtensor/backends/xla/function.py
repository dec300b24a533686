"""dt.jit: a JAX function that dtensor partitions, with jax.Arrays in and out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding

from dtensor.backends.xla.keys import as_bits, as_keys, is_key
from dtensor.backends.xla.primitive import PerDevice
from dtensor.backends.xla.shardings import layout_of, partition_spec
from dtensor.frontends.stablehlo import read_stablehlo
from dtensor.ir.graph import Graph, Output
from dtensor.ir.ops import Value
from dtensor.passes.planning.propagate import partition
from dtensor.program import Program
from layouts import DTensorError, Layout, Mesh, Shape

_SETTINGS = jax.jit(lambda: 0)
"""JAX traces this again, to a new jaxpr, exactly when a setting that affects tracing has changed."""


class _Compiled(NamedTuple):
    program: Program
    run: Callable[..., Any]
    out_tree: Any


class PartitionedFunction:
    """Plans once for each set of argument types, shardings and JAX settings."""

    def __init__(self, function: Callable[..., Any], takes: Any, gives: Any, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._takes, self._gives, self._options = function, takes, gives, options
        self._known: dict[object, _Compiled] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, compiled = self._compiled(args, kwargs)
        return as_keys(jax.tree.unflatten(compiled.out_tree, compiled.run(*leaves)))

    def program(self, *args: Any, **kwargs: Any) -> Program:
        """The program that these arguments run, for its cost, collectives and plan."""
        return self._compiled(args, kwargs)[1].program

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], _Compiled]:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if any(map(is_key, leaves)):
            return self._compiled(as_bits(args), as_bits(kwargs))
        types, own = tuple(map(jax.typeof, leaves)), tuple(map(_own_sharding, leaves))
        key = (tree, types, own, _SETTINGS.trace().jaxpr)
        if key not in self._known:
            given = _per_leaf(self._takes, args, "in_shardings") + [None] * len(jax.tree.leaves(kwargs))
            self._known[key] = self._compile(tree, types, [a or b for a, b in zip(given, own, strict=True)])
        return leaves, self._known[key]

    def _compile(self, tree: Any, types: Sequence[Any], takes: list[Any]) -> _Compiled:
        def flat(*leaves: Any) -> Any:
            args, kwargs = as_keys(jax.tree.unflatten(tree, leaves))
            return as_bits(self._function(*args, **kwargs))

        flat.__name__ = getattr(self._function, "__name__", "main")
        shapes = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
        traced = jax.jit(flat, keep_unused=True).trace(*shapes)
        results, out_tree = jax.tree.flatten(traced.out_info)
        gives = _per_leaf(self._gives, traced.out_info, "out_shardings")
        jax_mesh = _one_mesh([*takes, *gives])
        graph = _graph_of(traced)
        graph.mesh = mesh = Mesh(jax_mesh.shape)
        if len(graph.inputs) > len(takes):
            raise DTensorError("the function closes over a value that JAX is tracing", "Pass it as an argument.")
        for x, sharding in zip(_borders(graph), [*takes, *gives], strict=True):
            if sharding is not None:
                layout = layout_of(sharding, len(x.shape), mesh)
                if not layout.divides(x.shape):
                    raise DTensorError(
                        f"{layout} does not divide {x.name}, of shape {list(x.shape)}, as a jax.Array needs",
                        'Pad it, or use program.run(..., engine="xla"), which takes any sizes.',
                    )
                graph.annotate(x.name, layout)
        program = _with_plain_borders(graph, self._options)
        ins, outs = (
            [NamedSharding(jax_mesh, partition_spec(layout)) for layout in side]
            for side in (program.input_layouts, program.output_layouts)
        )
        pull = functools.partial(_pullback, jaxpr_as_fun(traced.jaxpr))  # tracing again could give another function
        pullback = PartitionedFunction(pull, (ins, _inexact(outs, results)), _inexact(ins, shapes), self._options)
        run = _differentiable(_on_mesh(program, jax_mesh, ins, outs), pullback)
        return _Compiled(program, jax.jit(run, out_shardings=outs), out_tree)


def _graph_of(traced: Any) -> Graph:
    """The CPU lowering of some ops unrolls into loops. The TPU one is plain StableHLO, so it comes first."""

    def read(platforms: tuple[str] | None) -> Graph:
        return read_stablehlo(traced.lower(lowering_platforms=platforms).as_text(debug_info=True))

    if "platform_index" not in str(traced.jaxpr):  # or else the function itself asks where it runs
        with contextlib.suppress(NotImplementedError, ValueError):
            if not (graph := read(("tpu",))).unknown_ops:
                return graph
    return read(None)


def _on_mesh(program: Program, mesh: Any, ins: list[Any], outs: list[Any]) -> Callable[..., Any]:
    takes, gives = tuple(x.spec for x in ins), [x.spec for x in outs]
    manual: Callable[..., Any] = jax.shard_map(
        PerDevice(program), mesh=mesh, in_specs=takes, out_specs=gives, check_vma=False
    )
    if jax.sharding.AxisType.Explicit not in mesh.axis_types:
        return manual
    return lambda *arrays: manual(*map(jax.reshard, arrays, ins))


def _pullback(function: Callable[..., Any], primals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """It recomputes what it needs."""
    _, pull = jax.vjp(lambda *xs: _inexact(function(*xs)), *primals)
    return _inexact(pull(cotangents))


def _differentiable(run: Callable[..., Any], pullback: PartitionedFunction) -> Any:
    def backward(primals: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(pullback(list(primals), _inexact(cotangents)))

    wrapped = jax.custom_vjp(lambda *arrays: run(*arrays))
    wrapped.defvjp(lambda *arrays: (wrapped(*arrays), arrays), backward)
    return wrapped


def _inexact(items: Sequence[Any], arrays: Sequence[Any] | None = None) -> list[Any]:
    """`items`, with None for each whose array has no gradient."""
    pairs = zip(items, items if arrays is None else arrays, strict=True)
    return [item if jnp.issubdtype(x.dtype, jnp.inexact) else None for item, x in pairs]


def _borders(graph: Graph) -> list[Value | Output]:
    return [*graph.inputs, *graph.outputs]


def _own_sharding(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        return None
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _per_leaf(prefix: Any, tree: Any, what: str) -> list[Any]:
    """A sharding, or None, for each leaf of `tree`, where one sharding may stand for a whole subtree."""
    if isinstance(prefix, list) and isinstance(tree, tuple):
        prefix = tuple(prefix)
    try:
        shardings, outline = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
        parts = zip(shardings, outline.flatten_up_to(tree), strict=True)
        return [sharding for sharding, part in parts for _ in jax.tree.leaves(part)]
    except ValueError as error:
        raise DTensorError(f"{what} does not nest as the function's values do ({error})", "Make them agree.") from None


def _one_mesh(shardings: Sequence[Any]) -> Any:
    meshes = {x.mesh for x in shardings if isinstance(x, NamedSharding)}
    if len(meshes) != 1:
        raise DTensorError(
            f"the arguments and results lie on {len(meshes)} meshes",
            "Give NamedShardings on one mesh, by jax.device_put or in_shardings. Inside jax.jit, use in_shardings.",
        )
    return meshes.pop()


def _with_plain_borders(graph: Graph, options: Mapping[str, Any]) -> Program:
    """A jax.Array has no sub-axes and no padding, so the plan is made again with any such border fixed without."""
    while True:
        program = partition(graph, **options)
        borders = zip(_borders(graph), [*program.input_layouts, *program.output_layouts], strict=True)
        changed = {x.name: plain for x, layout in borders if (plain := _plain(layout, x.shape)) is not layout}
        if not changed:
            return program
        for name, layout in changed.items():
            graph.annotate(name, layout)


def _plain(layout: Layout, shape: Shape) -> Layout:
    plain = layout.reduced()
    for d, axes in enumerate(layout.dims):
        if shape[d] % layout.counts[d] or not all(axis.is_whole for axis in axes):
            plain = plain.with_dim(d, ())
    return plain
