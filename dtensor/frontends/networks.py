"""Graphs to and from networkx, with layouts as attributes.

A node is an input, an op or an output. It has a `kind`; an op has `attrs`; what gives one value has its `shape`,
`dtype` and `layout`, and what gives several has `types` and `layouts`. An edge says which `result` of its tail is
which `operand` of its head. A node in a region or a function names that as its `parent`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dtensor.ir.graph import Graph
from dtensor.ir.ops import Block, Function, Op, Value, new_op, new_value
from dtensor.ir.trees import Tree
from dtensor.plan import Plan
from expanders.control import RegionOp
from expanders.core.registry import lookup
from expanders.core.signature import Literal, require, signature
from layouts import DTensorError, Layout, TensorType
from layouts.errors import require_instance

if TYPE_CHECKING:
    import networkx as nx

Parent = tuple[Hashable, int | None] | None
"""An op's node and the index of its region; or a function's name and None; or None for the body."""

_CARRIED = ("name", "mesh", "bound", "same_layout")


def to_networkx(source: Graph | Plan) -> nx.MultiDiGraph[Any]:
    """A graph's layouts are its annotations. A plan has one on every value, and on each edge the one taken."""
    import networkx as nx

    require_instance(source, Graph | Plan, "a graph or a plan", "A program has its own as .plan.")
    plan = source if isinstance(source, Plan) else None
    graph = source.graph if isinstance(source, Plan) else source
    net: nx.MultiDiGraph[Any] = nx.MultiDiGraph()
    net.graph.update({key: getattr(graph, key) for key in (*_CARRIED, "in_tree", "out_tree")})
    net.graph["functions"] = {name: function.attributes for name, function in graph.functions.items()}
    names: dict[Value, list[str]] = {}
    for name, x in graph.names.items():
        names.setdefault(x, []).append(name)
    givers: dict[Value, tuple[str, int]] = {}
    taken: set[str] = set()

    def fresh(key: str) -> str:
        while key in taken:
            key += "'"
        taken.add(key)
        return key

    def layout_of(x: Value) -> Layout | None:
        annotated = (graph.annotations[name] for name in names.get(x, ()) if name in graph.annotations)
        return plan.value_layouts.get(x) if plan else next(annotated, None)

    def give(key: str, values: Sequence[Value], **data: Any) -> None:
        givers.update({x: (key, i) for i, x in enumerate(values)})
        if len(values) == 1 and type(values[0].type) is TensorType:
            data |= {"shape": values[0].shape, "dtype": values[0].dtype, "layout": layout_of(values[0])}
        else:
            data |= {"types": [x.type for x in values], "layouts": [layout_of(x) for x in values]}
        data["names"] = {name: i for i, x in enumerate(values) for name in names.get(x, ())} or None
        net.add_node(key, **{name: value for name, value in data.items() if value is not None})

    def take(key: str, owner: Op | Block, x: Value, position: int, operand: int) -> Layout | None:
        strategy = plan.strategies.get(owner) if plan and isinstance(owner, Op) else None
        wanted = strategy.operands[position] if strategy else plan.wanted.get((owner, position)) if plan else None
        tail, result = givers[x]
        net.add_edge(tail, key, result=result, operand=operand, **({"layout": wanted} if wanted else {}))
        return wanted

    def add(block: Block, parent: Parent) -> None:
        prefix = "" if parent is None else f"{'/'.join(str(part) for part in parent if part is not None)}/"
        for i, x in enumerate(block.args):
            give(fresh(f"{prefix}arg{i}" if parent else x.name), [x], kind="input", parent=parent)
        for op in block.ops:
            key = fresh(op.name)
            for r, region in enumerate(op.regions):
                add(region, (key, r))
            place = {"id": op.id, "location": op.location, "cluster": op.cluster, "parent": parent}
            give(key, op.results, kind=op.kind, attrs=dict(op.attrs), regions=len(op.regions) or None, **place)
            for i, x in enumerate(op.operands):
                take(key, op, x, i, i)
        for i, x in enumerate(block.results):
            net.add_node(key := fresh(f"{prefix}out{i}"), kind="output", **({"parent": parent} if parent else {}))
            if layout := take(key, block, x, i, 0) or (None if parent else graph.annotations.get(f"out{i}")):
                net.nodes[key]["layout"] = layout

    for name, function in graph.functions.items():
        add(function.body, (name, None))
    add(graph.body, None)
    return net


