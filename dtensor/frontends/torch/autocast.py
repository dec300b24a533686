"""Finds the calls whose operands autocast has cast. An export records their results' dtypes, but not the casts."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from dtensor.frontends.torch.calls import Call
from dtensor.frontends.torch.tensors import meta_tensor, torch_dtype
from layouts import TensorType
from layouts.types import DType, kind_of


def autocast_dtype(call: Call, types: Sequence[TensorType]) -> DType | None:
    """The dtype of the result, if the op gives that only once its operands have it."""
    out = next(iter(call.outs), None)
    if not isinstance(out, TensorType) or not any(is_castable(t, out.dtype) for t in types):
        return None
    cast = tuple(TensorType(t.shape, out.dtype) if is_castable(t, out.dtype) else t for t in types)
    return out.dtype if not _gives(call, tuple(types), out.dtype) and _gives(call, cast, out.dtype) else None


def is_castable(tensor: TensorType, dtype: DType) -> bool:
    """Autocast leaves doubles alone."""
    return tensor.dtype != dtype and all(kind_of(d) == "f" and d.itemsize < 8 for d in (tensor.dtype, dtype))


@functools.lru_cache(1024)
def _gives(call: Call, types: tuple[TensorType, ...], dtype: DType) -> bool:
    try:
        first: torch.Tensor = call.run(call.op, map(meta_tensor, types))[0]
    except Exception:  # PyTorch raises many types
        return False
    return bool(first.dtype == torch_dtype(dtype))
