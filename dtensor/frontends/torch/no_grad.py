"""Restates `no_grad` regions as `detach` ops, which PyTorch's functionalisation keeps where it drops the regions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from dtensor.frontends.torch.control import BODY_POSITIONS, GRAD_MODE
from dtensor.frontends.torch.internals import (
    base_of,
    is_mutating,
    is_transform,
    may_return_operand,
    nodes_of,
    rerun,
    with_own_graph,
)
from layouts import DTensorError

_DETACH, _DETACH_IN_PLACE = torch.ops.aten.detach.default, torch.ops.aten.detach_.default


def with_detaches(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    if any(_stops_gradients(node) or node.target is _DETACH_IN_PLACE for node in nodes_of(exported.graph_module)):
        exported = with_own_graph(exported)
    module, weights = exported.graph_module, exported.state_dict
    regions = [_body(node) for node in nodes_of(module) if _stops_gradients(node)]
    for node in nodes_of(module):
        if node.target is _DETACH_IN_PLACE:  # export has given its result to all later users
            node.target = _DETACH
            node.graph.owning_module.recompile()
    writes = any(is_mutating(node.target) for node in nodes_of(module))
    if (regions or writes) and any(is_transform(node.target) for node in nodes_of(module)):
        raise DTensorError(
            "gradients are not followed through a program that has vmap beside no_grad or in-place ops",
            "Use broadcasting in place of vmap, or detach and out-of-place ops.",
        )
    for body in regions:
        _drop_idle_ops(body)
    if writes:
        held = [weights.get(spec.target) for spec in exported.graph_signature.input_specs]
        pairs = zip(held, module.graph.find_nodes(op="placeholder"), strict=True)
        facts = [_Fact(x is not None and x.requires_grad, _storage(node)) for x, node in pairs]
        _Writes().check(module, facts, records=True)
    for body in regions:
        _detach_operands(body)
    return exported


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _stops_gradients(node: Node) -> bool:
    return _name(node) == GRAD_MODE and not node.args[0]


def _body(node: Node) -> GraphModule:
    return getattr(node.graph.owning_module, node.args[BODY_POSITIONS[_name(node)]].target)


def _storage(node: Node) -> object:
    example = node.meta.get("val")
    return example.untyped_storage() if isinstance(example, torch.Tensor) else None


def _operands(node: Node) -> Sequence[Any]:
    return list(node.args[BODY_POSITIONS[_name(node)] + 1 :])


def _drop_idle_ops(body: GraphModule) -> None:
    """An op such as `x.float()` may return `x` itself, and export then gives its result to the later users of `x`."""
    for node in body.graph.nodes:
        same = _operands_returned(node)
        if isinstance(same, Node):
            node.replace_all_uses_with(same)
        elif same:
            for item in [item for item in node.users if same[item.args[1]]]:
                item.replace_all_uses_with(same[item.args[1]])


def _operands_returned(node: Node) -> Node | list[Node | None] | None:
    """For the result, or for each of several, the operand that it is."""
    if _name(node) in BODY_POSITIONS:
        _drop_idle_ops(body := _body(node))
        given = dict(zip(body.graph.find_nodes(op="placeholder"), _operands(node), strict=True))
        return list(map(given.get, body.graph.output_node().args[0]))
    if not may_return_operand(node.target):
        return None
    results, given = rerun(node), {id(x.meta["val"]): x for x in node.all_input_nodes}
    return [given.get(id(x)) for x in results] if isinstance(results, list | tuple) else given.get(id(results))


def _detach_operands(body: GraphModule) -> None:
    operands = body.graph.find_nodes(op="placeholder")
    for x in [x for x in operands if _storage(x) is not None]:
        with body.graph.inserting_after(operands[-1]):
            detached = body.graph.call_function(_DETACH, (x,))
        detached.meta = x.meta | {"val": x.meta["val"].detach()}
        x.replace_all_uses_with(detached, lambda user, new=detached: user is not new and user.op != "output")
    for part in body.modules():
        part.recompile()


def _read_by(node: Node) -> list[Node]:
    """The operands whose elements matter, and not just their shape or dtype."""
    name = _name(node).partition(".")[0]
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return list(node.all_input_nodes[: 1 if name.endswith("_as") or name == "to" else None])


class _Fact(NamedTuple):
    """What is known of a tensor, or of all the results of one op."""

    is_tracked: bool
    memory: object


class _Writes:
    """Refuses a write that autograd does not see to a tensor that it tracks. No pure op changes just the value."""

    def __init__(self) -> None:
        self.unseen: set[object] = set()  # the memory that such writes have reached
        self.detached: set[object] = set()  # functionalisation would detach whatever is written there

    def check(self, module: GraphModule, operands: Sequence[Any], records: bool) -> Any:
        """Takes the facts of the operands, and gives those of the results."""
        given, facts = iter(operands), dict[Node, Any]()
        for node in module.graph.nodes:
            if node.op == "placeholder":
                facts[node] = next(given)
            elif node.op == "output":
                return map_arg(node.args[0], facts.get)
            elif _name(node) in BODY_POSITIONS:
                inner = list(map(facts.get, _operands(node)))
                facts[node] = self.check(_body(node), inner, node.args[0] if _name(node) == GRAD_MODE else records)
            elif node.target is operator.getitem and not isinstance(facts[node.args[0]], _Fact):
                facts[node] = facts[node.args[0]][node.args[1]]
            else:
                facts[node] = self._follow(node, facts, records)

    def _follow(self, node: Node, facts: dict[Node, Any], records: bool) -> _Fact:
        written = node.kwargs.get("out", node.args[0]) if is_mutating(node.target) else None
        tracked = [x for x in _read_by(node) if facts[x].is_tracked]
        passes = records and bool(tracked) and node.target is not _DETACH
        is_stale = any(facts[x].memory in self.unseen for x in tracked)
        if (passes and is_stale) or (written in tracked and not records):
            raise DTensorError(
                f"at {node.name}, a tensor that needs a gradient is changed under no_grad or through detach",
                "Change parameters outside forward. For an activation, write x + (new - x).detach().",
            )
        base = written or base_of(node)
        memory = facts[base].memory if isinstance(base, Node) else _storage(node)
        if passes and written is not None and written not in tracked and memory in self.detached:
            raise DTensorError(
                f"{node.name} writes a tensor that needs a gradient into a detached one",
                "Call .clone() on the detached tensor first.",
            )
        if node.target is _DETACH or (not records and getattr(written, "op", "") == "placeholder"):
            self.detached.add(memory)
        if isinstance(written, Node):
            (self.unseen.discard if passes else self.unseen.add)(memory)  # a write that passes starts a history
        example = node.meta.get("val")
        return _Fact(passes and (_storage(node) is None or example.is_floating_point() or example.is_complex()), memory)
