"""The two halves of an index, each able to read its part of an array and to write it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dtensor.frontends.numpy.context import active
from dtensor.frontends.numpy.operands import (
    Tensor,
    all_of,
    as_value,
    broadcast,
    drop_dims,
    elementwise,
    index_dtype,
    insert_dims,
    iota,
    lift,
)
from dtensor.frontends.numpy.tracer import Tracer
from dtensor.ir.ops import Value
from expanders.core.body import Body
from layouts import Shape


class Slices:
    """A static index: a range or an int for each dimension of `whole`, and None for each new one."""

    def __init__(self, whole: Shape, entries: Sequence[range | int | None]) -> None:
        given = [entry for entry in entries if entry is not None]
        kept = [entry for entry in entries if not isinstance(entry, int)]
        spans = [range(entry, entry + 1) if isinstance(entry, int) else entry for entry in given]
        self.whole = whole
        self.shape = tuple(1 if entry is None else len(entry) for entry in kept)
        self.dropped = [d for d, entry in enumerate(given) if isinstance(entry, int)]
        self.added = [d for d, entry in enumerate(kept) if entry is None]
        self.reversed = tuple(d for d, span in enumerate(spans) if span.step < 0 and len(span) > 1)
        self.spans = [_ascending(span) for span in spans]
        self.cut = [d for d, span in enumerate(self.spans) if len(span) != whole[d]]

    def read(self, x: Value) -> Value:
        if self.cut:
            start, limit, strides = zip(*[(span.start, span.stop, span.step) for span in self.spans], strict=True)
            x = active().op("slice", x, start=start, limit=limit, strides=strides)
        if self.reversed:
            x = active().op("reverse", x, dims=self.reversed)
        return insert_dims(drop_dims(x, self.dropped), self.added)

    def write(self, x: Value, update: Value) -> Value:
        """Pads the update to the array's shape and selects it, so only elements that change owner travel."""
        trace = active()
        if np.broadcast_shapes(update.shape, self.shape) != self.shape:
            raise ValueError(f"cannot broadcast the shape {update.shape} to {self.shape}")
        if 0 in self.shape:
            return x
        if update.rank:
            update = insert_dims(update, range(len(self.shape) - update.rank))
            update = self._padded(insert_dims(drop_dims(update, self.added), self.dropped))
        if not self.cut:
            return broadcast(update, self.whole)
        inside = all_of(condition for d in self.cut for condition in self._conditions(d))
        return trace.op("select", inside.value, broadcast(update, self.whole) if update.rank else update, x)

    def _padded(self, update: Value) -> Value:
        """Dimensions of size 1 are left to broadcasting."""
        trace = active()
        if flipped := tuple(d for d in self.reversed if update.shape[d] > 1):
            update = trace.op("reverse", update, dims=flipped)
        widths = [
            (span.start, size - span.stop, span.step - 1) if own > 1 else (0, 0, 0)
            for span, size, own in zip(self.spans, self.whole, update.shape, strict=True)
        ]
        if not any(map(any, widths)):
            return update
        low, high, interior = zip(*widths, strict=True)
        return trace.op("pad", update, trace.constant(0, update.dtype), low=low, high=high, interior=interior)

    def _conditions(self, dim: int) -> list[Tensor]:
        span, position = self.spans[dim], iota(self.whole, dim)
        if len(span) == 1:
            return [position == span.start]
        conditions = [position >= span.start] if span.start else []
        if span.stop < self.whole[dim]:
            conditions.append(position < span.stop)
        if span.step > 1:
            conditions.append(
                elementwise("remainder", position, lift(span.step, position.dtype)) == span.start % span.step
            )
        return conditions


def _ascending(span: range) -> range:
    """The same elements, rising, and with the tightest stop."""
    if not span:
        return range(0)
    first, last = sorted((span[0], span[-1]))
    return range(first, last + 1, abs(span.step) if len(span) > 1 else 1)


