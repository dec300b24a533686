"""scatter. A sharded table stays where it is: each device takes the updates that fall in its block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from expanders.combining import Group, combine
from expanders.core.body import Body
from expanders.core.expander import Strategy
from expanders.core.factors import Rule, linear_in
from expanders.core.registry import register
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter
from expanders.indexing.shared import IndexingExpander, Starts, addressing_of, index_factors, windows_type
from expanders.kernels import indexing as kernels
from expanders.kernels.reducing import identity_of
from expanders.reduction import require_reducer
from layouts import Array, TensorType, group_size
from layouts.mesh import merged


def _scatter_type(*operands: TensorType, body: Body, **attrs: Any) -> Sequence[TensorType]:
    count, addressing = len(operands) // 2, addressing_of(attrs)
    xs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    require(len({x.shape for x in xs}) == 1, "the operands differ in shape")
    windows = windows_type(xs[0], indices, addressing, addressing.window_sizes(xs[0].rank, updates[0].shape))
    require(
        updates == tuple(x.with_shape(windows.shape) for x in xs),
        f"each operand needs updates of its own dtype and of shape {windows.shape}",
    )
    require_reducer(body, [x.dtype for x in xs])
    return xs


def scatter(*arrays: Array, body: Body, **attrs: Any) -> list[Array]:
    count = len(arrays) // 2
    return kernels.scatter(arrays[:count], arrays[count], arrays[count + 1 :], addressing_of(attrs), body)


def _scatter_rule(sig: Signature) -> Rule:
    count, addressing, body = len(sig.results), addressing_of(sig.attrs), sig.attrs["body"]
    x, indices, updates = sig.operands[0], sig.operands[count], sig.operands[-1]
    reduction = "sum" if body.simple == "subtract" else body.reduction
    sizes = addressing.window_sizes(x.rank, updates.shape)
    combines = not reduction and identity_of(body) is not None
    factors = index_factors(x.shape, indices.shape, addressing, sizes, split_lookups=bool(reduction) or combines)
    operands, results = (
        (*[factors.table] * count, factors.indices, *[factors.windows] * count),
        (factors.table,) * count,
    )
    if reduction:
        return Rule(operands, results, reduction, addends=(0,), linear=((reduction, (0, 2)),), moves=factors.indexed)
    linear = linear_in(0, 2) if count == 1 and kernels.overwrites(body) else ()
    lookups = [factor for factor in factors.indices if factor is not None and factor >= x.rank]
    return Rule(operands, results, linear=linear, moves=factors.indexed.union(lookups))


def _expand_scatter(emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
    """Where indices are split and no partial layout fits, each device scatters into an identity, and these combine."""
    rule, layout, body = _SCATTER.rule_of(sig), strategy.operands[-1], sig.attrs["body"]
    dims = [d for d, f in enumerate(rule.operands[-1]) if f in rule.moves and layout.dims[d]]
    if not dims or (neutral := identity_of(body)) is None:
        return _scatter_own_block(emit, sig, strategy, *_SCATTER.mask_reduced(emit, sig, strategy, operands))
    x, indices, updates = operands
    for d in dims:
        updates = emit.mask_padding(updates, d, layout.dims[d], sig.operands[-1].shape[d], neutral)

    def fold(stacks: Sequence[Local], _: Local | None) -> Sequence[Local]:
        return emit.ops("reduce", stacks[0], emit.constant(neutral), dims=(0,), body=body)

    parts = _scatter_own_block(emit, sig, strategy, emit.full(x.shape, neutral, x.dtype), indices, updates)
    axes = merged(axis for d in dims for axis in layout.dims[d])
    (total,) = combine(emit, parts, Group(axes, np.ones(group_size(axes), bool), None), fold)
    return [emit.op(body.simple, x, total)]


def _scatter_own_block(emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
    """Updates for other devices' blocks fall out of range, and so are dropped."""
    count, addressing, table, layout = len(sig.results), addressing_of(sig.attrs), sig.operands[0], strategy.operands[0]
    if not _SCATTER.split_dims(sig, strategy):
        return emit.ops("scatter", *operands, **sig.attrs)
    xs, starts = operands[:count], Starts(emit, operands[count], addressing, table, layout)
    sizes, margins = addressing.window_sizes(table.rank, sig.operands[-1].shape), {}
    for dim in _SCATTER.split_dims(sig, strategy):
        start, margin = starts[dim], sizes[dim] - 1
        if margin:  # a window may straddle blocks; the margins take what is not this device's
            fits = emit.compare("EQ", start, starts.clamp(0, start, table.shape[dim] - sizes[dim]))
            start = emit.select(fits, start, -sizes[dim])
        starts.localize(dim, start, margin)
        xs, margins[dim] = tuple(emit.pad_dim(x, dim, margin, margin) for x in xs), margin
    attrs = {**sig.attrs, "index_map": starts.index_map}
    results = emit.ops("scatter", *xs, starts.indices(), *operands[count + 1 :], **attrs)
    for dim, margin in margins.items():
        results = [emit.slice_dim(x, dim, margin, x.shape[dim] - margin) for x in results]
    return results


_SCATTER: IndexingExpander = register(
    IndexingExpander(
        "scatter",
        _scatter_type,
        scatter,
        rule=_scatter_rule,
        expand_moves=_expand_scatter,
        indices_position=lambda sig: len(sig.results),
        doc="Any layout of the table. To add, or take a max or min, the indices may be split too, which leaves the "
        "result partial and sends nothing. A product or a bitwise body combines the devices' tables instead. "
        "Other bodies split indices only along batch dimensions.",
    )
)
