"""The command line of a program that `emit("python")` wrote."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from dtensor.backends.arguments import sample_array
from dtensor.backends.device import Step
from dtensor.backends.mpi.rank import RankEngine, joined
from dtensor.files import refuse_overwrite
from dtensor.sharded import ShardedArray
from dtensor.storage.checkpoint import save_checkpoint, save_npz
from dtensor.storage.reading import open_inputs
from layouts import DTensorError, Layout, Mesh, TensorType

Border = Mapping[str, tuple[TensorType, Layout]]


def run_script(
    step: Step, mesh: Mesh, inputs: Border, outputs: Border, device: int | None = None, bound: Collection[str] = ()
) -> None:
    """With `device`, `step` is that device's own view, and no other rank may run it. `bound` names the weights."""

    @click.command(help=f"Run one rank of a program on the mesh {mesh}.")
    @click.option("--inputs", "source", type=Path, help="An .npz or .safetensors file, or a folder. Else seeded.")
    @click.option("--outputs", "target", type=Path, help="An .npz file, or a checkpoint's folder.")
    @click.option("--seed", type=click.IntRange(0), default=0)
    def command(source: Path | None, target: Path | None, seed: int) -> None:
        try:
            engine = joined(mesh)
            own = mesh.devices[engine.position(mesh)]
            if not all(engine.exchange(device in (None, own))):
                raise DTensorError("a rank was given another device's program", "List them in order of device id.")
            engine.agreed(lambda: refuse_overwrite(target, source))
            arrays = _arguments(inputs, bound, source, seed)
            shards = engine.agreed(lambda: [engine.distribute(x, inputs[name][1]) for name, x in arrays])
            results = zip(outputs.items(), engine.call_or_abort(step, mesh, shards), strict=True)
            _deliver({name: ShardedArray(*border, engine, data) for (name, border), data in results}, target, engine)
        except DTensorError as error:  # every rank has the same one
            click.echo(f"error: {error}", err=True)
            sys.exit(2)

    command()


def _arguments(inputs: Border, bound: Collection[str], source: Path | None, seed: int) -> Any:
    """Each input's name and array."""
    if source is None:
        rng = np.random.default_rng(seed)
        yield from ((name, sample_array(whole, rng)) for name, (whole, _) in inputs.items())
        return
    stored = open_inputs(source, {name: whole for name, (whole, _) in inputs.items()}, bound)
    if missing := [name for name in inputs if name not in stored]:
        raise DTensorError(
            f"{source} has no array for the weight {missing[0]}, and a script holds none", "Store it under that name."
        )
    yield from stored.items()


def _deliver(results: Mapping[str, ShardedArray], target: Path | None, engine: RankEngine) -> None:
    if target:
        (save_npz if target.suffix == ".npz" else save_checkpoint)(target, results)
    elif engine.is_leader:
        for name, x in results.items():
            click.echo(f"{name}: {x.type} in {x.layout}")
        click.echo(f"each rank sent {engine.sent:,.0f} bytes")
