"""Runs a program on the engine that the user names."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dtensor.backends.arguments import as_array, flat_arguments, require_type
from dtensor.backends.divided import run_divided
from dtensor.backends.engine import Argument, Engine
from dtensor.backends.local import LOCAL
from dtensor.backends.mpi import mpi_engine
from dtensor.backends.stateful import run_stateful, with_own_variables
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.sharded import ShardedArray
from dtensor.storage.reading import FileArray
from layouts import DTensorError, Layout, Mesh, TensorType
from layouts.errors import did_you_mean

if TYPE_CHECKING:
    from dtensor.program import Program

ENGINES = ("local", "mpi", "xla")


def choose_engine(name: str | None, arguments: Sequence[Any], mesh: Mesh) -> Engine:
    """The engine called `name`. With no name: that of the first sharded argument, or else the embedded one."""
    if name is None:
        name = next((x.engine for x in arguments if type(x) is ShardedArray), "local")
    if name == "local":
        return LOCAL
    if name == "mpi":
        return mpi_engine(mesh)
    if name == "xla":
        from dtensor.backends.xla import xla_engine

        return xla_engine()
    raise DTensorError(f"there is no engine {name!r}", did_you_mean(str(name), ENGINES))


def run_program(program: Program, args: Sequence[Any], engine: str | None, sharded: bool = False) -> Any:
    if program.has_state or program.is_divided:
        results = run_sharded(program, flat_arguments(program.graph, args), engine)
        return program.graph.out_tree.unflatten(results if sharded else [result.numpy() for result in results])
    home, arguments = _prepared(program, flat_arguments(program.graph, args), engine)
    return program.graph.out_tree.unflatten((home.run if sharded else home.run_whole)(program, arguments))


def run_sharded(
    program: Program, arguments: Sequence[Any], engine: str | None, poisoned: bool = False
) -> list[ShardedArray]:
    """One argument, whole or sharded, for each input; the results stay in their shards."""
    if program.has_state:
        return run_stateful(program, arguments, engine, poisoned, run_sharded)
    if program.is_divided:
        return run_divided(program, arguments, engine, poisoned, run_sharded)
    home, checked = _prepared(program, arguments, engine)
    return home.run(program, checked, poisoned)


def bytes_sent(program: Program, args: Sequence[Any], engine: str | None) -> int:
    arguments = with_own_variables(flat_arguments(program.graph, args))
    home = choose_engine(engine, arguments, program.plain.mesh)
    run_sharded(program, arguments, home.name)
    if home.sent is None:
        raise DTensorError(f"the {home.name} engine does not count what it sends", 'Use "local" or "mpi".')
    return round(home.sent)


def _prepared(program: Program, arguments: Sequence[Any], engine: str | None) -> tuple[Engine, list[Argument]]:
    home = choose_engine(engine, arguments, program.mesh)
    checked = list(arguments)
    for i, (x, value) in enumerate(zip(arguments, program.graph.inputs, strict=True)):
        whole = value.type
        if type(x) is np.ndarray and x.shape == whole.shape and x.dtype is whole.dtype:
            continue
        layout = program.input_layouts[i]
        if type(x) is not ShardedArray or x.type is not whole or x.layout is not layout or x.home is not home:
            checked[i] = _fitted(x, value, layout, home)
    return home, checked


def _fitted(argument: Any, value: Value, layout: Layout, home: Engine) -> Argument:
    if isinstance(argument, ShardedArray):
        require_type(argument, value.name, value.type)
        return moved(argument, layout, home)
    if isinstance(argument, FileArray):
        stored: Any = argument.as_input(value.name, value.type)
        return home.place(stored, layout)
    return as_array(argument, value)


def moved(x: ShardedArray, layout: Layout, home: Engine) -> ShardedArray:
    """`x` in `layout` on `home`. Within one mesh and engine it travels by collectives."""
    if x.home is not home or x.layout.mesh is not layout.mesh or layout.partial:
        return x if x.home is home and x.layout is layout else home.place(x.numpy(), layout)
    return x if x.layout is layout else home.run(_relayout_program(x.type, x.layout, layout), [x])[0]


@functools.lru_cache(maxsize=256)
def _relayout_program(whole: TensorType, source: Layout, target: Layout) -> Program:
    from dtensor.passes.planning.propagate import partition

    builder = Builder("relayout")
    return partition(builder.finish(builder.input("x", whole)).annotate("x", source).annotate("out0", target))
