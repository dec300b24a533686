"""QR as LAPACK and XLA store it: R with the reflectors below its diagonal, and a scale for each reflector.

JAX's QR arrives as these two ops. `simplify` raises them to `qr` wherever only Q and R are used.
"""

from __future__ import annotations

import numpy as np

from expanders.core.factors import FactorExpander
from expanders.core.registry import register
from expanders.core.signature import require
from expanders.kernels.scalars import widen
from expanders.linalg.dense import batch_rule
from layouts import Array, TensorType
from layouts.types import kind_of


def _factor_type(x: TensorType) -> tuple[TensorType, TensorType]:
    require(x.rank >= 2 and kind_of(x.dtype) in "fc", "it takes float or complex matrices")
    return x, x.with_shape((*x.shape[:-2], min(x.shape[-2:])))


def _product_type(packed: TensorType, scales: TensorType) -> TensorType:
    full = _factor_type(packed)[1]
    require(scales.with_dim(scales.rank - 1, full.shape[-1]) is full, "the scales do not fit the matrices")
    require(scales.shape[-1] <= packed.shape[-1] <= packed.shape[-2], "there are too many scales or columns")
    return packed


def householder_factor(x: Array) -> list[Array]:
    transposed, scales = np.linalg.qr(widen(x), mode="raw")
    return [transposed.mT.astype(x.dtype), scales.astype(x.dtype)]


def householder_product(packed: Array, scales: Array) -> Array:
    reflectors = np.tril(widen(packed), -1)
    q = np.broadcast_to(np.eye(*packed.shape[-2:], dtype=reflectors.dtype), packed.shape).copy()
    reflectors += q
    for i in reversed(range(scales.shape[-1])):
        v = reflectors[..., i : i + 1]
        q -= scales[..., i, None, None] * v @ (v.conj().mT @ q)
    product: Array = q.astype(packed.dtype)
    return product


_DOC = "Batch dimensions may be sharded. Sends nothing."
register(FactorExpander("householder_factor", _factor_type, householder_factor, rule=batch_rule, doc=_DOC))
register(FactorExpander("householder_product", _product_type, householder_product, rule=batch_rule, doc=_DOC))
