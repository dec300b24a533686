"""search: choose the layouts that no annotation gives, and the mesh's shape if there is none."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Value
from dtensor.passes.planning.costs import CostModel
from dtensor.passes.planning.flow import Flow, Node
from dtensor.passes.planning.memory import leanest, require_fit
from dtensor.passes.planning.propagate import mesh_of, settle
from dtensor.passes.rewriting.simplify import simplify
from dtensor.passes.speed import gc_paused
from dtensor.plan import Plan
from dtensor.program import Program
from dtensor.sizes import parse_size
from expanders.core.options import Options, join
from layouts import Axes, Axis, DTensorError, Layout, Mesh, TensorType, group_size
from layouts.mesh import axes_text, merged

if TYPE_CHECKING:
    from dtensor.hardware import Hardware

Progress = Callable[[str], None]
MAX_NODES_FOR_ALL_AXES = 2000


def search(
    graph: Graph,
    mesh: Mesh | int | None = None,
    *,
    memory: int | str | None = None,
    hardware: Hardware | str | Path | None = None,
    free: bool = False,
    progress: Progress = lambda step: None,
) -> Plan:
    """The plan with the least estimated step time that fits in `memory`, by default the hardware's.

    `mesh` may be a number of devices. With `free`, the graph's own annotations bind nothing. The annotations of
    `plan.source` are the layouts that were found.
    """
    from dtensor.hardware import as_hardware

    profile = as_hardware(hardware)
    limit = profile.memory if memory is None else parse_size(memory)
    with gc_paused():
        annotated = simplify(graph)
        own = mesh_of(annotated)
        start = unannotated(graph) if free else annotated
        is_bound = not free and (bool(graph.annotations) or any(op.kind == "relayout" for op in annotated.body.walk()))
        meshes = _meshes(mesh, own, is_bound)
        programs = [program for each in meshes for program in _explore(start, each, profile, limit, progress)]
        if own in meshes:  # the search is not exhaustive, so the plans that the user's own layouts give compete too
            progress(f"planning as annotated on {own}")
            flow = Flow(annotated, own)
            for model in (CostModel(), profile.cost_model(own)):
                programs.append(leanest(*settle(annotated, flow, model, {}, {}), limit))
        best = min(programs, key=lambda p: profile.rank(p, limit))
        plan = require_fit(best, limit).plan
        plan.source = _with_layouts(start if free else graph, plan)
        plan.options = {"memory": limit, "hardware": profile}
    return plan


def _explore(graph: Graph, mesh: Mesh, profile: Hardware, limit: int, progress: Progress) -> Iterator[Program]:
    """Open one axis at a time to every dimension, while the others keep to the dimensions that they have won.

    Each step still settles all axes together. A small graph also gets other orders, and both axes at once.
    """
    flow, model = Flow(graph, mesh), profile.cost_model(mesh)
    _tie_updated_state(graph, flow)
    order: list[Axes] = [(axis,) for axis in sorted(mesh.axes, key=lambda axis: -axis.size)]
    courses = [order or [()]]
    if len(flow.nodes) <= MAX_NODES_FOR_ALL_AXES and len(order) > 1:
        courses = [order + order[:-1], order[::-1], *[[mesh.axes]] * (len(order) == 2)]
    for course in courses:
        plan, placed = None, set[Axis]()
        for axes in course:
            progress(f"placing {axes_text(axes)} of {mesh}")
            plan, problem = settle(graph, flow, model, {}, _seeds(graph, mesh, axes, plan))
            placed.update(axes)
            if len(placed) == len(order):
                program = leanest(plan, problem, limit, progress)
                plan = program.plan
                yield program


def unannotated(graph: Graph) -> Graph:
    """`graph`, simplified, with no annotation and no relayout op."""
    bare = simplify(graph.copy(annotations={}, same_layout=[]))
    before: dict[Value, Value] = {}
    blocks = [bare.body]
    for op in bare.body.walk():
        op.operands = [before.get(x, x) for x in op.operands]
        blocks += op.regions
        if op.kind == "relayout":
            before[op.results[0]] = op.operands[0]
    for block in blocks:
        block.ops = [op for op in block.ops if op.kind != "relayout"]
        block.results = [before.get(x, x) for x in block.results]
    return bare.copy(names={name: before.get(x, x) for name, x in bare.names.items()})


def _meshes(given: Mesh | int | None, own: Mesh, is_bound: bool) -> list[Mesh]:
    if isinstance(given, int) and not (is_bound and given == own.size):
        inner = [n for n in range(2, 17) if given % n == 0 and n * n <= max(given, 64) and n < given]
        meshes = [Mesh({"x": given}), *(Mesh({"x": given // n, "y": n}) for n in inner)]
    else:
        meshes = [given if isinstance(given, Mesh) else own]
    if given is None and not own.axis_names:
        raise DTensorError("the graph names no mesh", "Give a mesh or a number of devices.")
    if is_bound and meshes != [own]:
        raise DTensorError(f"the annotations are on the mesh {own}, not {given}", "Search on that mesh, or with free.")
    return meshes


def _seeds(graph: Graph, mesh: Mesh, opened: Axes, plan: Plan | None) -> dict[Value, Options]:
    """Options for the inputs and contractions: the `opened` axes on any dimension, the others where `plan` has them."""
    names = {axis.name for axis in opened}

    @functools.cache
    def options(tensor: TensorType, layout: Layout | None) -> Options:
        dims = []
        for d, size in enumerate(tensor.shape):
            kept = tuple(axis for axis in layout.dims[d] if axis.name not in names) if layout else ()
            offers = {kept, *((axis,) for axis in opened), merged(sorted(kept + opened))} - {()}
            fitting = (axes for axes in offers if size % group_size(axes) == 0 or size >= 8 * group_size(axes))
            dims.append(frozenset([*fitting, *filter(None, [layout.dims[d] if layout else ()])]))
        return Options.of(mesh, dims)

    uses = [(x, plan and plan.made[x]) for x in graph.inputs]
    for op in graph.body.walk():
        if op.sig.expander.flops:
            layouts = sum(plan.strategies[op][:2], ()) if plan else itertools.repeat(None)
            uses += zip((*op.operands, *op.results), layouts, strict=False)
    seeds: dict[Value, Options] = {}
    for x, layout in uses:
        offered = options(x.type, layout)
        seeds[x] = join(seeds.get(x, offered), offered)
    return seeds


def _tie_updated_state(graph: Graph, flow: Flow) -> None:
    """Make each result that updates an input share that input's layout."""
    ties = [node for node in flow.nodes if node.op is None and len(node.operands) + len(node.results) == 1]
    inputs = {node.results[0]: node for node in ties if node.results and node.results[0].op is None}
    merged: dict[Node, Node | None] = {}
    for output in [node for node in ties if node.slots and node.slots[0][0] is graph.body]:
        (result,) = output.operands
        state = next((inputs.pop(x) for x in _updated_from(result) if x in inputs), None) if result.rank else None
        if state and not (state.sig.attrs["layout"] and output.sig.attrs["layout"]):
            layout = state.sig.attrs["layout"] or output.sig.attrs["layout"]
            merged[state] = flow.new_tie([(result, output.slots[0])], state.results, state.scope, layout)
            merged[output] = None
    flow.nodes = list(filter(None, [merged.get(node, node) for node in flow.nodes]))


