"""PyTorch's dtypes and tensors as NumPy's."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import torch

from layouts import Array, DTensorError, TensorType
from layouts.types import DTYPES, DType

_TO_TORCH = {dtype: getattr(torch, name) for name, dtype in DTYPES.items() if hasattr(torch, name)}
_FROM_TORCH = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def numpy_dtype(dtype: torch.dtype) -> DType:
    if dtype not in _FROM_TORCH:
        raise DTensorError(f"{dtype} has no equal here", "Cast to a floating-point or integer dtype before export.")
    return _FROM_TORCH[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = _TO_TORCH[dtype]
    return found


def meta_tensor(tensor: TensorType) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=_TO_TORCH[tensor.dtype], device="meta")


def as_numpy(tensor: torch.Tensor) -> Array:
    """It shares the memory of a tensor on the CPU."""
    if tensor.is_meta:
        raise DTensorError("a tensor on the meta device has no data", "Pass one that is on the CPU.")
    dtype, tensor = numpy_dtype(tensor.dtype), tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype.isbuiltin != 1:  # bfloat16 and the like cross as their bits
        tensor = tensor.view(_TO_TORCH[np.dtype(f"i{dtype.itemsize}")])
    array: Array = tensor.numpy(force=True).view(dtype)
    return array


class MissingWeight:
    """Stands in `graph.bound` for a tensor on the meta device, which can be planned but not run."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise DTensorError(
            f"{self.name} was on the meta device, so it has no data",
            f"Export a model that has its weights, or set graph.bound[{self.name!r}].",
        )
