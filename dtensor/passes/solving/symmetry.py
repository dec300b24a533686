"""Folds the repeated layers of a large problem onto each other, so that each is decided once.

Two variables fold together when the tables around them are the same for RADIUS steps in every direction.
The first and last layers see other neighbours, and so keep their own decisions.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from dtensor.passes.solving.beliefs import Factor
from layouts import Array

RADIUS = 12


def fold(sizes: Sequence[int], factors: Sequence[Factor]) -> tuple[list[int], list[int], list[Factor]]:
    """Each variable's class, and the sizes and factors of the problem over classes."""
    numbers: dict[int, int] = {}
    tables = np.array([numbers.setdefault(id(table), len(numbers)) for _, table in factors], np.uint64)
    arities = np.array([len(scope) for scope, _ in factors])
    variables = np.fromiter(itertools.chain.from_iterable([scope for scope, _ in factors]), np.intp)
    starts = np.cumsum(arities) - arities
    owners = np.repeat(np.arange(len(factors)), arities)
    roles = _mix(_mix(tables)[owners] + (np.arange(len(variables)) - starts[owners]).astype(np.uint64))

    def factor_colours(colours: Array) -> Array:
        return np.add.reduceat(_mix(colours[variables] + roles), starts)

    colours = _mix(np.array(sizes, np.uint64))
    for _ in range(RADIUS):
        np.add.at(colours, variables, _mix(factor_colours(colours)[owners] ^ roles))
        colours = _mix(colours)
    _, first, inverse = np.unique(colours, return_index=True, return_inverse=True)
    classes = np.argsort(np.argsort(first))[inverse].tolist()  # numbered in program order
    _, kept, counts = np.unique(factor_colours(colours), return_index=True, return_counts=True)
    folded, scaled = [], {}
    for i, count in sorted(zip(kept.tolist(), counts.tolist(), strict=True)):
        own, table = [classes[v] for v in factors[i][0]], factors[i][1]
        scope = sorted(set(own))
        key = (id(table), count, *map(scope.index, own))
        if key not in scaled:
            scaled[key] = np.einsum(table, key[2:], range(len(scope))) * count
        folded.append((tuple(scope), scaled[key]))
    return classes, [sizes[v] for v in np.sort(first).tolist()], folded


def _mix(x: Array) -> Array:
    """Scrambles 64-bit words, so that sums of them tell multisets apart."""
    x = (x + np.uint64(0x9E3779B97F4A7C15)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = x ^ (x >> np.uint64(32))
    return mixed
