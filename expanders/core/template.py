"""Templates: an expansion recorded once, then priced and stamped out as often as needed."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from expanders.core.emitter import Emitter, Operand
from expanders.core.signature import Signature
from layouts import Axes, Layout, TensorType, group_size

Traffic = tuple[tuple[Axes, float], ...]
"""The axes and wire bytes of each collective."""


_index_of = operator.attrgetter("index")


class Local(Operand):
    """One device's array inside an expansion."""

    __slots__ = ("index",)

    def __init__(self, local_type: TensorType, index: int) -> None:
        self.type, self.index = local_type, index


Steps = tuple[tuple[Signature, tuple[int, ...]], ...]


class Template:
    """Values are numbered in order: the operands, then each step's results."""

    __slots__ = ("only", "results", "steps")

    def __init__(self, steps: Steps, results: tuple[int, ...], only: Signature | None) -> None:
        self.steps, self.results = steps, results
        self.only = only  # set if the template is just this op on its operands, with one result

    @staticmethod
    def of(sig: Signature) -> Template:
        """Just that op, on the operands."""
        operands, results = _numbers(len(sig.operands), len(sig.results))
        return Template(((sig, operands),), results, sig if len(results) == 1 else None)

    @property
    def traffic(self) -> Traffic:
        return tuple([(sig.attrs["axes"], nbytes) for sig, _ in self.steps if (nbytes := sig.expander.wire_bytes(sig))])


@functools.cache
def _numbers(operands: int, results: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(range(operands)), tuple(range(operands, operands + results))


class LocalEmitter(Emitter[Local]):
    """Records the per-device ops of one expansion. Every device runs the same ops on the same shapes."""

    def __init__(self, operands: Iterable[TensorType]) -> None:
        self.operands = list(map(Local, operands, itertools.count()))
        self._count = len(self.operands)
        self._steps: dict[tuple[Signature, tuple[int, ...]], list[Local]] = {}

    def add(self, sig: Signature, operands: Sequence[Local]) -> Sequence[Local]:
        step = (sig, tuple(map(_index_of, operands)))
        results = self._steps.setdefault(step, [])
        if not results:
            for local_type in sig.results:
                results.append(Local(local_type, self._count))
                self._count += 1
        return results

    def finish(self, results: Iterable[Local]) -> Template:
        indices = tuple(map(_index_of, results))  # first, since a generator may still add steps
        steps, count = tuple(self._steps), len(self.operands)
        is_one_op = self._count == count + 1 and len(steps) == 1 and (*steps[0][1], *indices) == (*range(count + 1),)
        return Template(steps, indices, steps[0][0] if is_one_op and len(indices) == 1 else None)

    def axis_index(self, axes: Axes, dtype: DTypeLike = np.int32) -> Local:
        """This device's index in its group over `axes`."""
        return self.op("axis_index", axes=axes, dtype=np.dtype(dtype)) if axes else self.constant(0, dtype)

    def offset(self, axes: Axes, block: int) -> Local:
        """The global index of this device's first element; 64 bits wide where 32 could overflow."""
        dtype = np.int32 if block * (group_size(axes) + 1) < 2**31 else np.int64
        return self.binary("multiply", self.axis_index(axes, dtype), block)

    def global_indices(self, shape: Sequence[int], dim: int, axes: Axes) -> Local:
        """For a shard of `shape`, each element's global index along `dim`."""
        offset = self.offset(axes, shape[dim])
        return self.broadcast(self.op("add", self.iota([shape[dim]], 0, offset.dtype), offset), shape, [dim])

    def mask_padding(self, x: Local, dim: int, axes: Axes, size: int, fill: Local | ArrayLike) -> Local:
        """`x` with `fill` wherever its global index along `dim` is `size` or more."""
        if x.shape[dim] * group_size(axes) == size:
            return x
        valid = self.compare("LT", self.global_indices([x.shape[dim]], 0, axes), size)
        return self.select(self.broadcast(valid, x.shape, [dim]), x, fill)

    def per_device(self, table: ArrayLike, axes: Axes, dtype: DTypeLike) -> Local:
        """Row i of `table` on the device with index i over `axes`."""
        rows = np.asarray(table, dtype)
        if (rows == rows[0]).all():
            return self.constant(rows[0])
        row = self.dynamic_slice_dim(self.constant(rows), 0, self.axis_index(axes), 1)
        return self.reshape(row, rows.shape[1:])


def record(types: Sequence[TensorType], layouts: Sequence[Layout], body: Callable[..., Iterable[Local]]) -> Template:
    """The template of `body(emitter, *shards)` on tensors of the global `types`."""
    emitter = LocalEmitter(map(Layout.local_type, layouts, types))
    return emitter.finish(body(emitter, *emitter.operands))
