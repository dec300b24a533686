"""Checks the arguments of a run against a graph's inputs, and makes seeded ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dtensor.backends.room import require_room
from dtensor.ir.aliases import is_handle
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Value
from dtensor.variable import Variable
from expanders.core.emitter import Operand
from layouts import Array, DTensorError, TensorType
from layouts.types import DType, as_ndarray, kind_of


def flat_arguments(graph: Graph, args: Sequence[Any]) -> list[Any]:
    """One argument for each input, bound ones too."""
    leaves = graph.in_tree.flatten(args)
    if not graph.bound:
        return leaves
    given = iter(leaves)
    return [graph.bound[x.name] if x.name in graph.bound else next(given) for x in graph.inputs]


def as_array(argument: Any, value: Value) -> Array:
    """`argument` as an array of the input's type. A cast may round Python floats, and must change nothing else."""
    if hasattr(argument, "__torch_function__"):  # NumPy refuses bfloat16 tensors, and those that need gradients
        from dtensor.frontends.torch.tensors import as_numpy

        argument = as_numpy(argument)
    array = as_ndarray(argument)
    if array.shape == value.shape:
        array = cast_exactly(array, value.dtype, _is_python_float(argument) and kind_of(value.dtype) in "fc")
    require_type(array, value.name, value.type)
    return array


def _is_python_float(argument: Any) -> bool:
    """Or nested lists of them, whose float64 the user never chose."""
    while type(argument) in (list, tuple) and argument:
        argument = argument[0]
    return type(argument) is float


def cast_exactly(array: Array, dtype: DType, may_round: bool = False) -> Array:
    """`array` in `dtype`, or as it is if that would change an element."""
    if (
        array.dtype == dtype
        or array.dtype.kind in "OSU"
        or array.dtype.names
        or (array.dtype.kind == "c" and kind_of(dtype) != "c")
    ):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if may_round:
            return cast
        is_same = (cast == array) | ((cast != cast) & (array != array))
        if array.dtype.kind in "iu":  # `==` rounds an int64 to compare it with a float
            is_same &= cast.real.astype(array.dtype) == array
        return cast if is_same.all() else array


def require_type(array: Array | Operand, name: str, wanted: TensorType) -> None:
    if array.shape != wanted.shape or array.dtype != wanted.dtype:
        raise DTensorError(
            f"the input {name} is {wanted}, but was given {array.dtype}{list(array.shape)}",
            "Pass an array of that shape."
            if array.shape != wanted.shape
            else f"Cast it with .astype({wanted.dtype.name!r}).",
        )


def sample_array(tensor: TensorType, rng: np.random.Generator) -> Array:
    """Floats are positive and small, so that roots, logarithms and deep products stay finite."""
    if not tensor.is_static:
        raise DTensorError(f"an input is {tensor}", "Give its sizes with shapes= or --shape.")
    kind = kind_of(tensor.dtype)
    if kind in "biu":
        return np.asarray(rng.integers(0, 2 if kind == "b" else 8, tensor.shape)).astype(tensor.dtype)
    values = rng.random(tensor.shape) ** 4 + 1e-3
    if kind == "c":
        values = values + 1j * rng.random(tensor.shape)
    return np.asarray(values * 4 / max(4, tensor.shape[-1] if tensor.rank > 1 else 1)).astype(tensor.dtype)


def sample_inputs(graph: Graph, seed: int) -> list[Any]:
    require_room(sum(x.type.nbytes for x in graph.inputs if x.name not in graph.bound), "the inputs")
    rng = np.random.default_rng(seed)
    arrays = {x: sample_array(x.type, rng) for x in graph.inputs if x.name not in graph.bound}
    return [Variable.of(array) if is_handle(x) else array for x, array in arrays.items()]
