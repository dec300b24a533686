"""At the border of a partitioned function, typed random keys cross as their bits, and float0 arrays as shapes."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass
class _Bits:
    data: Any
    algorithm: Any


jax.tree_util.register_dataclass(_Bits, data_fields=["data"], meta_fields=["algorithm"])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _NoTangent:
    shape: tuple[int, ...]


def is_opaque(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype):
        return bool(dtype == jax.dtypes.float0)
    return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def as_bits(tree: Any) -> Any:
    def packed(x: Any) -> Any:
        if x.dtype == jax.dtypes.float0:
            return _NoTangent(x.shape)
        return _Bits(jax.random.key_data(x), jax.random.key_impl(x))

    return jax.tree.map(lambda x: packed(x) if is_opaque(x) else x, tree)


def as_keys(tree: Any) -> Any:
    def restored(x: Any) -> Any:
        if isinstance(x, _NoTangent):
            return np.zeros(x.shape, jax.dtypes.float0)
        return jax.random.wrap_key_data(x.data, impl=x.algorithm) if isinstance(x, _Bits) else x

    return jax.tree.map(restored, tree, is_leaf=lambda x: isinstance(x, _Bits | _NoTangent))
