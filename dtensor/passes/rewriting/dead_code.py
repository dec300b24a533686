"""Removes ops, loop carries and branch results that nothing needs. It edits a block that the caller just made."""

from __future__ import annotations

from dtensor.ir.ops import Block, Op, Value, has_effects, regions_of
from expanders.core.signature import signature


def remove_dead_code(block: Block) -> None:
    while True:
        values, ops = set(block.results), set[Op]()
        _mark(block, values, ops)
        _sweep(block, values, ops)
        if not sum([_prune(op, values) for op in ops if len(op.results) > 1]):
            return


def _prune(op: Op, values: set[Value]) -> bool:
    """Let the op drop results that nothing uses. True if it drops operands too, which may then be dead."""
    used = tuple([i for i, x in enumerate(op.results) if x in values])
    pruned = op.sig.expander.pruned(op.sig, used) if len(used) < len(op.results) else None
    if pruned is None:
        return False
    before, (op.sig, operands, results) = len(op.operands), pruned
    op.operands, op.results = [op.operands[i] for i in operands], tuple([op.results[i] for i in results])
    return len(operands) < before


def _mark(block: Block, values: set[Value], ops: set[Op]) -> None:
    for op in reversed(block.ops):
        if not values.isdisjoint(op.results) or op.sig.expander.has_effects or (op.regions and has_effects(op)):
            ops.add(op)
            if op.regions:
                _mark_regions(op, values, ops)
            else:
                values.update(op.operands)


def _mark_regions(op: Op, values: set[Value], ops: set[Op]) -> None:
    if op.kind != "while":
        values.update(op.operands)
        if op.kind != "case":
            values.update(op.results, *(region.results for region in op.regions))
        for region in op.regions:
            values.update(x for x, result in zip(region.results, op.results, strict=False) if result in values)
            _mark(region, values, ops)
        return
    condition, body = op.regions
    values.update(condition.results)
    _mark(condition, values, ops)
    carries = list(zip(op.operands, op.results, condition.args, body.args, body.results, strict=True))
    while True:
        for carry in carries:
            if not values.isdisjoint(carry[1:4]):
                values.update(carry)
        _mark(body, values, ops)
        if all(result in values or arg not in values for _, result, _, arg, _ in carries):
            return


def _sweep(block: Block, values: set[Value], ops: set[Op]) -> None:
    block.ops = list(filter(ops.__contains__, block.ops))
    for op in filter(regions_of, block.ops):
        if not values.issuperset(op.results):
            _keep_results(op, [i for i, x in enumerate(op.results) if x in values])
        for region in op.regions:
            _sweep(region, values, ops)


def _keep_results(op: Op, kept: list[int]) -> None:
    op.results = tuple(op.results[i] for i in kept)
    for region in op.regions[op.kind == "while" :]:
        region.results = [region.results[i] for i in kept]
    if op.kind == "while":
        op.operands = [op.operands[i] for i in kept]
        for region in op.regions:
            region.args = [region.args[i] for i in kept]
    types = (tuple(x.type for x in side) for side in (op.operands, op.results))
    op.sig = signature(op.sig.expander, next(types), op.attrs, next(types))
