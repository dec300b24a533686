"""From a JAX function to its jaxpr and its graph."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.sharding import NamedSharding, PartitionSpec

from dtensor.frontends.stablehlo import read_stablehlo
from dtensor.ir.graph import Graph

_ASKED_FOR = re.compile(r'["/](reshard|sharding_constraint|device_put)"')


def trace(function: Callable[..., Any], types: Sequence[Any], mesh: Any) -> tuple[Any, Graph]:
    """Types keep their explicit shardings, from which a shard_map can take its blocks, and those fix the results'.

    JAX's rules for them refuse an op whose result could lie in several ways. The planner needs no such rules.
    """

    def with_specs(specs: Sequence[Any], fixes_results: bool) -> tuple[Any, Graph]:
        # Not ShapeDtypeStructs, which would narrow a 64-bit array where x64 is off.
        typed = [t.update(sharding=NamedSharding(mesh.abstract_mesh, x)) for t, x in zip(types, specs, strict=True)]
        shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
        traced = jax.jit(function, in_shardings=shardings, keep_unused=True).trace(*typed)
        graph = _graph_of(traced, mesh)
        kept = {x.name for x in graph.outputs if fixes_results}
        graph.annotations = {name: layout for name, layout in graph.annotations.items() if name in kept}
        return traced, graph

    try:
        return with_specs([t.sharding.spec for t in types], bool(mesh.explicit_axes))
    except Exception:
        if mesh.explicit_axes:
            with contextlib.suppress(Exception):
                traced, graph = with_specs([PartitionSpec()] * len(types), False)
                if "shard_map" not in str(traced.jaxpr):
                    return traced, graph
        raise


def _graph_of(traced: Any, mesh: Any) -> Graph:
    """The CPU lowering of some ops unrolls into loops. The TPU one is plain StableHLO, so it comes first."""

    def read(platforms: tuple[str] | None) -> Graph:
        lowered = traced.lower(lowering_platforms=platforms)
        if mesh.explicit_axes:
            _drop_implied_constraints(lowered.compiler_ir())
        return read_stablehlo(lowered.as_text(debug_info=True))

    if "platform_index" not in str(traced.jaxpr):  # or else the function itself asks where it runs
        with contextlib.suppress(NotImplementedError, ValueError):
            if not (graph := read(("tpu",))).unknown_ops:
                return graph
    return read(None)


def _drop_implied_constraints(module: Any) -> None:
    """JAX pins each op to the sharding in its type, which would leave the planner nothing to choose."""

    def visit(op: Any) -> Any:
        if op.name == "sdy.sharding_constraint" and not _ASKED_FOR.search(str(op.location)):
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