def _updated_from(result: Value) -> Iterator[Value]:
    """The values of its own type that `result` is an update of, element by element, nearest first."""
    queue, seen = deque([result]), {result}
    while queue and len(seen) < 256:
        x = queue.popleft()
        if x.type is result.type:
            yield x
        sources: list[Value] = []
        if (op := x.op) and op.regions:
            i = op.results.index(x)
            sources = [op.operands[i]] if op.kind == "while" else [region.results[i] for region in op.regions]
        elif op and (op.sig.expander.is_elementwise or op.kind in ("dynamic_update_slice", "scatter", "relayout")):
            sources = list(op.operands)
        queue += (source for source in sources if source.shape == x.shape and source not in seen)
        seen.update(sources)


def _with_layouts(graph: Graph, plan: Plan) -> Graph:
    """`graph` annotated as `plan` lays out its inputs, contractions and results."""
    heavy = {op.name: op.results[0] for op in graph.body.walk() if op.sig.expander.flops and len(op.results) == 1}
    inside = {op.name: plan.made[op.results[0]] for op in plan.strategies if op.name in heavy}
    inside = {name: layout for name, layout in inside.items() if not heavy[name].label}
    border = {x.name: layout for x, layout in zip(plan.graph.inputs, plan.input_layouts, strict=True)}
    border |= {f"out{i}": layout for i, layout in enumerate(plan.output_layouts)}
    names = graph.names | {name: heavy[name] for name in inside}
    return graph.copy(mesh=plan.mesh, names=names, annotations=graph.annotations | border | inside)
