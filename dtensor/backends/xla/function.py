"""dt.jit: a JAX function that dtensor partitions, with jax.Arrays in and out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

from dtensor.backends.xla.gradients import differentiable, pullback
from dtensor.backends.xla.keys import as_bits, as_keys, is_opaque
from dtensor.backends.xla.primitive import PerDevice, unsupported
from dtensor.backends.xla.shardings import explicit_part, layout_of, partition_spec
from dtensor.backends.xla.tracing import trace
from dtensor.ir.graph import Graph, Output
from dtensor.ir.ops import Value
from dtensor.passes.planning.propagate import partition
from dtensor.program import Program
from layouts import DTensorError, Layout, Mesh, Shape

_JAX_OPTIONS = {"static_argnums", "static_argnames", "donate_argnums", "donate_argnames"}
_BIND = "Bind a static argument with functools.partial before dt.jit."
_SETTINGS = jax.jit(lambda: 0)
"""JAX traces this again, to a new jaxpr, exactly when a setting that affects tracing has changed."""


class _Compiled(NamedTuple):
    program: Program
    run: Callable[..., Any]
    out_tree: Any


class PartitionedFunction:
    """Plans once for each set of argument types, shardings and JAX settings."""

    def __init__(self, function: Callable[..., Any], takes: Any, gives: Any, options: Mapping[str, Any]) -> None:
        if missing := options.keys() & _JAX_OPTIONS:
            raise DTensorError(f"dt.jit has no {min(missing)}", f"Leave it out. {_BIND}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._takes, self._gives, self._options = function, takes, gives, options
        self._has_specs = any(isinstance(x, PartitionSpec) for x in jax.tree.leaves((takes, gives)))
        self._known: dict[object, _Compiled] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, compiled = self._compiled(args, kwargs)
        try:
            return as_keys(jax.tree.unflatten(compiled.out_tree, compiled.run(*leaves)))
        except TypeError as error:
            if "forward-mode" in str(error):  # JAX's refusal of the custom_vjp, which the user never wrote
                raise unsupported("forward-mode differentiation") from None
            raise

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def program(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program that these arguments run, for its cost, collectives and plan."""
        return self._compiled(args, kwargs)[1].program

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], _Compiled]:
        leaves, tree = jax.tree.flatten((args, kwargs))
        if any(map(is_opaque, leaves)):
            return self._compiled(as_bits(args), as_bits(kwargs))
        types, own = tuple(map(_type_of, leaves)), tuple(map(_own_sharding, leaves))
        mesh = _context_mesh() if self._has_specs else None
        key = (tree, types, own, mesh, _SETTINGS.trace().jaxpr)
        if key not in self._known:
            takes, gives = jax.tree.map(
                lambda x: NamedSharding(mesh, x) if mesh and isinstance(x, PartitionSpec) else x,
                (self._takes, self._gives),
            )
            given = _per_leaf(takes, args, "in_shardings") + [None] * len(jax.tree.leaves(kwargs))
            self._known[key] = self._compile(tree, types, [a or b for a, b in zip(given, own, strict=True)], gives)
        return leaves, self._known[key]

    def _compile(self, tree: Any, types: Sequence[Any], takes: list[Any], out_shardings: Any) -> _Compiled:
        def flat(*leaves: Any) -> Any:
            args, kwargs = as_keys(jax.tree.unflatten(tree, leaves))
            return as_bits(self._function(*args, **kwargs))

        flat.__name__ = getattr(self._function, "__name__", "main")
        jax_mesh = _one_mesh([*takes, *jax.tree.leaves(out_shardings)])
        traced, graph = trace(flat, types, jax_mesh)
        gives = _per_leaf(out_shardings, traced.out_info, "out_shardings")
        graph.mesh = mesh = Mesh(jax_mesh.shape)
        if len(graph.inputs) > len(takes):
            raise DTensorError(
                "the function closes over a Ref, or a value that JAX is tracing", "Pass its array as an argument."
            )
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
        pull = functools.partial(pullback, jaxpr_as_fun(traced.jaxpr))  # tracing again could give another function
        body = PerDevice(program, [t.weak_type for t in traced.jaxpr.out_avals])
        run = differentiable(
            _on_mesh(body, jax_mesh, ins, outs), PartitionedFunction(pull, (ins, ins, outs), ins, self._options)
        )
        return _Compiled(program, jax.jit(run, out_shardings=outs), jax.tree.structure(traced.out_info))


def _on_mesh(body: PerDevice, mesh: Any, ins: list[Any], outs: list[Any]) -> Callable[..., Any]:
    takes, gives = tuple(x.spec for x in ins), [x.spec for x in outs]
    manual: Callable[..., Any] = jax.shard_map(body, mesh=mesh, in_specs=takes, out_specs=gives, check_vma=False)
    if not mesh.explicit_axes:
        return manual
    return lambda *arrays: manual(*map(jax.reshard, arrays, map(explicit_part, ins)))


def _borders(graph: Graph) -> list[Value | Output]:
    return [*graph.inputs, *graph.outputs]


def _type_of(x: Any) -> Any:
    try:
        if isinstance(found := jax.typeof(x), jax.core.ShapedArray):
            return found
    except (TypeError, OverflowError) as error:
        raise DTensorError(f"JAX cannot trace an argument ({error})", _BIND) from None
    raise DTensorError(f"an argument is a {found}", "Pass an array, and return its new value.")


def _context_mesh() -> Any:
    with contextlib.suppress(ValueError):  # inside jax.jit, JAX knows only the shape of the mesh
        if not (mesh := jax.sharding.get_mesh()).empty:
            return mesh
    raise DTensorError(
        "a PartitionSpec names no mesh",
        "Give a NamedSharding, or call the function under jax.set_mesh, outside jax.jit.",
    )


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
        if program.is_divided or program.mesh is not graph.mesh:
            raise DTensorError(
                f"the function puts an array on a mesh other than {graph.mesh}, where its arguments lie",
                "Use that mesh in every shard_map and sharding constraint.",
            )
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
