"""What `dtensor run` needs: room in memory, and inputs and results in .npz files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.backends.room import require_room, require_room_for_devices
from dtensor.files import replacing
from dtensor.ir.aliases import is_handle
from dtensor.ir.graph import Graph
from dtensor.program import Program
from dtensor.storage.checkpoint import npy_dtype
from dtensor.storage.reading import open_inputs
from dtensor.variable import Variable
from layouts import Array, TensorType


def read_inputs(path: str, graph: Graph) -> list[Any]:
    """One argument for each input that is not bound. An array under the name of a bound one is bound in its place."""
    stored = open_inputs(path, {x.name: TensorType(x.shape, x.dtype) for x in graph.inputs}, graph.bound)
    arrays = {x: np.asarray(stored[x.name]) for x in graph.inputs if x.name in stored}
    arguments = {x.name: Variable.of(array) if is_handle(x) else array for x, array in arrays.items()}
    graph.bound.update({name: x for name, x in arguments.items() if name in graph.bound})
    return [x for name, x in arguments.items() if name not in graph.bound]


def write_results(path: str, results: Sequence[Array]) -> None:
    """Types that NumPy lacks are widened, which changes no value."""
    arrays: dict[str, Any] = {f"out{i}": np.asarray(x, npy_dtype(x.dtype)) for i, x in enumerate(results)}
    with replacing(path) as file:
        np.savez(file, **arrays)


def require_room_to_run(program: Program, engine: str) -> None:
    """Refuse a run that cannot fit before any input is made. The command holds inputs and results whole."""
    graph = program.graph
    require_room(sum(x.type.nbytes for x in (*graph.inputs, *graph.body.results)), "the inputs and results")
    if engine == "local":
        require_room_for_devices(program)
