"""Settle: choose one strategy for every node, by cost over the whole graph.

Each node is a variable. Each value adds a factor: what it costs to bring it from its producer's layout to
those that its users want. A user takes it from the cheapest layout made so far, as `expand` will.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dtensor.ir.ops import Value
from dtensor.passes.planning.columns import Candidates, Column, column, through_view
from dtensor.passes.planning.costs import CostModel
from dtensor.passes.planning.flow import Flow, Node, Scope, only_slices
from dtensor.passes.planning.tables import Tables, Weight
from dtensor.passes.solving.beliefs import Factor
from dtensor.passes.solving.solver import minimise
from dtensor.passes.solving.symmetry import fold
from expanders.core.expander import Strategy
from layouts import Shape, TensorType

SHARED_ENTRIES = 1 << 18  # over the number of nodes, this bounds the table of a value with several users
MIN_SHARED_TABLE = 1 << 10
MAX_UNFOLDED = 1500
FIXED = -1

End = tuple[int, Column]
"""A producer's or user's variable (FIXED if it has only one layout here), and its layout under each choice."""


ONCE = Weight(1, 1)


class Problem:
    """The cost of a plan as a sum of tables over small variables. `nodes` are those that are contested."""

    def __init__(
        self, flow: Flow, nodes: Sequence[Node], candidates: Mapping[Node, Candidates], model: CostModel
    ) -> None:
        self.flow, self.model = flow, model
        self.sizes: list[int] = []
        self.factors: list[Factor] = []
        self._offered, self._max_table = candidates, max(SHARED_ENTRIES // (len(nodes) + 16), MIN_SHARED_TABLE)
        self._variables: dict[Node, int] = {}
        self._made: dict[Value, End] = {}
        self._uses: dict[Value, list[End]] = {}  # at the top level
        self._inner_uses: dict[tuple[Value, Scope, float], list[End]] = {}
        self._links: dict[Value, Node] = {}  # from a value to an elementwise op on it alone
        self._own: dict[int, tuple[Candidates, float, float]] = {}  # of each variable, as `Tables.of_node` takes them
        self._tables = Tables(model)
        self._views = {node.results[0]: node for node in nodes if node.is_view}
        at_stake = self._values_at_stake(nodes)
        self._add_nodes([node for node in nodes if not at_stake.isdisjoint(node.values)], at_stake)
        for variable, own in self._own.items():
            self.factors.append(((variable,), self._tables.of_node(*own)))
        self._own.clear()  # what follows reuses the memory of what is done with
        for x, uses in self._uses.items():
            made = self._made[x]
            if made[0] != FIXED or uses[0][0] != FIXED or len(uses) > 1:
                self._add_moves(x.type, made, uses, ONCE)
            uses.clear()
        for (x, scope, growing), uses in self._inner_uses.items():
            self._add_moves(x.type, self._made[x], uses, Weight(scope.weight, growing))

    def solve(self, held: Collection[Value] = (), rent: float = 0) -> dict[Node, Strategy]:
        """The cheapest strategy for each node, when each local byte of the values in `held` costs `rent`."""
        factors = self.factors + self._rents(held, rent)
        if len(self.sizes) <= MAX_UNFOLDED:
            picks = minimise(self.sizes, factors)
        else:
            classes, sizes, factors = fold(self.sizes, factors)
            picks = np.array(minimise(sizes, factors))[classes].tolist()
        offered = self._offered
        choices = {node: offered[node].first for node in self.flow.nodes if not node.is_view}
        for node, variable in self._variables.items():
            choices[node] = offered[node].strategies[picks[variable]]
        return choices

    def _rents(self, held: Collection[Value], rent: float) -> list[Factor]:
        table = functools.cache(lambda nbytes, made: np.array([rent * nbytes / x.shards for x in made.layouts]))
        ends = [(x, end) for x, end in self._made.items() if x in held and end[0] != FIXED] if held else []
        return [((variable,), table(x.type.nbytes, made)) for x, (variable, made) in ends]

    def _variable(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) - 1

    def _values_at_stake(self, nodes: Sequence[Node]) -> set[Value]:
        """The values of the nodes that have a choice, with their views. Moving others costs the same in any plan."""
        found: set[Value] = set()
        for node in nodes:
            if not node.is_view and len(self._offered[node].strategies) > 1:
                found.update(node.values)
        for x, view in reversed(self._views.items()):
            if x in found:
                found.update(view.operands)
        for x, view in self._views.items():
            if not found.isdisjoint(view.operands):
                found.add(x)
        return found

    def _add_nodes(self, nodes: Sequence[Node], at_stake: set[Value]) -> None:
        """Last first, so that a node's uses are known when it is reached."""
        offered, root, views, made, uses = self._offered, self.flow.root, self._views, self._made, self._uses
        for node in reversed(nodes):
            if node.is_view:
                continue
            candidates, variable = offered[node], FIXED
            if len(candidates.strategies) > 1:
                variable = self._variables[node] = self._add_choice(node, candidates)
            takes, gives = candidates.columns()
            for i, layouts in enumerate(gives):
                made[node.results[i]] = (variable if layouts.varies else FIXED, layouts)
            is_at_top = node.scope is root and (node.op or not self.flow.homes)
            for i in range(len(takes) - 1, -1, -1):
                x, layouts = node.operands[i], takes[i]
                if x not in at_stake:
                    continue
                while (view := views.get(x)) and view.operands:
                    x, layouts = view.operands[0], through_view(view.sig, layouts)
                if view:
                    continue
                end = (variable if layouts.varies else FIXED, layouts)
                ends = uses.setdefault(x, []) if is_at_top else self._uses_near(node, i, x)
                if not ends or ends[-1] != end:
                    ends.append(end)

    def _uses_near(self, node: Node, index: int, x: Value) -> list[End]:
        """The uses of `x` that can share copies with this operand of `node`."""
        flow, growing = self.flow, 1.0
        scope = node.scope if node.op else flow.scopes[node.slots[index][0]]
        if scope is not flow.root:
            home, inner = flow.homes.get(x, flow.root), scope
            scope = scope.hoisted_to(home)
            if index == 0 and only_slices(node.sig, inner.weight / scope.weight):
                growing = inner.weight / scope.weight
            while scope is not home and not scope.is_loop and scope.parent:
                scope = scope.parent  # a branch reuses the copies made before it, and only one branch runs
        if scope is flow.root and growing == 1:
            return self._uses.setdefault(x, [])
        return self._inner_uses.setdefault((x, scope, growing), [])

    def _add_choice(self, node: Node, candidates: Candidates) -> int:
        """A variable for the node. It is that of the next op if the two make a chain."""
        sig, weight = node.sig, node.scope.weight
        local_cost = (sig.results or sig.operands)[-1].nbytes * self.model.per_local_byte * weight
        variable = self._chained(node, candidates)
        if variable == FIXED:
            variable = self._variable(len(candidates.strategies))
        else:
            assert not self._own[variable][0].costs  # an elementwise op costs the same in every layout
            local_cost += self._own[variable][2]
        self._own[variable] = (candidates, weight, local_cost)
        if sig.expander.is_elementwise:
            arrays = {x for x in node.operands if x.type.rank}
            if len(arrays) == 1 and (x := arrays.pop()).type.nbytes >= sig.results[0].nbytes:
                self._links[x] = node
        return variable

    def _chained(self, node: Node, candidates: Candidates) -> int:
        """The variable of the node's only user, if that is elementwise: moving after it is never dearer."""
        user = self._links.pop(x := node.results[0], None) if len(node.results) == 1 and node.op else None
        if user is None or user.scope is not node.scope or len(x.touching or ()) != 1 + user.operands.count(x):
            return FIXED
        uses: dict[Any, list[End]] = self._uses if node.scope is self.flow.root else self._inner_uses
        key = x if uses is self._uses else (x, node.scope, 1)
        if uses.get(key) != [(self._variables[user], candidates.columns()[1][0])]:
            return FIXED
        return uses.pop(key)[0][0]

    def _add_moves(self, whole: TensorType, made: End, uses: list[End], weight: Weight) -> None:
        if made[0] == FIXED and len(uses) > 1:  # a use that always gets the value as it is made needs no copy
            uses = [end for end in uses if end[1].distinct != made[1].distinct]
        ends = [made, *reversed(uses)]
        scope = _scope(ends)
        if not scope:
            return
        if len(uses) == 1 or (len(uses) <= 8 and math.prod(map(self.sizes.__getitem__, scope)) <= self._max_table):
            self._add_table(whole, ends, scope, weight)
            return
        # Too many users for one table: they share through one layout, which is a variable of its own.
        layouts = column(tuple(dict.fromkeys([x for _, wanted in ends for x in wanted.distinct])))
        if layouts.varies:
            hub = (self._variable(len(layouts.distinct)), layouts)
            self._add_moves(whole, made, [hub], weight)
            for use in uses:
                ends = [made, hub, use] if made[0] == FIXED else [hub, use]
                self._add_table(whole, ends, _scope(ends), weight, paid=len(ends) - 1)

    def _add_table(self, whole: TensorType, ends: list[End], scope: Shape, weight: Weight, paid: int = 1) -> None:
        axes: list[int] = []
        columns: list[Column] = []
        for variable, layouts in ends:
            axes.append(len(scope) if variable == FIXED else scope.index(variable))
            columns.append(layouts)
        table = self._tables.of_moves(whole, tuple(columns), tuple(axes), len(scope), weight, paid)
        self.factors.append((scope, table))


def _scope(ends: list[End]) -> Shape:
    variables = dict(ends)
    variables.pop(FIXED, None)
    return tuple(sorted(variables))
