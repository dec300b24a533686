"""A node's priced strategies, and the same read by operand and by result. All of it is interned."""

from __future__ import annotations

import functools

from expanders.core.expander import Strategy, view_strategy
from expanders.core.signature import Signature
from layouts import Layout


class Column:
    """One operand's or result's layout under each strategy of a node."""

    __slots__ = ("distinct", "index", "layouts", "varies")

    def __init__(self, layouts: tuple[Layout, ...]) -> None:
        places: dict[Layout, int] = {}
        self.layouts, self.index = layouts, []
        for layout in layouts:
            self.index.append(places.setdefault(layout, len(places)))
        self.distinct, self.varies = tuple(places), len(places) > 1


column = functools.cache(Column)


def through_view(sig: Signature, wanted: Column) -> Column:
    """What a view's operand has to be, for its result to be `wanted`."""
    found: Column | None = sig.memo.get(wanted)
    if found is None:
        found = sig.memo[wanted] = column(tuple([view_strategy(sig, layout).operands[0] for layout in wanted.layouts]))
    return found


class Candidates:
    """Strategies, and what each costs beyond the cheapest; `costs` is empty if all cost the same."""

    __slots__ = ("_columns", "costs", "first", "pending", "strategies")

    def __init__(self, strategies: tuple[Strategy, ...], costs: tuple[float, ...]) -> None:
        self.strategies, self.costs, self.first = strategies, costs, strategies[0]
        self.pending: dict[int, dict[Layout, None]] = {}  # the partial layouts of each result that has any
        self._columns: tuple[list[Column], list[Column]] | None = None
        for strategy in strategies:
            for i, layout in enumerate(strategy.results):
                if layout.partial:
                    self.pending.setdefault(i, {})[layout] = None

    def columns(self) -> tuple[list[Column], list[Column]]:
        """Of the operands, and of the results."""
        if self._columns is None:
            operands, results, _ = zip(*self.strategies)  # noqa: B905
            self._columns = list(map(column, zip(*operands))), list(map(column, zip(*results)))  # noqa: B905
        return self._columns


candidates_of = functools.cache(Candidates)
