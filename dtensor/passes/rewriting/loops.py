"""Trip counts and loop-invariant code."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from dtensor.ir.aliases import accesses
from dtensor.ir.ops import Block, Op, Value
from dtensor.passes.rewriting.idioms import splat
from expanders.resources import ResourceOp

_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "NE": "NE", "EQ": "EQ"}


def trip_count(init: Sequence[Value], condition: Block, body: Block) -> int | None:
    """How often the body runs, if the loop counts an integer by a constant step between constant bounds."""
    test = condition.results[0].op
    if not test or test.kind != "compare":
        return None
    (counter, bound), direction = test.operands, test.attrs["direction"]
    if bound in condition.args:
        counter, bound, direction = bound, counter, _MIRRORED[direction]
    if counter not in condition.args or counter.dtype.kind not in "iu":
        return None
    i = condition.args.index(counter)
    start, stop, step = splat(init[i]), splat(bound), _step(body.args[i], body.results[i])
    if start is None or stop is None or not step or direction not in (("LT", "LE") if step > 0 else ("GT", "GE")):
        return None
    trips = max(0, -((int(start) - int(stop) - {"LE": 1, "GE": -1}.get(direction, 0)) // step))
    limits = np.iinfo(counter.dtype)
    return trips if limits.min <= int(start) + trips * step <= limits.max else None


def _step(before: Value, after: Value) -> int:
    op = after.op
    if op and op.kind in ("add", "subtract") and before in op.operands[: 2 if op.kind == "add" else 1]:
        step = splat(op.operands[op.operands[0] is before])
        return 0 if step is None else int(step) * (1 if op.kind == "add" else -1)
    return 0


def steady_reads(regions: Sequence[Block]) -> set[Op]:
    """The reads in a loop that no write in it can reach, since none is to a variable of their type."""
    found = [access for region in regions for access in accesses(region.ops)]
    written = {x.type for op, x in found if not isinstance(op.sig.expander, ResourceOp) or op.sig.expander.writes}
    return {op for op, x in found if op.kind == "read_variable" and x.type not in written}


def hoist_invariants(region: Block, reads: Collection[Op] = ()) -> list[Op]:
    """Take out of a loop's `region` the pure ops and `reads` that every trip would repeat, unless they grow data."""
    varying, kept, hoisted = set(region.args), [], []
    for op in region.ops:
        sig = op.sig
        if (
            op.regions
            or (sig.expander.has_effects and op not in reads)
            or not varying.isdisjoint(op.operands)
            or not (sig.expander.is_view(sig) or sum(t.size for t in sig.results) <= sum(t.size for t in sig.operands))
        ):
            kept.append(op)
            varying.update(op.results)
        else:
            hoisted.append(op)
    region.ops = kept
    return hoisted
