"""Raises the reduce of values and their positions to argmax or argmin, and drops a reduce that does nothing."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.passes.rewriting.idioms import idiom, is_identity, splat
from dtensor.passes.rewriting.idioms.indexing import counts_along
from expanders.core.body import Body
from expanders.core.signature import Signature
from expanders.kernels.reducing import searched_extremum
from layouts.shards import identity


@idiom("reduce")
def drop_second_reduction(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """The gradient of a broadcast sums, puts in dimensions of size 1, and sums again over those."""
    x, *inits = operands
    first = x.op.operands[0].op if x.op and x.op.sig.kind == "reshape" else None
    if first is None or first.sig.kind != "reduce" or len(inits) > 1 or x.type.size != sig.results[0].size:
        return None
    body = sig.attrs["body"]
    if first.attrs["body"] != body or [*first.operands[1:]] != inits or not is_identity(body, inits[0]):
        return None
    return [builder.reshape(x, sig.results[0].shape)]


@idiom("reduce")
def raise_search(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    """Apart from the index, the value is a plain max or min. It is nearly always dead, and then never travels."""
    dims = sig.attrs["dims"]
    if len(operands) != 4 or len(dims) != 1 or not (extremum := searched_extremum(sig.attrs["body"])):
        return None
    x, index, worst, first = operands
    if not (counts_along(index, dims[0]) and splat(worst) == identity(extremum, x.dtype) and splat(first) == 0):
        return None
    value = builder.op("reduce", x, worst, dims=dims, body=Body.of(f"{extremum}imum", x.dtype))
    return [value, builder.op(f"arg{extremum}", x, dim=dims[0], dtype=index.dtype)]
