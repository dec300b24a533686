"""Merges chains of broadcasts and transposes, and drops ops that change nothing."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Value
from dtensor.passes.rewriting.idioms import idiom
from expanders.core.signature import Signature


@idiom("broadcast_in_dim")
def merge_broadcasts(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (x,), dims = operands, sig.attrs["dims"]
    if x.op and x.op.sig.kind == "broadcast_in_dim":
        return [builder.broadcast(x.op.operands[0], sig.attrs["shape"], map(dims.__getitem__, x.op.attrs["dims"]))]
    return operands if x.type is sig.results[0] and dims == tuple(range(x.rank)) else None


@idiom("transpose")
def merge_transposes(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    (x,), perm = operands, sig.attrs["perm"]
    if x.op and x.op.sig.kind == "transpose":
        return [builder.transpose(x.op.operands[0], [x.op.attrs["perm"][d] for d in perm])]
    if x.op and x.op.sig.kind == "broadcast_in_dim":
        return [builder.broadcast(x.op.operands[0], sig.results[0].shape, map(perm.index, x.op.attrs["dims"]))]
    return operands if perm == tuple(range(x.rank)) else None


@idiom("convert")
def drop_idle_convert(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    return operands if sig.operands == sig.results else None
