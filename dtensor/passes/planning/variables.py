"""Variables in the planner. A handle can never be relayouted, so each class of aliases is one decision."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from dtensor.ir.aliases import handle_sources, is_handle
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Op, Value
from expanders.control import needs_regions
from expanders.core.expander import Strategy, view_strategy
from expanders.core.signature import signature
from expanders.resources import ResourceLayout, ResourceOp, record_inferred_layout
from layouts import DTensorError, Layout

if TYPE_CHECKING:
    from dtensor.passes.planning.flow import Flow, Node
    from dtensor.plan import Plan

RESOURCE = ResourceLayout("tie", needs_regions)
MAX_UPDATE_VALUES = 256  # how far back from an assigned value its variable's reads are looked for


class Resource(NamedTuple):
    """A class of handles that may alias."""

    tie: Node  # takes the assigned values, in order, and gives the reads and the handles
    members: list[Node]  # the resource ops, and the ties and relayouts of handles, that `tie` stands for
    is_inferred: bool  # from a first value that has a layout to hand on


def tie_variables(graph: Graph, flow: Flow) -> list[Resource]:
    """Replace the nodes that touch a handle by one tie for each class."""
    touching = {node: handles for node in flow.nodes if (handles := [*filter(is_handle, node.values)])}
    classes: dict[Value, list[Value]] = {}
    for node, handles in touching.items():
        _require_handle_op(node, graph)
        groups = sorted((classes.setdefault(x, [x]) for x in handles), key=len)
        for group in groups[:-1]:
            if classes[group[0]] is not groups[-1]:
                groups[-1] += group
                classes.update(dict.fromkeys(group, groups[-1]))
    members: dict[Value, list[Node]] = {}
    for node, handles in touching.items():
        members.setdefault(classes[handles[0]][0], []).append(node)
    _refuse_escapes(graph)
    producers = {x: node for node in flow.nodes for x in node.results}
    flow.nodes = [node for node in flow.nodes if node not in touching]
    return [_tie_class(nodes, graph, flow, producers) for nodes in members.values()]


def _require_handle_op(node: Node, graph: Graph) -> None:
    if node.op and not isinstance(node.sig.expander, ResourceOp) and node.sig.kind != "relayout":
        raise DTensorError(f"{node.sig} is given a variable's handle", "Read the variable first.", node.op.place)
    if node.slots and node.slots[0][0] is graph.body:
        raise DTensorError(f"out{node.slots[0][1]} is a variable", "Return a read of it, or pass it in as an argument.")


def _refuse_escapes(graph: Graph) -> None:
    """Each trip makes its own variable, and a program holds only the newest."""
    loops = [op for op in graph.body.walk() if op.kind == "while" and any(map(is_handle, op.results))]
    sources = handle_sources(graph.body) if loops else {}
    for loop in loops:
        carried = {source.op for x in filter(is_handle, loop.results) for source in sources[x]}
        if made := next((op for region in loop.regions for op in region.walk() if op in carried), None):
            raise DTensorError(
                "a variable made in a loop is carried out of its trip", "Make it before the loop.", made.place
            )


def _tie_class(members: list[Node], graph: Graph, flow: Flow, producers: Mapping[Value, Node]) -> Resource:
    accesses = [(node, node.op) for node in members if node.op and node.sig.kind != "relayout"]
    takes = [(op.operands[1], (op, 1)) for _, op in accesses if len(op.operands) == 2]
    gives = [x for node in members if node.sig.kind != "var_is_initialized" for x in node.results]
    for node, op in accesses:
        flow.scopes[op] = node.scope
        if op.kind == "var_is_initialized":
            flow.tie([], op.results, node.scope)
    fixed = _fixed_layout(members, gives[0])
    first = _viewed(takes[0][0], producers)[0] if takes else None
    # A constant, or an input with no annotation, has no layout to hand on: it takes the variable's.
    has_layout = first and first.rank and (first.op or first in flow.homes or first.name in graph.annotations)
    is_inferred = bool(has_layout) and not fixed
    # An update, as of an optimizer's slot, has a layout only once the variable has, so the reads have a say too.
    attrs = {"layout": fixed, "follows_first": is_inferred and not _is_update(takes[0][0], set(gives), producers)}
    tie = flow.tie(takes, gives, flow.root, fixed)
    tie.sig = signature(RESOURCE, tie.sig.operands, attrs, tie.sig.results)
    return Resource(tie, members, is_inferred)


def _is_update(value: Value, reads: set[Value], producers: Mapping[Value, Node]) -> bool:
    """Whether `value` comes from one of `reads` by way of values of its own shape."""
    found, queue = {value}, [value]
    for x in queue:
        if x in reads or len(queue) > MAX_UPDATE_VALUES:
            return x in reads
        sources = [y for y in dict.fromkeys(producers[x].operands) if y.shape == x.shape and y not in found]
        found.update(sources)
        queue += sources
    return False


def _fixed_layout(members: list[Node], handle: Value) -> Layout | None:
    layouts = list(dict.fromkeys(layout for node in members if (layout := node.sig.attrs.get("layout"))))
    if len(layouts) > 1:
        names = ", ".join(x.name for node in members for x in node.results if x.label and is_handle(x))
        raise DTensorError(
            f"the variables {names} may be one and the same, but have the layouts "
            f"{' and '.join(f'{x} on {x.mesh}' for x in layouts)}",
            "Give one layout to the variables that a loop, a branch or a call may exchange.",
        )
    if layouts and layouts[0].partial:
        raise DTensorError(f"the variable {handle.name} cannot be partial: {layouts[0]}", "Drop the partial axes.")
    return layouts[0] if layouts else None


def _viewed(x: Value, producers: Mapping[Value, Node]) -> tuple[Value | None, list[Node]]:
    """What `x` is a view of (None for a constant or an iota), and the views on the way there."""
    chain = []
    while (view := producers[x]).is_view:
        chain.append(view)
        if not view.operands:
            return None, chain
        x = view.operands[0]
    return x, chain


def bind_variables(plan: Plan) -> None:
    """Complete a plan: fix the inferred layouts, give each resource op its strategy, and write the record."""
    flow, inputs = plan.flow, {x: i for i, x in enumerate(plan.graph.inputs)}
    producers = {x: node for node in flow.nodes for x in node.results}
    followers = [resource.tie for resource in flow.resources if resource.is_inferred]
    # A variable whose first value is a read of another follows that one, so go round until nothing changes.
    for _ in followers:
        if not sum([_follow_first(plan, tie, producers) for tie in followers]):
            break
    for tie, members, _ in flow.resources:
        layout = plan.made[tie.results[0]]
        for node in members:
            _bind_member(plan, node, layout)
        for x in tie.results if tie.operands else ():
            if x in inputs and plan.graph.annotations.get(x.name) is not layout:
                record_inferred_layout(plan.clusters[layout.mesh].attributes, inputs[x], layout)
                plan.inferred.add(inputs[x])


def _follow_first(plan: Plan, tie: Node, producers: Mapping[Value, Node]) -> bool:
    """Give the variable exactly the layout in which its first value is made. Returns whether that is news."""
    source, chain = _viewed(tie.operands[0], producers)
    assert source
    made = plan.made[source].reduced()
    if plan.made[source].partial and not tie.sig.attrs["follows_first"]:
        return False  # the update is reduced straight into the layout that suits its reads

    def needed(layout: Layout) -> Layout:
        for view in chain:
            layout = view_strategy(view.sig, layout).operands[0]
        return layout

    if needed(plan.made[tie.results[0]]) is made:
        return False
    offered = [strategy.results[0] for strategy in plan.candidates[tie].strategies] if chain else [made]
    layout = next((layout for layout in offered if needed(layout) is made), None)
    if layout:
        plan.choose(tie, Strategy((layout,) * len(tie.operands), (layout,) * len(tie.results)))
    return layout is not None


def _bind_member(plan: Plan, node: Node, layout: Layout) -> None:
    op: Op | None = node.op
    if op is None:
        plan.wanted.update(dict.fromkeys(node.slots, layout))
    elif isinstance(expander := op.sig.expander, ResourceOp):
        plan.strategies[op] = expander.strategy(op.sig, layout)
    else:
        plan.strategies[op] = Strategy((layout,), (layout,))
