"""propagate: from an annotated graph to a plan."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Op, Value
from dtensor.passes.expansion.expand import expand
from dtensor.passes.planning.anchors import find_anchors
from dtensor.passes.planning.candidates import find_candidates
from dtensor.passes.planning.clusters import form_clusters
from dtensor.passes.planning.costs import CostModel
from dtensor.passes.planning.flow import Flow
from dtensor.passes.planning.memory import leanest, require_fit
from dtensor.passes.planning.projections import split_projections
from dtensor.passes.planning.settle import Problem
from dtensor.passes.planning.spread import spread
from dtensor.passes.rewriting.simplify import simplify
from dtensor.passes.speed import gc_paused
from dtensor.plan import Plan
from dtensor.program import Program
from dtensor.sizes import parse_size
from expanders.core.options import Options
from expanders.core.registry import EXPANDERS
from expanders.core.signature import Signature
from layouts import DTensorError, Mesh
from layouts.errors import did_you_mean

if TYPE_CHECKING:
    from dtensor.hardware import Hardware


def propagate(
    graph: Graph,
    *,
    strict: bool = False,
    memory: int | str | None = None,
    hardware: Hardware | str | Path | None = None,
    **variants: str,
) -> Plan:
    """Choose a layout for every value and every use of it.

    With `strict`, an op that has no sharding rule is an error. `memory` limits the bytes per device. A `hardware`
    profile makes the planner minimise its estimate of the time, not the bytes sent. A keyword that names an
    op kind forces one of its algorithms, as in `fft="ring"`.
    """
    for kind, variant in variants.items():
        if kind not in EXPANDERS:
            known = ["strict", "memory", "hardware", *(k for k, op in EXPANDERS.items() if op.variant_names)]
            raise DTensorError(f"there is no planning option {kind!r}", did_you_mean(kind, known))
        if (names := EXPANDERS[kind].variant_names) and variant not in names:
            raise DTensorError(f"{kind} has no algorithm {variant!r}", f"Choose from {', '.join(names)}.")
    with gc_paused():
        simplified, limit = simplify(graph), None if memory is None else parse_size(memory)
        flow = flow_of(simplified)
        plan = _planned(simplified, flow, None, variants, limit)
        if hardware is not None:
            from dtensor.hardware import as_hardware

            profile = as_hardware(hardware)
            plan = _quicker(_planned(simplified, flow, profile, variants, limit), plan, profile, limit)
        plan.source = graph.copy()
        plan.options = {"strict": strict, "memory": memory, "hardware": hardware, **variants}
        if strict and plan.fallbacks:
            op = plan.fallbacks[0]
            raise DTensorError(
                f"{op.sig} has no sharding rule, so it would run replicated",
                "Register a rule with dt.register_op, or plan without strict.",
                op.place,
            )
        return plan if limit is None else require_fit(plan.program, limit).plan


def _planned(
    graph: Graph, flow: Flow, profile: Hardware | None, variants: Mapping[str, str], limit: int | None
) -> Plan:
    """With its fused projections split if that pays, and as lean as it must be, or can be."""
    model = profile.cost_model(flow.mesh) if profile else CostModel()
    plan, problem = settle(graph, flow, model, variants, {})
    if split := split_projections(plan):
        rival, its_problem = settle(split, flow_of(split), model, variants, {})
        if _improves(rival, plan, profile):
            if limit is None:
                return rival
            if (program := leanest(rival, its_problem, limit)).cost.peak_bytes <= limit:
                return program.plan
    return plan if limit is None else leanest(plan, problem, limit).plan


def _quicker(plan: Plan, frugal: Plan, profile: Hardware, limit: int | None) -> Plan:
    """A sum of costs cannot know which collectives will travel as one, so the plan that sends least may win."""
    frugal.model = plan.model  # as it will be when it is saved and loaded
    return min([plan.program, expand(frugal)], key=lambda program: profile.rank(program, limit)).plan


def _improves(rival: Plan, plan: Plan, profile: Hardware | None) -> bool:
    if profile:
        return profile.step_seconds(expand(rival)) < profile.step_seconds(expand(plan))
    new, old = expand(rival).cost, expand(plan).cost
    return new.wire_bytes < old.wire_bytes and new.flops <= old.flops


def partition(graph: Graph, **options: Any) -> Program:
    """`propagate`, with its options, then `expand`."""
    with gc_paused():
        return propagate(graph, **options).program


def settle(
    graph: Graph, flow: Flow, model: CostModel, variants: Mapping[str, str], seeds: Mapping[Value, Options]
) -> tuple[Plan, Problem]:
    """The cheapest plan for a simplified graph, and the problem that it solves."""
    settled, nodes = find_anchors(flow) if model.must_divide else ({}, flow.nodes)
    candidates = find_candidates(nodes, spread(nodes, seeds, model.must_divide), model, variants)
    candidates.update(settled)
    problem = Problem(flow, nodes, candidates, model)
    return Plan(graph, flow, model, candidates, problem.solve()), problem


def flow_of(graph: Graph) -> Flow:
    """The flow of a simplified graph that was just made. If it has several meshes, it gains clusters and sends."""
    named = list(_named_meshes(graph))
    flow = Flow(graph, next(iter(named), graph.mesh or Mesh({})))
    if len(named) > 1 or flow.clusters or flow.has_parallel_regions:
        flow = form_clusters(graph, flow, [*named, *filter(None, [graph.mesh])])
    for tie, *_ in flow.resources:
        if tie.operands and tie.mesh is Mesh({}) and not named and not graph.mesh:
            raise DTensorError(
                f"{tie.results[0].name} is assigned outside any cluster: nothing says which mesh holds it",
                "Give the variable a layout, annotate a value, or pass mesh= to dt.trace.",
                getattr(tie.slots[0][0], "place", ""),
            )
    return flow


def mesh_of(graph: Graph) -> Mesh:
    """The mesh of a graph that must have just one."""
    meshes = _named_meshes(graph)
    meshes |= {op.cluster.mesh: op.place for op in graph.body.walk() if op.cluster and op.cluster.mesh}
    if len(meshes) > 1:
        uses = "; ".join(f"{name} is on {mesh!r}" for mesh, name in meshes.items())
        raise DTensorError(f"the annotations name several meshes: {uses}", "Use one mesh.")
    return next(iter(meshes), graph.mesh or Mesh({}))


def _named_meshes(graph: Graph) -> dict[Mesh, str]:
    """The meshes that the annotations name, and where. Also refuses what cannot be planned."""
    meshes = {layout.mesh: name for name, layout in graph.annotations.items()}
    for x in graph.inputs:
        if not x.type.is_static:
            raise DTensorError(f"the input {x.name} is {x.type}", "Give its sizes with shapes= or --shape.")
    for sig in graph.body.signatures():
        if sig.kind == "relayout":
            if sig.attrs["layout"].mesh not in meshes:
                meshes[sig.attrs["layout"].mesh] = _first_op(graph, sig).place
        elif (sig.expander.has_effects or not sig.expander.kernel) and not sig.expander.has_rule(sig):
            raise _unplannable(graph, _first_op(graph, sig))
    return meshes


def _first_op(graph: Graph, sig: Signature) -> Op:
    return next(op for op in graph.body.walk() if op.sig is sig)


def _unplannable(graph: Graph, op: Op) -> DTensorError:
    if op.sig.expander.kernel:
        remedy = "Give dt.register_op a rule, or has_effects=False if it is pure."
        return DTensorError(f"the op {op.sig} has no sharding rule, and side effects", remedy, op.place)
    others = ", ".join(dict.fromkeys(other.kind for other in graph.unknown_ops if other.kind != op.kind))
    problem = f"the op {op.sig} has no kernel{f'; nor have {others}' if others else ''}"
    return DTensorError(problem, op.sig.expander.remedy, op.place)
