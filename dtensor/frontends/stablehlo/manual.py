"""shard_map regions (sdy.manual_computation), lifted to global ops.

Each collective becomes the reduction, transpose or slices that it amounts to, and the planner finds the traffic again.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from dtensor.frontends.stablehlo.batching import merged_into, split_from
from dtensor.frontends.stablehlo.custom_calls import has_effects
from dtensor.frontends.stablehlo.lifting import Lifted, Lifter, sizes, union
from dtensor.frontends.stablehlo.shardings import axis_names
from dtensor.frontends.stablehlo.statement import Foreign, Statement, keep, lowers
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from expanders.core.body import Body
from expanders.core.signature import require
from layouts import Array, Axes, DTensorError, Layout, Mesh, group_size
from layouts.shards import identity

_COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum"}


@lowers("manual_computation")
def _manual_computation(builder: Builder, s: Statement) -> Sequence[Value]:
    if s.name in s.wait().enclosing:  # it is lifted along with the one around it
        return keep(builder, s, s.name, has_effects=False)
    shardings = (*s.get("in_shardings"), *s.get("out_shardings"))
    mesh = next((layout.mesh for text in shardings if (layout := s.meshes.as_written(text))), None)
    if mesh is None:
        return s.wait().run(s.regions[0], dict(zip(s.regions[0].args, s.operands, strict=True)))
    return [x.value for x in _Region(builder, s, mesh).lift(*map(Lifted, s.operands))]


@lowers("all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter", "partition_id")
def _collective(builder: Builder, s: Statement) -> Sequence[Value]:
    """JAX writes no region for a shard_map on one device, where a collective has no one to talk to."""
    if not s.meshes.is_one_device or any(ids := s.ints("replica_groups", "source_target_pairs", default=())):
        return keep(builder, s, s.name, has_effects(s))
    if s.kind == "partition_id" or (s.kind == "collective_permute" and not ids):
        return [builder.full(t.shape, 0, t.dtype) for t in s.results]
    return s.operands


@dataclasses.dataclass
class _Groups:
    """The devices that a collective joins: `axes`, major first; or else `members`, each device's group."""

    size: int
    axes: Axes
    members: Array | None = None


