"""Meshes and layouts, to and from JAX's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dtensor.backends.stablehlo.collectives import partition_ids
from layouts import ANY, DTensorError, Layout, Mesh


def first_devices(mesh: Mesh, devices: Sequence[Any] | None = None) -> list[Any]:
    """One JAX device for each of the mesh's, in rising order of id."""
    found = list(jax.devices() if devices is None else devices)
    if len(found) < mesh.size:
        raise DTensorError(
            f"the mesh {mesh} has {mesh.size} devices, but JAX has {len(found)}",
            f"Use a smaller mesh, or for CPU devices set JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES={mesh.size}.",
        )
    return found[: mesh.size]


def partition_spec(layout: Layout) -> Any:
    if layout.partial or not all(axis.is_whole for axis in layout.axes):
        raise DTensorError(
            f"JAX has no NamedSharding for {layout}", "Use whole mesh axes, and reduce what is partial first."
        )
    entries = (tuple(axis.name for axis in axes) for axes in layout.dims)
    return PartitionSpec(
        *(PartitionSpec.UNCONSTRAINED if d in layout.open else e or None for d, e in enumerate(entries))
    )


def named_sharding(layout: Layout, devices: Sequence[Any] | None) -> Any:
    mesh = layout.mesh
    grid = np.array(first_devices(mesh, devices))[partition_ids(mesh)].reshape(mesh.shape)
    return NamedSharding(jax.sharding.Mesh(grid, mesh.axis_names), partition_spec(layout))


def explicit_part(sharding: Any) -> Any:
    """What an array's type says of `sharding`: its Explicit axes."""
    entries = ([entry] if isinstance(entry, str) else entry or () for entry in sharding.spec)
    kept = (tuple(name for name in names if name in sharding.mesh.explicit_axes) or None for names in entries)
    return NamedSharding(sharding.mesh, PartitionSpec(*kept))


def layout_of(sharding: Any, rank: int, mesh: Mesh | None = None) -> Layout:
    """On `mesh`, or else on one whose ids are the indices of the sharding's devices among JAX's."""
    if (
        not isinstance(sharding, NamedSharding)
        or len(sharding.spec) > rank
        or sharding.spec.unreduced
        or sharding.spec.reduced
    ):
        raise DTensorError(
            f"{sharding!r} is not a layout of {rank} dimensions",
            "Give a NamedSharding with at most one entry for each, and nothing reduced or unreduced.",
        )
    if mesh is None:
        ids = None
        if isinstance(sharding.mesh, jax.sharding.Mesh):
            devices = list(sharding.mesh.devices.flat)
            index = {device: i for i, device in enumerate(jax.devices(devices[0].platform))}
            ids = [index[device] for device in devices]
        mesh = Mesh(sharding.mesh.shape, ids)
    entries = [ANY if entry is PartitionSpec.UNCONSTRAINED else entry for entry in sharding.spec]
    return Layout(entries + [None] * (rank - len(entries)), mesh)
