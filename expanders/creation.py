"""Constants and iotas. Each use makes its own shard, so they never travel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from expanders.core.expander import Strategy
from expanders.core.factors import FactorExpander, Rule
from expanders.core.registry import register
from expanders.core.signature import Literal, Signature, require_dims
from expanders.core.template import Local, LocalEmitter
from expanders.relayout import relayout, to_partial
from layouts import Array, Layout, Shape, TensorType
from layouts.shards import identity
from layouts.types import DType


def _free_rule(sig: Signature) -> Rule:
    return Rule((), (tuple(range(sig.results[0].rank)),))


class _Constant(FactorExpander):
    def is_one_local_op(self, sig: Signature, strategy: Strategy) -> bool:
        (layout,), value = strategy.results, sig.attrs["value"]
        return layout.shards == 1 and (not layout.partial or _is_identity(value, layout.reduction))

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        (layout,), (whole,) = strategy.results, sig.results
        if layout.partial and _is_identity(sig.attrs["value"], layout.reduction):
            layout = layout.reduced()
        return [relayout(emit, emit.add(sig, ())[0], whole, Layout.whole(layout.mesh, whole.rank), layout)]


def _is_identity(value: Literal, reduction: str) -> bool:
    neutral = identity(reduction, value.type.dtype)
    return bool((value.array == neutral).all() if value.type.rank else value.array.item() == neutral.item())


class _Iota(FactorExpander):
    def is_one_local_op(self, sig: Signature, strategy: Strategy) -> bool:
        (layout,) = strategy.results
        return not layout.dims[sig.attrs["dim"]] and not layout.partial

    def expand(self, emit: LocalEmitter, sig: Signature, strategy: Strategy, *operands: Local) -> Sequence[Local]:
        (layout,), (whole,), dim = strategy.results, sig.results, sig.attrs["dim"]
        shape, axes = layout.local_shape(whole.shape), layout.dims[dim]
        if axes:
            x = emit.broadcast(emit.convert(emit.global_indices([shape[dim]], 0, axes), whole.dtype), shape, [dim])
        else:
            x = emit.iota(shape, dim, whole.dtype)
        return [to_partial(emit, x, layout.partial, layout.reduction) if layout.partial else x]


def _iota_type(shape: Shape, dim: int, dtype: DType) -> TensorType:
    require_dims((dim,), len(shape))
    return TensorType(shape, dtype)


def iota(shape: Shape, dim: int, dtype: DType) -> Array:
    return np.broadcast_to(np.arange(shape[dim]).astype(dtype).reshape(-1, *[1] * (len(shape) - dim - 1)), shape)


_DOC = "Made in the layout that each use wants. Sends nothing."
register(
    _Constant("constant", lambda value: value.type, lambda value: value.array, rule=_free_rule, view=True, doc=_DOC)
)
register(_Iota("iota", _iota_type, iota, rule=_free_rule, view=True, doc=_DOC))
