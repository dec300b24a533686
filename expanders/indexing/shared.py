"""What gather and scatter share: their checks, factors and strategies, and the localising of indices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from expanders.core.expander import ManyOptions, Price, Strategy
from expanders.core.factors import FactorExpander, Factors
from expanders.core.options import NO_CHOICES, Choices, Options, join
from expanders.core.signature import Signature, require, require_dims
from expanders.core.template import Local, LocalEmitter
from expanders.kernels.indexing import Addressing
from layouts import Layout, Mesh, Shape, TensorType
from layouts.shards import identity
from layouts.types import kind_of

_OF_GATHER = ("offset_dims", "collapsed_dims", *Addressing._fields[2:])
_OF_SCATTER = ("window_dims", "inserted_dims", *Addressing._fields[2:])


def _addressing_names(attrs: Mapping[str, Any]) -> tuple[str, ...]:
    return _OF_GATHER if "offset_dims" in attrs else _OF_SCATTER


def addressing_of(attrs: Mapping[str, Any]) -> Addressing:
    return Addressing._make(map(attrs.__getitem__, _addressing_names(attrs)))


def with_addressing(attrs: Mapping[str, Any], addressing: Addressing) -> dict[str, Any]:
    return {**attrs, **dict(zip(_addressing_names(attrs), addressing, strict=True))}


def windows_type(x: TensorType, indices: TensorType, addressing: Addressing, sizes: Shape) -> TensorType:
    """The type of all the windows together, with the checks that gather and scatter share."""
    vector_dim, lookups = addressing.index_vector_dim, addressing.lookup_shape(indices.shape)
    require(kind_of(indices.dtype) in "iu", "the indices are not integers", "Convert them to an integer dtype.")
    require_dims((*addressing.indices_batch_dims, vector_dim), indices.rank + 1)
    require((*indices.shape, 1)[vector_dim] == len(addressing.index_map), "index_map must place each part of an index")
    require_dims(addressing.index_map + addressing.operand_batch_dims, x.rank)
    require_dims(addressing.dropped_dims + addressing.operand_batch_dims, x.rank)
    batch = addressing.batch_positions().items()
    require(all(x.shape[d] == lookups[position] for d, position in batch), "the batch dimensions differ in size")
    spanned, rank = addressing.spanned_dims(x.rank), len(lookups) + len(addressing.window_dims)
    require_dims(addressing.window_dims, rank)
    require(len(spanned) == len(addressing.window_dims), "each dimension must be a window's, a batch's or dropped")
    require(
        len(sizes) == x.rank and all(0 <= w <= (x.shape[d] if d in spanned else 1) for d, w in enumerate(sizes)),
        f"a window of {sizes} does not fit",
    )
    shape = dict(zip(addressing.order(rank), (*lookups, *(sizes[d] for d in spanned)), strict=True))
    return x.with_shape(shape[d] for d in range(rank))


class IndexFactors(NamedTuple):
    """The factor of a table's dimension is its own number; those of the indices follow."""

    table: Factors
    indices: Factors
    windows: Factors
    indexed: frozenset[int]  # dimensions of the table that a window covers only in part


