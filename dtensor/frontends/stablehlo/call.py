"""call_module: a StableHLO module as a step of another graph."""

from __future__ import annotations

import re
from collections.abc import Sequence

import ml_dtypes
from numpy.typing import DTypeLike

from dtensor.frontends.stablehlo.module import read_unrefined
from dtensor.ir.builder import Builder
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Value
from dtensor.ir.verifier import compatible
from dtensor.passes.rewriting.refine import Refiner
from expanders.core.signature import require
from layouts import DTensorError, TensorType

Shapes = Sequence[Sequence[int | None]]
_DIMENSION_TYPES = (TensorType((), "int32"), TensorType((), "int64"))


def call_module(
    builder: Builder,
    text: str,
    *values: Value,
    dim_args_spec: Sequence[str] = (),
    Sout: Shapes | None = None,
    Tout: Sequence[DTypeLike] | None = None,
) -> list[Value]:
    """Append the ops of the module's `main`, refined for the shapes of `values`, and return its results.

    Each "ARG.AXIS" of `dim_args_spec` fills one leading argument of `main` with that size of `values[ARG]`.
    The results must have the shapes `Sout`, where None or -1 is any size, and the dtypes `Tout`.
    """
    require(isinstance(text, str), f"the module is {type(text).__name__}, not text", "Pass Exported.mlir_module().")
    require(not isinstance(dim_args_spec, str), "dim_args_spec is a string", 'Give a list, such as ["0.1"].')
    if Sout is not None and Tout is not None and len(Sout) != len(Tout):
        raise DTensorError(f"Sout has {len(Sout)} entries and Tout has {len(Tout)}", "Give one each for every result.")
    module, location = read_unrefined(text, "<module>"), builder.location
    module.verify()
    arguments = _arguments(builder, module, values, dim_args_spec)
    builder.mesh = builder.mesh or module.mesh

    def annotated(name: str, x: Value) -> Value:
        return builder.relayout(x, module.annotations[name]) if name in module.annotations else x

    bound = {x: annotated(x.name, given) for x, given in zip(module.inputs, arguments, strict=True)}
    results = Refiner(builder, module.functions).inline(module.body, bound)
    builder.location = location
    _check_results(results, Sout, Tout)
    return [annotated(f"out{i}", x) for i, x in enumerate(results)]


def _arguments(builder: Builder, module: Graph, values: Sequence[Value], specs: Sequence[str]) -> list[Value]:
    wanted = module.inputs
    require(
        len(wanted) == len(specs) + len(values),
        f"@main takes {len(wanted)} arguments, but is given {len(specs)} dimensions and {len(values)} arrays",
        "Pass one entry of dim_args_spec for each leading dimension argument, and an array for each other.",
    )
    for i, (x, parameter) in enumerate(zip(values, wanted[len(specs) :], strict=True)):
        problem = f"argument {i} is {x.type}, but @main takes {parameter.type}"
        require(compatible(x.type, parameter.type), problem, "Convert or reshape it first.")
    return [*(_dimension(builder, spec, x, values) for spec, x in zip(specs, wanted, strict=False)), *values]


def _dimension(builder: Builder, spec: str, parameter: Value, values: Sequence[Value]) -> Value:
    match = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", spec) if isinstance(spec, str) else None
    if not match:
        raise DTensorError(f"{spec!r} in dim_args_spec is malformed", 'Write "ARG.AXIS", such as "0.1".')
    argument, axis = int(match[1]), int(match[2])
    require(argument < len(values), f"{spec!r} names argument {argument} of {len(values)}", "Count arrays from 0.")
    source = values[argument]
    require(axis < source.rank, f"{spec!r} names axis {axis} of {source.type}", "Count axes from 0.")
    require(
        parameter.type in _DIMENSION_TYPES,
        f"{spec!r} fills {parameter} of @main, which is not an i32 or i64 scalar",
        "Dimension arguments come first.",
    )
    require(
        source.shape[axis] <= ml_dtypes.iinfo(parameter.dtype).max,
        f"the size {source.shape[axis]} for {spec!r} overflows {parameter.dtype}",
        "Export the module with 64-bit dimension arguments.",
    )
    return builder.constant(source.shape[axis], parameter.dtype)


def _check_results(results: list[Value], shapes: Shapes | None, dtypes: Sequence[DTypeLike] | None) -> None:
    for name, given in (("Sout", shapes), ("Tout", dtypes)):
        if given is not None and len(given) != len(results):
            raise DTensorError(f"@main has {len(results)} results, but {name} has {len(given)}", "Give one for each.")
    for i, x in enumerate(results):
        wanted = TensorType(shapes[i] if shapes else x.shape, dtypes[i] if dtypes else x.dtype)
        require(compatible(x.type, wanted), f"result {i} of @main is {x.type}, not {wanted}", "Correct Sout or Tout.")