class _Region:
    """`own` are the axes that the region makes manual, and `axes` those of the regions around it too."""

    def __init__(self, builder: Builder, s: Statement, mesh: Mesh, outer: Axes = ()) -> None:
        self.builder, self.statement, self.mesh = builder, s, mesh
        manual = map(mesh.axis, axis_names(s.get("manual_axes")))
        self.own = tuple(axis for axis in manual if axis.size > 1)
        self.axes = union(self.own, outer)
        collectives = {
            "all_gather": self._all_gather,
            "all_reduce": self._all_reduce,
            "all_to_all": self._all_to_all,
            "collective_broadcast": self._broadcast,
            "collective_permute": self._permute,
            "reduce_scatter": self._reduce_scatter,
        }
        special = {
            f"stablehlo.{kind}": lambda op, *xs, lift=lift: [lift(self._parsed(op), x) for x in xs]
            for kind, lift in collectives.items()
        }
        self.lifter = Lifter(builder, special | {"stablehlo.partition_id": self._partition_id, s.name: self._nested})

    def lift(self, *operands: Lifted) -> list[Lifted]:
        s, location = self.statement, self.builder.location
        (body,) = s.regions
        arguments = [self._enter(x, text) for x, text in zip(operands, s.get("in_shardings"), strict=True)]
        given, declared = [x.type for x in arguments], [x.type for x in body.args]
        if given != declared:
            raise DTensorError(f"the shards are {given}, but the shard_map takes {declared}", "Correct its shardings.")
        results = self.lifter.run(body, arguments)
        self.builder.location = location
        return [self._leave(x, text) for x, text in zip(results, s.get("out_shardings"), strict=True)]

    def _nested(self, op: Op, *operands: Lifted) -> list[Lifted]:
        return _Region(self.builder, self._parsed(op), self.mesh, self.axes).lift(*operands)

    def _parsed(self, op: Op) -> Statement:
        assert isinstance(op.sig.expander, Foreign)
        return dataclasses.replace(op.sig.expander.statement, regions=op.regions, refiner=self.statement.refiner)

    def _layout(self, text: str) -> tuple[list[Axes], Layout]:
        """The manual axes on each dimension, and the sharding."""
        layout = self.statement.meshes.as_written(text)
        if layout is None or layout.mesh is not self.mesh:
            raise DTensorError("the shardings of a shard_map are on different meshes", "Use one mesh.")
        return [tuple(axis for axis in axes if axis in self.own) for axes in layout.dims], layout

    def _constrained(self, x: Lifted, text: str) -> Lifted:
        layout = self.statement.meshes.layout(text, x.rank)
        return self.lifter.op("relayout", x, layout=layout) if layout else x

    def _enter(self, whole: Lifted, text: str) -> Lifted:
        (dims, layout), x = self._layout(text), self._constrained(whole, text)
        for dim, axes in enumerate(dims):
            require(x.shape[dim] % group_size(axes) == 0, f"{text} does not divide {whole.type}", "Pad it first.")
            x = self._distribute(split_from(self.lifter, x, (group_size(axes),), dim), axes) if axes else x
        for axis in sorted(set(layout.partial) & set(self.own)):
            is_first = self.lifter.table(np.arange(axis.size) == 0, (axis,))
            x = self.lifter.select(is_first, x, identity(layout.reduction, x.dtype))
        return x

    def _leave(self, x: Lifted, text: str) -> Lifted:
        lifter, (dims, layout) = self.lifter, self._layout(text)
        for dim, axes in enumerate(dims):
            x = merged_into(lifter, self._collect(x, axes), 1, dim) if axes else x
        if pending := tuple(axis for axis in layout.partial if axis in self.own):
            x = self._reduced(self._collect(x, pending), Body.of(_COMBINERS[layout.reduction], x.dtype))
        if copies := tuple(axis for axis in x.axes if axis in self.own):  # as the shard_map promises
            x = self._first(self._collect(x, copies))
        return self._constrained(x, text)

    def _collect(self, x: Lifted, axes: Axes) -> Lifted:
        """What the devices over `axes` hold, stacked along a new first dimension."""
        every = union(x.axes, axes)
        rest = tuple(axis for axis in every if axis not in axes)
        order = [*map(every.index, rest + axes), *range(len(every), len(every) + x.rank)]
        value = self.builder.transpose(self.lifter.spread(x, every), order)
        return Lifted(self.builder.reshape(value, (*sizes(rest), group_size(axes), *x.shape)), rest)

    def _distribute(self, x: Lifted, axes: Axes) -> Lifted:
        """The inverse of `_collect`: row i goes to the device with index i over `axes`."""
        held = x.axes + axes
        value = self.builder.reshape(x.value, sizes(held) + x.shape[1:])
        order = [*map(held.index, union(held)), *range(len(held), value.rank)]
        return Lifted(self.builder.transpose(value, order), union(held))

    def _first(self, rows: Lifted) -> Lifted:
        return self.lifter.reshape(self.lifter.slice_dim(rows, 0, 0, 1), rows.shape[1:])

    def _reduced(self, rows: Lifted, body: Body) -> Lifted:
        require(body.reduction, f"a collective reduces by {body}", "Use psum, pmax or pmin.")
        neutral = self.lifter.constant(identity(body.reduction, rows.dtype))
        return self.lifter.op("reduce", rows, neutral, dims=(0,), body=body)

    def _partition_id(self, op: Op) -> list[Lifted]:
        ids = np.asarray(self.mesh.devices, np.uint32)[self.mesh.groups(self.axes)[0]]
        return [self.lifter.table(ids.reshape(sizes(self.axes)), self.axes)]

    def _indices(self, ids: Array) -> Array:
        """Rows of device ids as rows of indices over the manual axes, for one point of the other axes."""
        grid = np.asarray(self.mesh.devices)[self.mesh.groups(self.axes)]
        place = {device: divmod(i, grid.shape[1]) for i, device in enumerate(grid.ravel().tolist())}
        found = np.array([place[device] for device in ids.ravel().tolist()], np.int64).reshape(*ids.shape, 2)
        require(
            (found[..., 0] == found[:, :1, 0]).all(),
            "a collective spans axes that no shard_map around it makes manual",
            "Add them to the shard_map's axis_names.",
        )
        rows: Array = found[found[:, 0, 0] == 0, :, 1]
        return rows

    def _moving_axes(self, rows: Array) -> Axes:
        """The axes along which some row moves, those that it reaches last first."""
        coordinates = np.unravel_index(rows, sizes(self.axes) or (1,))
        moves = {axis: (c != c[:, :1]).any(0) for axis, c in zip(self.axes, coordinates, strict=False)}
        return tuple(sorted((axis for axis in moves if moves[axis].any()), key=lambda axis: -moves[axis].argmax()))

    def _index_grid(self, axes: Axes) -> Array:
        """Indices over the manual axes, with a row for each group over `axes`."""
        order = [*(d for d, axis in enumerate(self.axes) if axis not in axes), *map(self.axes.index, axes)]
        return np.arange(group_size(self.axes)).reshape(sizes(self.axes)).transpose(order).reshape(-1, group_size(axes))

    def _groups(self, s: Statement) -> _Groups:
        flat = np.array(s.ints("replica_groups"))
        rows = self._indices(flat.reshape(s.get("replica_groups").type.shape))
        require(sorted(rows.ravel()) == list(range(group_size(self.axes))), "the groups do not hold each device once")
        axes = self._moving_axes(rows)
        if sorted(rows.tolist()) == self._index_grid(axes).tolist():
            return _Groups(rows.shape[1], axes)
        return _Groups(rows.shape[1], self.axes, rows[np.argsort(rows.ravel()) // rows.shape[1]])

    def _members(self, x: Lifted, groups: _Groups) -> Lifted:
        """For each device, what its group holds, stacked."""
        rows = self._collect(x, groups.axes)
        if groups.members is None:
            return rows
        picks = (self._row(rows, self._per_device(column)) for column in groups.members.T)
        return self.lifter.concatenate(list(picks), 0)

    def _per_device(self, table: Array) -> Lifted:
        return self.lifter.table(table.astype(np.int32).reshape(sizes(self.axes)), self.axes)

    def _row(self, rows: Lifted, index: Lifted) -> Lifted:
        return self.lifter.dynamic_slice_dim(rows, 0, index, 1)

    def _own_block(self, x: Lifted, dim: int, groups: _Groups) -> Lifted:
        """The block along `dim` that has the device's index in its group."""
        blocks = split_from(self.lifter, x, (groups.size,), dim)
        if groups.members is None:
            return self._distribute(blocks, groups.axes)
        own = (groups.members == np.arange(len(groups.members))[:, None]).argmax(1)
        return self._first(self._row(blocks, self._per_device(own)))

    def _all_gather(self, s: Statement, x: Lifted) -> Lifted:
        return merged_into(self.lifter, self._members(x, self._groups(s)), 1, s.integer("all_gather_dim"))

    def _all_reduce(self, s: Statement, x: Lifted) -> Lifted:
        return self._reduced(self._members(x, self._groups(s)), s.body())

    def _reduce_scatter(self, s: Statement, x: Lifted) -> Lifted:
        return self._own_block(self._all_reduce(s, x), s.integer("scatter_dimension"), self._groups(s))

    def _all_to_all(self, s: Statement, x: Lifted) -> Lifted:
        groups = self._groups(s)
        received = self._own_block(self._members(x, groups), s.integer("split_dimension") + 1, groups)
        return merged_into(self.lifter, received, 1, s.integer("concat_dimension"))

    def _broadcast(self, s: Statement, x: Lifted) -> Lifted:
        return self._first(self._members(x, self._groups(s)))

    def _permute(self, s: Statement, x: Lifted) -> Lifted:
        """Runs of neighbours are slices, so that a shift or a ring is one range exchange."""
        pairs = self._indices(np.array(s.pairs("source_target_pairs", count=0), np.int64).reshape(-1, 2))
        senders = np.full(group_size(self.axes), -1)
        senders[pairs[:, 1]] = pairs[:, 0]
        for axes in (union(self._moving_axes(pairs)), self.axes):
            grid = self._index_grid(axes)
            index = np.append(np.argsort(grid.ravel()) % grid.shape[1], -1)[senders[grid]]
            if (index == index[0]).all():
                break
        rows, pieces = self._collect(x, axes), []
        offsets = [None if sender < 0 else sender - i for i, sender in enumerate(index[0].tolist())]
        for offset, run in itertools.groupby(range(len(offsets)), offsets.__getitem__):
            receivers = list(run)
            if offset is None:
                pieces.append(self.lifter.full((len(receivers), *x.shape), 0, x.dtype))
            else:
                pieces.append(self.lifter.slice_dim(rows, 0, receivers[0] + offset, receivers[-1] + offset + 1))
        return self._distribute(self.lifter.concatenate(pieces, 0), axes)
