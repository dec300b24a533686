"""Broadcast and transpose: data moves before them, where it is no larger."""

from __future__ import annotations

import numpy as np

from expanders.core.factors import FactorExpander, Rule, linear_in
from expanders.core.registry import register
from expanders.core.signature import Signature, require, require_dims
from layouts import Array, Shape, TensorType

_MISFIT = "each dimension must have size 1 or the size that it is broadcast to"


def _broadcast_type(x: TensorType, shape: Shape, dims: Shape) -> TensorType:
    require_dims(dims, len(shape))
    require(len(dims) == x.rank, _MISFIT)
    for i, size in enumerate(x.shape):
        require(size in (1, shape[dims[i]]), _MISFIT)
    return x.with_shape(shape)


def broadcast_in_dim(x: Array, shape: Shape, dims: Shape) -> Array:
    sizes = dict(zip(dims, x.shape, strict=True))
    ordered = x.transpose(sorted(range(x.ndim), key=dims.__getitem__))
    return np.broadcast_to(ordered.reshape([sizes.get(d, 1) for d in range(len(shape))]), shape)


def _broadcast_rule(sig: Signature) -> Rule:
    shape, before = sig.attrs["shape"], sig.operands[0].shape
    operand = tuple([d if before[i] == shape[d] else None for i, d in enumerate(sig.attrs["dims"])])
    return Rule((operand,), (tuple(range(len(shape))),), linear=linear_in(0))


def _transpose_type(x: TensorType, perm: Shape) -> TensorType:
    require(sorted(perm) == list(range(x.rank)), "perm must name each dimension once")
    return x.with_shape(map(x.shape.__getitem__, perm))


def transpose(x: Array, perm: Shape) -> Array:
    return x.transpose(perm)


def _transpose_rule(sig: Signature) -> Rule:
    return Rule((tuple(range(sig.operands[0].rank)),), (sig.attrs["perm"],), linear=linear_in(0))


_DOC = "Runs in the layout that each use wants; its operand moves instead. Sends nothing."
register(
    FactorExpander("broadcast_in_dim", _broadcast_type, broadcast_in_dim, rule=_broadcast_rule, view=True, doc=_DOC)
)
register(FactorExpander("transpose", _transpose_type, transpose, rule=_transpose_rule, view=True, doc=_DOC))
