"""Minimises a sum of tables over discrete variables.

Min-sum variable elimination is exact, and solves all that is narrow. Where a wide core is left, belief
propagation shortlists a few choices for each variable, and elimination picks the best among those.
"""

from __future__ import annotations

import copy
import functools
import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dtensor.passes.solving.beliefs import Factor, beliefs
from layouts import Array

SMALL_TABLE = 1 << 10
MAX_WORK = 1 << 19  # table entries in all, for solving a core exactly
SHORTLIST_TABLE = 1 << 13
SHORTLIST = 3
TRUSTS = (0.9, 0.7)  # the two seldom go wrong together, and a small core can afford both
SMALL_CORE = 64
MAX_ROUNDS = 40
STABLE_ROUNDS = 4

_EVERY = slice(None)
_least = np.minimum.reduce


def minimise(sizes: Sequence[int], factors: Iterable[Factor], max_work: int = MAX_WORK) -> list[int]:
    """The best choice for each variable. The answer is deterministic."""
    choices = [0] * len(sizes)
    elimination = _Elimination(sizes, factors)
    if elimination.run(min(SMALL_TABLE, max_work)) is not None:
        if elimination.can_finish(max_work):
            elimination.run(max_work)
        else:
            core = {v: i for i, v in enumerate(elimination.widths)}
            tables = [(tuple(map(core.__getitem__, scope)), table) for scope, table in elimination.factors.values()]
            trusts = TRUSTS if len(core) <= SMALL_CORE else TRUSTS[:1]
            attempts = [_approximate([sizes[v] for v in core], tables, trust) for trust in trusts]
            best = min(attempts, key=functools.partial(_total, tables)) if len(attempts) > 1 else attempts[0]
            for v, choice in zip(core, best, strict=True):
                choices[v] = choice
    elimination.decode(choices)
    return choices


def _total(factors: list[Factor], choices: list[int]) -> float:
    return float(sum([table[tuple(map(choices.__getitem__, scope))] for scope, table in factors]))


def _approximate(sizes: list[int], factors: list[Factor], trust: float) -> list[int]:
    stable, best = 0, list[int]()
    for belief in itertools.islice(beliefs(sizes, factors, trust), MAX_ROUNDS):
        last, best = best, belief.argmin(1).tolist()
        if (stable := stable + 1 if best == last else 0) == STABLE_ROUNDS:
            break
    ranked = np.argsort(belief, 1, kind="stable")
    regrets = (np.take_along_axis(belief, ranked, 1) - belief.min(1, keepdims=True)).tolist()
    lists = [row[:size] for row, size in zip(ranked[:, :SHORTLIST], sizes, strict=True)]
    short = []
    for scope, table in factors:
        for axis, v in enumerate(scope):
            table = table.take(lists[v], axis)
        short.append((scope, table))
    kept = list(map(len, lists))
    elimination = _Elimination(kept, short)
    while (wide := elimination.run(SHORTLIST_TABLE)) is not None:
        _, v = max([(regrets[v][kept[v] - 1], v) for v in elimination.neighbours[wide]])
        kept[v] -= 1
        elimination.shrink(v)
    choices = [0] * len(sizes)
    elimination.decode(choices)
    return [int(row[choice]) for row, choice in zip(lists, choices, strict=True)]


class _Elimination:
    """A variable counts among its own `neighbours`. Its width is the size of a table over them."""

    def __init__(self, sizes: Sequence[int], factors: Iterable[Factor]) -> None:
        self.sizes = sizes
        self.steps: list[tuple[int, Sequence[int], Array]] = []
        self.factors = dict(enumerate(factors))
        self.numbers = itertools.count(len(self.factors))
        self.touching: list[list[int]] = [[] for _ in sizes]
        self.neighbours: list[set[int]] = [set() for _ in sizes]
        for i, (scope, _) in self.factors.items():
            for v in scope:
                self.touching[v].append(i)
                self.neighbours[v].update(scope)
        self.widths = {v: self._width(near) for v, near in enumerate(self.neighbours) if near}
        self.heap = sorted(zip(self.widths.values(), self.widths, strict=True))

    def _width(self, near: set[int]) -> int:
        if len(near) >= 64:
            return 1 << 64
        width = 1
        for v in near:
            width *= self.sizes[v]
        return width

    def run(self, max_table: int) -> int | None:
        """Eliminate variables, narrowest first. Returns the first that is too wide, if any."""
        heap, widths = self.heap, self.widths
        while widths:
            width, v = heapq.heappop(heap)
            if widths.get(v) == width:
                if width > max_table and len(self.neighbours[v]) > 2:
                    heapq.heappush(heap, (width, v))
                    return v
                self._eliminate(v)
        return None

    def can_finish(self, work: int) -> bool:
        """Whether eliminating all that is left would fill at most `work` table entries."""
        trial = copy.copy(self)
        trial.widths, trial.heap, trial.neighbours = self.widths.copy(), self.heap.copy(), self.neighbours.copy()
        for v in self.widths:
            trial.neighbours[v] = self.neighbours[v].copy()
        while trial.widths and work >= 0:
            width, v = heapq.heappop(trial.heap)
            if trial.widths.get(v) == width:
                work -= width
                trial._unlink(v, trial.neighbours[v])
        return work >= 0

    def _eliminate(self, v: int) -> None:
        """Replace the variable's factors by one over its neighbours."""
        scope, total = sorted(self.neighbours[v]), None
        for number in self.touching[v]:
            if number not in self.factors:
                continue
            own, table = self.factors.pop(number)
            if len(own) < len(scope):
                table = table[tuple([_EVERY if u in own else None for u in scope])]
            total = table if total is None else total + table
        assert total is not None
        self.steps.append((v, scope, total))
        axis = scope.index(v)
        if rest := (*scope[:axis], *scope[axis + 1 :]):
            self.factors[number := next(self.numbers)] = (rest, _least(total, axis))
            for u in rest:
                self.touching[u].append(number)
        self._unlink(v, rest)

    def shrink(self, v: int) -> None:
        """Cut the tables to the variable's size, which has been lowered. With one choice left, it is gone."""
        size = self.sizes[v]
        for i in filter(self.factors.__contains__, self.touching[v]):
            scope, table = self.factors[i]
            axis = scope.index(v)
            table = table[(*[_EVERY] * axis, slice(size) if size > 1 else 0)]
            self.factors[i] = (scope if size > 1 else scope[:axis] + scope[axis + 1 :], table)
        if size == 1:
            self._unlink(v, ())
        for u in self.neighbours[v]:
            self.widths[u] = width = self._width(self.neighbours[u])
            heapq.heappush(self.heap, (width, u))

    def _unlink(self, v: int, joins: Iterable[int]) -> None:
        """Take `v` out of the graph. Its neighbours become neighbours of those that it `joins`."""
        neighbours, widths = self.neighbours, self.widths
        del widths[v]
        neighbours[v].remove(v)
        for u in neighbours[v]:
            near = neighbours[u]
            near.update(joins)
            near.remove(v)
            if (width := self._width(near)) != widths[u]:
                widths[u] = width
                heapq.heappush(self.heap, (width, u))

    def decode(self, choices: list[Any]) -> None:
        """Fill in the eliminated variables, given the others."""
        for v, scope, total in reversed(self.steps):
            choices[v] = _EVERY
            choices[v] = int(total[tuple(map(choices.__getitem__, scope))].argmin())
