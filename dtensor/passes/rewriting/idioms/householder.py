"""Raises Q and R, taken from Householder reflectors as JAX takes them, to `qr`, which can split a tall matrix."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor.ir.builder import Builder
from dtensor.ir.ops import Op, Value
from dtensor.passes.rewriting.idioms import idiom, splat
from expanders.core.signature import Signature


def _made_by(x: Value, kind: str) -> Op | None:
    return x.op if x.op and x.op.sig.kind == kind else None


def _factorisation(corner: Value) -> Op | None:
    """The op whose packed result has `corner` as the leading rows and columns of each matrix."""
    if (op := _made_by(corner, "slice")) and not any(op.attrs["start"]) and set(op.attrs["strides"]) == {1}:
        packed = op.operands[0]
    else:
        packed = corner
    factor = _made_by(packed, "householder_factor")
    return factor if factor and packed is factor.results[0] and corner.shape[:-2] == packed.shape[:-2] else None


@idiom("householder_product")
def _q(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    reflectors, scales = operands
    factor = _factorisation(reflectors)
    if not factor or scales is not factor.results[1] or reflectors.shape[-2] != factor.operands[0].shape[-2]:
        return None
    return builder.ops("qr", *factor.operands)[:1]


@idiom("select")
def _r(builder: Builder, sig: Signature, operands: Sequence[Value]) -> Sequence[Value] | None:
    mask, zero, top = operands
    factor = _factorisation(top)
    if not factor or splat(zero) != 0 or not _is_below_diagonal(mask):
        return None
    (x,) = factor.operands
    return builder.ops("qr", x)[1:] if top.shape[-2:] == (min(x.shape[-2:]), x.shape[-1]) else None


def _is_below_diagonal(mask: Value) -> bool:
    """Whether `mask` is row - 1 >= column, over the last two dimensions."""
    spread = _made_by(mask, "broadcast_in_dim")
    if spread and spread.attrs["dims"] == (mask.rank - 2, mask.rank - 1):
        mask = spread.operands[0] if spread.operands[0].shape == mask.shape[-2:] else mask
    compare = _made_by(mask, "compare")
    shifted = compare and compare.attrs["direction"] == "GE" and _made_by(compare.operands[0], "add")
    if not compare or not shifted or splat(shifted.operands[1]) != -1:
        return False
    iotas = (_made_by(x, "iota") for x in (shifted.operands[0], compare.operands[1]))
    return [op and op.attrs["dim"] for op in iotas] == [mask.rank - 2, mask.rank - 1]
