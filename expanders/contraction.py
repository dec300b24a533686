"""dot_general, onto which matmul and einsum are lowered."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from expanders.core.factors import FactorExpander, Rule
from expanders.core.registry import register
from expanders.core.signature import Signature, require, require_dims
from layouts import Array, Shape, TensorType
from layouts.types import DType, kind_of

DimPairs = tuple[Shape, Shape]


@functools.cache
def free_dims(rank: int, batch: Shape, contract: Shape) -> Shape:
    return tuple([d for d in range(rank) if d not in batch and d not in contract])


def _dot_type(x: TensorType, y: TensorType, batch: DimPairs, contract: DimPairs, dtype: DType, **_: Any) -> TensorType:
    left, right = batch[0] + contract[0], batch[1] + contract[1]
    require_dims(left, x.rank)
    require_dims(right, y.rank)
    of_x, of_y = x.shape.__getitem__, y.shape.__getitem__
    is_paired = len(batch[0]) == len(batch[1]) and [*map(of_x, left)] == [*map(of_y, right)]
    require(is_paired, "the paired dimensions differ in size")
    rows, columns = free_dims(x.rank, batch[0], contract[0]), free_dims(y.rank, batch[1], contract[1])
    return TensorType((*map(of_x, batch[0] + rows), *map(of_y, columns)), dtype)


def accumulator(dtype: DType) -> DType:
    """The dtype to compute in: narrow floats have no fast kernels, and lose precision in sums."""
    return np.dtype(np.float32) if kind_of(dtype) == "f" and dtype.itemsize < 4 else dtype


def _as_matrices(x: Array, *groups: Shape) -> Array:
    sizes = [math.prod(x.shape[d] for d in group) for group in groups]
    return x.transpose([d for group in groups for d in group]).reshape(sizes)


def dot_general(x: Array, y: Array, batch: DimPairs, contract: DimPairs, dtype: DType, **_: Any) -> Array:
    rows, columns = free_dims(x.ndim, batch[0], contract[0]), free_dims(y.ndim, batch[1], contract[1])
    shape = [*(x.shape[d] for d in (*batch[0], *rows)), *(y.shape[d] for d in columns)]
    wide = accumulator(dtype)
    if kind_of(x.dtype) == kind_of(y.dtype) == kind_of(dtype) == "f":
        wide = max(wide, x.dtype, y.dtype, key=lambda t: t.itemsize)
    left = _as_matrices(x.astype(wide, copy=False), batch[0], rows, contract[0])
    right = _as_matrices(y.astype(wide, copy=False), batch[1], contract[1], columns)
    product: Array = (left @ right).reshape(shape).astype(dtype, copy=False)
    return product


def _dot_rule(sig: Signature) -> Rule:
    (x, y), (result,) = sig.operands, sig.results
    batch, contract = sig.attrs["batch"], sig.attrs["contract"]
    reduction = "max" if kind_of(result.dtype) == "b" else "sum"
    left = _factors(x.rank, batch[0], contract[0], len(batch[0]), result.rank)
    right = _factors(y.rank, batch[1], contract[1], x.rank - len(contract[0]), result.rank)
    linear = tuple([(reduction, (i,)) for i, tensor in enumerate((x, y)) if tensor.dtype == result.dtype])
    return Rule((left, right), (tuple(range(result.rank)),), reduction, linear=linear)


@functools.cache
def _factors(rank: int, batch: Shape, contract: Shape, first_free: int, first_summed: int) -> Shape:
    factors = [0] * rank
    for dims, first in ((batch, 0), (free_dims(rank, batch, contract), first_free), (contract, first_summed)):
        for factor, d in enumerate(dims, first):
            factors[d] = factor
    return tuple(factors)


def _dot_flops(sig: Signature) -> float:
    return 2 * sig.results[0].size * math.prod(sig.operands[0].shape[d] for d in sig.attrs["contract"][0])


register(
    FactorExpander(
        "dot_general",
        _dot_type,
        dot_general,
        rule=_dot_rule,
        flops=_dot_flops,
        has_detours=True,
        doc="Any dimension may be sharded. A sharded contracted dimension leaves a partial sum.",
    )
)