class Picks:
    """Index arrays for some dimensions of `whole`. Their common shape goes at dimension `at` of the result.

    A plain np.arange over a whole dimension, as in x[np.arange(n), labels], becomes a batching dimension,
    which shards with no traffic. Traced indices that are out of bounds are clamped.
    """

    def __init__(self, whole: Shape, arrays: Mapping[int, Tensor], at: int) -> None:
        self.whole = whole
        self.common = np.broadcast_shapes(*(index.shape for index in arrays.values()))
        self.is_basic = not self.common and all(isinstance(index, Tracer) for index in arrays.values())
        rest = [n for d, n in enumerate(whole) if d not in arrays]
        self.shape = (*rest[:at], *self.common, *rest[at:])
        self.window = (*range(at), *range(at + len(self.common), len(self.shape)))
        self.sizes = tuple(1 if d in arrays else n for d, n in enumerate(whole))
        self.batch: dict[int, int] = {}
        for d, index in arrays.items():
            axis = self._counts_along(index, whole[d])
            if axis is not None and axis not in self.batch.values() and len(self.batch) + 1 < len(arrays):
                self.batch[d] = axis
        if 0 not in self.shape and 0 in whole:
            raise IndexError("cannot pick elements from a dimension of size 0")
        self.dtype = index_dtype(max(whole))
        self.indices = {d: self._normalised(index, whole[d]) for d, index in arrays.items() if d not in self.batch}

    def _counts_along(self, index: Tensor, size: int) -> int | None:
        if isinstance(index, Tracer) or index.size != size or size not in index.shape:
            return None
        axis: int = index.shape.index(size) + len(self.common) - index.ndim
        return axis if self.common[axis] == size and (index.ravel() == np.arange(size)).all() else None

    def _normalised(self, index: Tensor, size: int) -> Value:
        if not isinstance(index, Tracer):
            return as_value(index, self.dtype)
        if index.dtype.kind == "u":
            return as_value(np.clip(index, None, size - 1), self.dtype)
        signed: Tensor = lift(index, np.int64 if index.itemsize > self.dtype.itemsize else self.dtype)
        return as_value(np.clip(np.where(signed < 0, signed + size, signed), 0, size - 1), self.dtype)

    def read(self, x: Value) -> Value:
        trace = active()
        if 0 in self.shape:
            return trace.full(self.shape, 0, x.dtype)
        if not self.common:
            return drop_dims(trace.op("dynamic_slice", x, *self._starts(), sizes=self.sizes), list(self.indices))
        numbers = {"offset_dims": self.window, "collapsed_dims": tuple(self.indices), "slice_sizes": self.sizes}
        return trace.op("gather", x, self._vectors(), **numbers, **self._shared_numbers())

    def write(self, x: Value, update: Value, combine: Body | None) -> Value:
        trace = active()
        if 0 in self.shape:
            return x
        if not self.common and combine is None:
            return trace.op("dynamic_update_slice", x, insert_dims(update, list(self.indices)), *self._starts())
        body = combine or Body((x.dtype, x.dtype), (), (1,))
        numbers = {"window_dims": self.window, "inserted_dims": tuple(self.indices), "body": body}
        return trace.op("scatter", x, self._vectors(), update, **numbers, **self._shared_numbers())

    def _starts(self) -> list[Value]:
        return [self.indices.get(d) or as_value(0, self.dtype) for d in range(len(self.whole))]

    def _vectors(self) -> Value:
        columns = [insert_dims(broadcast(index, self.common), [len(self.common)]) for index in self.indices.values()]
        return active().concatenate(columns, len(self.common))

    def _shared_numbers(self) -> dict[str, Any]:
        return {
            "operand_batch_dims": tuple(self.batch),
            "indices_batch_dims": tuple(self.batch.values()),
            "index_map": tuple(self.indices),
            "index_vector_dim": len(self.common),
        }
