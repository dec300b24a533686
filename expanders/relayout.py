"""The relayout op, and the emission and price of a move between two layouts."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from expanders.core.expander import Expander
from expanders.core.registry import register
from expanders.core.same_layout import SameLayout
from expanders.core.signature import Signature, require
from expanders.core.template import Local, LocalEmitter, Template, Traffic, record
from expanders.exchange import reblock
from layouts import Axes, Layout, Shape, TensorType, group_size
from layouts.routes import Cut, Step, route, route_shares
from layouts.shards import ceil_div, identity


def _infer(x: TensorType, layout: Layout, source: Layout | None = None) -> TensorType:
    require(layout.rank == x.rank, f"the layout has {layout.rank} entries", f"Give it {x.rank}.")
    return x


_RELAYOUT = register(
    SameLayout(
        "relayout",
        _infer,
        lambda x, **_: x,
        doc="Fixes a value's layout. In a program it closes the steps that move a value from `source`.",
    )
)


register(
    Expander(
        "after",
        lambda x, other: x,
        lambda x, other: x,
        doc="Its first operand, but only once the second exists. Keeps a compiler from merging a repeated gather.",
    )
)


def after(x: TensorType, other: TensorType) -> Template:
    emit = LocalEmitter([x, other])
    return emit.finish(emit.ops("after", *emit.operands))


def relayout(emit: LocalEmitter, x: Local, whole: TensorType, source: Layout, target: Layout) -> Local:
    """Emit the steps that turn a shard of `source` into one of `target`."""
    if not whole.size and source is not target:
        return emit.full(target.local_shape(whole.shape), 0, whole.dtype)
    steps, multiples = route(source, target)
    is_even = x.type is source.local_type(whole) and not any(map(operator.mod, whole.shape, multiples))
    for dim, multiple in enumerate(() if is_even else multiples):
        size = whole.shape[dim]
        block = ceil_div(size, multiple) * multiple // source.counts[dim]
        if block != x.shape[dim]:
            x = reblock(emit, x, dim, source.dims[dim], size, block)
    for step in steps:
        x = _emit_step(emit, x, step, source.reduction, target.reduction)
    for dim, block in enumerate(() if is_even else target.local_shape(whole.shape)):
        if block != x.shape[dim]:
            x = reblock(emit, x, dim, target.dims[dim], whole.shape[dim], block)
    return x


@functools.cache
def relayout_template(whole: TensorType, source: Layout, target: Layout) -> Template:
    def body(emit: LocalEmitter, x: Local) -> Sequence[Local]:
        x = relayout(emit, x, whole, source, target)
        if {step.kind for step in route(source, target).steps} <= {"all_scatter"}:
            return [x]
        return emit.add(Signature(_RELAYOUT, {"layout": target, "source": source}, (x.type,), (x.type,)), [x])

    return record([whole], [source], body)


def relayout_traffic(whole: TensorType, source: Layout, target: Layout) -> Traffic:
    """What `relayout` sends, without emitting it."""
    if not whole.size:
        return ()
    shard, first, last = whole.nbytes // source.shards, [], []
    if any(map(operator.mod, whole.shape * 2, source.counts + target.counts)):
        multiples = map(math.lcm, source.counts, target.counts)
        padded = [ceil_div(size, multiple) * multiple for size, multiple in zip(whole.shape, multiples, strict=True)]
        shard = math.prod(padded) * whole.dtype.itemsize // source.shards
        first = _reblocking(whole, source, source.local_shape(whole.shape), source.local_shape(padded))
        last = _reblocking(whole, target, target.local_shape(padded), target.local_shape(whole.shape))
    return (*first, *[(axes, share * shard) for axes, share in route_shares(source, target)], *last)


def _reblocking(whole: TensorType, layout: Layout, before: Shape, after: Shape) -> list[tuple[Axes, float]]:
    """The traffic of changing a shard's shape, one dimension after another."""
    traffic = []
    for dim, axes in enumerate(layout.dims):
        if axes and before[dim] != after[dim]:
            line = math.prod(after[:dim] + before[dim + 1 :]) * whole.dtype.itemsize
            traffic += [(over, n * line) for over, n in _line_traffic(axes, whole.shape[dim], before[dim], after[dim])]
    return traffic


@functools.cache
def _line_traffic(axes: Axes, size: int, held: int, block: int) -> Traffic:
    emit = LocalEmitter([TensorType((held,), "uint8")])
    return emit.finish([reblock(emit, emit.operands[0], 0, axes, size, block)]).traffic


def to_partial(emit: LocalEmitter, x: Local, axes: Axes, reduction: str) -> Local:
    """A replicated value as a partial one: itself at index 0, and the identity elsewhere."""
    return emit.select(emit.compare("EQ", emit.axis_index(axes), 0), x, identity(reduction, x.dtype))