def from_networkx(net: nx.DiGraph[Any]) -> Graph:
    """The inverse of `to_networkx`. Inputs, outputs and edges with no `operand` count in the order they were added."""
    blocks: dict[Parent, Block] = {None: Block()}
    given: dict[Hashable, Sequence[Value]] = {}
    names: dict[str, Value] = {}
    layouts: list[tuple[str, Layout]] = []
    order = _ordered(net)
    next_id = 1 + max((data["id"] for data in net.nodes.values() if isinstance(data.get("id"), int)), default=-1)
    for key in order:
        data = net.nodes[key]
        try:
            require("kind" in data, "the node has no `kind`", 'Set it to "input", "output" or the name of an op.')
            block = blocks.setdefault(data.get("parent"), Block())
            edges = sorted(net.in_edges(key, data=True), key=lambda edge: edge[2].get("operand", 0))
            operands = [given[tail][edge.get("result", 0)] for tail, _, edge in edges]
            if data["kind"] == "output":
                require(len(operands) == 1, f"an output takes one edge, not {len(operands)}")
                if data.get("layout") and not data.get("parent"):
                    layouts.append((f"out{len(block.results)}", data["layout"]))
                block.results = [*block.results, *operands]
                continue
            if data["kind"] == "input":
                given[key] = [new_value(_types(data)[0], None, "" if data.get("parent") else str(key))]
                block.args += given[key]
            else:
                regions = tuple(blocks.get((key, r)) or Block() for r in range(data.get("regions", 0)))
                block.ops.append(op := _op(data, operands, regions, data.get("id", next_id)))
                given[key], next_id = op.results, next_id + ("id" not in data)
            layouts += _name(key, data, given[key], names)
        except DTensorError as error:
            raise error.at(f"node {key!r}") from None
        except (AttributeError, LookupError, TypeError) as error:
            problem = f"the node or its edges are malformed ({type(error).__name__}: {error})"
            raise DTensorError(problem, "Compare them with what dt.to_networkx gives.", f"node {key!r}") from None
    body, carried = blocks[None], {key: net.graph[key] for key in _CARRIED if net.graph.get(key)}
    require(body.results, "the graph has no output", 'Add a node of kind "output", with an edge from the result.')
    in_tree = _fitting(net.graph.get("in_tree"), len(body.args) - len(carried.get("bound", ())))
    graph = Graph(body, in_tree, _fitting(net.graph.get("out_tree"), len(body.results)), next_id, names=names)
    for name, attributes in net.graph.get("functions", {}).items():
        graph.functions[name] = Function(blocks.get((name, None)) or Block(), attributes)
    graph = dataclasses.replace(graph, **carried).annotate_all(layouts)
    graph.verify()
    return graph


def _ordered(net: nx.DiGraph[Any]) -> list[Any]:
    """Each node after its operands and its regions; the order of inputs, of outputs and of effects is kept."""
    import networkx as nx

    require(isinstance(net, nx.DiGraph), f"{net!r} is not a directed graph", "Pass a networkx DiGraph or MultiDiGraph.")
    dag: nx.DiGraph[Any] = nx.DiGraph()
    dag.add_nodes_from(net)
    dag.add_edges_from(net.edges())
    last: dict[object, Any] = {}
    for key, data in net.nodes(data=True):
        if (parent := data.get("parent")) and parent[1] is not None:
            dag.add_edge(key, parent[0])
        if data.get("kind") in ("input", "output"):
            if (row := (parent, data["kind"])) in last:
                dag.add_edge(last[row], key)
            last[row] = key
    if not nx.is_directed_acyclic_graph(dag):
        cycle = " -> ".join(str(edge[0]) for edge in nx.find_cycle(dag)[:8])
        raise DTensorError(f"the graph has a cycle: {cycle}", "Write a loop as a `while` op.")
    return list(nx.lexicographical_topological_sort(dag, {key: i for i, key in enumerate(dag)}.__getitem__))


def _types(data: dict[str, Any]) -> tuple[TensorType, ...]:
    return tuple(data["types"]) if "types" in data else (TensorType(data["shape"], data.get("dtype", "float32")),)


def _op(data: dict[str, Any], operands: list[Value], regions: tuple[Block, ...], number: int) -> Op:
    attrs = {name: _hashable(value) for name, value in data.get("attrs", {}).items()}
    types = tuple(x.type for x in operands)
    is_inferred = not isinstance(lookup(data["kind"]), RegionOp) and all(t.is_static for t in types)
    sig = signature(data["kind"], types, attrs, None if is_inferred else _types(data))
    return new_op(sig, operands, number, data.get("location"), data.get("cluster"), regions)


def _hashable(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_hashable, value))
    return Literal(value) if isinstance(value, np.ndarray) else value


def _name(key: Hashable, data: dict[str, Any], values: Sequence[Value], names: dict[str, Value]) -> list[Any]:
    """Name the node's values, and give their annotations. A hand-made node is named after its key."""
    if data["kind"] == "input" and data.get("parent"):
        return []
    is_keyed = (data["kind"] == "input" or "id" not in data) and len(values) == 1
    for name, i in (({str(key): 0} if is_keyed else {}) | data.get("names", {})).items():
        names[name], values[i].label = values[i], values[i].label or name
    pairs = [
        (x, layout) for x, layout in zip(values, data.get("layouts", [data.get("layout")]), strict=False) if layout
    ]
    names.update({x.name: x for x, _ in pairs})
    return [(x.name, layout) for x, layout in pairs]


def _fitting(tree: Tree | None, leaves: int) -> Tree:
    return tree if tree and len(list(tree.paths())) == leaves else Tree.flat(leaves)
