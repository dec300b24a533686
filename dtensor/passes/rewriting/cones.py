"""The ops that a value is computed from, for rewrites that remake a whole expression."""

from __future__ import annotations

from collections.abc import Callable

from dtensor.ir.ops import Op, Value


def cone(
    root: Value, is_leaf: Callable[[Value], bool], is_inner: Callable[[Op], bool], limit: int
) -> list[Value] | None:
    """`root` and all that it comes from, down to leaves, operands first. None past any other op or `limit` values."""
    done: dict[Value, None] = {}
    stack = [root]
    while stack:
        x = stack[-1]
        if len(done) + len(stack) > limit:
            return None
        if x not in done and not is_leaf(x):
            if x.op is None or len(x.op.results) > 1 or not is_inner(x.op):
                return None
            if waiting := [operand for operand in x.op.operands if operand not in done]:
                stack += waiting
                continue
        done[stack.pop()] = None
    return list(done)


def remade(
    values: list[Value],
    is_leaf: Callable[[Value], bool],
    leaf: Callable[[Value], Value],
    inner: Callable[[Op, list[Value]], Value],
) -> Value:
    """The root of the cone `values`, made again from new leaves by new inner ops."""
    new: dict[Value, Value] = {}
    for x in values:
        new[x] = inner(x.op, [new[operand] for operand in x.op.operands]) if x.op and not is_leaf(x) else leaf(x)
    return new[values[-1]]
