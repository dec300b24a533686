"""Saves and loads plans. A loaded plan has the decisions that were saved, each checked against its op's rule."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from dtensor.files import AnyPath, write_text
from dtensor.frontends.stored.decoding import REMEDY, Decoder, consistent, row
from dtensor.frontends.stored.documents import validated
from dtensor.frontends.stored.encoding import Data, Encoder, Table, compact
from dtensor.frontends.stored.graphs import document
from dtensor.frontends.stored.records import PlanFile
from dtensor.hardware import as_hardware
from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Op, Value
from dtensor.passes.planning.costs import CostModel
from dtensor.passes.planning.flow import Node
from dtensor.passes.planning.propagate import flow_of, settle
from dtensor.passes.speed import gc_paused
from dtensor.plan import Plan
from dtensor.sizes import parse_size
from expanders.core.expander import Strategy
from expanders.core.options import Options
from expanders.core.signature import Signature, require
from layouts import DTensorError, Layout, Mesh


def save_plan(plan: Plan, path: AnyPath) -> None:
    encoder = Encoder()

    def encode(strategy: Strategy) -> Data:
        operands, results = ([encoder.layouts(x) for x in side] for side in strategy[:2])
        return compact(operands=operands, results=results, variant=strategy.variant)

    def tied(owner: Op | Block, takes: int, gives: Any) -> Strategy:
        return Strategy(tuple([plan.wanted[owner, i] for i in range(takes)]), tuple([plan.made[x] for x in gives]))

    def of_op(op: Op) -> Strategy | None:
        return plan.strategies.get(op) or (tied(op, len(op.operands), op.results) if op in plan.flow.scopes else None)

    strategies, (ops, blocks) = Table(encode), _parts(plan.graph)
    with gc_paused():
        fields = {
            "source": encoder.graph(plan.source),
            "graph": encoder.graph(plan.graph.copy(bound={}, mesh=plan.graph.mesh if plan.flow.meshes else plan.mesh)),
            "options": _encode_options(dict(plan.options)),
            "ops": [strategies(of_op(op)) for op in ops],
            "blocks": [strategies(tied(block, len(block.results), block.args)) for block in blocks],
            "strategies": strategies.rows,
            "drops": {
                i: sorted(encoder.numbers[x] for x in plan.drops[op]) for i, op in enumerate(ops) if op in plan.drops
            },
        }
        write_text(path, document("dtensor.plan", encoder, **fields))


def _parts(graph: Graph) -> tuple[list[Op], list[Block]]:
    ops = list(graph.body.walk())
    return ops, [graph.body, *(region for op in ops for region in op.regions)]


def _encode_options(options: dict[str, Any]) -> Data:
    strict, memory, hardware = (options.pop(key, None) for key in ("strict", "memory", "hardware"))
    memory, hardware = memory and parse_size(memory), hardware and as_hardware(hardware).model_dump()
    return compact(strict=strict or None, memory=memory, hardware=hardware, variants=options)


def decode_plan(data: Any) -> Plan:
    with gc_paused():
        stored = validated(PlanFile, data, "a saved plan")
        with consistent():
            return _decode(stored)


def _decode(stored: PlanFile) -> Plan:
    decoder, options = Decoder(stored.tables), stored.options
    source = decoder.graph(stored.source)
    graph = decoder.graph(stored.graph, source.bound)
    borders = [([(x.name, x.type) for x in g.inputs], [x.type for x in g.body.results]) for g in (source, graph)]
    require(borders[0] == borders[1] and not graph.functions, "the plan's two graphs do not match", REMEDY)
    ops, blocks = _parts(graph)
    strategies = [
        Strategy(tuple(map(decoder.layout, x.operands)), tuple(map(decoder.layout, x.results)), x.variant)
        for x in stored.strategies
    ]
    owners: list[Op | Block] = [*ops, *blocks]
    indices = zip(owners, [*stored.ops, *stored.blocks], strict=True)
    saved = {owner: row(strategies, index, "strategy") for owner, index in indices if index is not None}
    made = {
        x: layout
        for owner, strategy in saved.items()
        for x, layout in zip(owner.results if isinstance(owner, Op) else owner.args, strategy.results, strict=True)
    }
    flow = flow_of(graph)
    model = options.hardware.cost_model(flow.mesh) if options.hardware else CostModel()
    fresh, _ = settle(graph, flow, model, options.variants, {})  # for the alternatives that `why` reports
    choices = {node: _saved_choice(node, saved, made) for node in fresh.choices}
    is_offered = functools.cache(_is_offered)
    for node, choice in choices.items():
        if choice != fresh.choices[node] and not is_offered(node.sig, node.mesh, choice):
            takes, gives = (", ".join(map(str, side)) for side in choice[:2])
            place = node.op.place if node.op else ", ".join(x.name for x in node.results or node.operands)
            raise DTensorError(f"it cannot run as ({takes}) -> ({gives})", "Plan the graph again.", place)
    drops = {row(ops, i, "op"): set(map(decoder.value, numbers)) for i, numbers in stored.drops.items()}
    fresh.source = source
    fresh.options = {"strict": options.strict, "memory": options.memory, "hardware": options.hardware}
    fresh.options |= options.variants
    return fresh.with_choices(choices, drops)


def _saved_choice(node: Node, saved: Mapping[Op | Block, Strategy], made: Mapping[Value, Layout]) -> Strategy:
    if node.op:
        return saved[node.op]
    return Strategy(tuple(saved[owner].operands[i] for owner, i in node.slots), tuple(made[x] for x in node.results))


def _is_offered(sig: Signature, mesh: Mesh, strategy: Strategy) -> bool:
    """Whether the op's rule gives `strategy` when just its layouts are proposed."""
    pairs = zip(strategy.operands + strategy.results, sig.operands + sig.results, strict=True)
    if any(layout.rank != tensor.rank for layout, tensor in pairs):
        return False
    operands, results = (
        tuple(Options.of(x.mesh, Options.exactly(x).dims, (x,) if x.partial else ()) for x in side)
        for side in strategy[:2]
    )
    return strategy in sig.expander.strategies(sig, mesh, operands, results)
