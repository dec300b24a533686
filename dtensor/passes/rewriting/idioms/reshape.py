"""Merges chains of reshapes, and makes a reshaped broadcast or iota in its new shape."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.passes.rewriting.idioms import idiom
from expanders.core.signature import Signature
from expanders.reshape import unchanged_dims


@idiom("reshape")
def reshape_at_the_source(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (x,), shape = operands, sig.attrs["shape"]
    if x.type is sig.results[0]:
        return operands
    if x.op is None or not x.type.size:
        return None
    if x.op.sig.kind == "reshape":
        return [builder.reshape(x.op.operands[0], shape)]
    if x.op.sig.kind == "iota" and (dim := unchanged_dims(sig).get(x.op.attrs["dim"])) is not None:
        return [builder.iota(shape, dim, x.dtype)]
    if x.op.sig.kind == "broadcast_in_dim":
        (small,), places = x.op.operands, unchanged_dims(sig)
        varying = {d: n for d, n in zip(x.op.attrs["dims"], small.shape, strict=True) if n > 1}
        if places.keys() >= varying.keys():
            return [builder.broadcast(builder.reshape(small, varying.values()), shape, [places[d] for d in varying])]
    return None
