"""What `dtensor run` needs: room in memory, and inputs and results in .npz files."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.backends.arguments import as_array
from dtensor.backends.room import require_room, require_room_for_devices
from dtensor.files import replacing
from dtensor.ir.aliases import is_handle
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Value
from dtensor.program import Program
from dtensor.storage.checkpoint import npy_dtype
from dtensor.variable import Variable
from layouts import Array, DTensorError

_REMEDY = "Write it with np.savez(path, arg0=..., arg1=...), from arrays of numbers."


def read_inputs(path: str, graph: Graph) -> list[Any]:
    """One argument for each input that is not bound. Its key is its name, or `arg` and its position.

    An array under the name of a bound input is bound in its place.
    """
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _arguments(archive, graph)
    except DTensorError as error:
        raise error.at(path) from None
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise DTensorError(f"this cannot be read as an .npz file ({reason})", _REMEDY, path) from None


def _arguments(archive: Any, graph: Graph) -> list[Any]:
    arguments = []
    for i, x in enumerate(x for x in graph.inputs if x.name not in graph.bound):
        key = next((key for key in (x.name, f"arg{i}", f"arr_{i}") if key in archive), None)
        if key is None:
            raise DTensorError(f"there is no array for the input {x}; the keys are {archive.files[:8]}", _REMEDY)
        arguments.append(_argument(np.asarray(archive[key]), x))
    held = [x for x in graph.inputs if x.name in graph.bound and x.name in archive]
    graph.bound.update({x.name: _argument(np.asarray(archive[x.name]), x) for x in held})
    return arguments


def _argument(array: Array, x: Value) -> Any:
    # The format has no name for bfloat16 and the narrower types, so NumPy stores them as raw bytes.
    if array.dtype.kind == "V" and x.dtype.isbuiltin == 2 and array.itemsize == x.dtype.itemsize:
        array = array.view(x.dtype)
    array = as_array(array, x)
    return Variable.of(array) if is_handle(x) else array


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
