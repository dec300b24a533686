"""Runs a graph as it stands, on one device: the reference for every sharded run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.backends.arguments import as_array, flat_arguments
from dtensor.backends.interpreter import Interpreter, Observer
from dtensor.backends.local import LocalFabric
from dtensor.backends.room import require_room_for_results
from dtensor.backends.stateful import cells_for
from dtensor.ir.graph import Graph
from dtensor.passes.rewriting.refine import refine
from layouts import Array


def evaluate(graph: Graph, arguments: Sequence[Any], observer: Observer | None = None) -> list[Array]:
    """The flat results for one argument per input."""
    require_room_for_results(graph.body)
    with cells_for(graph, arguments) as handles:
        inputs = enumerate(zip(arguments, graph.inputs, strict=True))
        arrays = [[handles[i] if i in handles else as_array(argument, x)] for i, (argument, x) in inputs]
        results = Interpreter(LocalFabric(1), graph.functions, observer).run(graph.body, arrays)
    return [owned(shards[0]) for shards in results]


def run_unsharded(graph: Graph, args: Sequence[Any]) -> Any:
    arguments = flat_arguments(graph, args)
    inputs = zip(graph.inputs, arguments, strict=True)
    if shapes := {x.name: np.shape(argument) for x, argument in inputs if not x.type.is_static}:
        graph = refine(graph, shapes)
    return graph.out_tree.unflatten(evaluate(graph, arguments))


def owned(array: Array) -> Array:
    """Kernels may return read-only views of constants and broadcasts; users get arrays they can write to."""
    return array if array.flags.writeable else np.array(array)
