"""Raises argsort from a sort that carries an iota, and folds the reversals round a descending sort."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.passes.rewriting.idioms import idiom, splat
from expanders.core.signature import Signature
from expanders.kernels.scalars import bit_width
from expanders.sorting.keys import flipped, last_elements, without_operand
from layouts.types import kind_of


def _progression(x: Value, dim: int) -> tuple[int, int] | None:
    """The first value and the step, if `x` only counts along `dim`."""
    first, step, size = 0, 1, x.shape[dim]
    while (op := x.op) and kind_of(x.dtype) in "iu" and x.shape[dim] == size <= 2 ** (bit_width(x.dtype) - 1):
        if op.kind == "iota":
            return (first, step) if op.attrs["dim"] == dim else None
        if op.kind == "broadcast_in_dim" and dim in op.attrs["dims"]:
            dim = op.attrs["dims"].index(dim)
        elif op.kind in ("add", "multiply") and op.operands[0].rank and (by := splat(op.operands[1])) is not None:
            first, step = (first + step * int(by), step) if op.kind == "add" else (first, step * int(by))
        elif op.kind != "convert":
            break
        x = op.operands[0]
    return None


def _unreversed(builder: Builder, x: Value, dim: int) -> Value | None:
    if x.op and x.op.kind == "reverse" and x.op.attrs["dims"] == (dim,):
        return x.op.operands[0]
    return builder.iota(x.shape, dim, x.dtype) if _progression(x, dim) == (x.shape[dim] - 1, -1) else None


@idiom("sort")
def raise_argsort(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    dim = sig.attrs["dim"]
    for i, x in enumerate(operands):
        if len(operands) > 1 and _progression(x, dim) == (0, 1) and (body := without_operand(sig.attrs["body"], i)):
            *rest, positions = builder.ops(
                "argsort", *operands[:i], *operands[i + 1 :], dim=dim, body=body, dtype=x.dtype
            )
            return [*rest[:i], positions, *rest[i:]]
    return None


@idiom("reverse")
def sort_descending(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """Reverse, sort and reverse is the stable sort by the opposite order. If no tie shows, so is sort and reverse."""
    sort = operands[0].op
    if not sort or sort.kind != "sort" or sig.attrs["dims"] != (sort.attrs["dim"],):
        return None
    dim, body = sort.attrs["dim"], sort.attrs["body"]
    inputs = [inner for x in sort.operands if (inner := _unreversed(builder, x, dim))]
    if len(inputs) < len(sort.operands):
        if last_elements(body) is None:
            return None
        inputs = list(sort.operands)
    return [builder.ops("sort", *inputs, dim=dim, body=flipped(body))[sort.results.index(operands[0])]]
