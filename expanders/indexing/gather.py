"""gather. A sharded table stays where it is: each device serves the indices that fall in its block."""

from __future__ import annotations

from typing import Any

import numpy as np

from expanders.core.expander import Strategy
from expanders.core.factors import Rule, linear_in
from expanders.core.registry import register
from expanders.core.signature import Signature
from expanders.core.template import Local, LocalEmitter
from expanders.indexing.shared import IndexingExpander, Starts, addressing_of, index_factors, windows_type
from expanders.kernels import indexing as kernels
from layouts import Array, Shape, TensorType
from layouts.types import kind_of


def _gather_type(x: TensorType, indices: TensorType, slice_sizes: Shape, **attrs: Any) -> TensorType:
    return windows_type(x, indices, addressing_of(attrs), slice_sizes)


def gather(x: Array, indices: Array, slice_sizes: Shape, **attrs: Any) -> Array:
    return kernels.gather(x, indices, addressing_of(attrs), slice_sizes)


def _gather_rule(sig: Signature) -> Rule:
    x, indices = sig.operands
    factors = index_factors(
        x.shape, indices.shape, addressing_of(sig.attrs), sig.attrs["slice_sizes"], split_lookups=True
    )
    reduction = "max" if kind_of(x.dtype) == "b" else "sum"
    return Rule(factors[:2], (factors.windows,), reduction, linear=linear_in(0), moves=factors.indexed)


def _local_slice_sizes(sig: Signature, strategy: Strategy) -> dict[str, Any]:
    whole = sig.operands[0].shape
    sizes = zip(sig.attrs["slice_sizes"], whole, strategy.operands[0].local_shape(whole), strict=True)
    return {"slice_sizes": tuple(block if w == n else w for w, n, block in sizes)}


def _expand_gather(emit: LocalEmitter, sig: Signature, strategy: Strategy, x: Local, indices: Local) -> list[Local]:
    """Each device gives the elements that it holds, and zeros for the rest."""
    table, layout, addressing = sig.operands[0], strategy.operands[0], addressing_of(sig.attrs)
    starts, hits = Starts(emit, indices, addressing, table, layout), None
    zero = np.array(-0.0).astype(table.dtype)  # adding +0.0 would change a -0.0
    for dim in _GATHER.split_dims(sig, strategy):
        width = sig.attrs["slice_sizes"][dim]
        margin = width if width > 1 else 0
        starts.localize(dim, starts.clamp(0, starts[dim], table.shape[dim] - width), margin)
        if margin:  # a window may straddle blocks; one that misses is clamped into the zeros
            x = emit.pad_dim(x, dim, margin, margin, zero)
        else:
            hit = emit.op("and", emit.compare("GE", starts[dim], 0), emit.compare("LT", starts[dim], x.shape[dim]))
            hits = hit if hits is None else emit.op("and", hits, hit)
    attrs = {**sig.attrs, **_local_slice_sizes(sig, strategy), "index_map": starts.index_map}
    windows = emit.op("gather", x, starts.indices(), **attrs)
    if hits is None:
        return [windows]
    hits = emit.reshape(hits, addressing.lookup_shape(hits.shape))
    return [
        emit.select(emit.broadcast(hits, windows.shape, addressing.order(windows.rank)[: hits.rank]), windows, zero)
    ]


_GATHER: IndexingExpander = register(
    IndexingExpander(
        "gather",
        _gather_type,
        gather,
        rule=_gather_rule,
        expand_moves=_expand_gather,
        localize=_local_slice_sizes,
        indices_position=lambda sig: 1,
        doc="Any layout of the table and the indices. A table split along an indexed dimension leaves a partial sum. "
        "Sends nothing.",
    )
)
