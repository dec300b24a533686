"""Min-sum belief propagation: an estimate of what each choice of each variable would cost in all."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from layouts import Array

Factor = tuple[tuple[int, ...], Array]
"""Variables in ascending order, and a table with one axis for each."""

DAMPING = 0.3


def beliefs(sizes: Sequence[int], factors: Sequence[Factor], trust: float) -> Iterator[Array]:
    """After each round of messages, one row for each variable; infinite past its size.

    Round a cycle a belief is counted again and again, so `trust`, which is under 1, discounts it.
    All messages are updated at once, as one flat array: a message is a *row* of slots, one for each choice.
    """
    width = max(sizes)
    own = np.where(np.arange(width) < np.array(sizes)[:, None], 0, np.inf)
    variables: list[int] = []
    entries, views, lengths, count = [], [], [], 0
    for scope, table in factors:
        if len(scope) == 1:
            own[scope[0], : len(table)] += table
            continue
        entries.append(table.ravel())
        views.append(_by_slot(table.shape) + count)
        variables += scope
        lengths += [table.size // size for size in table.shape]
        count += table.size
    costs, entry_of = np.concatenate(entries), np.concatenate(views)
    row_sizes = np.array(sizes)[variables]
    row_starts = np.cumsum(row_sizes) - row_sizes
    choice_of = np.arange(row_sizes.sum()) + np.repeat(np.array(variables) * width - row_starts, row_sizes)
    slot_sizes = np.repeat(lengths, row_sizes)
    slot_starts = np.cumsum(slot_sizes) - slot_sizes
    messages, belief = np.zeros(len(choice_of)), own.ravel()
    slot_of = np.repeat(np.arange(len(choice_of)), slot_sizes)
    scratch = np.empty(len(entry_of))  # a new array of this size in each round would cost more than the sums
    while True:
        incoming = trust * belief[choice_of] - messages
        totals = np.bincount(entry_of, incoming.take(slot_of, out=scratch, mode="wrap"))
        totals += costs
        outgoing = np.minimum.reduceat(totals.take(entry_of, out=scratch, mode="wrap"), slot_starts) - incoming
        outgoing -= np.repeat(np.minimum.reduceat(outgoing, row_starts), row_sizes)
        messages += (1 - DAMPING) * (outgoing - messages)
        belief = own.ravel() + np.bincount(choice_of, messages, own.size)
        yield belief.reshape(own.shape)


@functools.lru_cache(1024)
def _by_slot(shape: tuple[int, ...]) -> Array:
    """A table's flat indices once for each axis, grouped by the choice along that axis."""
    indices = np.arange(math.prod(shape)).reshape(shape)
    return np.concatenate([indices.swapaxes(0, axis).ravel() for axis in range(len(shape))])
