"""Ops in terms of simpler ones, where PyTorch has no decomposition, or one that cannot be traced or differentiated.

Each takes every positional argument of its op. Autograd then gives the gradient, so none needs a backward rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor.frontends.torch.calls import Unsupported
from dtensor.frontends.torch.internals import Operator, names_of


def _index_fill(x: Tensor, dim: int, index: Tensor, fill: Any) -> Tensor:
    """By a mask, so that a repeated index adds to the gradient of `fill` once."""
    rows = torch.atleast_1d(x).movedim(dim, -1)
    chosen = index.new_zeros(rows.shape[-1], dtype=torch.bool).index_put((index.reshape(-1),), index.new_ones(()) > 0)
    return rows.masked_fill(chosen, fill).movedim(-1, dim).reshape(x.shape)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool, *_: Any) -> Tensor:
    """Through one mask. PyTorch's gradient for `values` has a shape that depends on the data."""
    *whole, mask = indices
    if mask is None or mask.dtype not in (torch.bool, torch.uint8) or any(index is not None for index in whole):
        raise Unsupported("through a mask and other indices")
    dim, rest = len(whole), x.ndim - len(whole) - mask.ndim
    shape = (*[1] * x.ndim, *values.shape)[-(dim + 1 + rest) :]
    if shape[dim] != 1:
        raise Unsupported("with a value for each true element of a mask")
    values = values.reshape(*shape[:dim], *[1] * mask.ndim, *shape[dim + 1 :]).to(x.dtype)
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * rest), x + values if add else values, x)


def _take(x: Tensor, places: Tensor) -> Tensor:
    return x.reshape(-1)[places.reshape(-1)].reshape(places.shape)


def _as_strided_scatter(x: Tensor, part: Tensor, *view: Any) -> Tensor:
    """PyTorch's own formula sends the gradient of `x` to the elements that were overwritten."""
    return x.reshape(-1).index_put((_places(x, *view).reshape(-1),), part.reshape(-1)).reshape(x.shape)


def _places(x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Tensor:
    """Where the elements of a strided view lie in the flat `x`."""
    places = x.new_full((), offset or 0, dtype=torch.int64)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + torch.arange(size, device=x.device) * stride
    return places


def _embedding_bag(table: Tensor, ids: Tensor, starts: Tensor, *options: Any) -> list[Tensor | None]:
    """Padding goes to a spare bag. The other results serve only PyTorch's backward kernel."""
    by_use, mode, _, weights, has_last_start, padding = options
    if by_use:
        raise Unsupported("with scale_grad_by_freq")
    count, places = len(starts) - has_last_start, torch.arange(len(ids), device=ids.device)
    bags = torch.where(ids == padding, count, torch.searchsorted(starts, places, right=True) - 1)
    rows = torch.embedding(table, ids)
    zeros = rows.new_zeros(count + 1, rows.shape[1])
    if mode == 2:  # the first of equal rows takes the gradient
        spread = bags[:, None].expand_as(rows)
        peaks = zeros.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)
        holders = torch.where((rows == peaks[bags]) | rows.isnan(), places[:, None], len(ids))
        first = spread.new_full(zeros.shape, len(ids)).scatter_reduce(0, spread, holders, "amin")
        rows = torch.where(places[:, None] == first[bags], rows, 0)
    totals = zeros.index_add(0, bags, rows if weights is None else rows * weights[:, None])
    if mode == 1:
        totals = totals / bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags)).clamp(min=1)[:, None]
    return [totals[:count], None, None, None]


def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = torch.einsum("...oj,...j->...o", torch.einsum("...i,oij->...oj", x, weight), y)
    return result if bias is None else result + bias


def _pdist(x: Tensor, p: float) -> Tensor:
    rows, columns = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.cdist(x, x, p, "donot_use_mm_for_euclid_dist")[rows, columns]


def _multinomial(weights: Tensor, count: int, replacement: bool, generator: None = None) -> Tensor:
    """Each class draws a waiting time at its own rate, and the first to arrive win."""
    rates = weights.float().unsqueeze(-2).expand(*weights.shape[:-1], count, -1) if replacement else weights.float()
    speeds = torch.where(rates > 0, rates / -torch.rand_like(rates).log(), -1)
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


def _repeat_interleave(counts: Tensor, output_size: int) -> Tensor:
    return torch.searchsorted(counts.cumsum(0), torch.arange(output_size, device=counts.device), right=True)


_RESTATED: dict[str, Callable[..., Any]] = {
    "_embedding_bag.default": _embedding_bag,
    "_embedding_bag_forward_only.default": _embedding_bag,
    "_index_put_impl.default": _index_put,
    "_pdist_forward.default": _pdist,
    "_unsafe_index_put.default": _index_put,
    "addbmm.default": lambda bias, x, y, **scales: torch.addmm(
        bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **scales
    ),
    "as_strided.default": lambda x, *view: _take(x, _places(x, *view)),
    "as_strided_scatter.default": _as_strided_scatter,
    "bilinear.default": _bilinear,
    "copy.default": lambda x, source, _: source.to(x.dtype).expand_as(x),
    "index_fill.int_Tensor": _index_fill,
    "index_put.default": _index_put,
    "multinomial.default": _multinomial,
    "repeat_interleave.Tensor": _repeat_interleave,
    "take.default": _take,
}


def restatement(op: Operator) -> Callable[..., Any] | None:
    return _RESTATED.get(names_of(op)[0])
