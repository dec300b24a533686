"""A contraction that sums over nothing is a product, and need not stay divided at the price of traffic."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.passes.rewriting.idioms import idiom
from expanders.contraction import free_dims
from expanders.core.signature import Signature


@idiom("dot_general")
def outer_product(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (result,), batch = sig.results, sig.attrs["batch"]
    if sig.attrs["contract"][0] or any(x.dtype != result.dtype for x in operands):
        return None
    factors, start = [], len(batch[0])
    for x, shared in zip(operands, batch, strict=True):
        own = free_dims(x.rank, shared, ())
        dims = [shared.index(d) if d in shared else start + own.index(d) for d in range(x.rank)]
        factors.append(builder.broadcast(x, result.shape, dims))
        start += len(own)
    return [builder.op("multiply", *factors)]