def index_factors(
    table: Shape, indices: Shape, addressing: Addressing, sizes: Shape, split_lookups: bool
) -> IndexFactors:
    rank, vector_dim = len(table), addressing.index_vector_dim
    batch = {position: d for d, position in addressing.batch_positions().items()}
    count = len(addressing.lookup_shape(indices))
    lookups = [batch.get(position, rank + position if split_lookups else None) for position in range(count)]
    spans = [d if sizes[d] == table[d] else None for d in addressing.spanned_dims(rank)]
    windows = dict(zip(addressing.order(count + len(spans)), lookups + spans, strict=True))
    indexed = frozenset(range(rank)).difference(spans, batch.values())
    return IndexFactors(
        tuple(None if d in indexed and not table[d] * sizes[d] else d for d in range(rank)),
        (*lookups[:vector_dim], None, *lookups[vector_dim:])[: len(indices)],
        tuple(windows[d] for d in range(len(windows))),
        indexed,
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class IndexingExpander(FactorExpander):
    """Beside what is proposed, it offers to split the table's columns over the axes that split its rows.

    An all-to-all there and back sends 1/n of what gathering the table or reducing the windows would.
    """

    indices_position: Callable[[Signature], int]
    has_detours: bool = True

    def indexed_dims(self, sig: Signature) -> list[int]:
        return [factor for factor in sorted(self.rule_of(sig).moves) if factor < sig.operands[0].rank]

    def split_dims(self, sig: Signature, strategy: Strategy) -> list[int]:
        """The indexed dimensions that are sharded."""
        return [d for d in self.indexed_dims(sig) if strategy.operands[0].dims[d]]

    def price(self, sig: Signature, strategy: Strategy) -> Price:
        """Only indices that move can cost anything, so most strategies need no expansion to be priced."""
        moving_indices = max(self.rule_of(sig).moves, default=-1) >= sig.operands[0].rank
        return super().price(sig, strategy) if moving_indices else Price(0)

    def detours(self, sig: Signature, mesh: Mesh, options: ManyOptions) -> ManyOptions:
        """Where rows and indices compete for an axis, the ops around may do best to stay split by column too."""
        operands, results = options[: len(sig.operands)], options[len(sig.operands) :]
        linked = tuple(map(join, operands, self.compute_layout_backward(sig, mesh, operands, results)))
        rows, lookups = self._choices(sig, linked)
        proposed = self.compute_layout_forward(sig, mesh, self._by_column(sig, linked, rows & lookups))
        return (*operands, *map(join, results, proposed))

    def strategies(self, sig: Signature, mesh: Mesh, operands: ManyOptions, results: ManyOptions) -> list[Strategy]:
        rows, lookups = self._choices(sig, operands)
        return super().strategies(sig, mesh, self._by_column(sig, operands, rows | lookups), results)

    def _choices(self, sig: Signature, operands: ManyOptions) -> tuple[Choices, Choices]:
        """What is proposed for the table's indexed dimensions, and for the indices."""
        rows = (operands[0].dims[d] for d in self.indexed_dims(sig))
        return NO_CHOICES.union(*rows), NO_CHOICES.union(*operands[self.indices_position(sig)].dims)

    def _by_column(self, sig: Signature, operands: ManyOptions, choices: Choices) -> ManyOptions:
        table, shape = operands[0], sig.operands[0].shape
        taken = (*self.indexed_dims(sig), *sig.attrs["operand_batch_dims"])
        column = max((d for d, n in enumerate(shape) if d not in taken and n > 1), key=shape.__getitem__, default=None)
        if column is None or not choices:
            return operands
        dims = [own | choices if d == column else own for d, own in enumerate(table.dims)]
        return (Options.of(table.mesh, dims, table.pending), *operands[1:])


class Starts:
    """The parts of the index vectors, by the dimension of the table that each addresses."""

    def __init__(self, emit: LocalEmitter, indices: Local, addressing: Addressing, table: TensorType, layout: Layout):
        self._emit, self._dim, self._table, self._layout = emit, addressing.index_vector_dim, table, layout
        self._dtype = np.dtype(np.int32 if 2 * (max(table.shape) + layout.shards) < 2**31 else np.int64)
        self._shape = (*indices.shape[: self._dim], 1, *indices.shape[self._dim + 1 :])
        if self._dim == indices.rank:
            indices = emit.reshape(indices, self._shape)
        self._parts = {
            d: self._converted(emit.slice_dim(indices, self._dim, i, i + 1), table.shape[d])
            for i, d in enumerate(addressing.index_map)
        }

    def _converted(self, part: Local, size: int) -> Local:
        """In a dtype that holds every offset. A start too large for it is still out of range afterwards."""
        if not np.can_cast(part.dtype, self._dtype):
            low = -1 if kind_of(part.dtype) == "i" else 0
            part = self.clamp(low, part, min(size, int(identity("min", part.dtype))))
        return self._emit.convert(part, self._dtype)

    def clamp(self, low: int, x: Local, high: int) -> Local:
        return self._emit.op("clamp", self._emit.constant(low, x.dtype), x, self._emit.constant(high, x.dtype))

    def __getitem__(self, dim: int) -> Local:
        return self._parts.get(dim) or self._emit.full(self._shape, 0, self._dtype)

    def localize(self, dim: int, start: Local, margin: int) -> None:
        """Count from the start of the device's block, which has `margin` elements put before it."""
        emit, block = self._emit, self._layout.local_shape(self._table.shape)[dim]
        local = emit.op("subtract", start, emit.convert(emit.offset(self._layout.dims[dim], block), self._dtype))
        self._parts[dim] = emit.binary("add", local, margin) if margin else local

    @property
    def index_map(self) -> Shape:
        return tuple(self._parts)

    def indices(self) -> Local:
        return self._emit.concatenate(list(self._parts.values()), self._dim)
