"""Removes reversals, each of which sends a whole shard: those that undo each other, and those of iotas."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.cones import cone, remade
from dtensor.passes.rewriting.idioms import idiom
from dtensor.passes.rewriting.placing import counting, sliced
from dtensor.passes.rewriting.ranges import KINDS, Ranges, build, ranges_of_op
from expanders.core.signature import Signature

MAX_MIRRORED_VALUES = 2000


@idiom("reverse")
def reverse_at_the_source(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (x,) = operands
    dims = {d for d in sig.attrs["dims"] if x.shape[d] > 1}
    if not dims or not x.type.size:
        return operands
    if x.op is None:
        return None
    if x.op.kind == "reverse":
        return [builder.op("reverse", x.op.operands[0], dims=tuple(sorted(dims ^ set(x.op.attrs["dims"]))))]
    if x.op.kind == "iota":
        dim = x.op.attrs["dim"]
        return [counting(builder, x.op, x.shape, x.shape[dim] - 1, -1) if dim in dims else x]
    if x.op.kind == "broadcast_in_dim":
        inner = tuple(i for i, d in enumerate(x.op.attrs["dims"]) if d in dims)
        return [builder.broadcast(builder.op("reverse", x.op.operands[0], dims=inner), x.shape, x.op.attrs["dims"])]
    return _mirror(builder, x, tuple(sorted(dims)))


def _mirror(builder: Builder, x: Value, dims: tuple[int, ...]) -> Sequence[Value] | None:
    """A computation between two reversals, such as a scan from the end, is its mirror image between none."""

    def is_leaf(y: Value) -> bool:
        """Whether the reverse of `y` costs nothing, or little."""
        kind = y.op.kind if y.op else ""
        if y.op and kind == "broadcast_in_dim":
            return 4 * y.op.operands[0].type.size <= y.type.size or all(y.shape[d] == 1 for d in dims)
        if y.op and kind == "reverse":
            return set(dims) == {d for d in y.op.attrs["dims"] if y.shape[d] > 1}
        return not y.rank or kind == "iota"

    def is_inner(op: Op) -> bool:
        can_mirror = op.sig.expander.is_elementwise or op.kind in KINDS or op.kind == "cumulative"
        return can_mirror and op.results[0].type.size > 0

    def leaf(y: Value) -> Value:
        return builder.op("reverse", y, dims=dims) if y.rank else y

    values = cone(x, is_leaf, is_inner, MAX_MIRRORED_VALUES)
    return [remade(values, is_leaf, leaf, lambda op, new: _mirrored(builder, op, new, dims))] if values else None


def _mirrored(builder: Builder, op: Op, operands: list[Value], dims: tuple[int, ...]) -> Value:
    """The reversed result of `op`, from its reversed operands."""
    attrs, shape = dict(op.attrs), op.results[0].shape
    if op.kind == "slice":
        cuts = enumerate(zip(attrs["start"], attrs["strides"], shape, operands[0].shape, strict=True))
        flipped = [(size - 1 - a - (n - 1) * step if d in dims else a, step, n) for d, (a, step, n, size) in cuts]
        return sliced(builder, operands[0], flipped)
    if op.kind == "splice" and (ranges := ranges_of_op(op.sig, operands)):
        mirrored = {
            d: [(y, y.shape[d] - a - n if y.rank else 0, n) for y, a, n in reversed(pieces)] if d in dims else pieces
            for d, pieces in ranges.dims.items()
        }
        return build(builder, Ranges(mirrored), shape)
    if op.kind == "pad":
        sides = enumerate(zip(attrs["low"], attrs["high"], strict=True))
        attrs["low"], attrs["high"] = zip(*[side[::-1] if d in dims else side for d, side in sides], strict=True)
    elif op.kind == "concatenate" and attrs["dim"] in dims:
        operands = operands[::-1]
    elif op.kind == "cumulative" and attrs["dim"] in dims:
        attrs["reverse"] = not attrs["reverse"]
    return builder.op(op.kind, *operands, **attrs)
