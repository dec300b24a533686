"""Turns per-device code into ops on global values, as vmap would.

A lifted value has one leading dimension for each mesh axis over which it differs between devices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dtensor.frontends.stablehlo.batching import SCALAR_OPERANDS, batched
from dtensor.ir.builder import Builder
from dtensor.ir.ops import Block, Op, Value, new_value
from dtensor.passes.rewriting.refine import constant_of
from expanders.core.body import Body
from expanders.core.emitter import Emitter, Operand
from expanders.core.signature import Signature, require
from layouts import Array, Axes, DTensorError, Shape
from layouts.types import kind_of


class Lifted(Operand):
    """`type` is what one device sees of `value`, whose leading dimensions stand for `axes`, in mesh order."""

    __slots__ = ("axes", "value")

    def __init__(self, value: Value, axes: Axes = ()) -> None:
        self.value, self.axes = value, axes
        self.type = value.type.with_shape(value.shape[len(axes) :])


def sizes(axes: Axes) -> Shape:
    return tuple(axis.size for axis in axes)


def union(*groups: Axes) -> Axes:
    return tuple(sorted({axis for axes in groups for axis in axes}))


class Lifter(Emitter[Lifted]):
    """Appends to `builder` the global form of each per-device op. `special` lifts the kinds that talk to others."""

    def __init__(self, builder: Builder, special: Mapping[str, Callable[..., Sequence[Lifted]]]) -> None:
        self.builder, self._special = builder, special
        self._lifted: dict[Value, Lifted] = {}

    def run(self, block: Block, arguments: Sequence[Lifted]) -> list[Lifted]:
        self._lifted.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            self.builder.location = op.location
            try:
                results = self._lift(op, *map(self._of, op.operands))
            except DTensorError as error:
                raise error.at(op.location) from None
            self._lifted.update(zip(op.results, results, strict=True))
        return list(map(self._of, block.results))

    def _of(self, x: Value) -> Lifted:
        return self._lifted.get(x) or Lifted(x)

    def _lift(self, op: Op, *operands: Lifted) -> Sequence[Lifted]:
        if op.kind in self._special:
            return self._special[op.kind](op, *operands)
        if op.kind == "while":
            return self._loop(op, operands)
        if op.kind == "case":
            return self._case(op, *operands)
        if op.kind == "call":
            return self.run(op.regions[0], operands)
        require(not op.regions and not op.sig.expander.has_effects, f"{op.kind} cannot run inside a shard_map", _MOVE)
        return self.add(op.sig, operands)

    def spread(self, x: Lifted, axes: Axes, shape: Shape | None = None) -> Value:
        """The value with a leading dimension for each of `axes`; a scalar may gain `shape` too."""
        dims = [*map(axes.index, x.axes), *range(len(axes), len(axes) + x.rank)]
        return self.builder.broadcast(x.value, sizes(axes) + (x.shape if shape is None else shape), dims)

    def table(self, array: Array, axes: Axes) -> Lifted:
        """A constant for each device, less the axes that it turns out not to depend on."""
        for d in reversed(range(len(axes))):
            if (array == array.take([0], d)).all():
                array, axes = np.asarray(array.take(0, d)), axes[:d] + axes[d + 1 :]
        return Lifted(self.builder.constant(array), axes)

    def add(self, sig: Signature, operands: Sequence[Lifted]) -> Sequence[Lifted]:
        axes = union(*(x.axes for x in operands))
        if not axes:
            return list(map(Lifted, self.builder.add(sig, [x.value for x in operands])))
        if folded := self._fold(sig, operands, axes):
            return [folded]
        first_scalar = SCALAR_OPERANDS.get(sig.kind, lambda count: count)(len(operands))
        if any(x.axes for x in operands[first_scalar:]):
            return [self._with_own_scalars(sig, *operands)]
        shared = set(range(first_scalar, len(operands)))
        shape = sig.results[0].shape if sig.expander.is_elementwise and len(operands) > 1 else None
        if shape is not None:
            shared = {i for i, x in enumerate(operands) if not x.value.rank}
        if sig.kind == "convolution" and not operands[1].axes and sig.attrs["batch_groups"] == 1:
            shared = {1}
        values = [x.value if i in shared else self.spread(x, axes, shape) for i, x in enumerate(operands)]
        return [Lifted(x, axes) for x in batched(self.builder, sig, sizes(axes), values)]

    def _fold(self, sig: Signature, operands: Sequence[Lifted], axes: Axes) -> Lifted | None:
        """Arithmetic on device indices is done now, which shows the axes that a result really depends on."""
        if not sig.expander.is_elementwise or not sig.expander.kernel or sig.results[0].rank:
            return None
        if kind_of(sig.results[0].dtype) not in "biu" or any(x.rank or constant_of(x.value) is None for x in operands):
            return None
        arrays = (constant_of(x.value).reshape([a.size if a in x.axes else 1 for a in axes]) for x in operands)
        with np.errstate(all="ignore"):
            return self.table(sig.expander.kernel(*np.broadcast_arrays(*arrays), **sig.attrs), axes)

    def _with_own_scalars(self, sig: Signature, x: Lifted, *rest: Lifted) -> Lifted:
        """An op whose padding value or start indices differ between devices."""
        if sig.kind == "pad":
            inside = self.op("pad", self.full(x.shape, True, bool), self.constant(False), **sig.attrs)
            return self.select(inside, self.op("pad", x, self.constant(0, x.dtype), **sig.attrs), rest[0])
        require(sig.kind.startswith("dynamic_"), f"the initial value of {sig.kind} differs between devices", _MOVE)
        window = sig.results[0].shape if sig.kind == "dynamic_slice" else rest[0].shape
        starts, room = rest[len(rest) - x.rank :], [whole - part for whole, part in zip(x.shape, window, strict=True)]
        moved = tuple(d for d in range(x.rank) if room[d])
        if not moved:
            return x if sig.kind == "dynamic_slice" else rest[0]
        clamped = (self.binary("minimum", self.binary("maximum", starts[d], 0), room[d]) for d in moved)
        index = self.concatenate([self.reshape(start, [1]) for start in clamped], 0)
        dims = tuple(range(x.rank))
        attrs = {"operand_batch_dims": (), "indices_batch_dims": (), "index_map": moved, "index_vector_dim": 0}
        if sig.kind == "dynamic_slice":
            return self.op("gather", x, index, offset_dims=dims, collapsed_dims=(), slice_sizes=window, **attrs)
        replace = Body.build((x.dtype, x.dtype), lambda emit, old, new: [new])
        return self.op("scatter", x, index, rest[0], window_dims=dims, inserted_dims=(), body=replace, **attrs)

    def _trial(self, region: Block, arguments: Sequence[tuple[Lifted, Axes]]) -> tuple[Block, list[Lifted]]:
        """A new block for `region`, with arguments like the given values that differ over the given axes."""
        block = Block(new_value(x.type.with_shape(sizes(axes) + x.shape)) for x, axes in arguments)
        with self.builder.inside(block):
            return block, self.run(
                region, [Lifted(x, axes) for x, (_, axes) in zip(block.args, arguments, strict=True)]
            )

    def _loop(self, op: Op, init: Sequence[Lifted]) -> list[Lifted]:
        """If devices stop at different trips, the loop runs until the last does, and the others keep their carries."""
        builder, carried = self.builder, [x.axes for x in init]
        while True:
            arguments = list(zip(init, carried, strict=True))
            (condition, (going,)), (body, after) = (self._trial(region, arguments) for region in op.regions)
            grown = [union(axes, x.axes, going.axes) for axes, x in zip(carried, after, strict=True)]
            if grown == carried:
                break
            carried = grown
        condition.results = [going.value]
        if going.axes:
            with builder.inside(condition):
                dims, any_of = tuple(range(len(going.axes))), Body.of("or", going.dtype)
                condition.results = [builder.op("reduce", going.value, builder.constant(False), dims=dims, body=any_of)]
        with builder.inside(body):
            if going.axes:
                before = list(map(Lifted, body.args, carried))
                (going,) = self.run(op.regions[0], before)
                after = [self.select(going, new, old) for new, old in zip(after, before, strict=True)]
            body.results = list(map(self.spread, after, carried))
        values = list(map(self.spread, init, carried))
        return list(
            map(Lifted, builder.region_op("while", values, (condition, body), [x.type for x in values]), carried)
        )

    def _case(self, op: Op, index: Lifted) -> list[Lifted]:
        """If devices take different branches, all of them run, and each device selects its own."""
        if index.axes:
            *branches, chosen = (self.run(region, ()) for region in op.regions)
            for i, results in enumerate(branches):
                chosen = list(map(functools.partial(self.select, self.compare("EQ", index, i)), results, chosen))
            return chosen
        blocks, outcomes = zip(*(self._trial(region, ()) for region in op.regions), strict=True)
        axes = [union(*(x.axes for x in column)) for column in zip(*outcomes, strict=True)]
        for block, results in zip(blocks, outcomes, strict=True):
            with self.builder.inside(block):
                block.results = list(map(self.spread, results, axes))
        types = [x.type for x in blocks[0].results]
        return list(map(Lifted, self.builder.region_op("case", [index.value], blocks, types), axes))


_MOVE = "Move it out of the shard_map."