def _emit_step(emit: LocalEmitter, x: Local, step: Step, pending: str, becomes: str) -> Local:
    if step.kind == "to_partial":
        return to_partial(emit, x, step.axes, becomes)
    if step.kind == "all_reduce":
        return emit.op("all_reduce", x, axes=step.axes, reduction=pending)
    if step.kind == "collective_permute":
        return emit.op("collective_permute", x, axes=step.axes, target=step.target)
    if step.kind in ("all_to_all", "deal"):
        return _all_to_all(emit, x, step)
    (cut,) = step.splits + step.joins
    attrs: dict[str, Any] = {"reduction": pending} if step.kind == "reduce_scatter" else {}
    if cut.outer == 1:
        return emit.apply(step.kind, (x,), {"dim": cut.dim, "axes": cut.axes, **attrs})[0]
    before, size, after = x.shape[: cut.dim], x.shape[cut.dim], x.shape[cut.dim + 1 :]
    x = emit.reshape(x, (*before, cut.outer, size // cut.outer, *after))
    x = emit.op(step.kind, x, dim=cut.dim + 1, axes=cut.axes, **attrs)
    return emit.reshape(x, (*before, cut.outer * x.shape[cut.dim + 1], *after))


def _all_to_all(emit: LocalEmitter, x: Local, step: Step) -> Local:
    split, join = step.splits[0], step.joins[0]
    if split.axes == join.axes == step.axes and not step.target and split.outer == join.outer == 1:
        return emit.op("all_to_all", x, split_dim=split.dim, concat_dim=join.dim, axes=step.axes)
    # Several digits travel in one collective: stack them in front, exchange, and deal them out again.
    x = emit.reshape(x, (1, *x.shape))
    for cut in step.splits:
        x = _stack_digit(emit, x, cut)
    x = _deal(emit, x, step) if step.target else emit.op("all_to_all", x, split_dim=0, concat_dim=0, axes=step.axes)
    x = _reorder_stack(
        emit, x, sum((cut.axes for cut in step.splits), ()), sum((cut.axes for cut in reversed(step.joins)), ())
    )
    for cut in step.joins:
        x = _unstack_digit(emit, x, cut)
    return emit.reshape(x, x.shape[1:])


def _deal(emit: LocalEmitter, x: Local, step: Step) -> Local:
    """In round r, device i of the stack's group sends row i + r. The receiver then orders the rows by sender."""
    pieces = x.shape[0]
    rest = group_size(step.axes) // pieces
    sender, receiver = (emit.binary("divide", emit.axis_index(axes), rest) for axes in (step.axes, step.target))
    received = x
    for r in range(pieces):
        row = emit.dynamic_slice_dim(x, 0, emit.binary("remainder", emit.binary("add", sender, r), pieces), 1)
        row = emit.op("collective_permute", row, axes=step.axes, target=step.target, shift=r * rest)
        place = emit.binary("remainder", emit.binary("add", receiver, pieces - r), pieces)
        received = emit.dynamic_update_dim(received, row, 0, place)
    return received


def _around(x: Local, cut: Cut) -> tuple[int, int, int]:
    """The stack's height, and the elements of one row before and after the place of `cut`."""
    before = math.prod(x.shape[1 : cut.dim + 1]) * cut.outer
    return x.shape[0], before, x.type.size // x.shape[0] // before


def _stack_digit(emit: LocalEmitter, x: Local, cut: Cut) -> Local:
    n, (height, before, after) = group_size(cut.axes), _around(x, cut)
    moved = emit.transpose(emit.reshape(x, (height, before, n, after // n)), (0, 2, 1, 3))
    return emit.reshape(moved, x.type.with_dim(0, height * n).with_dim(cut.dim + 1, x.shape[cut.dim + 1] // n).shape)


def _unstack_digit(emit: LocalEmitter, x: Local, cut: Cut) -> Local:
    n, (height, before, after) = group_size(cut.axes), _around(x, cut)
    moved = emit.transpose(emit.reshape(x, (height // n, n, before, after)), (0, 2, 1, 3))
    return emit.reshape(moved, x.type.with_dim(0, height // n).with_dim(cut.dim + 1, x.shape[cut.dim + 1] * n).shape)


def _reorder_stack(emit: LocalEmitter, x: Local, old: Axes, new: Axes) -> Local:
    """Rows ordered by index over `old`, put in order of index over `new`."""
    edges = sorted({edge for axis in old + new for edge in (axis.stride, axis.stride * axis.size)}, reverse=True)
    sizes = {low: high // low for high, low in zip(edges, edges[1:], strict=False)}  # noqa: RUF007
    before, after = (
        [edge for axis in axes for edge in edges if axis.stride <= edge < axis.stride * axis.size]
        for axes in (old, new)
    )
    if before == after:
        return x
    rows = emit.reshape(x, (*(sizes[edge] for edge in before), x.type.size // x.shape[0]))
    return emit.reshape(emit.transpose(rows, (*map(before.index, after), len(before))), x.shape)
