"""Follows a mesh axis through a plan's decisions, to the annotation that it came from."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from dtensor.ir.ops import Op, Value
from dtensor.passes.planning.flow import Node
from expanders.core.expander import view_strategy
from layouts import Layout

if TYPE_CHECKING:
    from dtensor.plan import Plan

WHOLE = ""
"""In place of an axis's name: follow the lack of any axis."""

_BACKWARD = 4
_DETOUR = 40  # the steps that a path may grow by to avoid a relayout, across which a layout explains less


class Use(NamedTuple):
    """`user` takes `value`, perhaps through views, in `layout`."""

    value: Value
    layout: Layout
    user: Node


class Step(NamedTuple):
    """A node on a path, and the use that joins it to the node before."""

    node: Node
    use: Use | None = None
    before: Step | None = None

    def path(self) -> list[Step]:
        steps = [self]
        while steps[-1].before:
            steps.append(steps[-1].before)
        return steps[::-1]


class Origins:
    """Who makes and who takes each value of a plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.views = {node.results[0]: node for node in plan.flow.nodes if node.is_view}
        self.makers = {x: node for node in plan.choices for x in node.results}
        self._takers: dict[Value, list[Node]] = {}
        for node in (*plan.choices, *self.views.values()):
            for x in node.operands:
                self._takers.setdefault(x, []).append(node)

    def takes(self, node: Node) -> list[Use]:
        """Constants and iotas are left out, since each use makes its own."""
        uses = []
        for x, layout in zip(node.operands, self.plan.choices[node].operands, strict=True):
            while (view := self.views.get(x)) and view.operands:
                x, layout = view.operands[0], view_strategy(view.sig, layout).operands[0]
            if x in self.makers:
                uses.append(Use(x, layout, node))
        return uses

    def users(self, x: Value) -> list[Node]:
        """The nodes that take `x` or a view of it."""
        found, stack = [], list(self._takers.get(x, ()))
        for node in stack:
            if node.is_view:
                stack += self._takers.get(node.results[0], ())
            else:
                found.append(node)
        return list(dict.fromkeys(found))

    def uses(self, x: Value) -> list[Use]:
        return [use for node in self.users(x) for use in self.takes(node) if use.value is x]

    def node_of(self, op: Op | None, operand: Value) -> Node | None:
        """The node that decides how `op`, or a result if that is None, takes `operand`."""
        users = self.users(operand)
        return next((node for node in users if node.op is op), None) or next((n for n in users if not n.op), None)

    def walk(self, starts: Iterable[Node], axis: str | None, outward: bool = False) -> Iterator[Step]:
        """The nodes that `axis` joins to `starts`, nearest first. With None, any use of a tensor joins two.

        With `outward`, the starts are the annotations and not the values in question.
        """
        order, made = itertools.count(), self.plan.made
        queue = [(0, next(order), Step(node)) for node in starts]
        reached: set[Node] = set()
        opened: set[Value] = set()
        while queue:
            distance, _, step = heapq.heappop(queue)
            if step.node in reached:
                continue
            reached.add(step.node)
            yield step
            links = [(use, self.makers[use.value]) for use in self.takes(step.node)]
            for x in step.node.results:
                if x not in opened and x.rank + len(made[x].partial) and has(made[x], axis):
                    opened.add(x)
                    links += [(use, use.user) for use in self.uses(x)]
            for use, node in links:
                source = made[use.value]
                if node not in reached and has(source, axis) and has(use.layout, axis):
                    length = 1 if axis is None else _length(use, source, is_backward=(node is use.user) != outward)
                    heapq.heappush(queue, (distance + length, next(order), Step(node, use, step)))

    def trace(self, start: Node, axis: str) -> list[Step]:
        """The shortest path from `start` to an annotation that has `axis`; empty if there is none."""
        return next((step.path() for step in self.walk([start], axis) if fixes(step.node, axis)), [])


def _length(use: Use, made: Layout, is_backward: bool) -> int:
    """People expect a layout to come from an op's operands, so that reading is preferred."""
    return (_BACKWARD if is_backward else 1) + (0 if made.dims == use.layout.dims else _DETOUR)


def has(layout: Layout, axis: str | None) -> bool:
    if axis is None or axis == WHOLE:
        return bool(layout.rank) and (axis is None or layout.is_replicated)
    return any(own.name == axis for axes in (*layout.dims, layout.partial) for own in axes)


def axes_of(layout: Layout) -> list[str]:
    """The names of its axes, or WHOLE alone."""
    return list(dict.fromkeys(axis.name for axis in layout.axes + layout.partial)) or [WHOLE]


def annotation_of(node: Node) -> Layout | None:
    layout: Layout | None = node.sig.attrs.get("layout")
    return layout


def fixes(node: Node, axis: str | None) -> bool:
    layout = annotation_of(node)
    return layout is not None and has(layout, axis) and not (axis == WHOLE and layout.open)


def output_index(plan: Plan, node: Node) -> int | None:
    """Which result of the graph the node stands for, if any."""
    return next((i for block, i in node.slots if block is plan.graph.body), None)


def node_name(plan: Plan, node: Node) -> str:
    """The name of what the node gives, by which it can be annotated or asked about."""
    names = [x.name for x in node.results if x.name]
    if names or node.op:
        return next((name for name in names if name in plan.graph.annotations), names[0] if names else str(node.op))
    return "a region's border" if (index := output_index(plan, node)) is None else f"out{index}"


def site_of(node: Node) -> Op | None:
    """The op whose source line stands for the node."""
    return node.op or next((x.op for x in node.results if x.op), None)
